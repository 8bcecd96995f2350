"""Values that remember why they hold, and that may be unknown."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Generic, TypeVar

from trainlint.model.span import Cause, Reason, Span

T = TypeVar("T", covariant=True)
U = TypeVar("U")


class Truth(IntEnum):
    """How sure we are of a condition. `min` is "and", and `max` is "or"."""

    NO = 0
    UNKNOWN = 1
    """Nothing in the files speaks for it or rules it out."""
    MAYBE = 2
    """It holds on some path that the run may take."""
    YES = 3

    @staticmethod
    def of(condition: bool) -> Truth:
        return Truth.YES if condition else Truth.NO

    @property
    def negated(self) -> Truth:
        return {Truth.YES: Truth.NO, Truth.NO: Truth.YES}.get(self, self)

    def __bool__(self) -> bool:
        raise TypeError("a Truth has four values; compare it with one of them")


@dataclass(frozen=True, slots=True)
class Fact(Generic[T]):
    """What a setting is in one run.

    `values` holds what there is evidence for, and `open` says that it could be something else as well.
    `reasons` starts with the line or default that decided the value, followed by the lines that led there.
    """

    values: tuple[T, ...] = ()
    open: bool = True
    reasons: tuple[Reason, ...] = ()
    why_unknown: str = ""
    literal: Span | None = None
    """Where the value is spelt out, if rewriting that text would change it."""

    @staticmethod
    def of(value: U, *reasons: Reason, literal: Span | None = None) -> Fact[U]:
        return Fact((value,), False, reasons, "", literal)

    @staticmethod
    def maybe(value: U, why_unknown: str, *reasons: Reason) -> Fact[U]:
        return Fact((value,), True, reasons, why_unknown)

    @staticmethod
    def unknown(why: str, *reasons: Reason) -> Fact[U]:
        return Fact((), True, reasons, why)

    @property
    def known(self) -> bool:
        return len(self.values) == 1 and not self.open

    @property
    def value(self) -> T | None:
        """The value if it is known, else None."""
        return self.values[0] if self.known else None

    @property
    def cause(self) -> Cause:
        """Of `why_unknown`."""
        return Cause.of(self.why_unknown)

    @property
    def span(self) -> Span | None:
        """The first line among the reasons."""
        return next((reason.span for reason in self.reasons if reason.span), None)

    def test(self, predicate: Callable[[T], object]) -> Truth:
        passing = sum(1 for value in self.values if predicate(value))
        if passing:
            return Truth.YES if passing == len(self.values) and not self.open else Truth.MAYBE
        return Truth.UNKNOWN if self.open else Truth.NO

    def is_(self, *wanted: object) -> Truth:
        return self.test(lambda value: value in wanted)

    @property
    def holds(self) -> Truth:
        return self.test(bool)

    def map(self, function: Callable[[T], U]) -> Fact[U]:
        values: list[U] = []
        for result in map(function, self.values):
            if result not in values:
                values.append(result)
        return Fact(tuple(values), self.open, self.reasons, self.why_unknown, self.literal)

    def labelled(self, text: str) -> tuple[Reason, ...]:
        """The reasons, with the deciding line's part reworded. A default keeps its own words after `text`."""
        if not self.reasons:
            return ()
        first, *rest = self.reasons
        return (replace(first, text=text if first.span else f"{text} ({first.text})"), *rest)
