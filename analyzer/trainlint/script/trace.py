"""The events of an evaluation. They are slots, so a branch undoes and merges them as it does variables."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from trainlint.model import Event, Fact, Reason
from trainlint.script.values import MISSING, Obj, Site, Value, doubt_of, may_be_missing, now, present

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class _Occurrence:
    what: object
    time: int
    site: Site | None
    loops: tuple[Site, ...]
    conditions: tuple[str, ...]
    reasons: tuple[Reason, ...]


@dataclass(slots=True, eq=False)
class _Alternatives(Value):
    """What happened under one identity, on each of the paths that have met."""

    occurrences: tuple[_Occurrence, ...]

    def joined(self, other: Value) -> Value | None:
        if not isinstance(other, _Alternatives):
            return None
        new = [one for one in other.occurrences if all(one.what != seen.what for seen in self.occurrences)]
        return _Alternatives((*self.occurrences, *new)) if new else self


class Trace(Obj):
    def __init__(self, ev: Evaluator) -> None:
        super().__init__()
        self._ev = ev

    def record(self, what: object, identity: Hashable = None) -> None:
        """An event replaces an earlier one of its type and `identity`. With none, it is only added."""
        ev, time = self._ev, now()
        seen = _Occurrence(what, time, ev.site, tuple(ev.loops), tuple(ev.paths.conditions), tuple(ev.deciding[-1:]))
        ev.write(self, (type(what), time if identity is None else identity), _Alternatives((seen,)))

    def retract(self, kind: type, identity: Hashable) -> None:
        self._ev.write(self, (kind, identity), MISSING)

    def events(self, kind: type[T]) -> list[Event[T]]:
        """In order, with every alternative."""
        found: dict[int, Event[Any]] = {}
        for key, value in self.slots.items():
            if issubclass(key[0], kind) and isinstance(alternatives := present(value), _Alternatives):
                for one in alternatives.occurrences:
                    doubt = doubt_of(value) if may_be_missing(value) else ""
                    if len(alternatives.occurrences) > 1:
                        doubt = one.conditions[-1] if one.conditions else doubt_of(value)
                    reached = Fact((True,), bool(doubt), one.reasons, doubt)
                    loops = tuple(loop.span for loop in one.loops)
                    found[one.time] = Event(one.what, one.site and one.site.span, reached, loops, one.conditions)
        return [found[time] for time in sorted(found)]

    def of(self, kind: type[T]) -> list[T]:
        return [event.what for event in self.events(kind)]
