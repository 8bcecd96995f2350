"""The kinds of file that carry commands. Each has a reader, which is imported when such a file is met."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from trainlint.launch import Found
from trainlint.shell.interpreter import Interpreter
from trainlint.sources.discovery import kind_of
from trainlint.sources.workspace import Workspace

_READERS = {
    "config": ("yaml_jobs", "jobs"),
    "dockerfile": ("dockerfile", "jobs"),
    "makefile": ("scripts", "makefile"),
    "markdown": ("markdown", "jobs"),
    "notebook": ("scripts", "notebook"),
}
"""By kind of file, the module and function that give its jobs. Any other file is a shell script."""


class Job(NamedTuple):
    """Commands that run in one shell."""

    follow: Callable[[Interpreter], None]
    is_elsewhere: bool = False
    """They run among more files than the project's, as in an image, so none is certainly missing."""
    folders: tuple[str, ...] = ()
    """Where they are more likely to be started than in the file's folder or one above it."""
    sift: Callable[[Found], Found] = lambda found: found


def jobs_in(path: str, workspace: Workspace, root: str) -> list[Job]:
    """Raises Unreadable."""
    module, function = _READERS.get(kind_of(path) or "", ("scripts", "script"))
    return list(getattr(import_module(f"{__name__}.{module}"), function)(path, workspace, root))
