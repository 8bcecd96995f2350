"""The loop's events in a run's trace."""

from collections.abc import Iterator

from trainlint.model import Act, Conditions, Event, InsertLine, Lapse, Remedy, Run, Truth


def lapses(run: Run, *kinds: str) -> Iterator[tuple[Lapse, Conditions]]:
    for event in run.trace:
        if isinstance(lapse := event.what, Lapse) and lapse.kind in kinds and lapse.applies.holds >= Truth.MAYBE:
            conditions = Conditions()
            conditions.add(lapse.applies.holds, lapse.applies.reasons, lapse.applies.why_unknown)
            yield lapse, conditions


def acts(run: Run, verb: str) -> list[Event[Act]]:
    return [
        Event(event.what, event.span, event.reached, event.loops, event.conditions)
        for event in run.trace
        if isinstance(event.what, Act) and event.what.verb == verb
    ]


def call_after(run: Run, lapse: Lapse, verb: str, method: str) -> list[Remedy]:
    """Call a method of the object that the lapse's own line does `verb` to."""
    return [
        Remedy(f"add `{act.what.name}.{method}()`", (InsertLine(act.span, f"{act.what.name}.{method}()"),))
        for act in acts(run, verb)
        if act.span and act.span == lapse.applies.span and act.what.name
    ][:1]
