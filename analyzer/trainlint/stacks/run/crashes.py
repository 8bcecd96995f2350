"""Which of the exceptions that an evaluation met end the run, and when."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from trainlint.model import Crash, Event, Fact, Phase, Span, Step, Word
from trainlint.script.cautious import Cautious
from trainlint.script.evaluator import Suspicion
from trainlint.stacks.core.state import RunState
from trainlint.stacks.run.start import start

_ON_ANY_VALUES = ("name", "module", "call")
"""The kinds of fault that are in the code as it is written, whatever the run's settings."""


def crashes_of(state: RunState) -> Iterator[Crash]:
    events = state.trace.events(object)
    training = next((event for event in events if event.what is Step.BACKWARD), None)
    loops = training.loops if training else ()
    suspects = _suspects(state, loops)
    confirmed = _suspects(_second_opinion(state, suspects, loops), loops) if suspects else {}
    seen: set[object] = set()
    steps: set[Step] = set()
    is_refused = False
    for event in events:
        if isinstance(event.what, Step):
            steps.add(event.what)
        crash, reached = event.what, event.reached
        if isinstance(event.what, Suspicion):
            kind = event.what.crash.kind
            first, second = suspects.pop((kind, event.span), None), confirmed.get((kind, event.span))
            if first and not second and event.span in state.ev.passed:
                state.uncheck("with these settings the script may stop here", event.span)
            # What a failed check guards against is the same fault again.
            if not first or not second or (is_refused and kind not in _ON_ANY_VALUES):
                continue
            crash, reached = event.what.crash, second if first.known else first
            if (fault := (kind, crash.reasons[0] if kind == "operation" and crash.reasons else crash)) in seen:
                continue
            seen.add(fault)
            is_refused |= kind in ("raise", "flag")
        if isinstance(crash, Crash):
            phase = _phase(event, loops, steps) if crash.phase == "at start-up" else crash.phase
            yield replace(crash, span=crash.span or event.span, reached=reached, phase=phase)


def _second_opinion(state: RunState, suspects: Collection[object], training: Sequence[Span]) -> RunState:
    asked = (event.what for event in state.trace.events(Suspicion) if (event.what.crash.kind, event.span) in suspects)
    later = frozenset([*state.ev.entered][max(suspicion.entered for suspicion in asked) :])
    launch = state.first_plan.launch
    if launch and (launch.may_get_more or launch.before_blanks):
        words = (Word(None) if word.text == "" else word for word in launch.arguments)
        launch = replace(launch, arguments=(*words, Word(None)))
    # That a script is given the config beside it is only likely.
    plan = replace(state.first_plan, launch=launch, trainer_config=None)
    return start(plan, state.ev.process.workspace, partial(Cautious, later=later, only_decided=not training))


def _suspects(state: RunState, training: Sequence[Span]) -> dict[tuple[str, Span | None], Fact[bool]]:
    """The suspicions that are worth a finding, each with how surely it is reached."""
    found: dict[tuple[str, Span | None], Fact[bool]] = {}
    for event in state.trace.events(Suspicion):
        crash = event.what.crash
        if event.span is None or event.span.path.endswith(".ipynb"):
            continue  # A notebook's cells are run by hand, in any order.
        # A `raise` that no setting leads to may be how a `try`, or the body of a loop, says that it got that far.
        is_bare = crash.kind == "raise" and all(
            str(one.span and one.span.path).endswith(".py") for one in crash.reasons
        )
        may_skip = any(loop in state.ev.may_be_empty and (is_bare or loop not in training) for loop in event.loops)
        if event.what.is_decided and not may_skip and not (is_bare and event.conditions):
            found[crash.kind, event.span] = Fact.of(True)
        elif crash.kind in _ON_ANY_VALUES and training and event.loops[:1] == tuple(training[:1]):
            # As under `if step % 500 == 0`.
            doubt = event.conditions[-1] if event.conditions else "an earlier line may leave the loop's turn"
            found.setdefault((crash.kind, event.span), Fact.maybe(True, doubt))
    return found


def _phase(event: Event[object], training: Sequence[Span], steps: set[Step]) -> Phase:
    has_trained = Step.BACKWARD in steps
    if training and event.loops[:1] == tuple(training[:1]):
        is_in_step = event.loops[: len(training)] == tuple(training)
        # Under accumulation, the optimizer's step is periodic too.
        is_periodic = isinstance(event.what, Suspicion) and event.what.is_periodic and Step.OPTIMIZE in steps
        if has_trained and (is_periodic or not is_in_step):
            return "at its first evaluation or save"
        return "during training" if event.conditions else "in its first step"
    if has_trained:
        return "after training"
    return "in its first step" if Step.FORWARD in steps and not training else "at start-up"
