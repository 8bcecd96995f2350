"""Which needs of a training loop nothing meets."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial

from trainlint.model import Event, Span
from trainlint.model.loop import Act, Lapse
from trainlint.script.convert import to_fact
from trainlint.script.values import MISSING, Obj, constant, doubt_of, reasons_of
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import doubted
from trainlint.stacks.core.state import RunState
from trainlint.stacks.run.start import start
from trainlint.stacks.torch.acts import MANAGED, Did, Need, shared
from trainlint.stacks.torch.gradients import weights_of

_LEFT_TO_DEEPSPEED = ("cleared-gradient", "no-step", "no-zero-grad", "no-schedule", "slow-schedule")


def public_act(act: Did) -> Act:
    return Act(act.verb, _built(act.subject), act.name)


def lapses_of(state: RunState) -> Iterator[Event[object]]:
    """An absence needs a second opinion: other turns, other flags or code that is not followed may fill it."""
    unmet, _ = _sorted_needs(state, trusting=True)
    confirmed: dict[Hashable, Event[Need]] = {}
    if asked := {key for key, event in unmet.items() if event.what.verbs}:
        from trainlint.stacks.run.watchful import Watchful

        watchful = partial(Watchful, is_done=lambda second: asked <= _sorted_needs(second, trusting=False)[1])
        confirmed, _ = _sorted_needs(start(state.first_plan, state.ev.process.workspace, watchful), trusting=False)
    for key, event in unmet.items():
        need = event.what
        if key in confirmed or not need.verbs:
            applies, managed = need.applies, state.get(MANAGED)
            if managed.truth() is None and need.kind in _LEFT_TO_DEEPSPEED:
                applies = doubted(applies, f"whether DeepSpeed does this for the script ({doubt_of(managed)})")
            fact = replace(to_fact(applies, bool), reasons=(*need.reasons, *reasons_of(need.applies)[:1]))
            yield Event(Lapse(need.kind, fact, need.is_fatal), event.span, event.reached, event.loops, event.conditions)


def _sorted_needs(state: RunState, trusting: bool) -> tuple[dict[Hashable, Event[Need]], set[Hashable]]:
    """The first of each need that is met on none of its occasions, and the keys of the others."""
    events = state.trace.events(Need)
    acts = state.trace.of(Did) if events else []
    is_blind = state[keys.STOP] is not MISSING or state.get(MANAGED).truth()
    is_blind = is_blind or constant(state[keys.DRIVER]) == "trainer"
    unmet: dict[Hashable, Event[Need]] = {}
    met: set[Hashable] = set()
    for event in events:
        need = event.what
        key = (need.verbs or need.kind, bool(need.loops), _built(need.subject) or need.reasons[0].span)
        # The first evaluation exposes whole scopes, which says little.
        is_exposed = not trusting and any(holder.exposed for holder in need.holders)
        if need.verbs and (is_blind or is_exposed or any(_meets(act, need) for act in acts)):
            met.add(key)
        unmet.setdefault(key, event)
    return {key: event for key, event in unmet.items() if key not in met}, met


def _meets(act: Did, need: Need) -> bool:
    is_timely = need.times[0] < act.time < need.times[1] and shared(need.loops, act.loops) == need.loops
    if act.verb not in need.verbs or not is_timely:
        return False
    touched, wanted = weights_of(act.subject), weights_of(need.subject)
    return act.subject is need.subject or not touched or not wanted or not touched.isdisjoint(wanted)


def _built(subject: Obj | None) -> Span | None:
    span = getattr(subject, "span", None)
    return span if isinstance(span, Span) else None
