"""torch's own ways to spread a model over processes and to mix precisions."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any

import torch
from torch import nn

from .machine import DTYPES
from .outcome import Skip
from .recipe import Recipe
from .tiny_model import Block


def autocast(device: torch.device, precision: str) -> Any:
    return contextlib.nullcontext() if precision == "fp32" else torch.autocast(device.type, dtype=DTYPES[precision])


def wrap(model: nn.Module, recipe: Recipe, device: torch.device) -> nn.Module:
    if recipe.sharding == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if recipe.sharding == "fsdp1":
        return _fsdp1(model, recipe, device)
    if recipe.sharding == "fsdp2":
        return _fsdp2(model, recipe, device)
    return model


def _fsdp1(model: nn.Module, recipe: Recipe, device: torch.device) -> nn.Module:
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
    from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

    def is_unit(module: nn.Module) -> bool:
        """The units of peft's `fsdp_auto_wrap_policy`, which itself takes only transformers models."""
        weight = getattr(module, "weight", None)
        is_trainable_leaf = not list(module.children()) and weight is not None and weight.requires_grad
        return isinstance(module, Block) or (recipe.wraps_adapters and is_trainable_leaf)

    if not recipe.wraps_adapters:
        model.to(DTYPES[recipe.weights])  # A unit holds one dtype.
    dtype = DTYPES.get(recipe.fsdp_dtype)
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=functools.partial(lambda_auto_wrap_policy, lambda_fn=is_unit),
        mixed_precision=MixedPrecision(param_dtype=dtype, reduce_dtype=dtype, buffer_dtype=dtype),
        device_id=device,
        use_orig_params=not recipe.wraps_adapters,
    )


def _fsdp2(model: nn.Module, recipe: Recipe, device: torch.device) -> nn.Module:
    try:
        fsdp = importlib.import_module("torch.distributed.fsdp")
        if not hasattr(fsdp, "fully_shard"):
            fsdp = importlib.import_module("torch.distributed._composable.fsdp")
        from torch.distributed.device_mesh import init_device_mesh
    except ImportError as error:
        raise Skip("this torch has no FSDP2") from error

    model.to(DTYPES[recipe.weights])  # A unit holds one dtype.
    mesh = init_device_mesh(device.type, (1,))
    policy = fsdp.MixedPrecisionPolicy(param_dtype=DTYPES.get(recipe.fsdp_dtype))
    for unit in [*(module for module in model.modules() if isinstance(module, Block)), model]:
        fsdp.fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model
