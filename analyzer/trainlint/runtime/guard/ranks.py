"""Lets all ranks reach one verdict.

It goes through the process group's key-value store and not through a collective: a rank that never arrives then costs
a bounded wait, where an unmatched collective would corrupt or hang a healthy job.
"""

from __future__ import annotations

import itertools
import os
import time
from typing import Any

POLL_SECONDS = 0.02
_guards = itertools.count()


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if _group() is None else int(_group().get_rank())


def _group() -> Any:
    import torch.distributed as distributed

    return distributed if distributed.is_available() and distributed.is_initialized() else None


class Vote:
    """Guards are paired across ranks in the order in which they are made."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._prefix = f"trainlint/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_guards)}"
        self._cast = False

    def cast(self, objection: str = "") -> None:
        """Have this rank's say, once, without waiting."""
        if self._cast or (store := self._store()) is None:
            return
        self._cast = True
        if objection:
            store.set(f"{self._prefix}/objection", f"on rank {rank()}:\n{objection}")
            store.add(f"{self._prefix}/objections", 1)
        store.add(f"{self._prefix}/cast", 1)

    def outcome(self) -> str:
        """Wait for the other ranks, and give the objection of any one of them."""
        if (store := self._store()) is None:
            return ""
        self._await_all(store, "cast")
        if not store.add(f"{self._prefix}/objections", 0):
            return ""
        objection = bytes(store.get(f"{self._prefix}/objection")).decode()
        # The store lives in one of the ranks, which must not exit before the others have read it.
        store.add(f"{self._prefix}/read", 1)
        if rank() == 0:
            self._await_all(store, "read")
        return objection

    def _await_all(self, store: Any, counter: str) -> None:
        deadline = time.monotonic() + self._patience
        while store.add(f"{self._prefix}/{counter}", 0) < _group().get_world_size() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    @staticmethod
    def _store() -> Any:
        group = _group()
        return group.distributed_c10d._get_default_store() if group and group.get_world_size() > 1 else None
