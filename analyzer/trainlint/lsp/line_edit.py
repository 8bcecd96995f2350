"""What an edit does to a file's lines, and to the spans that point into it."""

from __future__ import annotations

from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from operator import is_
from typing import Any, TypeVar

from trainlint.model import Span
from trainlint.sources.text import Text, shared_ends

T = TypeVar("T")

_SEQUENCES = (tuple, list, frozenset, set)


class Overwritten(Exception):
    """The edit changed the text that a span stood for."""


@dataclass(frozen=True)
class LineEdit:
    """The lines after `above`, up to and including `old_end`, became those up to `new_end`."""

    path: str
    above: int
    old_end: int
    new_end: int

    @classmethod
    def between(cls, earlier: Text, current: Text) -> LineEdit:
        old, new = earlier.lines(), current.lines()
        above, below = shared_ends(old, new)
        return cls(current.path, above, len(old) - below, len(new) - below)

    def nearest(self, span: Span) -> Span:
        """Where a span of the earlier text is now. One in the edited lines stays within them."""
        return replace(span, line=self._line(span.line), end_line=self._line(span.end_line))

    def exact(self, span: Span) -> Span:
        """The same for a span whose text must be as it was. Raises Overwritten."""
        if span.end_line <= self.above or span == Span(self.path):
            return span
        if span.line <= self.old_end:
            raise Overwritten
        return span if self.new_end == self.old_end else self.nearest(span)

    def _line(self, line: int) -> int:
        if line <= self.above:
            return line
        if line > self.old_end:
            return line + self.new_end - self.old_end
        return min(line, max(self.new_end, self.above + 1))


class Carrier:
    """Takes results through one edit of a file after another. What holds no moved span is shared, not copied."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._elsewhere: dict[int, object] = {}
        """By identity, the parts with no span in this file. They are most of a run, and are walked only once."""

    def carried(self, value: T, edit: LineEdit) -> T:
        """`value`, made of dataclasses and containers, with its spans where they are now. Raises Overwritten."""
        moved: T = self._carry(value, edit, {})
        return moved

    def _carry(self, value: Any, edit: LineEdit, done: dict[int, Any]) -> Any:
        kind: Any = type(value)
        if kind is Span and value.path == self.path:
            return edit.exact(value)
        if id(value) not in done:
            names = _field_names(kind)
            parts = [getattr(value, name) for name in names] if names else _items(value)
            new = [part if id(part) in self._elsewhere else self._carry(part, edit, done) for part in parts]
            if all(map(is_, parts, new)):
                done[id(value)] = value
                if all(id(part) in self._elsewhere for part in parts):
                    self._elsewhere[id(value)] = value
            else:
                done[id(value)] = kind(*new) if names else kind(zip(value, new, strict=True) if kind is dict else new)
        return done[id(value)]


def _items(value: object) -> list[object]:
    return [*value.values()] if isinstance(value, dict) else [*value] if isinstance(value, _SEQUENCES) else []


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind)) if is_dataclass(kind) and kind is not Span else ()
