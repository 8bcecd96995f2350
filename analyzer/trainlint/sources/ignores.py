"""Which paths the user wants left out. Git is never run, so nothing in its config can be either."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from typing import TYPE_CHECKING, Any

from trainlint.sources.text import decode
from trainlint.sources.workspace import Unreadable, Workspace

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_IGNORE_FILE_BYTES = 256 * 1024
MAX_WILDCARDS = 8
"""Matching slows with each wildcard in a pattern, so a pattern with more is passed over."""


@dataclass(frozen=True)
class Ignores:
    globs: tuple[str, ...] = ()
    """Each matches a name, or an absolute path."""
    specs: tuple[tuple[str, GitIgnoreSpec], ...] = ()
    """Ignore files with their folders, innermost first."""

    @staticmethod
    def excluding(patterns: Sequence[str], root: str) -> Ignores:
        names = [pattern.rstrip("/") for pattern in patterns]
        names += [name.replace("**/", "") for name in names if "**/" in name]
        return Ignores((*names, *(os.path.normpath(os.path.join(root, name)) for name in names)))

    def with_file(self, workspace: Workspace, folder: str, name: str = ".gitignore") -> Ignores:
        try:
            spec = workspace.parsed(os.path.join(folder, name), _parse_ignore_file, MAX_IGNORE_FILE_BYTES)
        except Unreadable:
            return self
        return replace(self, specs=((os.path.join(folder, ""), spec), *self.specs)) if spec else self

    def inherited_by(self, workspace: Workspace, start: str, root: str) -> Ignores:
        """Adds the ignore files above `start`, except any that ignores `start`: the user asked for that folder."""
        ignores = self.with_file(workspace, root, os.path.join(".git", "info", "exclude"))
        for folder in reversed(folders_up(start, root)[1:]):
            ignores = ignores.with_file(workspace, folder)
        kept = (entry for entry in ignores.specs if not Ignores(specs=(entry,)).covers(start, is_folder=True))
        return replace(self, specs=tuple(kept))

    def covers(self, path: str, is_folder: bool = False) -> bool:
        if any(fnmatch(path if os.path.isabs(glob) else os.path.basename(path), glob) for glob in self.globs):
            return True
        for folder, spec in self.specs:
            if path.startswith(folder):
                verdict = spec.check_file(path[len(folder) :] + ("/" if is_folder else "")).include
                if verdict is not None:
                    return verdict
        return False


def folders_up(start: str, root: str) -> list[str]:
    """From `start` up to `root`, or only `start` if it lies outside."""
    folders = [start]
    while folders[-1] != root and folders[-1].startswith(os.path.join(root, "")):
        folders.append(os.path.dirname(folders[-1]))
    return folders


def _parse_ignore_file(path: str, content: bytes) -> GitIgnoreSpec | None:
    lines = [line for line in decode(path, content).content.splitlines() if line.strip() and line[0] != "#"]
    if not lines:
        return None
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []  # Their class differs between releases of pathspec.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `re` warns of a pattern such as `[[a]`.
        for line in lines:
            try:
                patterns += GitIgnoreSpec.from_lines([line] if line.count("*") <= MAX_WILDCARDS else []).patterns
            except (ValueError, re.error):
                continue  # Git, too, passes over a malformed pattern.
    return GitIgnoreSpec(patterns)
