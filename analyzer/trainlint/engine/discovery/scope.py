"""What one check covers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from trainlint.model import Problem
from trainlint.settings import Settings
from trainlint.sources.discovery import discover, project_root
from trainlint.sources.ignores import folders_up, spelt_above
from trainlint.sources.workspace import Workspace


@dataclass(frozen=True)
class File:
    path: str
    kind: str
    """"python", "notebook", "shell", "makefile", "dockerfile", "markdown" or "config"."""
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
    exclude: tuple[str, ...]
    command: tuple[str, ...] = ()
    affected: frozenset[str] | None = None
    """Real paths. If given, only these files and the runs that read them are reported on."""
    with_examples: bool = False
    """Also evaluate the commands that documents give only as examples."""

    def holds(self, path: str) -> bool:
        return any(is_within(path, top) for top in self.paths)

    def reports_on(self, paths: Iterable[str]) -> bool:
        """Whether any is an affected file, or in an affected folder, by whatever link either was named."""
        return self.affected is None or any(map(self._is_affected, paths))

    @cached_property
    def _is_affected(self) -> Callable[[str], bool]:
        affected = self.affected or frozenset()
        return cache(lambda path: not affected.isdisjoint(folders_up(os.path.realpath(path))))


def find_scope(
    paths: Sequence[str],
    command: Sequence[str],
    affected: Sequence[str] | None,
    settings: Settings,
    workspace: Workspace,
) -> Scope:
    cwd = os.getcwd()
    tops = tuple(dict.fromkeys(map(os.path.abspath, paths or ([] if command else [cwd]))))
    if affected is not None and not paths and not command:
        tops = _projects_of(affected, cwd, settings)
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
        kinds, passed_over = discover(within, workspace, settings.exclude, root, settings.root)
        files.update({path: File(path, kind, root, path in named) for path, kind in kinds.items()})
        problems += passed_over
    changed = None if affected is None else frozenset(map(os.path.realpath, affected))
    root = settings.root or next(iter(by_root), None) or project_root(cwd)
    ordered = tuple(files[path] for path in sorted(files))
    return Scope(tops, named, ordered, tuple(problems), cwd, root, settings.exclude, tuple(command), changed)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def _projects_of(changed: Sequence[str], cwd: str, settings: Settings) -> tuple[str, ...]:
    """The project around the working directory, and that of each changed file outside it."""
    home = project_root(cwd)
    if settings.root and is_within(home, settings.root):
        home = settings.root
    folders = {os.path.realpath(os.path.dirname(os.path.abspath(path))) for path in changed}
    outside = (folder for folder in folders if not is_within(folder, home) and os.path.isdir(folder))
    return home, *sorted(set(map(project_root, outside)) - {home})


def _project_of_attachments(paths: Sequence[str], cwd: str, workspace: Workspace) -> str | None:
    """DeepSpeed and accelerate configs mean little alone, so naming only those checks the runs that use them."""
    root = spelt_above(project_root(cwd), paths[0])
    if not all(is_within(path, root) and path.endswith((".json", ".yaml", ".yml")) for path in paths):
        return None
    from trainlint.sources.documents import read_document
    from trainlint.stacks.core.recognise import is_accelerate_config, is_deepspeed_config, trainer_framework

    configs = (read_document(workspace, path).root for path in paths)
    attachments = (
        c and not trainer_framework(c) and (is_deepspeed_config(c) or is_accelerate_config(c)) for c in configs
    )
    return root if all(attachments) else None
