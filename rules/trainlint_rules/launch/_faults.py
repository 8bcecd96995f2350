"""What the launch rules find, before it is worded as a finding."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from trainlint.model import Conditions, Erase, Fact, Finding, Launch, Reason, Remedy, Rule, Run, Word
from trainlint_rules._step import rewrite


@dataclass(frozen=True)
class Fault:
    """ "`subject` will `outcome`", or "may" where there is a `doubt`."""

    subject: str
    outcome: str
    reasons: tuple[Reason, ...]
    help: str
    symptom: str = ""
    remedy: Remedy | None = None
    doubt: str = ""
    stops: bool = True
    """False where the job still trains, though not as asked."""


def report_faults(rule: Rule, faults: Iterable[Fault]) -> Iterator[Finding]:
    for fault in faults:
        conditions = Conditions(reasons=list(fault.reasons))
        if fault.doubt:
            conditions.doubt(fault.doubt)
        remedies = [fault.remedy] if fault.remedy else []
        for finding in rule.report(
            conditions, fault.subject, fault.outcome, symptom=fault.symptom, remedies=remedies, help=fault.help
        ):
            yield finding if fault.stops else replace(finding, severity="warning")


def obstacles(run: Run, topic: str) -> Iterator[Fault]:
    """What the reading of the launch has already found."""
    for found in run.launch.obstacles if run.launch else ():
        if found.topic == topic:
            reasons = (*found.holds.reasons, *([Reason("this launch is lost", run.entry)] if topic == "file" else []))
            doubt = found.holds.why_unknown
            yield Fault(found.subject, found.outcome, reasons, found.advice, found.symptom, found.remedy, doubt)


def remove_flag(launch: Launch, name: str, last: Word) -> Remedy:
    """From the launcher's flag to `last`, its value. `RemoveKey` would take the script's name for one more value."""
    end = last.span
    starts = [
        start
        for flag in launch.flags
        if (start := flag.span)
        and end
        and (start.path, start.line) == (end.path, end.line)
        and start.column <= end.column
    ]
    erasure = (Erase(replace(end, column=starts[-1].column)),) if end and starts else ()
    return Remedy(f"remove `--{name}`", erasure)


def set_count(fact: Fact[object], what: str, count: int) -> Remedy:
    return Remedy(f"set {what} to {count}", rewrite(fact, count))
