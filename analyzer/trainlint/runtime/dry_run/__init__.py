"""`trainlint dry-run`: run the real job, small and confined."""
