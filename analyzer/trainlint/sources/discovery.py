"""Finds the files to check, without wading through the data sets and checkpoints beside them."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from heapq import nsmallest
from itertools import chain, islice

from trainlint.model import Cause, Problem, Span
from trainlint.sources.config_limits import MAX_CONFIG_BYTES
from trainlint.sources.ignores import Glob, Ignores, folders_up
from trainlint.sources.job_scripts import (
    HEAD_BYTES,
    SHELL_SUFFIXES,
    holds_launch,
    may_be_copy,
    may_be_script,
    starts_like_script,
)
from trainlint.sources.workspace import MAX_FILE_BYTES, Workspace

MAX_FOLDER_ENTRIES = 200_000
MAX_LOOKALIKES = 500
"""Of one folder's JSON files and files of no known kind, so many are opened."""
MAX_LOOKALIKES_IN_ALL = 5_000
"""After so many, a folder with no code has only `MAX_SERIES` opened."""
MAX_SERIES = 20
"""More files than this whose names differ only in a number are the first to be taken for data."""
BARREN_LIMITS = ((30, 20_000), (3, 300_000))
"""Once so many subfolders, with so many entries between them, have held no code, their like are taken for data."""
MAX_FOLDER_DEPTH = 64

_KINDS = {
    ".py": "python",
    ".ipynb": "notebook",
    ".mk": "makefile",
    **dict.fromkeys((".json", ".hjson", ".yaml", ".yml"), "config"),
    **dict.fromkeys(SHELL_SUFFIXES, "shell"),
}
_MAKEFILES = ("Makefile", "makefile", "GNUmakefile")
_DOCKERFILE = re.compile(
    r"(?:docker|container)file(?:[-_.](?!.*(?:ignore|\.(?:j2|bak|in|template))$).*)?|.*\.dockerfile"
)
# These quote the commands of other releases, or of other people.
_RECORD = re.compile(r"change|histor|news|release|migrat|upgrad|bug|issue|licen[cs]e|contribut|conduct")
_NUMBER = re.compile(r"[a-f]{0,8}\d[\da-f]*")
_ZEROS = str.maketrans("123456789", "0" * 9)
_CONFIG_KEY = re.compile(rb'\A[^[{]*\{.*"(?:zero_optimization|\w*train_\w*batch_size\w*|distributed_type)"', re.DOTALL)
_CONFIG_NAME = re.compile(r"deepspeed|zero|config|ds[-_.](?<![a-z]...)")
_SKIPPED_FOLDER = re.compile(
    r"\.(?:git|hg|svn|venv|tox|nox|eggs|pixi|conda|direnv|cache|hypothesis|ipynb_checkpoints|\w+_cache)"
    r"|node_modules|(?:site|dist)-packages|__pycache__|__pypackages__|__MACOSX|.*\.(?:egg|dist)-info"
    r"|checkpoint-\d+|(?:offline-)?run-\d{8}_\d{6}-\w+"  # Trainer and wandb save copies of code and configs.
)
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_ADVICE = "name it to check it, or `exclude` it"
_ROOT_MARKS = (".git", ".hg", "trainlint.toml")
_PACKAGE_MARKS = ("pyproject.toml", "setup.py", "requirements.txt")


def discover(
    paths: Sequence[str], workspace: Workspace, exclude: Sequence[str], root: str, exclude_root: str | None = None
) -> tuple[dict[str, str], list[Problem]]:
    """Each file's kind, and what was passed over.

    A named file or folder counts even if it is ignored or excluded. Links to folders below it are not followed.
    """
    walk = _Walk(workspace)
    excluded = Ignores(tuple(Glob(pattern, exclude_root or root) for pattern in exclude))
    for path in dict.fromkeys(map(os.path.abspath, paths)):
        if workspace.is_dir(path):
            walk.folder(path, excluded.inherited_by(workspace, path, root), depth=0)
        elif not workspace.is_file(path):
            reason = "not a regular file" if workspace.exists(path) else "no such file or directory"
            walk.problems.append(Problem(Span(path), reason))
        elif kind := kind_of(path, workspace):
            walk.found[path] = kind
        elif may_be_script(os.path.basename(path)) and holds_launch(_head(path, workspace)):
            walk.found[path] = "shell"
    return walk.found, list({problem.span: problem for problem in walk.problems}.values())


def kind_of(path: str, workspace: Workspace | None = None) -> str | None:
    """One of `_KINDS`, "dockerfile" or "markdown", by the file's name or else its first lines."""
    if kind := _kind_by_name(os.path.basename(path)):
        return kind
    return "shell" if starts_like_script(_head(path, workspace or Workspace())) else None


