"""All that the server knows: the open files, the projects, and their last results. It is not thread-safe."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from lsprotocol import types
from pygls.workspace import PositionCodec

from trainlint.engine.discovery.scope import is_within
from trainlint.engine.reporting.report import finding_key
from trainlint.lsp.actions import Actions
from trainlint.lsp.buffers import Buffer, Buffers
from trainlint.lsp.diagnostics import cited_lines, diagnostic, marked_lines, notice
from trainlint.lsp.hover import Hover
from trainlint.lsp.options import Options
from trainlint.lsp.places import Places
from trainlint.lsp.project import Checked, Project
from trainlint.model import Finding, Span
from trainlint.output.summary import how_far
from trainlint.registry import load_errors
from trainlint.script.interruption import Interrupted, interrupted_once
from trainlint.sources.discovery import kind_of
from trainlint.sources.ignores import matches
from trainlint.sources.workspace import Workspace

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    """The editor's state at one moment."""

    buffers: Mapping[str, Buffer] = field(default_factory=dict)
    folders: tuple[str, ...] = ()
    options: Options = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    diagnostics: Mapping[str, types.PublishDiagnosticsParams]
    """By path: every open file, and every other that has any."""
    complaints: tuple[str, ...]
    """Faults that have no place in a file."""
    read: tuple[set[str], ...] = field(default=(), compare=False)
    """The files that each project's check read."""


