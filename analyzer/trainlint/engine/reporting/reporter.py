"""From the rules' raw findings to a report: selected, merged, suppressed and compared with the baseline."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from trainlint.engine.analysis import Analysis
from trainlint.engine.reporting.baseline import read_baseline, with_fingerprints
from trainlint.engine.reporting.report import Report, finding_key
from trainlint.engine.reporting.selection import Selection
from trainlint.engine.reporting.suppressions import Suppressions
from trainlint.model import Finding, Reach, Rule, Span
from trainlint.registry import SEVERITY_ORDER, is_superseded, supersede
from trainlint.settings import Settings
from trainlint.sources.workspace import Workspace


class Reporter:
    def __init__(self, settings: Settings, rules: Sequence[Rule], root: str, workspace: Workspace) -> None:
        """Raises UsageError for an unknown rule or a bad baseline, before any time is spent on analysis."""
        self._settings, self._rules, self._root, self._workspace = settings, rules, root, workspace
        self._selection = Selection(settings, rules, root)
        self._accepted = read_baseline(settings.baseline, workspace) if settings.baseline else {}

    def report(self, analysis: Analysis) -> Report:
        """The findings still hold the remedies that their rules proposed, untried."""
        suppressions = Suppressions(self._workspace)
        shown, silenced = self._split(analysis, suppressions)
        if self._settings.report_unused_suppressions:
            shown += suppressions.unused(analysis.read, self._rules, self._selection.codes)
        marked = with_fingerprints(sorted(shown, key=_place), self._root, self._workspace)
        new = [
            finding
            for finding in marked
            if SEVERITY_ORDER[finding.severity] > self._accepted.get(finding.fingerprint, -1)
        ]
        errors = [message for code, message in analysis.errors if not code or code in self._selection.codes]
        failed = {problem.span for problem in analysis.failures}
        unchecked = {problem for problem in analysis.unchecked if problem.span not in failed}
        runs = [checked for checked in analysis.runs if checked.counts]
        entries = [checked.run.entry or Span(checked.source.path) for checked in runs]
        return Report(
            findings=tuple(new),
            runs=tuple(entries),
            reach=tuple(checked.run.reach or Reach(entry) for checked, entry in zip(runs, entries, strict=True)),
            files=len(analysis.read),
            unchecked=tuple(sorted(unchecked, key=lambda problem: (problem.span, problem.reason))),
            failures=tuple(dict.fromkeys(analysis.failures)),
            internal_errors=tuple(dict.fromkeys(errors)),
            suppressed=silenced,
            baselined=len(marked) - len(new),
        )

    def _split(self, analysis: Analysis, suppressions: Suppressions) -> tuple[list[Finding], int]:
        """Suppression comes before merging: a comment in one launch script must not hide another run's fault."""
        selected = [
            [finding for finding in verdict.findings if finding.code in self._selection.codes]
            for verdict in analysis.verdicts
        ]
        standing = _without_superseded([f for found in selected for f in supersede(found, self._rules)], self._rules)
        shown: list[Finding] = []
        silenced = set()
        for finding in standing:
            if suppressions.silence(finding) or self._selection.ignored_in_file(finding):
                silenced.add(finding_key(finding))
            else:
                shown.append(finding)
        return _merged(shown), len(silenced - set(map(finding_key, shown)))


def _without_superseded(findings: Sequence[Finding], rules: Sequence[Rule]) -> list[Finding]:
    """Across runs and files. Only a finding that cites the same file can cover another, which keeps this linear."""
    specific = {rule.code for rule in rules if rule.supersedes}
    citing: dict[str, list[Finding]] = {}
    for finding in _merged(finding for finding in findings if finding.code in specific):
        for path in {span.path for span in (finding.span, *(reason.span for reason in finding.related)) if span}:
            citing.setdefault(path, []).append(finding)
    general = {code for rule in rules for code in rule.supersedes}
    return [
        finding
        for finding in findings
        if finding.code not in general
        or not is_superseded(finding, citing.get(finding.span.path, ()) if finding.span else (), rules)
    ]


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each cause, at its worst."""
    worst: dict[object, Finding] = {}
    for finding in findings:
        key = finding_key(finding)
        if key not in worst or SEVERITY_ORDER[finding.severity] > SEVERITY_ORDER[worst[key].severity]:
            worst[key] = finding
    return list(worst.values())


def _place(finding: Finding) -> tuple[str, int, int, int, str, str]:
    span = finding.span or Span("")
    return span.path, span.cell, span.line, span.column, finding.code, finding.message
