"""TL9: what `dry-run` sees in a real run. `check` never reports these."""
