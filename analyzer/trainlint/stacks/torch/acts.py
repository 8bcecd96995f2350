"""The acts of a training loop, and what each of them needs of the others. `stacks/run/lapses.py` matches the two."""

from __future__ import annotations

import ast
import math
from collections.abc import Sequence
from typing import NamedTuple

from trainlint.model import Reason, Span
from trainlint.model.loop import LapseKind, Verb
from trainlint.script.evaluator import Evaluator
from trainlint.script.loops import Loop
from trainlint.script.values import TRUE, Call, Const, Hidden, Obj, Unknown, Value, constant, now, options
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import all_of, doubted
from trainlint.stacks.core.state import Modelled, RunState

MANAGED = Key("a library steps, clears or schedules for the script, in ways that are not followed", bool)
SPENT = Hidden("a backward pass has started from this tensor")
LAST_BACKWARD = Key[object]("the `Did` of the latest backward pass")


class Subject(Modelled):
    """An object whose methods a loop has to call in order."""

    def __init__(self, state: RunState, base: str = "") -> None:
        super().__init__(state, base)
        self.span = state.ev.site and state.ev.site.span
        self.loops = tuple(state.ev.loops)
        """Those in which it is built anew."""


class Did(NamedTuple):
    """An event. Without a subject, it may have been done to anything."""

    verb: Verb
    subject: Obj | None
    name: str
    span: Span | None
    time: int
    loops: tuple[Loop, ...]
    is_periodic: bool


class Need(NamedTuple):
    """An event: the run has a fault, unless one of `verbs` is done to `subject` in these loops and times."""

    kind: LapseKind
    applies: Value
    reasons: tuple[Reason, ...]
    verbs: tuple[Verb, ...] = ()
    subject: Obj | None = None
    holders: Sequence[Obj] = ()
    """The objects through which code that is not followed could do it."""
    loops: tuple[Loop, ...] = ()
    times: tuple[float, float] = (-1, math.inf)
    is_fatal: bool = True


def did(ev: Evaluator, verb: Verb, subject: Obj | None = None, call: Call | None = None) -> Did:
    span = call.span if call else None
    act = Did(verb, subject, _spelling(verb, call), span, now(), tuple(ev.loops), ev.periodic > 0)
    ev.site = (call and call.site) or ev.site
    ev.trace.record(act)
    return act


def _spelling(verb: Verb, call: Call | None) -> str:
    """`optimizer` in `optimizer.step()`, and in `scaler.step(optimizer)`."""
    node = call and call.site and call.site.node
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return ""
    named = root = node.args[0] if verb == "step" and node.args else node.func.value
    while isinstance(root, ast.Attribute):
        root = root.value
    return ast.unparse(named) if isinstance(root, ast.Name) else ""


def expect(state: RunState, need: Need, call: Call) -> None:
    if need.applies.truth() is not False and call.site:
        state.ev.site = call.site
        state.trace.record(need._replace(applies=all_of(need.applies, certainty(state.ev))))


def certainty(ev: Evaluator) -> Value:
    """Whether this line runs. One under `if step % 4 == 0` does, in some turn."""
    conditions = ev.paths.conditions
    return TRUE if len(conditions) <= ev.periodic else doubted(TRUE, conditions[0])


def last_backwards(state: RunState) -> list[Did]:
    """The latest backward pass, on each of the paths that have one."""
    return [option.value for option in options(state[LAST_BACKWARD]) if isinstance(option, Const)]


def training_loops(state: RunState, since: Sequence[Loop] = ()) -> tuple[Loop, ...]:
    """The loops that repeat both this line and the latest backward pass; none if they also repeat what is `since`."""
    loops = tuple(state.ev.loops) if last_backwards(state) else ()
    for backward in last_backwards(state):
        loops = shared(loops, backward.loops)
    while loops and not loops[-1].repeats:
        loops = loops[:-1]
    return () if shared(loops, since) == loops else loops


def shared(first: Sequence[Loop], second: Sequence[Loop]) -> tuple[Loop, ...]:
    pairs = enumerate(zip(first, second, strict=False))
    return tuple(first[: next((index for index, (one, other) in pairs if one != other), len(second))])


def note_total(state: RunState, loss: Obj, total: Value) -> None:
    """A loss that has had its backward pass is added to `total`."""
    is_running = type(total) is Unknown or constant(total) == 0
    if is_running and loss[SPENT].truth() and training_loops(state):
        added = Reason("this keeps the loss with its graph", state.ev.site and state.ev.site.span)
        expect(state, Need("kept-graph", TRUE, (added,), is_fatal=False), Call(site=state.ev.site))
