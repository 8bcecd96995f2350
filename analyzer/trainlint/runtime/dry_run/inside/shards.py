"""Tell of an optimizer that steps the parameters which FSDP has replaced, and of each save of this rank's shards."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from .patching import around
from .progress import now, tell_once, users_line

_FIRST_STEPS = 2
_replaced = WeakIdKeyDictionary()
"""For each old parameter, its sharder and the line that called it."""
_built = WeakIdKeyDictionary()


@around(
    "torch.distributed.fsdp._fully_shard._fsdp_param torch.distributed._composable.fsdp._fsdp_param",
    "FSDPParam.__init__",
)
def _fsdp2(original: Any, self: Any, param: Any, *args: Any, **kwargs: Any) -> None:
    original(self, param, *args, **kwargs)
    _replaced[param] = "fsdp2", users_line()


@around("torch.distributed.fsdp._flat_param", "FlatParamHandle.__init__")
def _fsdp1(original: Any, self: Any, params: Any, *args: Any, **kwargs: Any) -> None:
    original(self, params, *args, **kwargs)
    if not self._use_orig_params:
        _replaced.update((param, ("fsdp1", users_line())) for param in params)


@around("torch.optim.optimizer", "Optimizer.__init__")
def _optimizer(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    _built[self] = users_line()
    original(self, *args, **kwargs)


def _stepped(optimizer: Any, *_: Any) -> None:
    groups = optimizer.param_groups if _replaced and now.steps <= _FIRST_STEPS else ()
    for weight in (weight for group in groups for weight in group["params"]):
        if weight in _replaced and weight.requires_grad and weight.grad is None:
            sharder, sharded = _replaced[weight]
            return tell_once("stale-optimizer", sharder=sharder, line=_built.get(optimizer), sharded=sharded)
    return None


@around("torch safetensors.torch", "save save_file")
def _save(original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if len(args) > 1 and isinstance(args[1], (str, os.PathLike)) and (sharder := next(_sharders(args[0]), None)):
        tell_once("saved", sharder=sharder, line=users_line(), path=os.path.abspath(args[1]))
    return result


def _sharders(saved: Any, depth: int = 2) -> Iterator[str]:
    """Of the weights in it that are not whole. With `use_orig_params`, nothing tells FSDP1's from whole ones."""
    for name, value in saved.items() if depth and isinstance(saved, dict) else ():
        kind = type(value).__name__
        if kind == "ShardedTensor" or (kind == "Tensor" and str(name).endswith("_flat_param")):
            yield "fsdp1"
        elif kind == "DTensor" and value.to_local().numel() < value.numel():
            yield "fsdp2"
        yield from _sharders(value, depth - 1)


register_optimizer_step_post_hook(_stepped)
