"""`trainlint doctor`: read the real stack, and try on it what a run is about to do."""
