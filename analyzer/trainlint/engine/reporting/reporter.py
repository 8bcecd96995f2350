"""From the rules' raw findings to a report: selected, suppressed, merged and compared with the baseline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from trainlint.engine.analysis import Analysis
from trainlint.engine.pipeline import CheckedRun, Pipeline
from trainlint.engine.reporting.baseline import Accepted, Baseline, known_launches, portable, with_fingerprints
from trainlint.engine.reporting.faults import (
    Sighting,
    by_fault,
    citing,
    citing_its_run,
    merged,
    naming_its_launch,
    without_superseded,
)
from trainlint.engine.reporting.report import Report, finding_key
from trainlint.engine.reporting.selection import Selection
from trainlint.engine.reporting.suppressions import Suppressions, UnusedSuppression
from trainlint.model import Finding, Reason, Span
from trainlint.registry import SEVERITY_ORDER, supersede


class Reporter:
    def __init__(self, pipeline: Pipeline, root: str) -> None:
        """Raises UsageError for an unknown rule or a bad baseline, before any time is spent on analysis."""
        self._settings, self._rules, self._workspace = pipeline.settings, pipeline.rules, pipeline.workspace
        self._root = root
        self._selection = Selection(self._settings, self._rules, root)
        self._baseline = Baseline(self._settings.baseline, root, self._workspace)

    def report(self, analysis: Analysis) -> Report:
        """The findings still hold the remedies that their rules proposed, untried."""
        findings, faults, silenced = self._standing(analysis)
        judged = zip(findings, faults, self._baseline.entries_for(findings), strict=True)
        new = tuple(filter(None, (self._unless_accepted(*item, analysis) for item in judged)))
        errors = [message for code, message in analysis.errors if not code or code in self._selection.codes]
        failed = {problem.span for problem in analysis.failures}
        unchecked = {problem for problem in analysis.unchecked if problem.span not in failed}
        runs = [checked for checked in analysis.runs if checked.is_listed]
        return Report(
            findings=new,
            runs=tuple(checked.entry for checked in runs),
            reach=tuple(checked.reach for checked in runs),
            files=len(analysis.read - analysis.data),
            unchecked=tuple(sorted(unchecked, key=lambda problem: (problem.span, problem.reason))),
            failures=tuple(dict.fromkeys(analysis.failures)),
            unfollowed=tuple(dict.fromkeys(analysis.unfollowed)),
            internal_errors=tuple(dict.fromkeys(errors)),
            suppressed=silenced,
            baselined=len(findings) - len(new),
        )

    def baseline_entries(self, analysis: Analysis, listed_from: str) -> dict[str, Accepted]:
        """Those that would accept every finding, by fingerprint."""
        entries = {}
        for finding, fault in zip(*self._standing(analysis)[:2], strict=True):
            launches = known_launches(_crashing(fault, analysis), self._root, self._workspace)
            path = portable((finding.span or Span("")).path, listed_from)
            listed = tuple(sorted(set(launches))) if finding.severity == "error" else None
            entries[finding.fingerprint] = Accepted(path, finding.code, finding.severity, finding.fingerprint, listed)
        return entries

    def looks_for(self, code: str) -> bool:
        is_unused_comment = code == UnusedSuppression.code
        return self._settings.report_unused_suppressions if is_unused_comment else code in self._selection.codes

    def _standing(self, analysis: Analysis) -> tuple[list[Finding], list[list[Sighting]], int]:
        """The findings in order of place, the sightings of each, and how many faults were suppressed."""
        suppressions, rules = Suppressions(self._workspace), self._rules
        verdicts = [*((run.verdict, run) for run in analysis.runs), *((v, None) for v in analysis.files.values())]
        selected = [
            Sighting(finding, run)
            for verdict, run in verdicts
            for finding in supersede([f for f in verdict.findings if f.code in self._selection.codes], rules)
        ]
        of_files = without_superseded([seen for seen in selected if not seen.run], selected, rules)
        shown, silenced = [], set()
        # Suppression comes first: a comment in one launch script must not hide another run's fault.
        for fault in by_fault([*(seen for seen in selected if seen.run), *of_files]):
            for seen in citing_its_run(fault):
                if suppressions.silence(seen.finding) or self._selection.ignored_in_file(seen.finding):
                    silenced.add(finding_key(seen.finding))
                else:
                    shown.append(seen)
        shown = without_superseded(shown, shown, rules)
        if self._settings.report_unused_suppressions:
            # A document that no run reads may only be showing how such a comment is written.
            commented = analysis.read - {path for path in analysis.data if path.lower().endswith(".md")}
            shown += map(Sighting, suppressions.unused(commented, rules, self._selection.codes))
        faults = sorted(by_fault(shown), key=lambda fault: _place(fault[0].finding))
        findings = with_fingerprints(list(map(merged, faults)), self._root, self._workspace)
        if len(analysis.runs) > 1:
            findings = list(map(naming_its_launch, findings, faults))
        return findings, faults, len(silenced - set(map(finding_key, findings)))

    def _unless_accepted(
        self, finding: Finding, fault: Sequence[Sighting], entry: Accepted | None, analysis: Analysis
    ) -> Finding | None:
        if entry is None or SEVERITY_ORDER[finding.severity] > SEVERITY_ORDER[entry.severity]:
            return finding
        if not (runs := self._baseline.unexcused(entry, _crashing(fault, analysis))):
            return None
        own = next((seen.finding for seen in fault if seen.run is runs[0]), finding)
        why = "a command that is given after `--`" if runs[0].source.typed else "a launch that is new or has changed"
        own = citing(own, runs, "this run has the fault")
        related = (*own.related, Reason(f"the baseline lists this error, but does not excuse {why}"))
        return replace(own, related=related, fingerprint=finding.fingerprint)


def _crashing(fault: Sequence[Sighting], analysis: Analysis) -> list[CheckedRun]:
    """The runs for which it is an error. For a file's own error, they are those that import the file."""
    errors = [seen for seen in fault if seen.finding.severity == "error"]
    paths = {finding.span.path for finding, run in errors if finding.span and not run}
    importers = [run for path in paths for run in analysis.runs if run.counts and path in run.run.code]
    return [run for _, run in errors if run] or importers


def _place(finding: Finding) -> tuple[str, int, int, int, str, str]:
    span = finding.span or Span("")
    return span.path, span.cell, span.line, span.column, finding.code, finding.message
