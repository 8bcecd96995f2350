"""Shared memory outlives a process that is killed, so each one tells the keeper which names are its own."""

from __future__ import annotations

import os
from typing import Any

from .notes import append
from .patching import wrap


def _claim_own_names() -> None:
    append("shared-memory", f"torch_{os.getpid()}_*\n__KMP_REGISTERED_LIB_{os.getpid()}_*")
    if port := os.environ.get("MASTER_PORT"):
        append("shared-memory", f"deepspeed_allreduce_buffer_*_{port}_*")


def _semaphore(original: Any, lock: Any, *args: Any, **kwargs: Any) -> None:
    original(lock, *args, **kwargs)
    if name := lock._semlock.name:
        append("shared-memory", f"sem.{name.lstrip('/')}")


def install() -> None:
    _claim_own_names()
    os.register_at_fork(after_in_child=_claim_own_names)
    wrap("multiprocessing.synchronize", "SemLock.__init__", _semaphore)
    if os.path.isdir("/dev/shm"):  # there a named block is a file, which the view can hold
        wrap("_posixshmem", "shm_open", lambda _, name, flags, mode=0o777: os.open(f"/dev/shm/{name}", flags, mode))
        wrap("_posixshmem", "shm_unlink", lambda _, name: os.unlink(f"/dev/shm/{name}"))
