"""Runs a batch of steps: in this process while it is short, and on all cores once it proves long."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

A = TypeVar("A")
R = TypeVar("R")
Progress: TypeAlias = Callable[[str, int, int], None]
"""Is told what is being done, how many are done, and of how many. An interrupted batch also ends as all done."""

WARM_UP_SECONDS = 0.7
"""The imports and shared parses that this time covers are inherited by every worker."""
WORTH_FORKING_SECONDS = 2.0
MAX_WORKERS = 16
CHUNKS_PER_WORKER = 16

_batch: list[Callable[[int], Any]] = []


def available_cores() -> int:
    """Workers are forked, which only Linux does safely."""
    return min(len(os.sched_getaffinity(0)), MAX_WORKERS) if sys.platform == "linux" else 1


@dataclass(frozen=True)
class Workers:
    jobs: int = 1
    progress: Progress | None = None

    def map(self, function: Callable[[A], R], items: Sequence[A], title: str) -> list[R]:
        results: list[R] = []
        progress = self.progress if items else None
        try:
            for result in self._results(function, items):
                results.append(result)
                if progress and len(results) < len(items):
                    progress(title, len(results), len(items))
        finally:
            if progress:
                progress(title, len(items), len(items))
        return results

    # From 3.11 CPython keeps frames in chunks of 16 KiB, and maps or unmaps one whenever a call crosses an edge. That
    # took a quarter of a large check. A frame this large gets a chunk with as much again for the calls inside it.
    map.__code__ = map.__code__.replace(co_stacksize=2**16)

    def _results(self, function: Callable[[A], R], items: Sequence[A]) -> Iterator[R]:
        started, done = time.monotonic(), 0
        while done < len(items) and not self._worth_forking(time.monotonic() - started, done, len(items) - done):
            yield function(items[done])
            done += 1
        if done < len(items):
            # Whatever stops the pool, such as a limit on processes, the rest is done here.
            with suppress(Exception):
                for result in _forked(lambda index: function(items[index]), range(done, len(items)), self.jobs):
                    yield result
                    done += 1
        yield from map(function, items[done:])

    def _worth_forking(self, elapsed: float, done: int, left: int) -> bool:
        enough = self.jobs > 1 and done > 2 and left >= 2 * self.jobs
        return enough and elapsed > WARM_UP_SECONDS and elapsed / done * left > WORTH_FORKING_SECONDS


def _forked(function: Callable[[int], R], indices: range, jobs: int) -> Iterator[R]:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    _batch[:] = [function]
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"), _end_with_parent)
    try:
        yield from pool.map(_work, indices, chunksize=max(len(indices) // (jobs * CHUNKS_PER_WORKER), 1))
    finally:
        pool.shutdown(cancel_futures=True)
        _batch.clear()


def _work(index: int) -> Any:
    return _batch[0](index)


def _end_with_parent() -> None:
    """Left alone, a worker prints a traceback on Ctrl-C, and waits for ever once its parent is killed."""
    import multiprocessing
    import threading

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
