"""Places in the user's files."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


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

    def __hash__(self) -> int:
        """Repeats are weeded out at every step of an evaluation, so it is cheaper than a dataclass's."""
        return self.span.line * 1000 + self.span.column if self.span else hash(self.text)


class Cause(Enum):
    """Why something is not known. Code tests the cause; people read the text beside it."""

    NOT_FOLLOWED = "not-followed"
    """The files do not say, or say it in a way that trainlint does not follow."""
    LIBRARY = "library"
    """A library that trainlint has no model of."""
    RELEASE = "release"
    """A library's version is not pinned, or lies beyond the tables."""
    MODEL = "model"
    """The model's config or code is not on disk."""
    LIMIT = "limit"
    """One of trainlint's own limits. The input itself may be fine."""
    SURROUNDINGS = "surroundings"
    """It is chosen outside the files: by a flag, a variable, the machine or what is installed."""
    INFERRED = "inferred"
    """The files make it likely, as a model's name does, and no more."""

    @staticmethod
    def of(why: str) -> Cause:
        return why.cause if isinstance(why, Doubt) else Cause.NOT_FOLLOWED


class Doubt(str):
    """Words that say why something is unknown, with their cause. Plain words have the cause NOT_FOLLOWED."""

    cause: Cause

    def __new__(cls, text: str, cause: Cause = Cause.NOT_FOLLOWED) -> Doubt:
        doubt = super().__new__(cls, text)
        doubt.cause = cause
        return doubt


@dataclass(frozen=True, slots=True)
class Problem:
    """Something that could not be read or checked, and why."""

    span: Span
    reason: str
    cause: Cause = Cause.NOT_FOLLOWED
