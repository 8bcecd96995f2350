"""Shared memory outlives a process that is killed, so each one tells the keeper which names are its own."""

from __future__ import annotations

import os
from typing import Any

from .notes import append
from .patching import wrap


def _claim_own_names() -> None:
    append("shared-memory", f"torch_{os.getpid()}_*\n__KMP_REGISTERED_LIB_{os.getpid()}_*")


def _join_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    append("shared-memory", f"deepspeed_allreduce_buffer_*_{os.environ.get('MASTER_PORT')}_*")
    return original(*args, **kwargs)


def _semaphore(original: Any, lock: Any, *args: Any, **kwargs: Any) -> None:
    original(lock, *args, **kwargs)
    if name := lock._semlock.name:
        append("shared-memory", f"sem.{name.lstrip('/')}")


def install() -> None:
    _claim_own_names()
    os.register_at_fork(after_in_child=_claim_own_names)
    wrap("deepspeed.comm.torch", "TorchBackend.__init__", _join_group)
    for package in ("multiprocessing", "multiprocess"):
        wrap(f"{package}.synchronize", "SemLock.__init__", _semaphore)
    if os.path.isdir("/dev/shm"):  # there a named block is a file, which the view can hold
        wrap("_posixshmem", "shm_open", lambda _, name, flags, mode=0o777: os.open(f"/dev/shm/{name}", flags, mode))
        wrap("_posixshmem", "shm_unlink", lambda _, name: os.unlink(f"/dev/shm/{name}"))
