"""The way in for the commands. It imports the analysis late, so that an answer from the cache need not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from trainlint.engine.caching import codec
from trainlint.engine.caching.cache import DiskCache
from trainlint.engine.caching.memo import Memo
from trainlint.engine.caching.stamps import digest
from trainlint.engine.caching.workers import Workers
from trainlint.engine.discovery.scope import Scope, find_scope
from trainlint.engine.reporting.report import Report
from trainlint.engine.reporting.selection import require_rules
from trainlint.model import Fact, Gpu, Rule, Run, Version
from trainlint.registry import load_errors, load_rules, plugin_paths
from trainlint.settings import Settings
from trainlint.sources.workspace import Workspace

if TYPE_CHECKING:
    from trainlint.engine.pipeline import Pipeline
    from trainlint.engine.remedies.fixing import Fixed


class Checker:
    """Each call sees the files as they are, `workspace.overlay` included, and redoes only what they have changed.

    `versions` and `gpu` are known for certain, and beat all that the files and the settings say. `cache` is a folder
    in which to keep results for other processes. With `shows_memory`, even a run with no known card can be
    estimated. The methods raise UsageError for a bad setting.

    `paths` default to the working directory, unless there is a launch `command`. With `affected`, all of `paths` is
    analysed, and only those files and the runs that read them are reported on.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        workspace: Workspace | None = None,
        *,
        versions: Mapping[str, Version] | None = None,
        gpu: Fact[Gpu] | None = None,
        rules: Sequence[Rule] | None = None,
        cache: str | None = None,
        workers: Workers | None = None,
        shows_memory: bool = False,
    ) -> None:
        self.settings = settings or Settings()
        self.workspace = workspace or Workspace()
        self._versions, self._gpu, self._rules, self._cache = versions or {}, gpu, rules, cache
        self._shows_memory = shows_memory
        self._memo = Memo(self.workspace, workers)

    def check(
        self, paths: Sequence[str] = (), command: Sequence[str] = (), affected: Sequence[str] | None = None
    ) -> Report:
        scope = self.begin(paths, command, affected)
        if self._cache is None:
            return self._report(scope)
        # The format and the exit thresholds change no result.
        settings = replace(self.settings, output_format="full", fail_on="error", strict=False)
        codes = [rule.code for rule in self._rules or ()]
        cache = DiskCache(self._cache, scope.cwd, scope.paths, command, settings, self._versions, self._gpu, codes)
        listing = digest(scope.files, scope.problems, sorted(scope.named_files), affected)
        saved_listing, stamps, data = cache.load("report") or (None, {}, b"")
        if saved_listing == listing and self._memo.stamper.holds(stamps):
            report: Report = codec.decode(data)
            return report
        return self._check_and_save(scope, cache, listing)

    def runs(self, paths: Sequence[str] = (), command: Sequence[str] = ()) -> list[Run]:
        return self.survey(paths, command)[0]

    def survey(
        self, paths: Sequence[str] = (), command: Sequence[str] = (), *, with_examples: bool = False
    ) -> tuple[list[Run], Report]:
        """The runs, and a report that only tells of what went wrong in finding them."""
        from trainlint.engine.analysis import analyse

        analysis = analyse(replace(self.begin(paths, command), with_examples=with_examples), self.pipeline)
        errors = tuple(message for code, message in analysis.errors if not code)
        report = Report(failures=tuple(dict.fromkeys(analysis.failures)), internal_errors=errors)
        return [checked.run for checked in analysis.runs if checked.is_listed], report

    def fix(
        self,
        paths: Sequence[str] = (),
        command: Sequence[str] = (),
        affected: Sequence[str] | None = None,
        *,
        unsafe: bool = False,
    ) -> Fixed:
        """The files' contents with every fix applied. Nothing is written."""
        from trainlint.engine.remedies.fixing import fix

        return fix(self.begin(paths, command, affected), self.pipeline, unsafe)

    @cached_property
    def pipeline(self) -> Pipeline:
        from trainlint.engine.discovery.plans import Planner
        from trainlint.engine.pipeline import Pipeline

        rules = require_rules(load_rules() if self._rules is None else self._rules)
        return Pipeline(self._memo, Planner(self.settings, self._versions, self._gpu, self._shows_memory), rules)

    def _report(self, scope: Scope) -> Report:
        from trainlint.engine.analysis import analyse
        from trainlint.engine.remedies.advisor import Advisor
        from trainlint.engine.reporting.reporter import Reporter

        reporter = Reporter(self.pipeline, scope.root)
        analysis = analyse(scope, self.pipeline)
        report, advisor = reporter.report(analysis), Advisor(self.pipeline, analysis, scope, budgeted=True)
        report = replace(report, findings=tuple(advisor.advise(report.findings)))
        return report.with_errors([*(load_errors() if self._rules is None else ()), *advisor.errors])

    def begin(self, paths: Sequence[str], command: Sequence[str] = (), affected: Sequence[str] | None = None) -> Scope:
        self._memo.drop_unused()
        self._memo.begin_check()
        return find_scope(paths, command, affected, self.settings, self.workspace)

    def _check_and_save(self, scope: Scope, cache: DiskCache, listing: str) -> Report:
        self._memo.saved = cache.load("steps") or {}
        with self.workspace.recording() as reads:
            report = self._report(scope)
        if load_errors():
            return report
        plugins = plugin_paths(self.pipeline.rules)
        cache.save("steps", self._memo.to_save(), plugins)
        if not report.internal_errors and (data := codec.encode(report)):
            cache.save("report", (listing, self._memo.stamper.stamp(reads), data), plugins)
        return report
