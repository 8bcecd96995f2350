"""Applies remedies in memory, round after round, until none is left."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from trainlint import editing
from trainlint.engine.analysis import analyse
from trainlint.engine.caching.stamps import Stamper
from trainlint.engine.discovery.scope import Scope
from trainlint.engine.lines import text_at
from trainlint.engine.pipeline import Pipeline
from trainlint.engine.remedies.advisor import Advisor
from trainlint.engine.reporting.reporter import Reporter
from trainlint.model import Finding, Replace, Span
from trainlint.registry import SEVERITY_ORDER
from trainlint.settings import Settings, UsageError
from trainlint.sources.notebook import MAX_NOTEBOOK_BYTES
from trainlint.sources.workspace import Reads, Workspace

MAX_ROUNDS = 50

Choice: TypeAlias = tuple[Finding, tuple[Replace, ...]]


@dataclass(frozen=True)
class Fixed:
    originals: Mapping[str, bytes]
    contents: Mapping[str, bytes]
    count: int
    """How many findings were cured."""


def fix(scope: Scope, settings: Settings, pipeline: Pipeline, unsafe: bool) -> Fixed:
    """Raises UsageError if a run cannot be analysed, or a file to be edited changes meanwhile."""
    original, stamper = pipeline.workspace, pipeline.memo.stamper
    states: list[dict[str, bytes]] = [{}]
    count = 0
    for _ in range(MAX_ROUNDS):
        analysis = analyse(scope, settings, pipeline)
        if failure := next((message for code, message in analysis.errors if not code), None):
            raise UsageError(f"no fix was made, since it could not be tried on every run: {failure}")
        findings = Reporter(settings, pipeline.rules, scope.root, pipeline.workspace).report(analysis).findings
        advisor = Advisor(pipeline, analysis, scope)
        chosen = _holding_together(_choose(findings, advisor, unsafe), advisor, pipeline.workspace)
        contents = {**states[-1], **_contents(chosen, pipeline.workspace)}
        # Also ends two remedies that undo each other.
        if contents in states:
            break
        states.append(contents)
        count += len(chosen)
        pipeline = pipeline.trial(contents)
    originals = {path: original.read_bytes(path, MAX_NOTEBOOK_BYTES) for path in states[-1]}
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
    """The best remedy for each finding, errors first. One that touches an earlier choice waits for the next round."""
    chosen: list[Choice] = []
    taken: dict[str, list[Replace]] = {}
    for finding in sorted(findings, key=lambda finding: -SEVERITY_ORDER[finding.severity]):
        # A note is harmless in every run, so changing the run for its sake could only do harm.
        may_change_run = unsafe and finding.severity != "note"
        allowed = replace(finding, remedies=tuple(r for r in finding.remedies if r.safe or may_change_run))
        edits = next((remedy.edits for remedy in advisor.remedies(allowed) if remedy.edits), ())
        if edits and not any(_clash(edit, other) for edit in edits for other in taken.get(edit.span.path, ())):
            chosen.append((finding, edits))
            for edit in edits:
                taken.setdefault(edit.span.path, []).append(edit)
    return chosen


def _clash(one: Replace, other: Replace) -> bool:
    return one != other and one.span.line <= other.span.end_line and other.span.line <= one.span.end_line


def _holding_together(chosen: list[Choice], advisor: Advisor, workspace: Workspace) -> list[Choice]:
    """Remedies that each hold alone can do harm together. The first one alone is known to hold."""
    while len(chosen) > 1:
        trial = advisor.trials.prepare([finding for finding, _ in chosen], _contents(chosen, workspace), ())
        if advisor.trials.succeeds(trial):
            break
        chosen = chosen[: len(chosen) // 2]
    return chosen


def _contents(chosen: Sequence[Choice], workspace: Workspace) -> dict[str, bytes]:
    edits = [
        editing.TextEdit(edit.span.path, *text_at(workspace, edit.span).offsets(edit.span), edit.text)
        for edit in dict.fromkeys(edit for _, edits in chosen for edit in edits)
    ]
    return editing.edited_contents(edits, workspace)
