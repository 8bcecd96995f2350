"""Strings that remember where each character was written, and that may have unknown stretches."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, takewhile
from typing import NamedTuple

from trainlint.masking import is_secret
from trainlint.model import Reason, Span, Word
from trainlint.sources.shell.limits import MAX_ITERATIONS, MAX_VALUE_LENGTH, MAX_VALUE_PIECES, PastLimit
from trainlint.sources.text import Text

HOLE = "\0"
"""Stands for unknown text. No real shell string can hold this character."""

_MAX_HISTORY = 8


@dataclass(frozen=True, eq=False, slots=True)
class Source:
    """A file, or one cell of a notebook."""

    text: Text
    cell: int = 0


class Place(NamedTuple):
    source: Source
    start: int
    end: int

    @property
    def span(self) -> Span:
        text = self.source.text
        return Span(text.path, *text.position(self.start), *text.position(self.end), self.source.cell)


class Piece(NamedTuple):
    text: str
    source: Source | None = None
    offset: int = 0
    trail: tuple[Place, ...] = ()
    """The references and words that it passed through, innermost first."""
    via: tuple[Reason, ...] = ()
    absent: bool = False
    """A hole left by a variable or argument that nothing set."""
    secret: str = ""
    """The variable that it came from, if that has a secret's name."""
    limit: str = ""
    """For a hole left by one of our limits, that limit."""

    @property
    def place(self) -> Place | None:
        if self.trail:
            return self.trail[-1]
        return Place(self.source, self.offset, self.offset + len(self.text)) if self.source else None


