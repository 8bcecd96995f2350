"""Turns the changes that a remedy asks for into text edits, and writes them. Every other byte survives."""

from trainlint.editing.changes import text_edits
from trainlint.editing.edits import edited_contents, unified_diff
from trainlint.editing.files import in_model_cache, write_files
from trainlint.editing.formatter import keep_formatted

__all__ = ["edited_contents", "in_model_cache", "keep_formatted", "text_edits", "unified_diff", "write_files"]
