"""Tells the files that will stop a run from those that only trainlint cannot read."""

from __future__ import annotations

from dataclasses import replace

from trainlint.model import Cause, Problem, Run
from trainlint.sources.python import read_module
from trainlint.sources.python.encoding import encoding_problem
from trainlint.sources.workspace import Unreadable, Workspace


def settle_unreadable(run: Run, workspace: Workspace) -> Run:
    """The run with only the real faults in `unreadable`. The others are unchecked."""
    script = run.launch.script if run.launch else None
    encodings = (encoding_problem(workspace, path, path == script) for path in run.code if path.endswith(".py"))
    faults, excused = list(filter(None, encodings)), []
    undecodable = {fault.span.path for fault in faults}
    for problem in run.unreadable:
        if problem.cause is Cause.LIMIT:
            excused.append(problem)
        elif problem.span.path in undecodable:
            continue
        elif _is_valid_python(problem.span.path, workspace):
            excused.append(Problem(problem.span, "this is valid Python, but it could not be followed", Cause.LIMIT))
        else:
            faults.append(problem)
    return replace(run, unreadable=tuple(faults), unchecked=tuple(dict.fromkeys((*run.unchecked, *excused))))


def _is_valid_python(path: str, workspace: Workspace) -> bool:
    try:
        return path.endswith(".py") and read_module(workspace, path).valid_on_host
    except Unreadable:
        return False