class Chars:
    """Scripts are `Chars` too, so a word inside `eval`, `bash -c` or a recipe keeps its real position."""

    __slots__ = ("_starts", "_word", "pieces", "text")

    def __init__(self, pieces: Iterable[Piece] = ()) -> None:
        self.pieces = tuple(pieces)
        self.text = "".join([piece.text for piece in self.pieces])
        self._starts: list[int] = []
        self._word: Word | None = None

    @staticmethod
    def of(text: str | int | None) -> Chars:
        """Computed text, which has no position. None is unknown."""
        return Chars([Piece(HOLE if text is None else str(text))])

    @staticmethod
    def past(limit: str) -> Chars:
        """A value that is unknown only because of this limit."""
        return Chars([Piece(HOLE, limit=limit)])

    @staticmethod
    def from_source(source: Source) -> Chars:
        """A whole script, read as if its lines ended in LF."""
        stretches = re.finditer(r"(?:[^\r]+|\r(?!\n))+", source.text.content)
        return Chars(Piece(match.group(), source, match.start()) for match in stretches)

    @staticmethod
    def join(values: Iterable[Chars], separator: str = "") -> Chars:
        pieces: list[Piece] = []
        length = 0
        for index, value in enumerate(values):
            pieces += [Piece(separator), *value.pieces] if index and separator else value.pieces
            length += len(value.text)
            if length > MAX_VALUE_LENGTH or len(pieces) > MAX_VALUE_PIECES:
                raise PastLimit(
                    f"a value exceeds the limit of {MAX_VALUE_LENGTH:,} characters or {MAX_VALUE_PIECES:,} parts"
                )
        return Chars(pieces)

    def __add__(self, other: Chars) -> Chars:
        return Chars.join((self, other))

    @property
    def known(self) -> bool:
        return HOLE not in self.text

    @property
    def value(self) -> str | None:
        return self.text if self.known else None

    @property
    def absent(self) -> bool:
        return self.text == HOLE and any(piece.absent for piece in self.pieces)

    @property
    def limit(self) -> str:
        return next((piece.limit for piece in self.pieces if piece.limit), "")

    @property
    def empty(self) -> bool | None:
        """What `[ -z ... ]` says when the script is run with nothing set."""
        if self.absent or not self.text:
            return True
        return False if self.text.strip(HOLE) else None

    def slice(self, start: int, end: int | None = None) -> Chars:
        """A part of the text. References that also cover the text around it no longer describe its position."""
        end = len(self.text) if end is None else min(end, len(self.text))
        start = min(start, end)
        if end - start == len(self.text):
            return self
        if len(self.pieces) == 1:
            _, source, offset, _, via, absent, secret, limit = self.pieces[0]
            return Chars([Piece(self.text[start:end], source, offset + start, (), via, absent, secret, limit)])
        cut = {
            place for at in (start - 1, end) if 0 <= at < len(self.text) for place in self.pieces[self._at(at)].trail
        }
        pieces = []
        for index in range(self._at(start), self._at(max(start, end - 1)) + 1):
            piece, base = self.pieces[index], self._starts[index]
            skipped = max(start - base, 0)
            trail = tuple(place for place in piece.trail if place not in cut) if cut else piece.trail
            text = piece.text[skipped : end - base]
            pieces.append(piece._replace(text=text, offset=piece.offset + skipped, trail=trail))
        return Chars(pieces)

    def _at(self, offset: int) -> int:
        if not self._starts:
            self._starts = [0, *accumulate(len(piece.text) for piece in self.pieces[:-1])]
        return bisect_right(self._starts, offset) - 1

    def find_all(self, pattern: str) -> list[Chars]:
        return [self.slice(*match.span()) for match in re.finditer(pattern, self.text)]

    def replace(self, pattern: str, replacement: Chars, count: int = 0) -> Chars:
        parts, position = [], 0
        for number, match in enumerate(re.finditer(pattern, self.text), 1):
            parts += [self.slice(position, match.start()), replacement]
            position = match.end()
            if number == count:
                break
        return Chars.join([*parts, self.slice(position)]) if parts else self

    def strip(self, characters: str = " \t\n") -> Chars:
        return self.slice(len(self.text) - len(self.text.lstrip(characters)), len(self.text.rstrip(characters)))

    def seen_at(self, place: Place | None) -> Chars:
        """The same text, as produced by the reference or word at `place`."""
        if place is None:
            return self
        return Chars(
            Piece(text, source, offset, (*trail[-_MAX_HISTORY:], place), via, absent, secret, limit)
            for text, source, offset, trail, via, absent, secret, limit in self.pieces or (Piece(""),)
        )

    def assigned(self, name: str, place: Place | None) -> Chars:
        """The same text, as stored by the assignment at `place`."""
        if place is None:
            return self
        reason = Reason(f"{name} is set here", place.span)
        secret = name if self.known and is_secret(name, self.text) else ""
        return Chars(p._replace(via=(*p.via[:_MAX_HISTORY], reason), secret=p.secret or secret) for p in self.pieces)

    def concealed(self, stand_in: str = "${}") -> Chars:
        """As it leaves the shell, whose own tests needed the real text: with each secret as its variable's name."""
        if not any(piece.secret for piece in self.pieces):
            return self
        runs = [(name, list(pieces)) for name, pieces in groupby(self.pieces, lambda piece: piece.secret)]
        return Chars(
            piece._replace(text=stand_in.format(name), source=None) if name else piece
            for name, pieces in runs
            for piece in (pieces[:1] if name else pieces)
        )

    def as_code(self) -> Chars:
        """Without the references that cover all of it, so that its commands are placed inside the string."""
        pieces = self.strip().pieces
        trails = [set(piece.trail) for piece in pieces if piece.text.strip()]
        shared = set.intersection(*trails) if trails else set()
        return Chars(p._replace(trail=tuple(place for place in p.trail if place not in shared)) for p in pieces)

    @property
    def place(self) -> Place | None:
        """Where it stands in the command that uses it."""
        places = [place for piece in self._visible if (place := piece.place)]
        if not places:
            return None
        first, last = places[0], places[-1]
        return (
            Place(first.source, first.start, last.end)
            if first.source is last.source and first[1:] <= last[1:]
            else first
        )

    @property
    def literal(self) -> Place | None:
        """Where the whole text is spelt out, if it is in one stretch."""
        pieces = self._visible
        if not pieces or not self.known or (source := pieces[0].source) is None:
            return None
        end = pieces[0].offset
        for piece in pieces:
            if piece.source is not source or piece.offset != end:
                return None
            end += len(piece.text)
        return Place(source, pieces[0].offset, end)

    @property
    def _visible(self) -> Sequence[Piece]:
        return [piece for piece in self.pieces if piece.text] or self.pieces[:1]

    def word(self) -> Word:
        self._word = self._word or self.concealed()._described(with_assigned=True)
        return self._word

    def _described(self, *, with_assigned: bool) -> Word:
        place, literal = self.place, self.literal
        name = re.match(r"\+{0,2}[-\w.]+=", self.text) if with_assigned else None
        return Word(
            self.value,
            place.span if place else None,
            literal.span if literal else None,
            tuple(dict.fromkeys(reason for piece in self._visible for reason in piece.via)),
            "" if self.known else self.text.partition(HOLE)[0],
            self.slice(name.end())._described(with_assigned=False) if name else None,
            "" if self.known else self.text.rpartition(HOLE)[2],
        )


EMPTY = Chars()
UNKNOWN = Chars.of(None)
PAST_ITERATIONS = Chars.past(f"the limit of {MAX_ITERATIONS} turns of a loop")
ABSENT = Chars([Piece(HOLE, absent=True)])


def agreed(first: Chars, second: Chars) -> Chars:
    """What two values have in common: the whole words at their start, and a hole for the rest."""
    if first.text == second.text:
        return second if first.absent or second.limit else first
    pairs = zip(first.text + " ", second.text + " ", strict=False)
    shared = "".join(mine for mine, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    end = max(shared.rfind(" "), shared.rfind("\n"))
    hole = Chars.past(limit) if (limit := first.limit or second.limit) else UNKNOWN
    return first.slice(0, end) + Chars.of(" ") + hole if end > 0 else hole
