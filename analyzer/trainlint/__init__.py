"""Tells you, before you queue a GPU job, that it will crash, why, and which line to change."""

__version__ = "0.1.0"
