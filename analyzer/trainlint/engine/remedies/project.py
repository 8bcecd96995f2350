"""The project around a check. A fix edits only its files, and is tried on all its runs, whichever were asked about."""

from __future__ import annotations

import os
from functools import cached_property

from trainlint.engine.analysis import Analysis, analyse
from trainlint.engine.discovery.scope import Scope, find_scope, is_within
from trainlint.engine.pipeline import CheckedRun, Pipeline
from trainlint.sites import may_replace
from trainlint.sources.discovery import project_root


class Project:
    def __init__(self, pipeline: Pipeline, analysis: Analysis, checked: Scope) -> None:
        self._pipeline, self._analysis, self._checked = pipeline, analysis, checked
        self._roots = sorted({file.root for file in checked.files} or {project_root(checked.cwd)})
        self._replaced: dict[str, bool] = {}
        self.is_checked_whole = all(map(checked.holds, self._roots))

    def owns(self, path: str) -> bool:
        """A link to a file or a folder may lead out of the project."""
        return any(is_within(os.path.realpath(path), os.path.realpath(root)) for root in self._roots)

    @cached_property
    def scope(self) -> Scope:
        if self.is_checked_whole:
            return self._checked
        return find_scope(self._roots, self._checked.command, (), self._pipeline.settings, self._pipeline.workspace)

    @cached_property
    def _whole(self) -> Analysis:
        return self._analysis if self.is_checked_whole else analyse(self.scope, self._pipeline)

    @cached_property
    def runs(self) -> list[CheckedRun]:
        checked = {run.token for run in self._analysis.all_runs}
        return [*self._analysis.all_runs, *(run for run in self._whole.all_runs if run.token not in checked)]

    @property
    def failure(self) -> str | None:
        """Why some run could not be analysed."""
        errors = (*self._analysis.errors, *self._whole.errors, *(e for run in self.runs for e in run.verdict.errors))
        return next((message for code, message in errors if not code), None)

    def replaces(self, name: str) -> bool:
        """Whether some file may put another function in place of a module's own of this name."""
        if name not in self._replaced:
            code = (file for file in self.scope.files if file.kind in ("python", "notebook"))
            self._replaced[name] = any(may_replace(name, f.path, self._pipeline.workspace, f.root) for f in code)
        return self._replaced[name]
