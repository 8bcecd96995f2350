"""TL8: runs that need more memory than they are given."""
