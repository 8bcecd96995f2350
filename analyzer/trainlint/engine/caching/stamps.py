"""Stamps of what a result read, to tell later whether it still holds."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from hashlib import blake2b

from trainlint.sources.workspace import Reads, Unreadable, Workspace

SETTLING_NS = 2_000_000_000
"""Some file systems keep times this coarsely, so a younger file could change again and keep its time."""

_FILE, _PROBED, _LISTED, _ASKED = "f", "p", "l", "a"
_CONTENT = "content:"


def digest(*parts: object) -> str:
    return blake2b(repr(parts).encode(errors="backslashreplace"), digest_size=16).hexdigest()


def reads_of(stamps: Mapping[str, str]) -> Reads:
    reads = Reads()
    sets = {_FILE: reads.files, _PROBED: reads.probed, _LISTED: reads.listed}
    for key in stamps:
        if key[0] == _ASKED:
            path, _, question = key[1:].partition("\0")
            reads.asked.add((path, question))
        else:
            sets[key[0]].add(key[1:])
    return reads


def status_stamp(status: os.stat_result) -> str:
    return f"{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_size}:{status.st_ino}"


class Stamper:
    """The state of the files during one check. Each path is looked at once."""

    def __init__(self, workspace: Workspace, started: int | None = None) -> None:
        self.started = started or time.time_ns()
        # A view of its own, so that stamping is not recorded as reading.
        self._workspace = workspace.with_overlay({})
        self._stamps: dict[str, str] = {}
        self._contents: dict[str, str | None] = {}

    def stamp(self, reads: Reads) -> dict[str, str]:
        kinds = ((_FILE, reads.files), (_PROBED, reads.probed), (_LISTED, reads.listed))
        keys = (kind + _without_url(path) for kind, paths in kinds for path in sorted(paths))
        asked = (f"{_ASKED}{path}\0{question}" for path, question in sorted(reads.asked))
        return {key: self._current(key) for key in (*asked, *keys)}

    def holds(self, stamps: Mapping[str, str]) -> bool:
        # The runs of a project read much the same files, so most stamps have been taken already.
        return stamps.items() <= self._stamps.items() or all(
            stamp == (self._content(key[1:]) if stamp.startswith(_CONTENT) else self._current(key))
            for key, stamp in stamps.items()
        )

    def _current(self, key: str) -> str:
        if key not in self._stamps:
            kind, path = key[0], key[1:]
            if kind == _ASKED:
                self._stamps[key] = self._answer(*path.split("\0", 1))
            else:
                self._stamps[key] = self._file(path) if kind == _FILE else self._presence(path, kind == _LISTED)
        return self._stamps[key]

    def _answer(self, path: str, question: str) -> str:
        from trainlint.sources.python.module import answer

        try:
            return digest(answer(self._workspace, path, question))
        except Unreadable:
            return "absent"

    def _file(self, path: str) -> str:
        if path in self._workspace.overlay:
            return self._content(path) or ""
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return "absent"
        if self._changed_meanwhile(status):
            return _never_again()
        young = self.started - status.st_ctime_ns < SETTLING_NS or 0 <= self.started - status.st_mtime_ns < SETTLING_NS
        return (self._content(path) if young else None) or status_stamp(status)

    def _presence(self, path: str, listed: bool) -> str:
        if listed:
            return digest(self._workspace.list_dir(path))
        if not self._workspace.exists(path):
            return "absent"
        return "file" if self._workspace.is_file(path) else "folder" if self._workspace.is_dir(path) else "other"

    def _changed_meanwhile(self, status: os.stat_result) -> bool:
        """A result may then come from the older content."""
        return self.started < status.st_ctime_ns <= time.time_ns()

    def _content(self, path: str) -> str | None:
        if path not in self._contents:
            try:
                self._contents[path] = _CONTENT + blake2b(self._workspace.read_bytes(path), digest_size=16).hexdigest()
            except Unreadable:
                self._contents[path] = None
        return self._contents[path]


def _without_url(path: str) -> str:
    """A URL that was looked for as a file may hold a password. It is absent for as long as a folder `https:` is."""
    folder, is_url, _ = path.partition(":/")
    return f"{folder}:" if is_url and not os.path.exists(f"{folder}:") else path


def _never_again() -> str:
    return os.urandom(8).hex()
