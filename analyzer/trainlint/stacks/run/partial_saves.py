"""Which saves of one rank's shards the other ranks do not complete."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from trainlint.model import Event, Reason
from trainlint.script.convert import from_fact, to_fact
from trainlint.script.values import FALSE, MISSING, TRUE, Const, Value, constant, is_none
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import all_of, doubted
from trainlint.stacks.core.state import RunState
from trainlint.stacks.run.start import start
from trainlint.stacks.torch.shards import Written


def partial_saves(state: RunState) -> Iterator[Event[object]]:
    events = state.trace.events(Written)
    needs_peer = not all(is_none(event.what.path) for event in events)
    peer = start(state.first_plan, state.ev.process.workspace, rank=1) if needs_peer else None
    for event in events:
        fault, path = event.what
        is_alone = _is_alone(event, events, peer) if peer and not is_none(path) else TRUE
        if is_alone.truth() is not False:
            applies = all_of(from_fact(fault.applies), is_alone, from_fact(event.reached))
            saved = replace(fault, applies=to_fact(applies, bool))
            yield Event(saved, event.span, event.reached, event.loops, event.conditions)


def _is_alone(save: Event[Written], saves: list[Event[Written]], peer: RunState) -> Value:
    """Whether rank 1 leaves its shards unsaved, or writes them over rank 0's."""
    others = {one.span for one in saves} - {save.span}
    paths = [one.what.path for one in peer.trace.events(Written) if one.span not in others]
    if not paths:
        is_followed = peer[keys.STOP] is MISSING or peer[keys.TRAINS] is not MISSING
        return Const(is_followed and peer.ev.steps_left > 0, (Reason("only rank 0 makes this call"),))
    name = constant(save.what.path)
    if name is None or any(constant(path) != name for path in paths):
        return FALSE
    overwrites = Const(True, (Reason(f"every rank writes to `{name}`"),))
    return overwrites if peer.ev.process.local_rank else doubted(overwrites, "each machine may have its own disk")
