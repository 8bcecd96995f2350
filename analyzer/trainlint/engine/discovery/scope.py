"""What one check covers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from trainlint.model import Problem
from trainlint.settings import Settings
from trainlint.sources.discovery import discover, project_root
from trainlint.sources.workspace import Workspace


@dataclass(frozen=True)
class File:
    path: str
    kind: str
    """"python", "notebook", "shell", "makefile" or "config"."""
    root: str
    named: bool = False
    """The user gave this very path."""


@dataclass(frozen=True)
class Scope:
    paths: tuple[str, ...]
    named_files: frozenset[str]
    files: tuple[File, ...]
    problems: tuple[Problem, ...]
    cwd: str
    root: str
    command: tuple[str, ...] = ()
    affected: frozenset[str] | None = None
    """If given, only these files and the runs that read them are reported on."""

    def holds(self, path: str) -> bool:
        return any(is_within(path, top) for top in self.paths)


def find_scope(
    paths: Sequence[str],
    command: Sequence[str],
    affected: Sequence[str] | None,
    settings: Settings,
    workspace: Workspace,
) -> Scope:
    cwd = os.getcwd()
    tops = tuple(dict.fromkeys(map(os.path.abspath, paths or ([] if command else [cwd]))))
    named = frozenset(filter(workspace.is_file, tops))
    if named and affected is None and not command and (project := _project_of_attachments(tops, cwd, workspace)):
        tops, affected = (project,), tops
    by_root: dict[str, list[str]] = {}
    for top in tops:
        by_root.setdefault(project_root(top), []).append(top)
    files: dict[str, File] = {}
    problems: list[Problem] = []
    for root, group in by_root.items():
        within = [*group, *(path for path in named if is_within(path, root))]
        found = discover(within, workspace, settings.exclude, root, settings.root)
        kinds = {"python": found.python, "notebook": found.notebooks, "shell": found.shell}
        for kind, listed in {**kinds, "makefile": found.makefiles, "config": found.configs}.items():
            files.update({path: File(path, kind, root, path in named) for path in listed})
        problems += found.problems
    changed = None if affected is None else frozenset(map(os.path.abspath, affected))
    root = settings.root or next(iter(by_root), None) or project_root(cwd)
    ordered = tuple(files[path] for path in sorted(files))
    return Scope(tops, named, ordered, tuple(problems), cwd, root, tuple(command), changed)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def _project_of_attachments(paths: Sequence[str], cwd: str, workspace: Workspace) -> str | None:
    """DeepSpeed and accelerate configs mean little alone, so naming only those checks the runs that use them."""
    root = project_root(cwd)
    if not all(is_within(path, root) and path.endswith((".json", ".yaml", ".yml")) for path in paths):
        return None
    from trainlint.sources.documents import read_document
    from trainlint.stacks.core.recognise import is_accelerate_config, is_deepspeed_config, trainer_framework

    configs = (read_document(workspace, path).root for path in paths)
    attachments = (
        c and not trainer_framework(c) and (is_deepspeed_config(c) or is_accelerate_config(c)) for c in configs
    )
    return root if all(attachments) else None
