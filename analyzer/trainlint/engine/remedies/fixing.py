"""Applies remedies in memory, round after round, until none is left."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from trainlint import editing
from trainlint.engine.analysis import analyse
from trainlint.engine.caching.stamps import Stamper
from trainlint.engine.discovery.scope import Scope
from trainlint.engine.pipeline import Pipeline
from trainlint.engine.remedies.advisor import Advisor
from trainlint.engine.remedies.trials import Outcome
from trainlint.engine.reporting.reporter import Reporter
from trainlint.model import Finding, Remedy, Replace, Span
from trainlint.registry import SEVERITY_ORDER
from trainlint.settings import UsageError
from trainlint.sources.notebook import MAX_NOTEBOOK_BYTES
from trainlint.sources.workspace import Reads, Workspace

MAX_ROUNDS = 50


class Choice(NamedTuple):
    finding: Finding
    edits: tuple[Replace, ...]
    must_be_safe: bool


@dataclass(frozen=True)
class Fixed:
    originals: Mapping[str, bytes]
    contents: Mapping[str, bytes]
    count: int
    """How many findings were cured."""


def fix(scope: Scope, pipeline: Pipeline, unsafe: bool) -> Fixed:
    """Raises UsageError if a run cannot be analysed, or a file to be edited changes meanwhile."""
    original, stamper = pipeline.workspace, pipeline.memo.stamper
    states: list[dict[str, bytes]] = [{}]
    count = 0
    for _ in range(MAX_ROUNDS):
        analysis = analyse(scope, pipeline)
        advisor = Advisor(pipeline, analysis, scope)
        if failure := advisor.project.failure:
            raise UsageError(f"no fix was made, since it could not be tried on every run: {failure}")
        findings = Reporter(pipeline, scope.root).report(analysis).findings
        chosen = _choose(findings, advisor, unsafe)
        contents = {**states[-1], **advisor.trials.edited(edit for choice in chosen for edit in choice.edits)}
        # Also ends two remedies that undo each other.
        if contents in states:
            break
        states.append(contents)
        count += len(chosen)
        pipeline = pipeline.trial(contents)
    # One name for each file, and not a link's where there is another: `patch` refuses a link.
    names = {os.path.realpath(path): path for path in sorted(states[-1], key=os.path.islink, reverse=True)}
    originals = {path: original.read_bytes(path, MAX_NOTEBOOK_BYTES) for path in names.values()}
    edited = {path: editing.keep_formatted(path, old, states[-1][path]) for path, old in sorted(originals.items())}
    _require_unchanged(edited, stamper, original)
    return Fixed(originals, {path: new for path, new in edited.items() if new != originals[path]}, count)


def _require_unchanged(paths: Iterable[str], as_read: Stamper, workspace: Workspace) -> None:
    """Trying the remedies of a large project takes minutes, and what the user saved meanwhile must not be lost."""
    now = Stamper(workspace)
    for path in paths:
        if not now.holds(as_read.stamp(Reads(files={path}))):
            raise UsageError("changed while the fixes were being tried, so none was made", Span(path))


def _choose(findings: Sequence[Finding], advisor: Advisor, unsafe: bool) -> list[Choice]:
    """The best remedy for each finding, errors first, as far as they hold together."""
    ranked = [f for f in sorted(findings, key=lambda finding: -SEVERITY_ORDER[finding.severity]) if f.remedies]

    def best(finding: Finding, prepare: Callable[[Remedy], Remedy | None]) -> Choice | None:
        # A note is harmless in every run, so changing the run for its sake could only do harm.
        may_change_run = unsafe and finding.severity != "note"
        prepared = (prepare(remedy) for remedy in advisor.trials.proposed(finding) if remedy.safe or may_change_run)
        usable = (remedy for remedy in prepared if remedy and remedy.edits and (remedy.safe or may_change_run))
        return next((Choice(finding, remedy.edits, not may_change_run) for remedy in usable), None)

    def hold(choices: Sequence[Choice]) -> bool:
        outcome = advisor.trials.outcome([c.finding for c in choices], [edit for c in choices for edit in c.edits])
        needs_safety = all(choice.must_be_safe for choice in choices)
        return outcome is Outcome.HOLDS or (outcome is Outcome.CHANGES_A_RUN and not needs_safety)

    # A file can have hundreds of call sites, whose fixes nearly always hold. One trial then settles them all.
    sites = (finding for finding in ranked if advisor.trials.is_of_a_file(finding) and finding.severity != "note")
    untried = [*filter(None, (best(finding, advisor.written_out) for finding in sites))]
    batch = _apart(untried)
    settled = {id(choice.finding): choice for choice in untried} if batch and hold(batch) else {}
    chosen = _apart(filter(None, (settled.get(id(f)) or best(f, partial(advisor.tried, f)) for f in ranked)))
    # Remedies that each hold alone can do harm together.
    while chosen and not hold(chosen):
        chosen = chosen[: len(chosen) // 2]
    return chosen


def _apart(choices: Iterable[Choice]) -> list[Choice]:
    """One that touches an earlier choice waits for the next round."""
    kept: list[Choice] = []
    taken: dict[str, list[Replace]] = {}
    for choice in choices:
        placed = [(taken.setdefault(os.path.realpath(edit.span.path), []), edit) for edit in choice.edits]
        if not any(_clash(edit, other) for in_file, edit in placed for other in in_file):
            kept.append(choice)
            for in_file, edit in placed:
                in_file.append(edit)
    return kept


def _clash(one: Replace, other: Replace) -> bool:
    """Also two names for one file."""
    share_a_line = one.span.line <= other.span.end_line and other.span.line <= one.span.end_line
    return one != other and (share_a_line or one.span.path != other.span.path)
