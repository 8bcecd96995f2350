"""Reports obstacles, and builds the remedies that the launch rules share."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from trainlint.model import Conditions, Erase, Fact, Finding, Launch, Obstacle, Reason, Remedy, Rule, Run, Word
from trainlint_rules._step import rewrite


def report_faults(rule: Rule, faults: Iterable[Obstacle]) -> Iterator[Finding]:
    for fault in faults:
        conditions = Conditions(reasons=list(fault.reasons))
        if fault.doubt:
            conditions.doubt(fault.doubt)
        words, remedies = (fault.subject, fault.outcome), filter(None, [fault.remedy])
        yield from rule.report(
            conditions, *words, symptom=fault.symptom, remedies=remedies, help=fault.advice, fatal=fault.stops
        )


def obstacles(run: Run, topic: str) -> list[Obstacle]:
    """What the reading of the launch has already found."""
    lost = (Reason("this launch is lost", run.entry),) if topic == "file" else ()
    found = run.launch.obstacles if run.launch else ()
    return [replace(one, reasons=(*one.reasons, *lost)) for one in found if one.topic == topic]


def remove_flag(launch: Launch, name: str, last: Word) -> Remedy:
    """From the launcher's flag to `last`, its value. `RemoveKey` would take the script's name for one more value."""
    end = last.span
    on_line = (start for flag in launch.flags if (start := flag.span) and end and start.path == end.path)
    starts = [start for start in on_line if end and start.line == end.line and start.column <= end.column]
    erasure = (Erase(replace(end, column=starts[-1].column)),) if end and starts else ()
    return Remedy(f"remove `--{name}`", erasure)


def set_count(fact: Fact[object], what: str, count: int) -> Remedy:
    return Remedy(f"set {what} to {count}", rewrite(fact, count))
