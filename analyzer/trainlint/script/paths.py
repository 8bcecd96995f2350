"""Evaluation along several paths: try each arm of an unknown condition, and keep what they agree on.

Every write goes on a trail, so an arm can be undone. Library facts live in the same slots as the program's
variables, which makes "maybe" fall out of the same merge.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from trainlint.script.values import MISSING, NONE, Items, Obj, Site, Value, join, now, options

Slot = tuple[Obj, object]


class PathEnded(Exception):
    """This path goes no further."""


class Raised(PathEnded):
    """The program raises or exits."""

    def __init__(self, site: Site | None, succeeds: bool = False, error: str = "") -> None:
        self.site = site
        self.error = error
        """The exception's class, where it is a built-in one."""
        self.is_suspected = False
        """It is in the trace, as what may end the run."""
        self.succeeds = succeeds
        """It is an exit whose status may be 0."""


class _Jump(Exception):
    """A `return`, `break` or `continue` that every path takes."""

    def __init__(self, target: Exit, value: Value) -> None:
        self.target, self.value = target, value


@dataclass(slots=True)
class _Outcome:
    changes: dict[Slot, Value]
    value: Value
    time: int


@dataclass(slots=True, eq=False)
class Exit:
    """Where `return`, `break` or `continue` goes, and the paths that have gone there from inside a branch."""

    mark: int
    depth: int
    outcomes: list[_Outcome] = field(default_factory=list)
    why: str = ""


class Paths:
    def __init__(self) -> None:
        self._trail: list[tuple[Obj, object, Value]] = []
        self.conditions: list[str] = []
        """Why each of the enclosing branches is undecided."""
        self.waiting: set[Exit] = set()
        """Where other paths have gone, which this one has yet to meet again."""

    def write(self, obj: Obj, key: object, value: Value) -> None:
        old = obj.slots.get(key, MISSING)
        if old is not value:
            self._trail.append((obj, key, old))
            _store(obj, key, value)
            if obj.exposed:
                value.expose()

    def branch(self, arms: Sequence[Callable[[], Value | None]], why: str) -> Value:
        """Evaluate each arm from the present state. An arm that raises is dropped: the run would not go on."""
        mark, start = self.moment()
        outcomes: list[_Outcome] = []
        ended = PathEnded()
        self.conditions.append(why)
        try:
            for arm in arms:
                try:
                    value = arm() or NONE
                    outcomes.append(_Outcome(self.changes(mark, start), value, start))
                except PathEnded as error:
                    ended = error
                finally:
                    self._undo(mark, start)
        finally:
            self.conditions.pop()
        if not outcomes:
            raise ended
        return self._merge(outcomes, {}, why)

    def once(self, build: Callable[[], Value]) -> tuple[Value, dict[Slot, Value]]:
        """Build what all paths share, such as a module. Also gives its effects on older objects, to be repeated."""
        mark, start = self.moment()
        built = build()
        effects = self.changes(mark, start)
        if self.conditions:
            # From here on it counts as older than the open branches, so that they undo their own changes to it.
            self._trail[mark:] = [entry for entry in self._trail[mark:] if entry[0].born < start]
            _backdate(built, start)
        return built, effects

    def moment(self) -> tuple[int, int]:
        return len(self._trail), now()

    def new_exit(self) -> Exit:
        return Exit(len(self._trail), len(self.conditions))

    def leave(self, target: Exit, value: Value = NONE) -> NoReturn:
        if len(self.conditions) == target.depth:
            raise _Jump(target, value)
        target.why = self.conditions[-1]
        self.arrive(target, value)
        raise PathEnded

    def until(self, target: Exit, body: Callable[[], object]) -> Value:
        """Evaluate `body`, then merge every path that reached its end or left for `target`."""
        value: Value | None = NONE
        try:
            body()
        except _Jump as jump:
            if jump.target is target:
                value = jump.value
            elif target.outcomes:
                jump.target.why = target.why
                self.arrive(jump.target, jump.value)
                value = None
            else:
                raise
        except PathEnded:
            if not target.outcomes:
                raise
            value = None
        finally:
            self.waiting.discard(target)
        if not target.outcomes:
            return value or NONE
        if value:
            self.arrive(target, value)
            self.waiting.discard(target)
        before = {(obj, key): old for obj, key, old in reversed(self._trail[target.mark :])}
        return self._merge(target.outcomes, before, target.why)

    def arrive(self, target: Exit, value: Value) -> None:
        time = now()
        self.waiting.add(target)
        target.outcomes.append(_Outcome(self.changes(target.mark, time), value, time))

    def changes(self, mark: int, time: int) -> dict[Slot, Value]:
        return {(obj, key): obj[key] for obj, key, _ in self._trail[mark:] if obj.born < time}

    def _undo(self, mark: int, time: int) -> None:
        # An object made inside an arm is seen only by that arm, so it keeps its state.
        for obj, key, old in reversed(self._trail[mark:]):
            if obj.born < time:
                _store(obj, key, old)
        del self._trail[mark:]

    def _merge(self, outcomes: list[_Outcome], before: dict[Slot, Value], why: str) -> Value:
        slots = dict.fromkeys([*(slot for outcome in outcomes for slot in outcome.changes), *before])
        for slot in slots:
            obj, key = slot
            untouched = before.get(slot) or obj[key]
            values = [outcome.changes.get(slot, untouched) for outcome in outcomes if obj.born < outcome.time]
            if values:
                self.write(obj, key, join(values, why))
        return join([outcome.value for outcome in outcomes], why)


def _backdate(value: Value, since: int) -> None:
    for option in value.items if isinstance(value, Items) else options(value):
        if isinstance(option, Obj) and option.born > since:
            option.born = -1
            for inner in option.slots.values():
                _backdate(inner, since)
        elif option is not value:
            _backdate(option, since)


def _store(obj: Obj, key: object, value: Value) -> None:
    if value is MISSING:
        obj.slots.pop(key, None)
    else:
        obj.slots[key] = value
