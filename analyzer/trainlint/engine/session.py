"""The work behind a Checker. It is apart so that an answer from the cache need not import the analysis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from trainlint.engine.analysis import analyse
from trainlint.engine.caching.memo import Memo
from trainlint.engine.discovery.plans import Planner
from trainlint.engine.discovery.scope import Scope
from trainlint.engine.pipeline import Pipeline
from trainlint.engine.remedies.advisor import Advisor
from trainlint.engine.reporting.report import Report, finding_key
from trainlint.engine.reporting.reporter import Reporter
from trainlint.engine.reporting.selection import require_rules
from trainlint.model import Fact, Finding, Gpu, Remedy, Rule, Run, Version
from trainlint.registry import load_errors, load_rules
from trainlint.settings import Settings

if TYPE_CHECKING:
    from trainlint.engine.remedies.fixing import Fixed


class Session:
    def __init__(
        self,
        settings: Settings,
        memo: Memo,
        versions: Mapping[str, Version],
        gpu: Fact[Gpu] | None,
        rules: Sequence[Rule] | None,
    ) -> None:
        self._settings = settings
        self.load_errors = load_errors() if rules is None else []
        self.rules = require_rules(load_rules() if rules is None else rules)
        self._pipeline = Pipeline(memo, Planner(settings, versions, gpu), self.rules)
        self._advisor: Advisor | None = None
        self._proposed: dict[object, Finding] = {}

    def report(self, scope: Scope) -> Report:
        reporter = Reporter(self._settings, self.rules, scope.root, self._pipeline.workspace)
        analysis = analyse(scope, self._settings, self._pipeline)
        report = reporter.report(analysis)
        self._proposed = {finding_key(finding): finding for finding in report.findings}
        self._advisor = advisor = Advisor(self._pipeline, analysis, scope)
        findings = tuple(advisor.advise(report.findings))
        errors = dict.fromkeys([*self.load_errors, *report.internal_errors, *advisor.errors])
        return replace(report, findings=findings, internal_errors=tuple(errors))

    def survey(self, scope: Scope) -> tuple[list[Run], Report]:
        analysis = analyse(scope, self._settings, self._pipeline)
        errors = tuple(message for code, message in analysis.errors if not code)
        report = Report(failures=tuple(dict.fromkeys(analysis.failures)), internal_errors=errors)
        return [checked.run for checked in analysis.runs if checked.counts], report

    def remedies(self, finding: Finding) -> tuple[Remedy, ...]:
        proposed = self._proposed.get(finding_key(finding))
        return self._advisor.remedies(proposed) if self._advisor and proposed else ()

    def fix(self, scope: Scope, unsafe: bool) -> Fixed:
        from trainlint.engine.remedies.fixing import fix

        return fix(scope, self._settings, self._pipeline, unsafe)
