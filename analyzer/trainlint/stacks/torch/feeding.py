"""The project's functions that a library calls with data: maps, datasets, collators and metrics.

The data is not known, so they add nothing to what is known of the run. They are tried only for what they raise,
and for the length to which they tokenize.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from trainlint.model import Phase
from trainlint.script.evaluator import PHASE, Evaluator, Suspicion
from trainlint.script.functions import Function, Partial
from trainlint.script.handlers import MAY_FAIL
from trainlint.script.objects import Instance
from trainlint.script.paths import PathEnded
from trainlint.script.values import SOMETHING, Call, Const, Unknown, Value, doubt_of
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.state import RunState, library

MAX_TRIAL_STEPS = 300
TOKENIZED_BY = Key[object]("the calls of a tokenizer in the map that made this data set")


class Tokenized(NamedTuple):
    """An event: text is tokenized."""

    length: Value
    pads: Value
    """Whether each sample is padded to that length."""


def try_out(ev: Evaluator, callee: Value, phase: Phase, method: str = "__call__") -> None:
    """Call it on a path that is then dropped, and keep only the suspicions and the lengths."""
    if isinstance(callee, Instance) and callee.overrides(method):
        callee = ev.attribute(callee, method)
    if not isinstance(callee, Function | Partial) or not ev.is_decided:
        return
    found: list[tuple[Any, Value]] = []

    def trial() -> None:
        before = ev.trace.slots.copy()
        with suppress(PathEnded):
            ev.within_steps(MAX_TRIAL_STEPS, partial(ev.call, callee, Call([SOMETHING], {}, None, True, True)))
        found.extend((key, events) for key, events in ev.trace.slots.items() if key not in before)
        raise PathEnded

    missed = ev.site, ev.lost_calls, dict(ev.outside_calls), list(ev.unchecked), ev.may_have_ended
    with suppress(PathEnded), ev.within(PHASE, Const(phase)):
        ev.paths.branch([trial], MAY_FAIL)
    ev.site, ev.lost_calls, ev.outside_calls, ev.unchecked, ev.may_have_ended = missed
    for key, events in found:
        if key[0] in (Suspicion, Tokenized):
            ev.write(ev.trace, key, events)


def feed(ev: Evaluator, dataset: Value, collator: Value, phase: Phase = "in its first step") -> None:
    if isinstance(dataset, Instance):
        try_out(ev, dataset, phase, "__getitem__")
    try_out(ev, collator, phase)


@library.function("unknown.map", "unknown.filter")
def _map(state: RunState, call: Call, name: str) -> Value:
    earlier = len(state.trace.of(Tokenized))
    try_out(state.ev, call.get(1, "function"), "at start-up")
    mapped = Unknown(doubt_of(state.ev.outside(call, why=doubt_of(call.args[0]))))
    if calls := state.trace.events(Tokenized)[earlier:]:
        state.note(TOKENIZED_BY.of(mapped), Const(tuple(calls)))
    return mapped
