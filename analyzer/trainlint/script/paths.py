"""Evaluation along several paths: try each arm of an unknown condition, and keep what they agree on.

A write that another path could see goes on a trail, so an arm can be undone. Library facts live in the same slots as
the program's variables, which makes "maybe" fall out of the same merge.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from trainlint.script.values import MISSING, NONE, Items, Obj, Site, Value, join, now, options

Slot = tuple[Obj, object]
_Outcome = tuple[dict[Slot, Value], Value, int]
"""What a path changed, what it gave, and before when an object must have been made to be part of it."""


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
        self._forked = self._arrived = 0
        """When the innermost open branch began, and when a waiting path last left. Younger objects are this path's."""

    def write(self, obj: Obj, key: object, value: Value) -> None:
        slots = obj.slots
        old = slots.get(key, MISSING)
        if old is not value:
            if obj.born < self._forked or obj.born < self._arrived:
                self._trail.append((obj, key, old))
            if value is MISSING:
                del slots[key]
            else:
                slots[key] = value
            if obj.exposed:
                value.expose()

    def branch(self, arms: Sequence[Callable[[], Value | None]], why: str) -> Value:
        """Evaluate each arm from the present state. An arm that raises is dropped: the run would not go on."""
        trail, outer = self._trail, self._forked
        mark, start = self.moment()
        outcomes: list[_Outcome] = []
        ended: BaseException | type[PathEnded] = PathEnded
        self.conditions.append(why)
        try:
            for arm in arms:
                try:
                    value = arm() or NONE
                    outcomes.append((self.changes(mark, start) if len(trail) > mark else {}, value, start))
                except PathEnded as error:
                    ended = error.with_traceback(None)  # Its frames would make a cycle with this one.
                finally:
                    if len(trail) > mark:
                        self._undo(mark, start)
        finally:
            self.conditions.pop()
            self._forked = outer
        if not outcomes:
            raise ended
        return self._merge(outcomes, {}, why)

    def once(self, build: Callable[[], Value]) -> tuple[Value, dict[Slot, Value]]:
        """Build what all paths share, such as a module. Also gives its effects on older objects, to be repeated."""
        outer = self._forked
        mark, start = self.moment()
        try:
            built = build()
        finally:
            self._forked = outer
        effects = self.changes(mark, start)
        if self.conditions:
            # From here on it counts as older than the open branches, so that they undo their own changes to it.
            self._trail[mark:] = [entry for entry in self._trail[mark:] if entry[0].born < start]
            _backdate(built, start)
        return built, effects

    def moment(self) -> tuple[int, int]:
        """`changes` can be asked for since then, until the enclosing branch or `until` ends."""
        self._forked = now()
        return len(self._trail), self._forked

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
        outer = self._forked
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
            self._forked = outer
            if target in self.waiting:
                self.waiting.remove(target)
                self._arrived = max([other.outcomes[-1][2] for other in self.waiting if other.outcomes], default=0)
        if not target.outcomes:
            return value or NONE
        if value:
            self._add_outcome(target, value)
        before = {(obj, key): old for obj, key, old in reversed(self._trail[target.mark :])}
        return self._merge(target.outcomes, before, target.why)

    def arrive(self, target: Exit, value: Value) -> None:
        self.waiting.add(target)
        self._arrived = self._add_outcome(target, value)

    def _add_outcome(self, target: Exit, value: Value) -> int:
        time = now()
        target.outcomes.append((self.changes(target.mark, time), value, time))
        return time

    def changes(self, mark: int, time: int) -> dict[Slot, Value]:
        return {(obj, key): obj.slots.get(key, MISSING) for obj, key, _ in self._trail[mark:] if obj.born < time}

    def _undo(self, mark: int, time: int) -> None:
        entries = self._trail[mark:]
        for obj, key, old in reversed(entries):
            if obj.born < time:
                if old is MISSING:
                    obj.slots.pop(key, None)
                else:
                    obj.slots[key] = old
        # An object made inside an arm keeps its state. Only a path that left from inside the arm saw an earlier one.
        arrived = self._arrived
        self._trail[mark:] = [entry for entry in entries if time < entry[0].born < arrived] if time < arrived else ()

    def _merge(self, outcomes: list[_Outcome], before: dict[Slot, Value], why: str) -> Value:
        slots: dict[Slot, Value] = {}
        results = []
        for changes, result, _ in outcomes:
            slots |= changes
            results.append(result)
        slots |= before
        for slot in slots:
            obj, key = slot
            untouched = before.get(slot) or obj.slots.get(key, MISSING)
            values = [changes.get(slot, untouched) for changes, _, time in outcomes if obj.born < time]
            if values:
                self.write(obj, key, join(values, why))
        return join(results, why)


def _backdate(value: Value, since: int) -> None:
    for option in value.items if isinstance(value, Items) else options(value):
        if isinstance(option, Obj) and option.born > since:
            option.born = -1
            for inner in option.slots.values():
                _backdate(inner, since)
        elif option is not value:
            _backdate(option, since)
