"""Regenerates trainlint's tables from the libraries' releases, whose source is read and never imported."""