class Linter:
    def __init__(self, codec: PositionCodec, versioned_edits: bool) -> None:
        self._workspace = Workspace(is_edited_live=True)
        self._buffers = Buffers(self._workspace)
        self._places = Places(self._buffers, codec)
        self._actions = Actions(self._buffers, self._places, versioned_edits)
        self._projects: dict[str, Project] = {}

    def check(self, snapshot: Snapshot, rescan: bool, is_stale: Callable[[], bool] | None = None) -> Outcome | None:
        return self.unless_stale(lambda linter: linter._check(snapshot, rescan), is_stale)

    def unless_stale(self, work: Callable[[Linter], T], is_stale: Callable[[], bool] | None) -> T | None:
        """`is_stale` is asked all through the work. Once it is true the work is given up, with None."""
        try:
            with interrupted_once(is_stale):
                return work(self)
        except Interrupted:
            return None

    def actions(self, path: str, selection: types.Range) -> list[types.CodeAction]:
        """For the findings that cite one of the selected lines."""
        return [
            action
            for finding, checked in self._findings_at(path, selection.start.line + 1, selection.end.line + 1)
            for action in self._actions.for_finding(
                finding, checked.advisor.remedies(finding), checked.scope.root, path
            )
        ]

    def hover(self, path: str, position: types.Position) -> str:
        """Markdown; empty where there is nothing to say."""
        cursor = self._places.cursor(path, position)
        sections: list[str] = []
        for checked in self._results():
            runs = [found.run for found in checked.analysis.runs if found.counts and path in found.files]
            sections += Hover(cursor, checked.scope.root, self._places).settings(runs)
        for finding, checked in self._findings_at(path, cursor.line, cursor.line):
            hover = Hover(cursor, checked.scope.root, self._places)
            sections += hover.advice(finding, checked.advisor.remedies(finding))
        return "\n\n---\n\n".join(dict.fromkeys(sections))

    def _check(self, snapshot: Snapshot, rescan: bool) -> Outcome:
        self._buffers.update(snapshot.buffers)
        for project in self._projects.values() if rescan else ():
            project.forget_disk()
        # An editor that is started outside any project offers its working directory, which may hold everything.
        folders = [top for top in snapshot.folders if top not in (os.path.dirname(top), os.path.expanduser("~"))]
        projects = {top: self._checked(top, snapshot) for top in folders}
        lone = [path for path in self._workspace.overlay if _stands_alone(path, projects)]
        self._projects = projects | {path: self._checked(path, snapshot) for path in lone}
        return self._outcome(snapshot)

    def _outcome(self, snapshot: Snapshot) -> Outcome:
        by_path: dict[str, list[types.Diagnostic]] = {path: [] for path in snapshot.buffers}
        for path, one in self._diagnostics():
            by_path.setdefault(path, []).append(one)
        diagnostics = {
            path: types.PublishDiagnosticsParams(self._places.uri(path), found, self._places.version(path))
            for path, found in by_path.items()
        }
        return Outcome(
            diagnostics, tuple(self._complaints()), tuple(checked.analysis.read for checked in self._results())
        )

    def _checked(self, top: str, snapshot: Snapshot) -> Project:
        # Kept at once, so that its first check is not lost if that of a later project is cut short.
        project = self._projects.setdefault(top, Project(top, self._workspace))
        project.check(snapshot.options)
        return project

    def _results(self) -> list[Checked]:
        return [project.checked for project in self._projects.values() if project.checked]

    def _findings(self) -> list[tuple[Finding, Checked]]:
        """Each once, though folders may overlap."""
        found = {finding_key(f): (f, checked) for checked in self._results() for f in checked.report.findings}
        return list(found.values())

    def _findings_at(self, path: str, first: int, last: int) -> Iterator[tuple[Finding, Checked]]:
        for finding, checked in self._findings():
            spans = (self._places.shown(span) for span, _ in cited_lines(finding) if span.path == path)
            if any(span.line <= last and first <= span.end_line for span in spans):
                yield finding, checked

    def _diagnostics(self) -> Iterator[tuple[str, types.Diagnostic]]:
        for finding, marked in marked_lines((finding for finding, _ in self._findings()), self._buffers.open):
            yield marked.path, diagnostic(finding, marked, self._places)
        # With no mark at all, a run that was not followed would look clean.
        for run in (run for checked in self._results() for run in checked.analysis.runs if run.is_listed):
            has_error = any(finding.severity == "error" for finding in run.verdict.findings)
            if run.entry.path in self._buffers.open and not (run.reach.followed or has_error):
                entry, message = self._places.shown(run.entry), f"this run was {how_far(run.reach)}"
                start = replace(entry, end_line=entry.line, end_column=entry.column)
                yield entry.path, notice(start, message, types.DiagnosticSeverity.Information, self._places)
        for path, held in self._buffers.held.items():
            if any(_matters(path, checked) for checked in self._results()):
                message = f"{held.problem.reason}; the findings are from when this file last parsed"
                yield path, notice(held.problem.span, message, types.DiagnosticSeverity.Warning, self._places)
        faults = {project.fault.span: project.fault.reason for project in self._projects.values() if project.fault}
        for span, reason in faults.items():
            if span and self._workspace.is_file(span.path):
                yield span.path, notice(span, reason, types.DiagnosticSeverity.Error, self._places)

    def _complaints(self) -> Iterator[str]:
        for project in self._projects.values():
            fault = project.fault
            path = fault.span.path if fault and fault.span else ""
            # A diagnostic is enough where the user is looking at the file, or where earlier settings still work.
            if fault and not (path in self._buffers.open or (project.checked and os.path.isfile(path))):
                yield str(fault)
        internal = (error for checked in self._results() for error in checked.report.internal_errors)
        yield from (f"internal error: {error}" for error in (*load_errors(), *internal))


def _stands_alone(path: str, projects: Mapping[str, Project]) -> bool:
    """An open file is checked by itself if no folder's check read it, unless it is excluded or an installed one."""
    if kind_of(path) is None or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep)):
        return False
    for project in projects.values():
        checked = project.checked
        if checked and path in checked.analysis.read:
            return False
        if is_within(path, project.top) and (
            checked is None or matches(path, checked.scope.exclude, checked.pipeline.settings.root or project.top)
        ):
            return False
    return True


def _matters(path: str, checked: Checked) -> bool:
    """Other files' syntax errors are left to the editor's other servers."""
    in_run = any(path in run.files for run in checked.analysis.runs if run.counts)
    return in_run or any((finding.span or Span("")).path == path for finding in checked.report.findings)
