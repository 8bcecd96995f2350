"""A project's own copy of a library, which may differ from every release."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from trainlint.script.process import Process
from trainlint.sources.pins import packages_of
from trainlint.sources.workspace import Unreadable, Workspace

MAX_DEPTH = 3
_HOLDS_ARGUMENTS = re.compile(r"hparams|args|argument|_config\.py$")


def own_copy(process: Process, library: str) -> str | None:
    """The folder of its package."""
    folders = (os.path.join(folder, package) for folder in process.search_path for package in packages_of(library))
    return next((folder for folder in folders if process.workspace.is_file(f"{folder}/__init__.py")), None)


def declares_argument(workspace: Workspace, copy: str, name: str) -> bool:
    """Whether a dataclass among the copy's arguments has a field of this name."""
    names = "|".join(map(re.escape, {name, name.removeprefix("no_")}))
    field = re.compile(rf"^[ \t]+(?:{names})[ \t]*:".encode(errors="replace"), re.MULTILINE)
    for path in _modules(workspace, copy, MAX_DEPTH):
        with suppress(Unreadable):
            if _HOLDS_ARGUMENTS.search(path, len(copy)) and field.search(workspace.read_bytes(path)):
                return True
    return False


def _modules(workspace: Workspace, folder: str, depth: int) -> Iterator[str]:
    for name in workspace.list_dir(folder):
        if name.endswith(".py"):
            yield os.path.join(folder, name)
        elif depth > 1 and name.isidentifier() and name not in ("models", "__pycache__"):
            yield from _modules(workspace, os.path.join(folder, name), depth - 1)
