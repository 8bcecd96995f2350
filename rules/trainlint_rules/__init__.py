"""The built-in rules, one per file, loaded through the `trainlint.rules` entry point."""
