"""Looks for signs that a missing file is made, copied or downloaded before it is needed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from trainlint.sources.ignores import folders_up
from trainlint.sources.workspace import Unreadable, Workspace

MAX_HELPERS = 10

_MAKES = r"\b(?:wget|curl|gdown|clone|download|unzip|tar|rsync|scp|ln|shutil|system|subprocess|symlink|rename|retrieve)"
_HELPER = re.compile(r"[\w./-]+\.py\b")


def may_be_made(workspace: Workspace, path: str, root: str, cwd: str, script: str | None, code: Iterable[str]) -> bool:
    """`script` is the launch script, and `code` the Python files that the run itself reads."""
    absent = [
        os.path.basename(at) for at in (path, *folders_up(os.path.dirname(path), root)) if not workspace.exists(at)
    ]
    names = "|".join(map(re.escape, absent))
    made = re.compile(rf"^[^#\n]*{_MAKES}[^\n]*(?<![\w-])(?:{names})(?![\w-])", re.MULTILINE)
    launch, own = _text(workspace, script) if script else "", list(code)
    if any(made.search(text) for text in (launch, *(_text(workspace, file) for file in own))):
        return True
    helpers = {os.path.normpath(os.path.join(cwd, name)) for name in _HELPER.findall(launch)} - set(own)
    sources = (_text(workspace, helper) for helper in sorted(helpers)[:MAX_HELPERS])
    return any(absent[0] in text and re.search(r"dump\(|write", text) for text in sources)


def _text(workspace: Workspace, path: str) -> str:
    with suppress(Unreadable):
        return workspace.read_bytes(path).decode(errors="replace")
    return ""
