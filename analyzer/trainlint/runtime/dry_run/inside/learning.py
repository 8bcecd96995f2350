"""Count the passes and steps, and see whether the weights can learn from them."""

from __future__ import annotations

import contextlib
import gc
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import order
from .patching import around
from .progress import now, reached, tell, tell_once, users_line

FIRST_BACKWARDS = 4
"""A step may have several losses, as a GAN's has."""
LOSS_SCALE = 16.0
"""A scaler starts far higher, and skips steps until it has come down."""


@dataclass
class _Seen:
    losses: list[float] = field(default_factory=list)
    backward_line: Any = None
    optimizer_line: Any = None
    has_optimizer: bool = False
    in_backward: bool = False
    backwards_at_step: int = 0
    reached: dict[int, Any] = field(default_factory=dict)
    """The weights that the first loss depends on."""
    sums: dict[tuple[int, int], str] = field(default_factory=dict)
    held: dict[int, Any] = field(default_factory=dict)
    """Those that an optimizer has stepped."""
    with_gradient: set[int] = field(default_factory=set)
    any_gradient: bool = False
    any_rate: bool = False
    names: dict[int, str] = field(default_factory=dict)


_seen = _Seen()


@around("torch.nn.modules.module", "Module._call_impl")
def _forward(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    now.forwards += bool(module._parameters)  # Image transforms are modules too.
    if now.steps and not (module.training or now.trainer_steps or torch.is_grad_enabled()):
        reached("an evaluation")
    output = original(module, *args, **kwargs)
    hidden: Any = (
        None if now.backwards or not isinstance(output, dict) else output.get("logits", output.get("last_hidden_state"))
    )
    if type(hidden) is torch.Tensor and not hidden.is_meta and hidden.isnan().any():
        tell_once("noise")
    return output


@around("torch.autograd", "backward")
def _backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if _seen.in_backward:  # Reentrant checkpointing.
        return original(tensors, *args, **kwargs)
    if type(tensors) is torch.Tensor and tensors.numel() == 1:
        _seen.losses.append(tensors.item())
        nodes = _graph(tensors) if now.backwards < FIRST_BACKWARDS else set()
        order.check_graph(nodes)
        if not now.backwards:
            _seen.backward_line, _seen.reached = users_line(), _leaves(nodes)
            _seen.sums = _sums()
    _seen.in_backward = True
    try:
        return original(tensors, *args, **kwargs)
    finally:
        _seen.in_backward = False
        now.backwards += 1


def _graph(loss: Any) -> set[Any]:
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += (following for following, _ in node.next_functions)
    return nodes


def _leaves(nodes: set[Any]) -> dict[int, Any]:
    leaves = (getattr(node, "variable", None) for node in nodes)
    return {id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)}


def _sums() -> dict[tuple[int, int], str]:
    """A sharded weight has no storage between its uses."""
    whole = {key: weight.data for key, weight in _seen.reached.items() if type(weight) is torch.nn.Parameter}
    present = {key: weight for key, weight in whole.items() if weight.untyped_storage().size()}
    return {(key, weight.numel()): str(weight.sum(dtype=torch.float64).item()) for key, weight in present.items()}


@around("torch.optim.optimizer", "Optimizer.__init__")
def _optimizer(original: Any, *args: Any, **kwargs: Any) -> None:
    _seen.has_optimizer, _seen.optimizer_line = True, _seen.optimizer_line or users_line()
    original(*args, **kwargs)


def _stepped(optimizer: Any, *_: Any) -> None:
    for group in optimizer.param_groups:
        _seen.any_rate |= bool(group.get("lr") != 0)
        for weight in group["params"]:
            _seen.held[id(weight)] = weight
            if weight.grad is not None or not weight.requires_grad or not weight.numel():
                _seen.with_gradient.add(id(weight))
            _seen.any_gradient |= weight.grad is not None or not weight.numel()
    if now.backwards > _seen.backwards_at_step or not now.backwards:
        now.steps, _seen.backwards_at_step = now.steps + 1, now.backwards
        tell("step", number=now.steps)
        if now.steps == 1 and (_idle() or _left_out()):
            _seen.names = _names()


def _idle() -> list[int]:
    return [key for key in _seen.held if key not in _seen.with_gradient]


def _left_out() -> list[int]:
    """An optimizer over flat or master copies, as DeepSpeed's and FSDP's are, holds none of the model's weights."""
    outside = [key for key in _seen.reached if key not in _seen.held]
    return outside if len(outside) < len(_seen.reached) else []


def _names() -> dict[int, str]:
    """The longest name is the one in the outermost module."""
    names: dict[int, str] = {}
    for module in (thing for thing in gc.get_objects() if issubclass(type(thing), torch.nn.Module)):
        with contextlib.suppress(Exception):
            for name, weight in module.named_parameters():
                names[id(weight)] = max(name, names.get(id(weight), ""), key=len)
    return names


@around("torch.amp.grad_scaler", "GradScaler._lazy_init_scale_growth_tracker")
def _scaler(original: Any, scaler: Any, *args: Any) -> Any:
    scaler._init_scale = LOSS_SCALE
    return original(scaler, *args)


@around("deepspeed.runtime.fp16.loss_scaler", "DynamicLossScaler.__init__")
def _deepspeed_scaler(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
    original(scaler, *args, **kwargs)
    scaler.cur_scale = min(scaler.cur_scale, LOSS_SCALE)


def summary() -> dict[str, Any]:
    return {
        **order.summary(),
        "has_no_graph": bool(_seen.backward_line) and not _seen.reached,
        "steps": now.steps,
        "backwards": now.backwards,
        "losses": [loss if math.isfinite(loss) else str(loss) for loss in _seen.losses],
        "backward_line": _seen.backward_line,
        "optimizer_line": _seen.optimizer_line,
        "has_optimizer": _seen.has_optimizer,
        "moved": any(_seen.sums.get(key, total) != total for key, total in _sums().items()),
        "any_gradient": _seen.any_gradient,
        "any_rate": _seen.any_rate,
        "idle": [_seen.names[key] for key in _idle() if key in _seen.names],
        "left_out": [_seen.names[key] for key in _left_out() if key in _seen.names],
    }


register_optimizer_step_post_hook(_stepped)
