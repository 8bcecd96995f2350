"""Really train the tiny model for a few steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from . import wrappers, zero
from .local_group import process_group
from .machine import DTYPES, take_device
from .outcome import Skip, Wrong
from .recipe import Recipe
from .tiny_model import TinyModel, batch, optimizer_for, trainable, tune

STEPS = 3
"""ZeRO-3 records its first step and replays it from the second, so one step is not enough."""
MAX_STEPS = 40
"""A dynamic loss scale skips steps, and leaves the loss as it is, until it has come down."""


def train(**settings: Any) -> str:
    recipe, device = Recipe(**settings), take_device()
    with process_group(recipe, device) as ranks:
        torch.manual_seed(0)
        step = _torch_step(recipe, device) if recipe.zero_stage is None else zero.step_function(recipe, device)
        losses = [step() for _ in range(STEPS)]
        while losses[-1] == losses[0] and len(losses) < MAX_STEPS:
            losses.append(step())
    course = f"the loss went from {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps"
    if not all(map(math.isfinite, losses)) or losses[-1] >= losses[0]:
        raise Wrong(f"it does not learn: {course}")
    if recipe.grad_scaler and recipe.trainable_dtype == "bf16" and device.type == "cpu":
        raise Skip("the CPU's scaler takes bf16 gradients; only a GPU's can refuse them")
    if recipe.needs_peer and ranks == 1:
        raise Skip("it trains on one rank, but this fault can take two to show")
    return course


def _torch_step(recipe: Recipe, device: torch.device) -> Callable[[], float]:
    model = tune(TinyModel(recipe.checkpoint).to(DTYPES[recipe.weights]), recipe)
    model = wrappers.wrap(model.to(device), recipe, device)
    optimizer = optimizer_for(model)
    scaler = _scaler(device) if recipe.grad_scaler else None

    def step() -> float:
        with wrappers.autocast(device, recipe.precision):
            loss = model(batch(device))
        (scaler.scale(loss) if scaler else loss).backward()
        if missing := sum(parameter.grad is None for parameter in trainable(model)):
            raise Wrong(f"{missing} of {len(trainable(model))} trainable weights get no gradient")
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def _scaler(device: torch.device) -> Any:
    # At the default scale the first steps overflow and are skipped.
    if hasattr(getattr(torch, "amp", None), "GradScaler"):
        return torch.amp.GradScaler(device.type, init_scale=1.0)
    if device.type == "cpu":
        raise Skip("this torch has no gradient scaler for the CPU")
    return torch.cuda.amp.GradScaler(init_scale=1.0)
