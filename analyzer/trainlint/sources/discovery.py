"""Finds the files to check, without wading through the data sets and checkpoints beside them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from trainlint.model import Problem, Span
from trainlint.sources.config_limits import MAX_CONFIG_BYTES
from trainlint.sources.ignores import Glob, Ignores, folders_up
from trainlint.sources.workspace import Workspace

SAMPLED_ENTRIES = 2_000
"""A folder with more entries, and no code among these, is taken for a data set."""
MAX_FOLDER_ENTRIES = 200_000
MAX_LOOKALIKES = 200
"""In one folder, more JSON or extensionless files than this are data, unless named like a config."""
MAX_BARREN_FOLDERS = 30
"""Once this many subfolders, with `SAMPLED_ENTRIES` between them, have held no code, their siblings are data too."""
MAX_FOLDER_DEPTH = 64

_KINDS = {
    ".py": "python",
    ".ipynb": "notebook",
    ".mk": "makefile",
    **dict.fromkeys((".json", ".hjson", ".yaml", ".yml"), "config"),
    **dict.fromkeys((".sh", ".bash", ".slurm", ".sbatch", ".sub", ".job", ".slrm", ".sl", ".pbs", ".lsf"), "shell"),
}
_MAKEFILES = ("Makefile", "makefile", "GNUmakefile")
_SHELL_SHEBANG = re.compile(rb"(?:\xef\xbb\xbf)?#![^\n]*?[/ ](?:ba|da|k|z)?sh\b|#SBATCH\b")
_CONFIG_NAME = re.compile(r"deepspeed|zero|config|ds[-_.](?<![a-z]...)")
_SKIPPED_FOLDER = re.compile(
    r"\.(?:git|hg|svn|venv|tox|nox|eggs|pixi|conda|direnv|cache|hypothesis|ipynb_checkpoints|\w+_cache)"
    r"|node_modules|(?:site|dist)-packages|__pycache__|__pypackages__|__MACOSX|.*\.(?:egg|dist)-info"
    r"|checkpoint-\d+|(?:offline-)?run-\d{8}_\d{6}-\w+"  # Trainer and wandb save copies of code and configs.
)
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_ROOT_MARKS = (".git", ".hg", "trainlint.toml")
_PACKAGE_MARKS = ("pyproject.toml", "setup.py", "requirements.txt")


@dataclass
class Discovered:
    python: list[str] = field(default_factory=list)
    notebooks: list[str] = field(default_factory=list)
    shell: list[str] = field(default_factory=list)
    makefiles: list[str] = field(default_factory=list)
    configs: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def discover(
    paths: Sequence[str], workspace: Workspace, exclude: Sequence[str], root: str, exclude_root: str | None = None
) -> Discovered:
    """A named file or folder counts even if it is ignored or excluded. Links to folders below it are not followed."""
    walk = _Walk(workspace)
    excluded = Ignores(tuple(Glob(pattern, exclude_root or root) for pattern in exclude))
    for path in dict.fromkeys(map(os.path.abspath, paths)):
        if workspace.is_dir(path):
            walk.folder(path, excluded.inherited_by(workspace, path, root), depth=0)
        elif not workspace.is_file(path):
            reason = "not a regular file" if workspace.exists(path) else "no such file or directory"
            walk.problems.append(Problem(Span(path), reason))
        elif kind := _kind(path, workspace):
            walk.found.append((path, kind))
    by_kind = (
        sorted({path for path, kind in walk.found if kind == wanted})
        for wanted in ("python", "notebook", "shell", "makefile", "config")
    )
    python, notebooks, shell, makefiles, configs = by_kind
    return Discovered(python, notebooks, shell, makefiles, configs, list(dict.fromkeys(walk.problems)))


def kind_of(path: str) -> str | None:
    """One of "python", "notebook", "shell", "makefile" and "config", by the file's name or else its first line."""
    return _kind(path, Workspace())


def project_root(path: str) -> str:
    """The repository that holds `path`; else the nearest package or the working directory, whichever is higher."""
    path = os.path.abspath(path)
    start = path if os.path.isdir(path) else os.path.dirname(path)
    ancestors = folders_up(start, os.path.splitdrive(start)[0] + os.sep)
    folders = [folder for folder in ancestors if folder == start or not _is_common_ground(folder)]

    def nearest(marks: Sequence[str]) -> str | None:
        return next((at for at in folders if any(os.path.exists(os.path.join(at, mark)) for mark in marks)), None)

    working = os.getcwd() if os.getcwd() in folders else start
    return nearest(_ROOT_MARKS) or min(nearest(_PACKAGE_MARKS) or start, working, key=len)


