"""The one way in for every front end."""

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
from trainlint.model import Fact, Finding, Gpu, Remedy, Rule, Run, Version
from trainlint.registry import plugin_paths
from trainlint.settings import Settings
from trainlint.sources.workspace import Workspace

if TYPE_CHECKING:
    from trainlint.engine.remedies.fixing import Fixed
    from trainlint.engine.session import Session


class Checker:
    """Each call sees the files as they are, `workspace.overlay` included, and redoes only what they have changed.

    `versions` and `gpu` are known for certain, and beat all that the files and the settings say. `cache` is a folder
    in which to keep results for other processes. The methods raise UsageError for a bad setting.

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
    ) -> None:
        self.settings = settings or Settings()
        self.workspace = workspace or Workspace()
        self._versions, self._gpu, self._rules, self._cache = versions or {}, gpu, rules, cache
        self._memo = Memo(self.workspace, workers)
        self._unanalysed: Scope | None = None

    def check(
        self, paths: Sequence[str] = (), command: Sequence[str] = (), affected: Sequence[str] | None = None
    ) -> Report:
        scope = self._begin(paths, command, affected)
        if self._cache is None:
            return self._session.report(scope)
        # The format and the exit thresholds change no result.
        settings = replace(self.settings, output_format="full", fail_on="error", strict=False)
        codes = [rule.code for rule in self._rules or ()]
        cache = DiskCache(self._cache, scope.cwd, scope.paths, command, settings, self._versions, self._gpu, codes)
        listing = digest(
            [(file.path, file.kind, file.root) for file in scope.files],
            scope.problems,
            sorted(scope.named_files),
            affected,
        )
        saved_listing, stamps, data = cache.load("report") or (None, {}, b"")
        if saved_listing == listing and self._memo.stamper.holds(stamps):
            self._unanalysed = scope
            report: Report = codec.decode(data)
            return report
        return self._check_and_save(scope, cache, listing)

    def write_baseline(self, path: str, paths: Sequence[str] = (), command: Sequence[str] = ()) -> tuple[Report, int]:
        """What was accepted, and how many other entries were kept. Nothing is written if the check is incomplete."""
        return self._session.write_baseline(self._begin(paths, command, None), path)

    def runs(
        self, paths: Sequence[str] = (), command: Sequence[str] = (), affected: Sequence[str] | None = None
    ) -> list[Run]:
        return self.survey(paths, command, affected)[0]

    def survey(
        self, paths: Sequence[str] = (), command: Sequence[str] = (), affected: Sequence[str] | None = None
    ) -> tuple[list[Run], Report]:
        """The runs, and a report that only tells of what went wrong in finding them."""
        return self._session.survey(self._begin(paths, command, affected))

    def remedies(self, finding: Finding) -> tuple[Remedy, ...]:
        """All the remedies that hold for a finding of the last check, also those that its report put off trying."""
        if self._unanalysed:
            self._session.report(self._unanalysed)
            self._unanalysed = None
        return self._session.remedies(finding)

    def fix(
        self,
        paths: Sequence[str] = (),
        command: Sequence[str] = (),
        affected: Sequence[str] | None = None,
        *,
        unsafe: bool = False,
    ) -> Fixed:
        """The files' contents with every fix applied. Nothing is written."""
        return self._session.fix(self._begin(paths, command, affected), unsafe)

    @cached_property
    def _session(self) -> Session:
        from trainlint.engine.session import Session

        return Session(self.settings, self._memo, self._versions, self._gpu, self._rules)

    def _begin(self, paths: Sequence[str], command: Sequence[str], affected: Sequence[str] | None) -> Scope:
        self._memo.drop_unused()
        self._memo.begin_check()
        self._unanalysed = None
        return find_scope(paths, command, affected, self.settings, self.workspace)

    def _check_and_save(self, scope: Scope, cache: DiskCache, listing: str) -> Report:
        self._memo.saved = cache.load("steps") or {}
        with self.workspace.recording() as reads:
            report = self._session.report(scope)
        if self._session.load_errors:
            return report
        plugins = plugin_paths(self._session.rules)
        cache.save("steps", self._memo.to_save(), plugins)
        if not report.internal_errors and (data := codec.encode(report)):
            cache.save("report", (listing, self._memo.stamper.stamp(reads), data), plugins)
        return report