def project_root(path: str) -> str:
    """The repository that holds `path`; else the nearest package or the working directory, whichever is higher."""
    path = os.path.abspath(path)
    start = path if os.path.isdir(path) else os.path.dirname(path)
    folders = [folder for folder in folders_up(start) if folder == start or not _is_common_ground(folder)]

    def nearest(marks: Sequence[str]) -> str | None:
        return next((at for at in folders if any(os.path.exists(os.path.join(at, mark)) for mark in marks)), None)

    working = os.getcwd() if os.getcwd() in folders else start
    return nearest(_ROOT_MARKS) or min(nearest(_PACKAGE_MARKS) or start, working, key=len)


def _is_common_ground(folder: str) -> bool:
    """Folders that many projects share, where a stray requirements.txt or a dotfiles repository means nothing."""
    return folder in (os.path.dirname(folder), os.path.expanduser("~"), "/tmp", os.environ.get("TMPDIR"))


def is_readme(path: str) -> bool:
    return os.path.basename(path).lower() == "readme.md"


def _kind_by_name(name: str) -> str | None:
    if name.startswith("._"):
        return None  # macOS keeps a file's metadata in such a twin.
    lowered = name.lower()
    if lowered.endswith(".md"):
        return None if _RECORD.search(lowered) else "markdown"
    if kind := "makefile" if name in _MAKEFILES else _KINDS.get(lowered[name.rfind(".") :]):
        return kind
    return "dockerfile" if "file" in lowered and _DOCKERFILE.fullmatch(lowered) else None


def _head(path: str, workspace: Workspace) -> bytes:
    try:
        if path not in workspace.overlay and os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(HEAD_BYTES)
    except OSError:
        pass
    return workspace.overlay.get(path, b"")[:HEAD_BYTES]


def _is_code(name: str) -> bool:
    """Data sets come with JSON and Markdown too, so only the other kinds show that a folder is part of the project."""
    return not name.lower().endswith((".json", ".md")) and _kind_by_name(name) is not None


def _thinned(names: Sequence[str]) -> list[str]:
    """A series of data files too long to be opened is cut to just that length, to save work on each name."""
    series: defaultdict[str, list[str]] = defaultdict(list)
    shapes = "/".join(names).translate(_ZEROS).split("/")  # These are few, so the expression sees few.
    series_of = {shape: series[_NUMBER.sub("0", shape)] for shape in set(shapes)}
    for name, shape in zip(names, shapes, strict=True):
        series_of[shape].append(name)
    kept = (alike if _is_code(key) else nsmallest(MAX_LOOKALIKES + 1, alike) for key, alike in series.items())
    return list(chain.from_iterable(kept))


def _likeliest(names: Sequence[str], allowance: int) -> tuple[Sequence[str], Sequence[str]]:
    """The names that are worth opening, and one from each series of the others."""
    if len(names) <= allowance:
        return names, []
    series: dict[str, list[str]] = {}
    for name in sorted(names):
        series.setdefault(_NUMBER.sub("0", name), []).append(name)
    chosen, others = [], []
    for members in sorted(series.values(), key=lambda members: (not _CONFIG_NAME.search(members[0]), len(members))):
        is_likely = len(members) <= MAX_SERIES or _CONFIG_NAME.search(members[0])
        if is_likely and len(members) <= allowance:
            chosen += members
            allowance -= len(members)
        else:
            others.append(members[0])
    return chosen, others


