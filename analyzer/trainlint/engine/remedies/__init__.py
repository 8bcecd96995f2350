"""Trying the rules' remedies, and applying those that hold."""
