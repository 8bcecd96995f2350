"""The text that a span's lines and columns count in."""

from __future__ import annotations

from trainlint.model import Span
from trainlint.sources.notebook import MAX_NOTEBOOK_BYTES, read_notebook
from trainlint.sources.text import Text, decode
from trainlint.sources.workspace import Unreadable, Workspace


def text_at(workspace: Workspace, span: Span) -> Text:
    """The file or the notebook cell; empty where there is none, as for the command line."""
    try:
        if not span.cell:
            return workspace.parsed(span.path, decode, MAX_NOTEBOOK_BYTES)
        return read_notebook(workspace, span.path).cell(span.cell).text
    except (Unreadable, IndexError):
        return Text(span.path, "")


def in_file(workspace: Workspace, span: Span) -> Span:
    """A span in a notebook cell as a span of the JSON file, which is what GitHub shows."""
    if not span.cell:
        return span
    try:
        return read_notebook(workspace, span.path).file_span(span)
    except (Unreadable, IndexError):
        return Span(span.path)
