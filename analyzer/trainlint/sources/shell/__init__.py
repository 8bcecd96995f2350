"""The shell's words and statements."""
