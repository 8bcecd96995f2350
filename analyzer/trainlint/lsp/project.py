"""One workspace folder, or one file outside them all, and the result of its last check."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from trainlint.engine import Checker, Report
from trainlint.engine.analysis import Analysis, analyse
from trainlint.engine.discovery.scope import Scope, find_scope
from trainlint.engine.pipeline import Pipeline
from trainlint.engine.remedies.advisor import Advisor
from trainlint.engine.reporting.reporter import Reporter
from trainlint.lsp.options import Options, settings_for
from trainlint.script.interruption import interrupted_once
from trainlint.settings import Settings, UsageError
from trainlint.sources.workspace import Workspace


@dataclass(frozen=True)
class Checked:
    pipeline: Pipeline
    scope: Scope
    contents: Mapping[str, bytes]
    """The open files, as they were analysed."""
    analysis: Analysis
    report: Report
    """Its remedies are untried: a trial costs as much as the check, so it waits until the editor asks."""

    @cached_property
    def advisor(self) -> Advisor:
        return Advisor(self.pipeline, self.analysis, self.scope)


class Project:
    def __init__(self, top: str, workspace: Workspace) -> None:
        self.top = top
        self.checked: Checked | None = None
        self.fault: UsageError | None = None
        """What is wrong with the settings. The last ones that worked stay in force."""
        self._workspace = workspace
        self._scope: Scope | None = None
        self._owes_check = True

    def forget_disk(self) -> None:
        """Files may have come, gone or changed, and so may the options."""
        self._scope, self._owes_check = None, True

    def check(self, options: Options) -> None:
        if self.checked and not self._owes_check and self.checked.contents == self._workspace.overlay:
            return
        self._owes_check = True
        try:
            self.checked, self.fault = self._check(settings_for(self.top, options, self._workspace)), None
        except UsageError as error:
            self.fault = error
            try:
                self.checked = self.checked and self._check(self.checked.pipeline.settings)
            except UsageError:
                self.checked = None
        self._owes_check = False

    def _check(self, settings: Settings) -> Checked:
        if self.checked and self.checked.pipeline.settings == settings:
            self._scope = self._scope or find_scope([self.top], (), None, settings, self._workspace)
            return self._analysed(self._scope, self.checked.pipeline)
        scope = find_scope([self.top], (), None, settings, self._workspace)
        # Typing must not keep a first check from ever finishing.
        with interrupted_once(None):
            checked = self._analysed(scope, Checker(settings, self._workspace).pipeline)
        self._scope = scope
        return checked

    def _analysed(self, scope: Scope, pipeline: Pipeline) -> Checked:
        pipeline.memo.begin_check()
        reporter = Reporter(pipeline, scope.root)
        analysis = analyse(scope, pipeline)
        pipeline.memo.drop_unused()
        contents = dict(self._workspace.overlay)
        return Checked(pipeline, scope, contents, analysis, reporter.report(analysis))
