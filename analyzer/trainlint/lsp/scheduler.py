"""Decides when to check: soon after an edit, never two at once, and now and then for changes on disk."""

from __future__ import annotations

import asyncio
import gc
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

DEBOUNCE_SECONDS = 0.005
"""Joins a burst of file events. Typing does not wait: the edits that arrive during a check are joined anyway."""
MIN_POLL_SECONDS = 2.0
MAX_POLL_SECONDS = 60.0
IDLE_CPU_SHARE = 0.02
MAX_GROWTH = 1.4
"""A full collection is due when there are this many times as many objects as the last one left."""
MAX_IDLE_GROWTH = 1.1


class Scheduler:
    """Not every editor reports changes on disk, and none reports those in model caches, so it also polls."""

    def __init__(self, check: Callable[[bool], Awaitable[None]]) -> None:
        """`check` is told whether files may have come or gone. It must not raise."""
        self._check = check
        self._wanted, self._fresh = asyncio.Event(), asyncio.Event()
        self._rescan = True
        self._poll_costs = [0.0, 0.0]
        self._blocks_kept = 0

    def request(self, rescan: bool = True) -> None:
        self._rescan |= rescan
        self._fresh.clear()
        self._wanted.set()

    async def settled(self) -> None:
        """Returns once every change so far has been checked."""
        while not self._fresh.is_set():
            await self._fresh.wait()

    async def run(self) -> None:
        while True:
            # The cheaper of the last two, since a poll that finds a change also pays for analysing it.
            pause = min(max(min(self._poll_costs) / IDLE_CPU_SHARE, MIN_POLL_SECONDS), MAX_POLL_SECONDS)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), pause)
                await asyncio.sleep(DEBOUNCE_SECONDS if self._rescan else 0)
            polling, started = not self._wanted.is_set(), time.process_time()
            rescan, self._rescan = self._rescan or polling, False
            self._wanted.clear()
            await self._check(rescan)
            if polling:
                self._poll_costs = [self._poll_costs[-1], time.process_time() - started]
            if not self._wanted.is_set():
                self._fresh.set()
            self._collect_garbage(is_idle=polling and not self._wanted.is_set())

    def _collect_garbage(self, is_idle: bool) -> None:
        """Between checks: left to itself, the collector stalls an edit for longer than a check takes."""
        # A full collection walks every parse, so it is best done in a pause of the typing.
        if sys.getallocatedblocks() >= self._blocks_kept * (MAX_IDLE_GROWTH if is_idle else MAX_GROWTH):
            gc.collect()
            self._blocks_kept = sys.getallocatedblocks()
        else:
            gc.collect(1)
