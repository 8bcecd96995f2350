"""Announce each collective before it starts, so that trainlint can compare the ranks without waiting for a timeout."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from .patching import around, named
from .progress import now, tell, users_line

# For each collective, the names that torch has for it.
_SAME_SIZE = {
    "all_reduce": "all_reduce",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "all_gather": "all_gather_into_tensor all_gather_single",
    "reduce_scatter": "reduce_scatter_tensor reduce_scatter_single",
}
_ANY_SIZE = {
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_to_all": "all_to_all all_to_all_single",
    "gather": "gather",
    "scatter": "scatter",
    "barrier": "barrier",
}
_state = threading.local()
_joining = False


def _announce(name: str, group: Any, size: int | None = None) -> None:
    group = group or dist.group.WORLD
    if not _joining and isinstance(group, dist.ProcessGroup) and group.size() > 1:
        ranks = dist.get_process_group_ranks(group)
        key = "" if group is dist.group.WORLD else group.group_name
        tell("collective", name=name, group=key, ranks=ranks, size=size, line=users_line(), steps=now.steps)


def _collective(name: str, same_size: bool, original: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(_state, "inside", False):
        return original(*args, **kwargs)
    arguments = named(original, args, kwargs).arguments
    first = next(iter(arguments.values()), None)
    size = first.numel() * first.element_size() if same_size and isinstance(first, torch.Tensor) else None
    _announce(name, arguments.get("group"), size)
    _state.inside = True
    try:
        return original(*args, **kwargs)
    finally:
        _state.inside = False


for _table in (_SAME_SIZE, _ANY_SIZE):
    for _name, _functions in _table.items():
        around("torch.distributed torch.distributed.distributed_c10d", _functions)(
            partial(_collective, _name, _table is _SAME_SIZE)
        )


@around(
    "torch.distributed._functional_collectives",
    "all_gather_tensor all_gather_single all_reduce reduce_scatter_tensor reduce_scatter_single",
)
def _functional(original: Any, *args: Any, **kwargs: Any) -> Any:
    """DTensor's, as in `full_tensor()`."""
    _announce("a DTensor's collective", None)
    return original(*args, **kwargs)


# DDP's own collectives are made in C++.
_syncing: dict[int, Any] = {}
_synced: set[int] = set()


@around("torch.nn.parallel.distributed", "DistributedDataParallel.forward")
def _ddp_forward(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    rebuilds = not model._has_rebuilt_buckets and (model.static_graph or not model.find_unused_parameters)
    if torch.is_grad_enabled() and rebuilds and id(model) in _synced:
        _announce("DDP's broadcast of its buckets", model.process_group)
    if torch.is_grad_enabled() and model.require_backward_grad_sync:
        _syncing[id(model)] = model.process_group
    return original(model, *args, **kwargs)


@around("torch.nn.parallel.distributed", "DistributedDataParallel._distributed_broadcast_coalesced")
def _ddp_buffers(original: Any, model: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if tensors:
        _announce("DDP's broadcast of buffers", model.process_group)
    return original(model, tensors, *args, **kwargs)


@around("torch.autograd", "backward")
def _ddp_gradients(original: Any, *args: Any, **kwargs: Any) -> Any:
    _synced.update(_syncing)
    while _syncing:
        _announce("DDP's all_reduce of gradients", _syncing.popitem()[1])
    return original(*args, **kwargs)


@around("torch.distributed.algorithms.join", "Join.__enter__")
def _join(original: Any, *args: Any) -> Any:
    """A rank that has run out of data then mirrors the others' collectives in ways that cannot be seen from here."""
    global _joining
    _joining = True
    return original(*args)
