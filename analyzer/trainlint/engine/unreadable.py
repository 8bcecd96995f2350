"""Tells the files that will stop a run from those that only trainlint cannot read."""

from __future__ import annotations

import re
from dataclasses import replace

from trainlint.model import Problem, Run
from trainlint.sources.python import read_module
from trainlint.sources.text import declared_encoding
from trainlint.sources.workspace import Unreadable, Workspace

_PAST_A_LIMIT = re.compile(r"\bthe limit (?:of|is) \d")
"""How every reader words its limits."""


def settle_unreadable(run: Run, workspace: Workspace) -> Run:
    """The run with only the real faults in `unreadable`. The others are unchecked."""
    faults, excused = list(_script_encoding(run, workspace)), []
    for problem in run.unreadable:
        if _PAST_A_LIMIT.search(problem.reason):
            excused.append(problem)
        elif _is_valid_python(problem.span.path, workspace):
            excused.append(Problem(problem.span, "this is valid Python, but it could not be followed"))
        else:
            faults.append(problem)
    return replace(run, unreadable=tuple(faults), unchecked=tuple(dict.fromkeys((*run.unchecked, *excused))))


def _is_valid_python(path: str, workspace: Workspace) -> bool:
    try:
        return path.endswith(".py") and read_module(workspace, path).valid_on_host
    except Unreadable:
        return False


def _script_encoding(run: Run, workspace: Workspace) -> list[Problem]:
    """Python refuses undeclared bytes anywhere in the script that it starts. In an import, a comment may hold them."""
    script = run.launch.script if run.launch else None
    if script is None or not script.endswith(".py") or script not in run.code:
        return []
    try:
        text = read_module(workspace, script).text
    except Unreadable:
        return []
    if text.encoding == "utf-8" or text.bom or declared_encoding(workspace.read_bytes(script)):
        return []
    return [Problem(text.first_non_ascii(), "the text is not UTF-8, and no `# coding:` line names its encoding")]
