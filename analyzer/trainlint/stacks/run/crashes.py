"""Which of the exceptions that an evaluation met end the run, and when."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from trainlint.model import Crash, Event, Phase, Step
from trainlint.stacks.core.state import RunState


def crashes_of(state: RunState) -> Iterator[Crash]:
    events = state.trace.events(object)
    for index, event in enumerate(events):
        if isinstance(crash := event.what, Crash):
            yield replace(crash, span=crash.span or event.span, reached=event.reached, phase=_phase(events, index))


def _phase(events: list[Event[object]], index: int) -> Phase:
    loops = events[index].loops
    first = next((at for at, event in enumerate(events) if event.what is Step.BACKWARD), None)
    if first is None:
        return "at start-up"
    training = events[first].loops
    if training and loops[: len(training)] == training and not (first < index and events[index].conditions):
        return "in its first step"
    if index < first:
        return "at start-up"
    return "at its first evaluation or save" if training and loops[:1] == training[:1] else "after training"
