"""One fault is one finding, however many runs share it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from trainlint.engine.pipeline import CheckedRun
from trainlint.engine.reporting.report import finding_key
from trainlint.model import Finding, Reason, Rule
from trainlint.registry import SEVERITY_ORDER, is_superseded

MAX_CITED_RUNS = 5


class Sighting(NamedTuple):
    """A finding as one run gave it, or one file."""

    finding: Finding
    run: CheckedRun | None = None


def by_fault(sightings: Iterable[Sighting]) -> list[list[Sighting]]:
    """Each fault's sightings, the worst first."""
    faults: dict[object, list[Sighting]] = {}
    for sighting in sightings:
        faults.setdefault(finding_key(sighting.finding), []).append(sighting)
    return [sorted(fault, key=lambda seen: -SEVERITY_ORDER[seen.finding.severity]) for fault in faults.values()]


def citing_its_run(fault: Sequence[Sighting]) -> list[Sighting]:
    """Where several runs share the fault, each sighting also cites its own."""
    if len({run.entry for _, run in fault if run}) < 2:
        return list(fault)
    return [
        Sighting(citing(finding, [run], "this run has the fault") if run else finding, run) for finding, run in fault
    ]


def merged(fault: Sequence[Sighting]) -> Finding:
    worst, first = fault[0]
    others = [run for _, run in fault if run and not (first and run.entry == first.entry)]
    sure = all(finding.severity == worst.severity for finding, _ in fault)
    return citing(worst, others, f"this run {'has' if sure else 'may have'} the fault too")


def naming_its_launch(finding: Finding, fault: Sequence[Sighting]) -> Finding:
    """For a check of several runs, where only one has the fault and nothing else points to that one."""
    run = fault[0].run
    if not run or not run.run.launch or any(span.path == run.entry.path for span in finding.cited):
        return finding
    return citing(finding, [run], "this run has the fault")


def citing(finding: Finding, runs: Iterable[CheckedRun], text: str) -> Finding:
    cited = finding.cited
    entries = [entry for entry in dict.fromkeys(run.entry for run in runs) if entry not in cited]
    reasons = [Reason(text, entry) for entry in entries[:MAX_CITED_RUNS]]
    if more := entries[MAX_CITED_RUNS:]:
        reasons.append(Reason(f"{len(more):,} more {'runs share' if more[1:] else 'run shares'} this finding"))
    return replace(finding, related=(*finding.related, *reasons))


def without_superseded(
    sightings: Sequence[Sighting], others: Iterable[Sighting], rules: Sequence[Rule]
) -> list[Sighting]:
    """Only a finding that cites the same file can cover another, which keeps this linear."""
    specific = {rule.code for rule in rules if rule.supersedes}
    by_path: dict[str, list[Finding]] = {}
    for (finding, _), *_ in by_fault(other for other in others if other.finding.code in specific):
        for path in {span.path for span in finding.cited}:
            by_path.setdefault(path, []).append(finding)
    general = {code for rule in rules for code in rule.supersedes}
    return [
        Sighting(finding, run)
        for finding, run in sightings
        if finding.code not in general
        or not is_superseded(finding, by_path.get(finding.span.path, ()) if finding.span else (), rules)
    ]
