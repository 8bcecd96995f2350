"""Places in the user's files."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, order=True, slots=True)
class Span:
    """A range of text in the file at the absolute `path`.

    Lines and columns start at 1, columns count code points, and `end_column` is just past the last character.
    In a notebook, `cell` counts all cells from 1 and lines are counted within the cell; elsewhere it is 0.
    """

    path: str
    line: int = 1
    column: int = 1
    end_line: int = 1
    end_column: int = 1
    cell: int = 0


@dataclass(frozen=True, slots=True)
class Reason:
    """One line, or one library default, and the part that it plays."""

    text: str
    span: Span | None = None
    is_pin: bool = False


@dataclass(frozen=True, slots=True)
class Problem:
    """Something that could not be read or checked, and why."""

    span: Span
    reason: str