class _Walk:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.found: dict[str, str] = {}
        self.problems: list[Problem] = []
        self._entries_seen = self._opened = 0

    def folder(self, path: str, ignores: Ignores, depth: int) -> bool:
        """Whether there is code in it or below it."""
        files, folders = self._list(path)
        if depth and any(mark in files or mark in folders for mark in _ENVIRONMENT_MARKS):
            return False
        if ".gitignore" in files:
            ignores = ignores.with_file(self.workspace, path)
        for unapplied in ignores.unapplied:
            self._pass(unapplied, "not applied in full: it is past the limit on its size, or on a pattern's `*`")
        has_code = self._files(path, files, ignores)
        barren: Counter[str] = Counter()
        seen_before, gave_up = self._entries_seen, False
        # Numbered folders go last, since they are the likeliest to be data.
        for name in sorted(folders, key=lambda name: (bool(_NUMBER.search(name)), name)):
            child, series = os.path.join(path, name), _NUMBER.sub("0", name)
            alike = barren[series] if has_code or not depth else barren.total()
            is_data = any(alike >= count and self._entries_seen - seen_before > size for count, size in BARREN_LIMITS)
            if (is_data and gave_up) or _SKIPPED_FOLDER.fullmatch(name) or ignores.covers(child, is_folder=True):
                continue
            if is_data:
                gave_up = True
                self._pass(child, f"not searched, nor the folders like it: those before it hold no code; {_ADVICE}")
            elif depth >= MAX_FOLDER_DEPTH:
                self._pass(child, f"nested deeper than the limit of {MAX_FOLDER_DEPTH} folders")
            elif self.folder(child, ignores, depth + 1):
                has_code = True
            else:
                barren[series] += 1
        return has_code

    def _list(self, path: str) -> tuple[list[str], list[str]]:
        files: list[str] = []
        folders: list[str] = []
        try:
            with os.scandir(path) as listing:
                for entry in islice(listing, MAX_FOLDER_ENTRIES):
                    (folders if entry.is_dir(follow_symlinks=False) else files).append(entry.name)
                if next(listing, None):
                    self._pass(path, f"only the first {MAX_FOLDER_ENTRIES:,} entries of this folder were looked at")
        except OSError as error:
            self.problems.append(Problem(Span(path), (error.strerror or "cannot be listed").lower()))
            return [], []
        self._entries_seen += len(files) + len(folders)
        unsaved = {os.path.basename(name) for name in self.workspace.overlay if os.path.dirname(name) == path}
        return [*files, *(unsaved and unsaved.difference(files))], folders

    def _files(self, folder: str, names: Sequence[str], ignores: Ignores) -> bool:
        """Whether there is code among them."""
        names = _thinned(names) if len(names) > MAX_LOOKALIKES_IN_ALL else names
        code = set(filter(_is_code, names))
        lookalikes = [name for name in names if name not in code and (may_be_script(name) or _kind_by_name(name))]
        allowance = MAX_LOOKALIKES if code or self._opened < MAX_LOOKALIKES_IN_ALL else MAX_SERIES
        chosen, others = _likeliest(lookalikes, allowance)
        self._opened += len(chosen)
        kinds = [
            self._file(path)
            for name in sorted((*code, *chosen))
            if not ignores.covers(path := os.path.join(folder, name))
        ]
        unopened = (os.path.join(folder, name) for name in others[:MAX_LOOKALIKES])
        if first := next((path for path in unopened if not ignores.covers(path)), None):
            self._pass(first, f"not opened, nor the files like it: so many are taken for data; {_ADVICE}")
        return bool(code) or "shell" in kinds

    def _file(self, path: str) -> str | None:
        """Its kind, if it is to be checked. FIFOs, devices and broken links are not."""
        if path not in self.workspace.overlay and not os.path.isfile(path):
            if os.path.isdir(path) and _leads_to_other_code(path):
                self._pass(path, f"a link to a folder of code is not searched; {_ADVICE}", Cause.NOT_FOLLOWED)
            elif _is_code(os.path.basename(path)) and not os.path.exists(path):
                self._pass(path, "this link leads to no file", Cause.NOT_FOLLOWED)
            return None
        if not (kind := _kind_by_name(os.path.basename(path))):
            if not starts_like_script(head := _head(path, self.workspace)):
                if holds_launch(head):
                    reason = "it holds a launch command, but no `#!` line; if it is a shell script, name it"
                    self._pass(path, reason, Cause.NOT_FOLLOWED)
                return None
            if may_be_copy(path, head):
                self._pass(path, f"it starts like a job script, but is taken for a log or a copy; {_ADVICE}")
                return None
        if path.lower().endswith(".json") and self._is_large_data(path):
            return None
        return self.found.setdefault(path, kind or "shell")

    def _is_large_data(self, path: str) -> bool:
        """A JSON file past the limit is kept, to be reported, only if it starts like a config."""
        try:
            size = os.path.getsize(path)
        except OSError:
            return False
        return size > MAX_FILE_BYTES or (size > MAX_CONFIG_BYTES and not _CONFIG_KEY.match(_head(path, self.workspace)))

    def _pass(self, path: str, reason: str, cause: Cause = Cause.LIMIT) -> None:
        self.problems.append(Problem(Span(path), reason, cause))


def _leads_to_other_code(link: str) -> bool:
    """A link within the project leads to nothing new."""
    inside = os.path.commonpath([os.path.realpath(link), root := os.path.realpath(project_root(os.path.dirname(link)))])
    return inside != root and any(map(_is_code, Workspace().list_dir(link, MAX_LOOKALIKES)))