def _is_common_ground(folder: str) -> bool:
    """Folders that many projects share, where a stray requirements.txt or a dotfiles repository means nothing."""
    return folder in (os.path.dirname(folder), os.path.expanduser("~"), "/tmp", os.environ.get("TMPDIR"))


def _kind_by_name(name: str) -> str | None:
    if name.startswith("._"):
        return None  # macOS keeps a file's metadata in such a twin.
    return "makefile" if name in _MAKEFILES else _KINDS.get(name[name.rfind(".") :].lower())


def _kind(path: str, workspace: Workspace) -> str | None:
    if kind := _kind_by_name(os.path.basename(path)):
        return kind
    head = workspace.overlay.get(path, b"")
    if path not in workspace.overlay and os.path.isfile(path):
        try:
            with open(path, "rb") as file:
                head = file.read(128)
        except OSError:
            return None
    return "shell" if _SHELL_SHEBANG.match(head) else None


def _is_code(name: str) -> bool:
    """Data sets come as JSON too, so only the other kinds show that a folder is part of the project."""
    return not name.lower().endswith(".json") and _kind_by_name(name) is not None


def _candidates(names: Sequence[str]) -> Iterator[str]:
    """The files besides code that may be configs or scripts."""
    json_files = [name for name in names if name.lower().endswith(".json")]
    if len(json_files) > MAX_LOOKALIKES:
        json_files = list(filter(_CONFIG_NAME.search, json_files))
    for lookalikes in (json_files, [name for name in names if "." not in name]):
        if len(lookalikes) <= MAX_LOOKALIKES:
            yield from lookalikes


class _Walk:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.found: list[tuple[str, str]] = []
        self.problems: list[Problem] = []
        self.entries_seen = 0

    def folder(self, path: str, ignores: Ignores, depth: int) -> bool:
        """Whether there is code in it or below it."""
        files, folders = self._list(path, named=depth == 0)
        if depth and any(mark in files or mark in folders for mark in _ENVIRONMENT_MARKS):
            return False
        if ".gitignore" in files:
            ignores = ignores.with_file(self.workspace, path)
        code = list(filter(_is_code, files))
        for name in (*code, *_candidates(files)):
            self._file(os.path.join(path, name), ignores)
        has_code = bool(code)
        found_before, seen_before = len(self.found), self.entries_seen
        for visited, name in enumerate(sorted(folders)):
            barren = visited >= MAX_BARREN_FOLDERS and self.entries_seen - seen_before > SAMPLED_ENTRIES
            if barren and depth and not has_code:
                del self.found[found_before:]
                break
            child = os.path.join(path, name)
            if _SKIPPED_FOLDER.fullmatch(name) or ignores.covers(child, is_folder=True):
                continue
            if depth < MAX_FOLDER_DEPTH:
                has_code |= self.folder(child, ignores, depth + 1)
            else:
                self._report(child, f"nested deeper than the limit of {MAX_FOLDER_DEPTH} folders")
        return has_code

    def _list(self, path: str, named: bool) -> tuple[list[str], list[str]]:
        try:
            with os.scandir(path) as listing:
                entries = list(islice(listing, SAMPLED_ENTRIES + 1))
                self.entries_seen += len(entries)
                if len(entries) > SAMPLED_ENTRIES and not named and not any(_is_code(entry.name) for entry in entries):
                    return [], []
                entries += islice(listing, MAX_FOLDER_ENTRIES - len(entries))
                if next(listing, None):
                    self._report(path, f"only the first {MAX_FOLDER_ENTRIES:,} entries of this folder were looked at")
                folders = {entry.name for entry in entries if entry.is_dir(follow_symlinks=False)}
        except OSError as error:
            self._report(path, (error.strerror or "cannot be listed").lower())
            return [], []
        unsaved = {os.path.basename(name) for name in self.workspace.overlay if os.path.dirname(name) == path}
        return list({entry.name for entry in entries} - folders | unsaved), list(folders)

    def _file(self, path: str, ignores: Ignores) -> None:
        if ignores.covers(path) or not (kind := _kind(path, self.workspace)):
            return
        if path in self.workspace.overlay or _is_readable_as(kind, path):
            self.found.append((path, kind))

    def _report(self, path: str, reason: str) -> None:
        self.problems.append(Problem(Span(path), reason))


def _is_readable_as(kind: str, path: str) -> bool:
    """Leaves out FIFOs, broken links, and JSON too large to be a config."""
    try:
        return os.path.isfile(path) and (kind != "config" or os.path.getsize(path) <= MAX_CONFIG_BYTES)
    except OSError:
        return False
