"""TL2: dtypes, flash attention and cards."""
