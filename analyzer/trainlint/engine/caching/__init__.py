"""Doing each step once: within a check, between checks, and across cores."""
