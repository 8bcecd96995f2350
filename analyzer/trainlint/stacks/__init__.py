"""What each training library does to a run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trainlint.launch import Found
from trainlint.model import Plan, Run, SourceFile
from trainlint.sites import scan_file
from trainlint.sources.workspace import Workspace


def evaluate_run(plan: Plan, workspace: Workspace) -> Run:
    # Imported here so that a check with no runs never loads the evaluator.
    from trainlint.stacks.run.assemble import assemble
    from trainlint.stacks.run.start import start

    return assemble(start(plan, workspace))


def launches_in_python(plan: Plan, workspace: Workspace) -> Found:
    from trainlint.stacks.run.subprocesses import launches_started

    return launches_started(plan, workspace)


def examine_file(
    path: str,
    workspace: Workspace,
    root: str,
    remember: Callable[[str, Callable[[], Any]], Any] = lambda _, step: step(),
) -> SourceFile:
    """A file's sites, with what guards each flash-attn call. `remember` may keep the result of a named step."""
    file = scan_file(path, workspace, root)
    if not file.flash_calls:
        return file
    from trainlint.stacks.run.flash_guards import with_guards

    return with_guards(file, workspace, root, remember)
