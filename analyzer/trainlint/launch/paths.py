"""Tells a config path that is certainly wrong from one that merely cannot be checked."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher

from trainlint.model import Fact, MissingFile
from trainlint.sources.ignores import folders_up
from trainlint.sources.workspace import Workspace

MAX_FOLDERS_SEARCHED = 200
_MAX_NAMES_IN_FOLDER = 500
_LIKENESS = 0.6
_PLACEHOLDERS = ("path/to", "path_to", "your_", "your/", "your-", "xxx", "...", "<", "{", "$", "~", "*")


def missing_file(
    workspace: Workspace, path: str, named: Fact[str], role: str, root: str, cwd: str
) -> MissingFile | None:
    """None if the file is there, lies outside the project, or is a blank for the user to fill in."""
    meant = os.path.normpath(path.replace("\\", os.sep))  # `project\ds.json` is not a sibling of the project
    if workspace.exists(path) or not is_projects_own(meant, root):
        return None
    folder = next(at for at in folders_up(os.path.dirname(meant), root) if at == root or workspace.is_dir(at))
    if folder != root and not workspace.list_dir(folder):
        return None  # An empty folder is a submodule or a mount point.
    nearest = nearest_file(meant, files_near(workspace, [folder, root]))
    is_absolute = any(os.path.isabs(value) for value in named.values)
    return MissingFile(path, role, named, nearest if nearest is None or is_absolute else os.path.relpath(nearest, cwd))


def is_projects_own(path: str, root: str) -> bool:
    """False for a path outside the project, or a blank for the user to fill in."""
    spelling = os.path.relpath(path, root).lower()
    return not spelling.startswith(os.pardir) and not any(mark in spelling for mark in _PLACEHOLDERS)


def nearest_file(path: str, candidates: Iterable[str]) -> str | None:
    """The file with the most similar name; of equals, the first."""
    stem, suffix = os.path.splitext(os.path.basename(path))
    suffixes = (".yaml", ".yml") if suffix in (".yaml", ".yml") else (suffix,)
    best, best_score = None, _LIKENESS
    for candidate in candidates:
        other_stem, other_suffix = os.path.splitext(os.path.basename(candidate))
        if other_suffix in suffixes and (score := SequenceMatcher(None, stem, other_stem).ratio()) > best_score:
            best, best_score = candidate, score
        if best_score == 1:
            break
    return best


def files_near(workspace: Workspace, folders: list[str]) -> Iterator[str]:
    """The files in and below these folders, breadth first. The folders that it meets are added to the list."""
    seen = set(folders)
    for _, folder in zip(range(MAX_FOLDERS_SEARCHED), folders, strict=False):
        for name in workspace.list_dir(folder, _MAX_NAMES_IN_FOLDER):
            path = os.path.join(folder, name)
            if "." in name:
                yield path
            elif path not in seen and workspace.is_dir(path):
                seen.add(path)
                folders.append(path)
