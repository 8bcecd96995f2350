"""Keeps the remedies that hold, and words the advice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from trainlint.engine.analysis import Analysis
from trainlint.engine.discovery.scope import Scope
from trainlint.engine.lines import text_at
from trainlint.engine.pipeline import Pipeline
from trainlint.engine.remedies.project import Project
from trainlint.engine.remedies.trials import Outcome, Trial, Trials
from trainlint.model import Finding, Remedy, Replace, SetVersion, Span, Version
from trainlint.registry import SEVERITY_ORDER, describe

SPARE_TRIAL_RUNS = 40
"""A report may spend on remedies as many evaluations as it has runs, and this many more."""
MAX_ADVICE = 3
MAX_FILES_CHECKED_FOR_ADVICE = 100


class Advisor:
    def __init__(self, pipeline: Pipeline, analysis: Analysis, scope: Scope) -> None:
        self.project = Project(pipeline, analysis, scope)
        self.errors: list[str] = []
        self._pipeline, self._analysis, self._workspace = pipeline, analysis, pipeline.workspace
        self._trials_in_scope = Trials(pipeline, analysis, analysis.all_runs)
        self._budget = len(analysis.runs) + SPARE_TRIAL_RUNS

    @cached_property
    def trials(self) -> Trials:
        return Trials(self._pipeline, self._analysis, self.project.runs)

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
        if not finding.remedies or (budgeted and self._budget <= 0):
            return ()
        held = (self.tried(finding, remedy, budgeted) for remedy in self._trials(budgeted).proposed(finding))
        return tuple(filter(None, held))

    def tried(self, finding: Finding, remedy: Remedy, budgeted: bool = False) -> Remedy | None:
        """The remedy with its edits, if it holds."""
        try:
            return self._tried(finding, remedy, budgeted)
        except Exception as error:
            self.errors.append(f"a remedy for {finding.code} could not be tried: {describe(error)}")
            return None

    def written_out(self, remedy: Remedy) -> Remedy:
        """The remedy, untried, with its edits if they are all in the project."""
        from trainlint import editing  # A check with no error tries no remedy.

        edits = editing.text_edits(remedy.changes, self._workspace) or []
        if _upgrades(remedy) or not all(self.project.owns(edit.path) for edit in edits):
            return remedy
        spans = (text_at(self._workspace, Span(edit.path)).span(edit.start, edit.end) for edit in edits)
        return replace(
            remedy,
            safe=remedy.safe and not any(map(self.project.replaces, remedy.relies_on)),
            edits=tuple(Replace(span, edit.text) for span, edit in zip(spans, edits, strict=True)),
        )

    def _trials(self, budgeted: bool) -> Trials:
        """Advice on a small part of a large project does not wait for all the rest, and so is never called safe."""
        project = self.project
        if budgeted and not project.is_checked_whole and len(project.scope.files) > MAX_FILES_CHECKED_FOR_ADVICE:
            return self._trials_in_scope
        return self.trials

    def _tried(self, finding: Finding, remedy: Remedy, budgeted: bool) -> Remedy | None:
        from trainlint import editing

        edits = editing.text_edits(remedy.changes, self._workspace, trial=True)
        if edits is None or not (edits or _upgrades(remedy)):
            return None
        contents = editing.edited_contents(edits, self._workspace)
        trials = self._trials(budgeted) if edits else self._trials_in_scope
        on_every_run = trials is not self._trials_in_scope
        trial = trials.prepare(
            [finding], self.project.under_every_name(contents) if on_every_run else contents, _upgrades(remedy)
        )
        if (budgeted and not self._afford(trial)) or (outcome := trials.outcome(trial)) is Outcome.FAILS:
            return None
        remedy = replace(remedy, safe=remedy.safe and outcome is Outcome.HOLDS and (on_every_run or not edits))
        if any(map(editing.in_model_cache, contents)):
            return replace(remedy, title=f"copy the model to a local folder and {remedy.title}")
        return self.written_out(remedy)

    def _afford(self, trial: Trial) -> bool:
        cost = max(len(trial.runs), 1)
        if cost > self._budget:
            return False
        self._budget -= cost
        return True


def _upgrades(remedy: Remedy) -> list[Version]:
    return [Version.exactly(up.library, up.version) for up in remedy.changes if isinstance(up, SetVersion)]
