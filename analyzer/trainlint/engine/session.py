"""The work behind a Checker. It is apart so that an answer from the cache need not import the analysis."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from trainlint.engine.analysis import analyse
from trainlint.engine.caching.memo import Memo
from trainlint.engine.discovery.plans import Planner
from trainlint.engine.discovery.scope import Scope, find_scope
from trainlint.engine.pipeline import Pipeline
from trainlint.engine.remedies.advisor import Advisor
from trainlint.engine.reporting.baseline import Accepted, read_to_overwrite, renewed, write_baseline
from trainlint.engine.reporting.report import Report, finding_key
from trainlint.engine.reporting.reporter import Reporter
from trainlint.engine.reporting.selection import require_rules
from trainlint.model import Fact, Finding, Gpu, Remedy, Rule, Run, Version
from trainlint.registry import load_errors, load_rules
from trainlint.settings import Settings, load_settings
from trainlint.sources.discovery import project_root
from trainlint.sources.ignores import matches, spelt_above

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

    def write_baseline(self, scope: Scope, path: str) -> tuple[Report, int]:
        settings, workspace = replace(self._settings, baseline=None), self._pipeline.workspace
        home = spelt_above(project_root(path), scope.root)
        old = read_to_overwrite(path, workspace)
        reporter = Reporter(settings, self.rules, scope.root, workspace)
        analysis = analyse(scope, settings, self._pipeline)
        report = reporter.report(analysis)
        report = replace(report, internal_errors=(*self.load_errors, *report.internal_errors))
        if report.exit_status() == 2:
            return report, 0
        part = whole = reporter.baseline_entries(analysis, home)
        # A finding in the part that was checked may come from a launch outside it.
        wide = replace(settings, exclude=load_settings(config=settings.source).exclude if settings.source else ())
        if old and not (scope.holds(scope.root) and scope.affected is None and wide == settings):
            everything = find_scope([scope.root], (), None, wide, workspace)
            whole = reporter.baseline_entries(analyse(everything, wide, self._pipeline), home)

        def was_checked(entry: Accepted) -> bool:
            file = os.path.normpath(os.path.join(home, entry.path))
            in_scope = (
                scope.holds(file) and scope.reports_on([file]) and not matches(file, settings.exclude, scope.root)
            )
            # Where only the working directory marks the project, another one gives other fingerprints.
            is_comparable = bool(settings.root) or home == scope.root
            was_read = file in analysis.read or not workspace.exists(file)
            return in_scope and is_comparable and was_read and reporter.looks_for(entry.code)

        entries = renewed(old, part, whole, was_checked)
        write_baseline(path, entries)
        return report, len(entries) - len(part)

    def survey(self, scope: Scope) -> tuple[list[Run], Report]:
        analysis = analyse(scope, self._settings, self._pipeline)
        errors = tuple(message for code, message in analysis.errors if not code)
        report = Report(failures=tuple(dict.fromkeys(analysis.failures)), internal_errors=errors)
        return [checked.run for checked in analysis.runs if checked.is_listed], report

    def remedies(self, finding: Finding) -> tuple[Remedy, ...]:
        proposed = self._proposed.get(finding_key(finding))
        return self._advisor.remedies(proposed) if self._advisor and proposed else ()

    def fix(self, scope: Scope, unsafe: bool) -> Fixed:
        from trainlint.engine.remedies.fixing import fix

        return fix(scope, self._settings, self._pipeline, unsafe)
