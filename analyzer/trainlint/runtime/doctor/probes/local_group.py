"""The process group of one probe. Its ranks meet in memory or in a file, so it needs no port."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from .machine import backend
from .outcome import Skip
from .recipe import Recipe


@contextlib.contextmanager
def process_group(recipe: Recipe, device: torch.device) -> Iterator[int]:
    """Run the body in a group, and give its size. One rank shows most faults; a GPU is never shared by two."""
    if recipe.sharding == "none":
        yield 1
    elif not dist.is_available():
        raise Skip("this build of torch has no torch.distributed")
    elif dist.is_initialized():  # By an earlier probe, where probes cannot be forked.
        yield 1
    elif recipe.needs_peer and device.type == "cpu":
        with _pair(device):
            yield 2
    else:
        _join(dist.HashStore(), 0, 1, device)
        yield 1


@contextlib.contextmanager
def _pair(device: torch.device) -> Iterator[None]:
    """Both processes run the body, and only the first comes back from it."""
    with tempfile.TemporaryDirectory() as folder:
        rank = int(os.fork() == 0)
        try:
            _join(dist.FileStore(os.path.join(folder, "store"), 2), rank, 2, device)
            yield
            dist.barrier()
        finally:
            if rank:
                os._exit(0)


def _join(store: Any, rank: int, size: int, device: torch.device) -> None:
    # DeepSpeed reads these, and takes its device from LOCAL_RANK.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(device.index or rank), WORLD_SIZE=str(size), LOCAL_SIZE=str(size))
    dist.init_process_group(backend(device), store=store, rank=rank, world_size=size)
