"""Keeps the remedies that hold, and words the advice."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from trainlint.engine.analysis import Analysis
from trainlint.engine.discovery.scope import Scope
from trainlint.engine.pipeline import Pipeline
from trainlint.engine.remedies.project import Project
from trainlint.engine.remedies.trials import Outcome, Trials
from trainlint.model import Finding, Remedy, SetVersion, Version
from trainlint.registry import SEVERITY_ORDER, describe
from trainlint.script.interruption import stop_if_unwanted

SPARE_TRIAL_RUNS = 40
"""A report may spend on remedies as many evaluations as it has runs, and this many more."""
MAX_ADVICE = 3
MAX_FILES_CHECKED_FOR_ADVICE = 100


class Advisor:
    def __init__(self, pipeline: Pipeline, analysis: Analysis, scope: Scope, budgeted: bool = False) -> None:
        self.project = Project(pipeline, analysis, scope)
        self.errors: list[str] = []
        self._pipeline, self._analysis, self._workspace = pipeline, analysis, pipeline.workspace
        self._budgeted = budgeted

    @cached_property
    def _tries_every_run(self) -> bool:
        """Advice on a small part of a large project does not wait for all the rest, and so is never called safe."""
        project = self.project
        return (
            not self._budgeted or project.is_checked_whole or len(project.scope.files) <= MAX_FILES_CHECKED_FOR_ADVICE
        )

    @cached_property
    def trials(self) -> Trials:
        runs = self.project.runs if self._tries_every_run else self._analysis.all_runs
        budget = len(self._analysis.runs) + SPARE_TRIAL_RUNS if self._budgeted else math.inf
        return Trials(self._pipeline, self._analysis, runs, budget)

    def advise(self, findings: Sequence[Finding]) -> list[Finding]:
        """Errors have first call on the budget. The rule's own help stands where nothing was tried, or held."""
        advised = list(findings)
        for index, finding in sorted(enumerate(findings), key=lambda item: -SEVERITY_ORDER[item[1].severity]):
            can_wait = finding.help and (finding.severity != "error" or all(r.safe for r in finding.remedies))
            promised = [remedy for remedy in finding.remedies if remedy.promises]
            untried = promised if promised and self.trials.budget <= 0 else ()
            remedies = () if can_wait and not promised else self.remedies(finding)
            advice = ", or ".join(dict.fromkeys(remedy.title for remedy in (remedies or untried)[:MAX_ADVICE]))
            advised[index] = replace(finding, remedies=remedies, help=advice or finding.help)
        return advised

    def remedies(self, finding: Finding) -> tuple[Remedy, ...]:
        """Those of the finding's proposed remedies that hold, best first."""
        if not finding.remedies or self.trials.budget <= 0:
            return ()
        return tuple(filter(None, (self.tried(finding, remedy) for remedy in self.trials.proposed(finding))))

    def tried(self, finding: Finding, remedy: Remedy) -> Remedy | None:
        """The remedy with its edits, if it holds."""
        from trainlint import editing  # A check with no error tries no remedy.

        stop_if_unwanted()  # Editors ask for quick fixes after every edit, and each trial costs as much as a check.
        try:
            edits = editing.text_edits(remedy.changes, self._workspace, trial=True)
            if edits is None or not (edits or _upgrades(remedy)):
                return None
            if (outcome := self.trials.outcome([finding], edits, _upgrades(remedy))) is Outcome.FAILS:
                return None
            remedy = replace(remedy, safe=remedy.safe and outcome is Outcome.HOLDS and self._tries_every_run)
            if any(editing.in_model_cache(edit.span.path) for edit in edits):
                return replace(remedy, title=f"copy the model to a local folder and {remedy.title}")
            return self.written_out(remedy)
        except Exception as error:
            self.errors.append(f"a remedy for {finding.code} could not be tried: {describe(error)}")
            return None

    def written_out(self, remedy: Remedy) -> Remedy:
        """The remedy, untried, with its edits if they are all in the project."""
        from trainlint import editing

        edits = editing.text_edits(remedy.changes, self._workspace) or []
        if _upgrades(remedy) or not all(self.project.owns(edit.span.path) for edit in edits):
            return remedy
        is_safe = remedy.safe and not any(map(self.project.replaces, remedy.relies_on))
        return replace(remedy, safe=is_safe, edits=tuple(edits))


def _upgrades(remedy: Remedy) -> list[Version]:
    return [Version.exactly(up.library, up.version) for up in remedy.changes if isinstance(up, SetVersion)]
