"""Between trainlint's spans and the protocol's URIs and positions."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lsprotocol import types
from pygls.uris import to_fs_path
from pygls.workspace import PositionCodec

from trainlint.engine.discovery.scope import is_within
from trainlint.engine.lines import in_file, text_at
from trainlint.lsp.buffers import Buffers
from trainlint.model import Span
from trainlint.sources.text import Text


def path_of(uri: str, folders: Sequence[str] = ()) -> str | None:
    """None for what is not a file, such as an untitled buffer or a notebook's cell.

    A file in one of the `folders` is spelt as that folder is, though either may have been opened through a link.
    """
    path = to_fs_path(uri)
    if not path or not os.path.isabs(path):
        return None
    path = os.path.normpath(path)
    if not any(is_within(path, folder) for folder in folders):
        # The file itself may be a link, as in a model cache, and keeps its name.
        real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        for folder in folders:
            if is_within(real, top := os.path.realpath(folder)):
                return os.path.join(folder, os.path.relpath(real, top))
    return path


class Places:
    """Columns are in the code units that the editor chose: UTF-8, UTF-16 or UTF-32."""

    def __init__(self, buffers: Buffers, codec: PositionCodec) -> None:
        self._buffers, self._codec = buffers, codec

    def uri(self, path: str) -> str:
        """An open file keeps the editor's own spelling of its URI."""
        buffer = self._buffers.open.get(path)
        return buffer.uri if buffer else Path(path).as_uri()

    def version(self, path: str) -> int | None:
        buffer = self._buffers.open.get(path)
        return buffer.version if buffer else None

    def text(self, path: str) -> Text:
        """As the editor shows it."""
        buffer = self._buffers.open.get(path)
        return buffer.text if buffer else text_at(self._buffers.workspace, Span(path))

    def shown(self, span: Span) -> Span:
        """A span of the analysed text as one of the text that the editor shows."""
        span = in_file(self._buffers.workspace, span)
        held = self._buffers.held.get(span.path)
        return held.edit.nearest(span) if held else span

    def location(self, span: Span) -> types.Location:
        return types.Location(self.uri(span.path), self.marked(self.shown(span)))

    def marked(self, span: Span) -> types.Range:
        """The range to underline. An empty span, as for a whole file, takes the rest of its line."""
        if (span.line, span.column) == (span.end_line, span.end_column):
            span = replace(span, end_column=len(self.text(span.path).line(span.line)) + 1)
        return self.range(span)

    def range(self, span: Span) -> types.Range:
        text = self.text(span.path)
        start, end = self._position(text, span.line, span.column), self._position(text, span.end_line, span.end_column)
        return types.Range(start, max(start, end))

    def cursor(self, path: str, position: types.Position) -> Span:
        line = position.line + 1
        within = types.Position(0, position.character)
        column = self._codec.position_from_client_units([self.text(path).line(line) + "\n"], within).character + 1
        return Span(path, line, column, line, column)

    def _position(self, text: Text, line: int, column: int) -> types.Position:
        line = min(line, len(text.line_starts))
        before = text.line(line)[: column - 1]
        return types.Position(line - 1, len(before) if before.isascii() else self._codec.client_num_units(before))
