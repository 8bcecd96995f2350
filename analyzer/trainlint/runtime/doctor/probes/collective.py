"""Meet the job's other ranks.

Reports travel through the rendezvous store and not through a collective, so they arrive even where NCCL is broken.
"""

from __future__ import annotations

import json
import threading
import time
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .machine import backend, take_device
from .outcome import Skip, Wrong

POLL_SECONDS = 0.05
ELEMENTS = 1 << 18
"""A megabyte, so that the sum takes the transport that gradients take."""

_joined: dict[str, Any] = {}


def join(seconds: int) -> None:
    """Connect to the store that the launcher's variables name."""
    if not dist.is_available():
        raise Skip("this build of torch has no torch.distributed")
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
    _joined.update(store=store, rank=rank, size=size)


def share(topic: str, value: Any, seconds: int) -> list[Any]:
    """Every rank's value, in order; None for a rank that sends none in time."""
    store = dist.PrefixStore(f"trainlint/{topic}", _joined["store"])
    store.set(f"value/{_joined['rank']}", json.dumps(value))
    store.add(f"sent/{_joined['rank']}", 1)
    deadline = time.monotonic() + seconds

    def receive(rank: int) -> Any:
        while not store.add(f"sent/{rank}", 0):  # Adding zero reads a key without waiting for it.
            if time.monotonic() > deadline:
                return None
            time.sleep(POLL_SECONDS)
        return json.loads(store.get(f"value/{rank}"))

    return [receive(rank) for rank in range(_joined["size"])]


def all_reduce(topic: str, seconds: int) -> str:
    """The sum runs in a thread, so that this process outlives a hang and can still report it."""
    result: Future[str] = Future()

    def run() -> None:
        try:
            result.set_result(_sum_ranks(topic, seconds))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([result], timeout=seconds).done:
        raise Wrong(f"hung: no result after {seconds} s")
    return result.result()


def _sum_ranks(topic: str, seconds: int) -> str:
    device, rank, size = take_device(), _joined["rank"], _joined["size"]
    # A connection of its own: a wait that hangs holds the lock of the one that it uses.
    shared = _joined["store"]
    store = dist.PrefixStore(f"trainlint/{topic}", shared.clone() if hasattr(shared, "clone") else shared)
    # Longer than our own limit, because NCCL's watchdog ends the whole process.
    timeout = timedelta(seconds=10 * seconds)
    dist.init_process_group(backend(device), store=store, rank=rank, world_size=size, timeout=timeout)
    values = torch.full((ELEMENTS,), rank + 1.0, device=device)
    dist.all_reduce(values)
    expected = size * (size + 1) // 2
    if not bool((values == expected).all()):
        raise Wrong(f"the sum over {size} ranks is not {expected} throughout")
    return f"the sum over {size} ranks is right ({backend(device)})"
