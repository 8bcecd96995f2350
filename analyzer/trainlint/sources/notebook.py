"""Jupyter notebooks: each cell's source, and where each of its characters is in the JSON file."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trainlint.model import Cause, Problem, Span
from trainlint.sources.text import Text, decode
from trainlint.sources.workspace import Unreadable, Workspace

MAX_NOTEBOOK_BYTES = 128 * 1024 * 1024

_DECODER = json.JSONDecoder(strict=False)
_SEPARATORS = re.compile(r"[ \t\r\n,:]*")
_CHARACTER = re.compile(r'\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u....|\\.|[^"]', re.DOTALL)


@dataclass(frozen=True)
class Cell:
    number: int
    """Among all cells, from 1."""
    kind: str
    text: Text


@dataclass(frozen=True)
class Notebook:
    text: Text
    """The JSON file."""
    cells: tuple[Cell, ...]
    language: str

    def cell(self, number: int) -> Cell:
        return self.cells[number - 1]

    def offset(self, cell: int, line: int, column: int) -> int:
        """The offset in `text.content` of a character of a cell. Past its end, that of the last closing quote."""
        remaining = self.cell(cell).text.offset(line, column)
        content = self.text.content
        position = self._cell_starts[cell - 1]
        source = dict(_members(content, position)).get("source", position)
        for start in [start for _, start in _members(content, source)] if content[source] == "[" else [source]:
            position = start + 1
            while content[start] == '"' and (character := _CHARACTER.match(content, position)):
                if not remaining:
                    return position
                position, remaining = character.end(), remaining - 1
        return position

    def file_span(self, span: Span) -> Span:
        """A span within a cell as a span of the JSON file."""
        start = self.offset(span.cell, span.line, span.column)
        return self.text.span(start, self.offset(span.cell, span.end_line, span.end_column))

    @cached_property
    def _cell_starts(self) -> list[int]:
        content = self.text.content
        return [start for _, start in _members(content, dict(_members(content, content.index("{")))["cells"])]


def read_notebook(workspace: Workspace, path: str) -> Notebook:
    """Raises Unreadable."""
    return workspace.parsed(path, parse_notebook, MAX_NOTEBOOK_BYTES)


def parse_notebook(path: str, content: bytes) -> Notebook:
    text = decode(path, content)
    try:
        root = _DECODER.decode(text.readable)
    except json.JSONDecodeError as error:
        raise Unreadable(Problem(text.span(error.pos, error.pos), f"not valid JSON: {error.msg.lower()}")) from None
    except (RecursionError, ValueError):
        raise Unreadable(
            Problem(Span(path), "the JSON is nested too deeply, or a number is too long", Cause.LIMIT)
        ) from None
    cells = _entry(root, "cells")
    if not isinstance(cells, list) or not all(isinstance(cell, dict) for cell in cells):
        raise Unreadable(Problem(Span(path), "not a notebook of format 4: it has no list of cells"))
    language = _entry(root, "metadata", "kernelspec", "language") or _entry(root, "metadata", "language_info", "name")
    return Notebook(
        text,
        tuple(_cell(path, number, cell) for number, cell in enumerate(cells, 1)),
        "python" if not language or "python" in str(language).lower() else str(language),
    )


def _entry(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _cell(path: str, number: int, cell: dict[str, Any]) -> Cell:
    source = cell.get("source")
    parts = [part for part in (source if isinstance(source, list) else [source]) if isinstance(part, str)]
    return Cell(number, str(cell.get("cell_type", "")), Text(path, "".join(parts)))


def _members(content: str, start: int) -> Iterator[tuple[object, int]]:
    """The key and the start of each value in the valid JSON object or array at `start`."""
    position = _skip_separators(content, start + 1)
    while content[position] not in "]}":
        key = None
        if content[start] == "{":
            key, position = _DECODER.raw_decode(content, position)
            position = _skip_separators(content, position)
        yield key, position
        position = _skip_separators(content, _DECODER.raw_decode(content, position)[1])


def _skip_separators(content: str, position: int) -> int:
    separators = _SEPARATORS.match(content, position)
    return separators.end() if separators else position
