"""A training step under DeepSpeed."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from .machine import DTYPES, backend
from .outcome import Skip
from .recipe import Recipe
from .tiny_model import ADAPTER_RANK, WIDTH, TinyModel, batch, optimizer_for, tune

BUCKET_SIZE = 10_000
"""The default buckets would take gigabytes."""


def step_function(recipe: Recipe, device: torch.device) -> Callable[[], float]:
    import deepspeed

    _forbid_compiling(deepspeed)
    if device.type == "cpu" and hasattr(deepspeed, "get_accelerator"):
        # DeepSpeed asks whether the processor has fp16 instructions, but torch computes without them.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed(backend(device), auto_mpi_discovery=False)
    model = _build(deepspeed, recipe)
    engine = deepspeed.initialize(model=model, optimizer=optimizer_for(model), config=_config(recipe))[0]

    def step() -> float:
        loss = engine(batch(device))
        engine.backward(loss)
        engine.step()
        return float(loss.item())

    return step


def _forbid_compiling(deepspeed: Any) -> None:
    """A build takes minutes, and one that is cut short leaves a lock on which the real job would hang."""

    def refuse(builder: Any, *_: Any, **__: Any) -> NoReturn:
        raise Skip(f"DeepSpeed would have to compile its {builder.name} op")

    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False  # Optional, for the CPU only.
    builders = [importlib.import_module("deepspeed.ops.op_builder.builder").OpBuilder]
    for builder in builders:
        builder.jit_load = refuse
        builders.extend(builder.__subclasses__())


def _build(deepspeed: Any, recipe: Recipe) -> nn.Module:
    with deepspeed.zero.Init(config_dict_or_path=_config(recipe), enabled=recipe.zero_init):
        model = TinyModel(recipe.checkpoint)
    # DoRA reads the weights as it starts. peft gathers them itself only for a model that transformers loaded.
    with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=recipe.zero_init):
        model = tune(model, recipe)
    return model.to(DTYPES[recipe.cast]) if recipe.cast else model


def _config(recipe: Recipe) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_allow_untested_optimizer": True,
        # A dynamic loss scale would skip the first steps.
        "fp16": {"enabled": recipe.precision == "fp16", "loss_scale": 1},
        "bf16": {"enabled": recipe.precision == "bf16"},
        "zero_optimization": {
            "stage": recipe.zero_stage,
            **({} if recipe.efficient_linear else {"memory_efficient_linear": False}),  # Old releases lack the key.
            "reduce_bucket_size": BUCKET_SIZE,
            "allgather_bucket_size": BUCKET_SIZE,
            "stage3_prefetch_bucket_size": BUCKET_SIZE,
            "stage3_param_persistence_threshold": ADAPTER_RANK * WIDTH if recipe.small_adapters else 0,
        },
    }
