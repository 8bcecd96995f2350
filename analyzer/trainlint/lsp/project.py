"""One workspace folder, or one file outside them all, and the result of its last check."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from trainlint.engine import Report
from trainlint.engine.analysis import Analysis, analyse
from trainlint.engine.memo import Memo
from trainlint.engine.pipeline import Pipeline
from trainlint.engine.plans import Planner
from trainlint.engine.remedies import Advisor
from trainlint.engine.reporting import Reporter
from trainlint.engine.scope import Scope, find_scope
from trainlint.engine.selection import require_rules
from trainlint.engine.workers import Workers
from trainlint.lsp.options import Options
from trainlint.registry import load_rules
from trainlint.settings import Settings, UsageError
from trainlint.sources.workspace import Workspace


@dataclass(frozen=True)
class Checked:
    settings: Settings
    pipeline: Pipeline
    scope: Scope
    analysis: Analysis
    report: Report
    """Its remedies are untried: a trial costs as much as the check, so it waits until the editor asks."""

    @cached_property
    def advisor(self) -> Advisor:
        return Advisor(self.pipeline, self.analysis, self.scope)


class Project:
    def __init__(self, top: str, workspace: Workspace, workers: Workers) -> None:
        self.top = top
        self.checked: Checked | None = None
        self.fault: UsageError | None = None
        """What is wrong with the settings. The last ones that worked stay in force."""
        self._workspace, self._workers = workspace, workers

    def check(self, options: Options, rescan: bool) -> None:
        """Without `rescan`, the folder is taken to hold the same files as before."""
        self.fault = None
        try:
            self.checked = self._check(options.settings_for(self.top, self._workspace), rescan)
        except UsageError as error:
            self.fault = error
            if self.checked:
                self.checked = self._check_despite_fault(self.checked, rescan)

    def _check_despite_fault(self, last: Checked, rescan: bool) -> Checked | None:
        try:
            return self._check(last.settings, rescan)
        except UsageError:
            return None

    def _check(self, settings: Settings, rescan: bool) -> Checked:
        rules = require_rules(load_rules())
        last = self.checked if self.checked and self.checked.settings == settings else None
        pipeline = (
            last.pipeline
            if last
            else Pipeline(Memo(self._workspace, self._workers), Planner(settings, {}, None), rules)
        )
        pipeline.memo.begin_check()
        scope = last.scope if last and not rescan else find_scope([self.top], (), None, settings, self._workspace)
        reporter = Reporter(settings, rules, scope.root, self._workspace)
        analysis = analyse(scope, settings, pipeline)
        return Checked(settings, pipeline, scope, analysis, reporter.report(analysis))
