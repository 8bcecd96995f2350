"""Keeps the remedies that hold, and words the advice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from trainlint.engine.analysis import Analysis
from trainlint.engine.discovery.scope import Scope, is_within
from trainlint.engine.lines import text_at
from trainlint.engine.pipeline import Pipeline
from trainlint.engine.remedies.trials import Trial, Trials
from trainlint.model import Finding, Remedy, Replace, SetVersion, Span, Version
from trainlint.registry import SEVERITY_ORDER, describe

SPARE_TRIAL_RUNS = 40
"""A report may spend on remedies as many evaluations as it has runs, and this many more."""
MAX_ADVICE = 3


class Advisor:
    def __init__(self, pipeline: Pipeline, analysis: Analysis, scope: Scope) -> None:
        self.trials = Trials(pipeline, analysis)
        self.errors: list[str] = []
        self._workspace = pipeline.workspace
        self._editable = {scope.root, *scope.paths, *(file.root for file in scope.files)}
        self._budget = len(analysis.runs) + SPARE_TRIAL_RUNS

    def advise(self, findings: Sequence[Finding]) -> list[Finding]:
        """Errors have first call on the budget. The rule's own help stands where nothing was tried, or held."""
        advised = list(findings)
        for index, finding in sorted(enumerate(findings), key=lambda item: -SEVERITY_ORDER[item[1].severity]):
            can_wait = finding.help and (finding.severity != "error" or all(r.safe for r in finding.remedies))
            remedies = () if can_wait else self.remedies(finding, budgeted=True)
            advice = ", or ".join(dict.fromkeys(remedy.title for remedy in remedies[:MAX_ADVICE]))
            advised[index] = replace(finding, remedies=remedies, help=advice or finding.help)
        return advised

    def remedies(self, finding: Finding, budgeted: bool = False) -> tuple[Remedy, ...]:
        """Those of the finding's proposed remedies that hold, best first."""
        held = []
        for remedy in finding.remedies if self._budget > 0 or not budgeted else ():
            try:
                held.append(self._tried(finding, remedy, budgeted))
            except Exception as error:
                self.errors.append(f"a remedy for {finding.code} could not be tried: {describe(error)}")
        return tuple(filter(None, held))

    def _tried(self, finding: Finding, remedy: Remedy, budgeted: bool) -> Remedy | None:
        from trainlint import editing  # A check with no error tries no remedy.

        edits = editing.text_edits(remedy.changes, self._workspace, trial=True)
        upgrades = [change for change in remedy.changes if isinstance(change, SetVersion)]
        if edits is None or not (edits or upgrades):
            return None
        contents = editing.edited_contents(edits, self._workspace)
        trial = self.trials.prepare([finding], contents, [Version.exactly(up.library, up.version) for up in upgrades])
        if (budgeted and not self._afford(trial)) or not self.trials.succeeds(trial):
            return None
        if any(map(editing.in_model_cache, contents)):
            return replace(remedy, title=f"copy the model to a local folder and {remedy.title}")
        if upgrades or not all(any(is_within(path, top) for top in self._editable) for path in contents):
            return remedy
        spans = (text_at(self._workspace, Span(edit.path)).span(edit.start, edit.end) for edit in edits)
        return replace(remedy, edits=tuple(Replace(span, edit.text) for span, edit in zip(spans, edits, strict=True)))

    def _afford(self, trial: Trial) -> bool:
        cost = max(len(trial.runs), 1)
        if cost > self._budget:
            return False
        self._budget -= cost
        return True
