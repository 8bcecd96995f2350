"""Checks on the real training stack: the only code that imports torch."""
