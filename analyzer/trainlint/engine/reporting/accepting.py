"""Writes today's findings into a baseline, and keeps the entries that the check did not cover."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from trainlint.editing import write_files
from trainlint.engine.analysis import analyse
from trainlint.engine.discovery.scope import Scope, find_scope
from trainlint.engine.pipeline import Pipeline
from trainlint.engine.reporting.baseline import VERSION, Accepted, read_baseline
from trainlint.engine.reporting.report import Report
from trainlint.engine.reporting.reporter import Reporter
from trainlint.model import Span
from trainlint.registry import SEVERITY_ORDER, load_errors
from trainlint.settings import UsageError, load_settings
from trainlint.sources.discovery import project_root
from trainlint.sources.ignores import matches, spelt_above
from trainlint.sources.workspace import Workspace


def write_baseline(path: str, scope: Scope, pipeline: Pipeline) -> tuple[Report, int]:
    """What was accepted, and how many other entries were kept. Nothing is written if the check is incomplete."""
    settings, workspace, home = pipeline.settings, pipeline.workspace, spelt_above(project_root(path), scope.root)
    old = _read_to_overwrite(path, workspace)
    reporter = Reporter(pipeline, scope.root)
    analysis = analyse(scope, pipeline)
    report = reporter.report(analysis).with_errors(load_errors())
    if report.exit_status() == 2:
        return report, 0
    part = whole = reporter.baseline_entries(analysis, home)
    # A finding in the part that was checked may come from a launch outside it.
    wide = replace(settings, exclude=load_settings(config=settings.source).exclude if settings.source else ())
    if old and not (scope.holds(scope.root) and scope.affected is None and wide == settings):
        whole = reporter.baseline_entries(analyse(find_scope([scope.root], (), None, wide, workspace), pipeline), home)

    def was_checked(entry: Accepted) -> bool:
        file = os.path.normpath(os.path.join(home, entry.path))
        in_scope = scope.holds(file) and scope.reports_on([file]) and not matches(file, scope.exclude, scope.root)
        # Where only the working directory marks the project, another one gives other fingerprints.
        is_comparable = bool(settings.root) or home == scope.root
        was_read = file in analysis.read or not workspace.exists(file)
        return in_scope and is_comparable and was_read and reporter.looks_for(entry.code)

    entries = _renewed(old, part, whole, was_checked)
    _write(path, entries)
    return report, len(entries) - len(part)


def _renewed(
    old: Mapping[str, Accepted],
    part: Mapping[str, Accepted],
    whole: Mapping[str, Accepted],
    was_checked: Callable[[Accepted], bool],
) -> list[Accepted]:
    """`old` with the findings of `part` accepted. An entry goes if it was checked and `whole` lacks it."""
    entries = {key: entry for key, entry in old.items() if key in whole or not was_checked(entry)}
    for key, fresh in part.items():
        before, now = entries.get(key, fresh), whole.get(key, fresh)
        # The part's own launches, and those others that were accepted and still have the error.
        was_error = before.severity == "error"
        kept = {
            known for known in now.launches or () if was_error and (before.launches is None or known in before.launches)
        }
        standing = min(before.severity, now.severity, key=SEVERITY_ORDER.__getitem__)
        severity = max(fresh.severity, standing, key=SEVERITY_ORDER.__getitem__)
        launches = tuple(sorted(kept.union(fresh.launches or ()))) if severity == "error" else None
        entries[key] = replace(fresh, severity=severity, launches=launches)
    return list(entries.values())


def _write(path: str, entries: Collection[Accepted]) -> None:
    findings = [
        {"path": entry.path, "code": entry.code, "severity": entry.severity, "fingerprint": entry.fingerprint}
        | ({} if entry.launches is None else {"launches": [launch._asdict() for launch in entry.launches]})
        for entry in sorted(entries, key=lambda entry: (entry.path, entry.code, entry.severity, entry.fingerprint))
    ]
    content = json.dumps({"version": VERSION, "findings": findings}, indent=2) + "\n"
    for problem in write_files({path: content.encode()}):
        raise UsageError(problem.reason, problem.span)


def _read_to_overwrite(path: str, workspace: Workspace) -> dict[str, Accepted]:
    """Raises UsageError for any other kind of file. A JSON report reads like a baseline, but has more keys."""
    if not os.path.exists(path) or (os.path.isfile(path) and not os.path.getsize(path)):
        return {}
    with suppress(UsageError):
        entries = read_baseline(path, workspace)
        if json.loads(workspace.read_bytes(path)).keys() == {"version", "findings"}:
            return entries
    raise UsageError("not a baseline, so it was not overwritten; if it is a damaged one, delete it first", Span(path))
