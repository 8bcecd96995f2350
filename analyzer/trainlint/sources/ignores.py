"""Which paths the user wants left out. Git is never run, so nothing in its config can be either."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from trainlint.model import Cause
from trainlint.sources.text import decode
from trainlint.sources.workspace import Unreadable, Workspace

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_IGNORE_FILE_BYTES = 256 * 1024
MAX_WILDCARDS = 8
"""Matching slows with each wildcard in a pattern, so a pattern with more is passed over."""


@dataclass(frozen=True)
class Glob:
    """A pattern from the settings. It matches a name at any depth or, if it has a folder in it, a path from `root`."""

    pattern: str
    root: str

    def covers(self, path: str) -> bool:
        pattern = self.pattern.rstrip("/")
        if "/" not in pattern:
            return _spec(pattern).match_file(os.path.basename(path))
        # The root is kept out of the pattern, since its own name may hold wildcards.
        whole = os.path.normpath(os.path.join(self.root, pattern))
        folder = os.path.join(os.path.commonpath([self.root, whole]), "")
        return path.startswith(folder) and _spec(whole[len(folder) :] or "**").match_file(path[len(folder) :])


@dataclass(frozen=True)
class Ignores:
    globs: tuple[Glob, ...] = ()
    specs: tuple[tuple[str, GitIgnoreSpec], ...] = ()
    """Ignore files with their folders, innermost first."""
    unapplied: tuple[str, ...] = ()
    """Ignore files that are past a limit, in whole or in part."""

    def with_file(self, workspace: Workspace, folder: str, name: str = ".gitignore") -> Ignores:
        path = os.path.join(folder, name)
        try:
            spec, is_whole = workspace.parsed(path, _parse_ignore_file, MAX_IGNORE_FILE_BYTES)
        except Unreadable as error:
            spec, is_whole = None, error.problem.cause is not Cause.LIMIT
        specs = ((os.path.join(folder, ""), spec), *self.specs) if spec else self.specs
        return Ignores(self.globs, specs, self.unapplied if is_whole else (*self.unapplied, path))

    def inherited_by(self, workspace: Workspace, start: str, root: str) -> Ignores:
        """Adds the ignore files above `start`, and drops whatever ignores `start`, which the user asked for."""
        ignores = self.with_file(workspace, root, os.path.join(".git", "info", "exclude"))
        for folder in reversed(folders_up(start, root)[1:]):
            ignores = ignores.with_file(workspace, folder)
        kept = (entry for entry in ignores.specs if not Ignores(specs=(entry,)).covers(start, is_folder=True))
        globs = (glob for glob in self.globs if not glob.covers(start) or "/" not in glob.pattern.rstrip("/"))
        return Ignores(tuple(globs), tuple(kept), ignores.unapplied)

    def covers(self, path: str, is_folder: bool = False) -> bool:
        if any(glob.covers(path) for glob in self.globs):
            return True
        for folder, spec in self.specs:
            if path.startswith(folder):
                verdict = spec.check_file(path[len(folder) :] + ("/" if is_folder else "")).include
                if verdict is not None:
                    return verdict
        return False


def matches(path: str, patterns: Sequence[str], root: str) -> bool:
    """Whether a pattern matches the file, or a folder between it and `root`."""
    places = [place for place in folders_up(path, root) if place != root]
    return any(Glob(pattern, root).covers(place) for pattern in patterns for place in places)


def folders_up(start: str, root: str | None = None) -> list[str]:
    """From `start` up to `root`, by default the top of its drive; only `start` if it lies outside."""
    root = root or os.path.splitdrive(start)[0] + os.sep
    folders = [start]
    while folders[-1] != root and folders[-1].startswith(os.path.join(root, "")):
        folders.append(os.path.dirname(folders[-1]))
    return folders


def spelt_above(folder: str, path: str) -> str:
    """The folder's name on the way up from `path`, since either may have been reached through a link."""
    real = os.path.realpath(folder)
    return next((above for above in folders_up(path) if os.path.realpath(above) == real), folder)


def _parse_ignore_file(path: str, content: bytes) -> tuple[GitIgnoreSpec | None, bool]:
    """Its patterns, and whether those are all."""
    lines = [line for line in decode(path, content).content.splitlines() if line.strip() and line[0] != "#"]
    kept = [line for line in lines if line.count("*") <= MAX_WILDCARDS]
    return _compile(kept) if kept else None, kept == lines


@lru_cache(1024)
def _spec(pattern: str) -> GitIgnoreSpec:
    return _compile(["/" + pattern.replace(os.sep, "/")] if pattern else [])


def _compile(lines: Iterable[str]) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []  # Their class differs between releases of pathspec.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `re` warns of a pattern such as `[[a]`.
        for line in lines:
            try:
                patterns += GitIgnoreSpec.from_lines([line]).patterns
            except (ValueError, re.error):
                continue  # Git, too, passes over a malformed pattern.
    return GitIgnoreSpec(patterns)
