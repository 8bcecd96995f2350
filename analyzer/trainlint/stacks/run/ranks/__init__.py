"""Faults between ranks. Where the text suggests one, the run is evaluated as rank 0 and rank 1, which are compared."""

from __future__ import annotations

from trainlint.model import RankFault
from trainlint.script.evaluator import MAX_STEPS
from trainlint.script.values import FALSE, MISSING, Value
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import test
from trainlint.stacks.core.state import RunState
from trainlint.stacks.torch.distributed import world_size

MAX_STEPS_WITHOUT_TRAINING = 20_000
"""A harness that only evaluates can go through hundreds of models and data sets, each with its barriers."""


def rank_faults(state: RunState) -> tuple[RankFault, ...]:
    several = _has_peers(state)
    most_steps = MAX_STEPS if state[keys.TRAINS] is not MISSING else MAX_STEPS_WITHOUT_TRAINING
    if not state.ev.importer.files or several.truth() is False or MAX_STEPS - state.ev.steps_left > most_steps:
        return ()
    # Each part is imported when a run first gets as far as needing it.
    from trainlint.stacks.run.ranks import screening

    may_part, may_idle = screening.may_part(state), screening.has_idle_layer(state)
    if not (may_part or may_idle):
        return ()
    from trainlint.stacks.run.ranks import comparing, unused, watching

    first = (unused.Seeker if may_idle else watching.Watcher).watch(state, 0)
    faults = list(unused.faults(first)) if isinstance(first, unused.Seeker) else []
    if may_part and first.made:
        second = watching.Watcher.watch(state, 1) if screening.RANK in may_part else first
        faults += comparing.faults(first, second, several)
    return tuple(faults)


def _has_peers(state: RunState) -> Value:
    """A script without a launch command is taken for what it says of itself."""
    several = test(state.get(keys.PROCESSES, world_size(state)), lambda count: count > 1)
    is_meant = state[keys.PROCESS_GROUP] is not MISSING or state[keys.DRIVER].truth() is not False
    return several if several.truth() or is_meant else FALSE
