"""What the libraries' releases accept and contain. `scripts/tables` generates most of `data/`."""
