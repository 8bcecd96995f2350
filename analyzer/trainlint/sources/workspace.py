"""The one way to the file system. It holds unsaved and trial edits, shares parses, and records what was read."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from trainlint.model import Cause, Problem, Span

T = TypeVar("T")

MAX_FILE_BYTES = 16 * 1024 * 1024


class Unreadable(Exception):
    """A file is absent, is no regular file, is too large or does not parse."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.problem = problem


@dataclass
class Reads:
    """What a result depends on, absent paths included."""

    files: set[str] = field(default_factory=set)
    """Paths whose content was asked for."""
    probed: set[str] = field(default_factory=set)
    """Paths of which only the existence and kind mattered."""
    listed: set[str] = field(default_factory=set)
    asked: set[tuple[str, str]] = field(default_factory=set)
    """Python files of which only the answer to a question mattered, each with that question."""

    def update(self, other: Reads) -> None:
        self.files |= other.files
        self.probed |= other.probed
        self.listed |= other.listed
        self.asked |= other.asked


class Workspace:
    """All paths are absolute and normalised. Symbolic links are followed, and not resolved."""

    def __init__(self, overlay: Mapping[str, bytes] | None = None, is_edited_live: bool = False) -> None:
        self.overlay: dict[str, bytes] = dict(overlay or {})
        self.is_edited_live = is_edited_live
        """The overlay changes key by key, so it pays to record which parts of its Python files are read."""
        self._parses: dict[tuple[object, str], list[tuple[bytes, Any]]] = {}
        self._recorders: list[Reads] = []
        self._seen: dict[object, Any] | None = None

    def with_overlay(self, contents: Mapping[str, bytes]) -> Workspace:
        """A view in which these files have other content. It shares this workspace's parses."""
        view = Workspace({**self.overlay, **contents})
        view._parses = self._parses
        return view

    @contextmanager
    def steady(self) -> Iterator[None]:
        """Within the block the disk is taken not to change, and is asked each question once."""
        outer, self._seen = self._seen, self._seen or {}
        try:
            yield
        finally:
            self._seen = outer

    def _once(self, ask: Callable[..., T], *question: object) -> T:
        if (seen := self._seen) is None:
            return ask(*question)
        if (key := (ask, *question)) not in seen:
            seen[key] = ask(*question)
        answer: T = seen[key]
        return answer

    @contextmanager
    def recording(self) -> Iterator[Reads]:
        reads = Reads()
        self._recorders.append(reads)
        try:
            yield reads
        finally:
            self._recorders.pop()
            self.depend_on(reads)

    def depend_on(self, reads: Reads) -> None:
        """Record the reads behind a result that is being reused."""
        if self._recorders:
            self._recorders[-1].update(reads)

    def note_question(self, path: str, question: str) -> None:
        if self._recorders:
            self._recorders[-1].asked.add((path, question))

    def is_file(self, path: str) -> bool:
        return stat.S_ISREG(self._mode(path)) or path in self.overlay

    def is_dir(self, path: str) -> bool:
        return stat.S_ISDIR(self._mode(path))

    def exists(self, path: str) -> bool:
        return self._mode(path) != 0 or path in self.overlay

    def list_dir(self, path: str, limit: int = 10_000) -> list[str]:
        """The sorted names in a folder. Only `limit` of them are read, because it may hold a data set."""
        if self._recorders:
            self._recorders[-1].listed.add(path)
        unsaved = [os.path.basename(name) for name in self.overlay if os.path.dirname(name) == path]
        saved = self._once(_names_in, path, limit)
        return sorted({*saved, *unsaved}) if unsaved else [*saved]

    def read_bytes(self, path: str, limit: int = MAX_FILE_BYTES) -> bytes:
        if self._recorders:
            self._recorders[-1].files.add(path)
        if path in self.overlay:
            return self.overlay[path]
        return _content_of(path, limit)

    def parsed(self, path: str, parser: Callable[[str, bytes], T], limit: int = MAX_FILE_BYTES) -> T:
        """`parser(path, content)`, computed once for each content. The parser must read nothing else."""
        if self._recorders:
            self._recorders[-1].files.add(path)
        content = self.overlay[path] if path in self.overlay else self._once(_content_of, path, limit)
        recent = self._parses.setdefault((parser, path), [])
        for index, (seen, result) in enumerate(recent):
            if seen == content:
                recent.insert(0, recent.pop(index))
                return result  # type: ignore[no-any-return]
        result = parser(path, content)
        # Two are kept, so that trying a remedy does not evict the parse of the real file.
        recent[:] = [(content, result), *recent[:1]]
        return result

    def forget(self, path: str) -> None:
        """Free a file's parses."""
        for key in [key for key in self._parses if key[1] == path]:
            del self._parses[key]
        if self._seen:
            self._seen.pop((_content_of, path, MAX_FILE_BYTES), None)

    def _mode(self, path: str) -> int:
        if self._recorders:
            self._recorders[-1].probed.add(path)
        return self._once(_mode_of, path)


def _mode_of(path: str) -> int:
    try:
        return os.stat(path).st_mode
    except (OSError, ValueError):
        return 0


def _names_in(folder: str, limit: int) -> list[str]:
    names: list[str] = []
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        names += (entry.name for entry in islice(entries, limit))
    return sorted(names)


def _content_of(path: str, limit: int) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable(Problem(Span(path), "not a regular file"))
        if status.st_size > limit:
            raise Unreadable(Problem(Span(path), f"larger than the limit of {limit:,} bytes", Cause.LIMIT))
        with open(path, "rb") as file:
            return file.read(limit)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise Unreadable(Problem(Span(path), cause.lower())) from None
