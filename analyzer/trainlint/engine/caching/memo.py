"""Remembers each step's result for as long as the files that it read stay the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeAlias, TypeVar

from trainlint.engine.caching import codec
from trainlint.engine.caching.stamps import Stamper, digest, reads_of
from trainlint.engine.caching.workers import Workers
from trainlint.script.interruption import stop_if_unwanted
from trainlint.sources.workspace import Reads, Workspace

T = TypeVar("T")
Step: TypeAlias = tuple[str, Callable[[], T]]
"""A key that names all the inputs other than files, and the computation."""
Saved: TypeAlias = dict[str, tuple[dict[str, str], bytes]]

CHECKS_KEPT = 8
"""An entry that this many checks in a row did not use is dropped."""


@dataclass
class Entry(Generic[T]):
    key: str
    value: T
    stamps: Mapping[str, str]
    last_used: int = 0
    failed: bool = False
    """The cause may pass, as a lack of memory does, so the entry is not saved."""

    @cached_property
    def reads(self) -> Reads:
        return reads_of(self.stamps)

    @cached_property
    def token(self) -> str:
        """Stands for the value in the keys of later steps."""
        return digest(self.key, self.stamps)


class Memo:
    def __init__(self, workspace: Workspace, workers: Workers | None = None) -> None:
        self.workspace = workspace
        self.stamper = Stamper(workspace)
        self.saved: Saved = {}
        """Entries from the cache on disk, decoded when they are first used."""
        self._workers = workers or Workers()
        self._entries: dict[str, Entry[Any]] = {}
        self._check = 0

    def begin_check(self) -> None:
        self.stamper = Stamper(self.workspace)

    def drop_unused(self) -> None:
        """Once for each check that is carried through. One that is cut short does not get to all that it needs."""
        self._check += 1
        self._entries = {key: e for key, e in self._entries.items() if self._check - e.last_used <= CHECKS_KEPT}

    def with_overlay(self, contents: Mapping[str, bytes]) -> Memo:
        """A memo for trial edits. It starts from this one's entries, and adds nothing to them."""
        trial = Memo(self.workspace.with_overlay(contents), self._workers)
        trial.stamper = Stamper(trial.workspace, self.stamper.started)
        trial.saved, trial._entries, trial._check = self.saved, dict(self._entries), self._check
        return trial

    def get(self, key: str, compute: Callable[[], T]) -> Entry[T]:
        return self._valid(key) or self._add(key, *self._record(compute))

    def get_all(self, steps: Sequence[Step[T]], title: str, failure: Callable[[T], object]) -> list[Entry[T]]:
        """The same for independent steps, which may run in worker processes. `failure` gives a result's error."""
        found = {key: self._valid(key) for key, _ in steps}
        missing = [(key, compute) for key, compute in dict(steps).items() if found[key] is None]
        with self.workspace.steady():
            results = self._workers.map(self._record, [compute for _, compute in missing], title)
        for (key, _), (value, reads) in zip(missing, results, strict=True):
            found[key] = added = self._add(key, value, reads)
            added.failed = bool(failure(value))
        return [entry for key, _ in steps if (entry := found[key])]

    def to_save(self) -> Saved:
        saved: Saved = {}
        for key, entry in self._entries.items():
            old = self.saved.get(key)
            data = old[1] if old and old[0] == entry.stamps else codec.encode(entry.value)
            if data is not None and not entry.failed:
                saved[key] = (dict(entry.stamps), data)
        return saved

    def _record(self, compute: Callable[[], T]) -> tuple[T, Reads]:
        stop_if_unwanted()
        with self.workspace.recording() as reads:
            value = compute()
            if reads.asked:
                from trainlint.engine.caching.places import note_places

                note_places(value, reads)
            return value, reads

    def _add(self, key: str, value: T, reads: Reads) -> Entry[T]:
        self._entries[key] = entry = Entry(key, value, self.stamper.stamp(reads), self._check)
        self.workspace.depend_on(reads)
        return entry

    def _valid(self, key: str) -> Entry[Any] | None:
        stop_if_unwanted()
        entry = self._entries.get(key)
        if entry is None or not self.stamper.holds(entry.stamps):
            if key not in self.saved or not self.stamper.holds(self.saved[key][0]):
                return None
            stamps, data = self.saved[key]
            self._entries[key] = entry = Entry(key, codec.decode(data), stamps)
        entry.last_used = self._check
        self.workspace.depend_on(entry.reads)
        return entry
