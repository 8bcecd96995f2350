"""Watch the order of the project's own loop, for the lapses that `check` looks for too."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from .patching import around
from .progress import now, tell_once, users_line

USUAL_CLIP_LIMIT = 100
_TWICE = {
    ("LogSoftmaxBackward0", "SoftmaxBackward0"): "softmax-twice",
    ("BinaryCrossEntropyWithLogitsBackward0", "SigmoidBackward0"): "sigmoid-twice",
}


@dataclass
class _LeftOver:
    """One of the gradients that an optimizer has stepped with."""

    weight: Any
    gradient: Any
    numbers: Any
    is_added_to: bool = False


@dataclass
class _Seen:
    is_scaled: bool = False
    cleared_line: Any = None
    """Of a clearing since the latest backward pass."""
    step_line: Any = None
    cleared_at_step: Any = None
    schedulers: list[tuple[Any, Any]] = field(default_factory=list)


_seen = _Seen()
_left_over = WeakIdKeyDictionary()


def _lapse(kind: str) -> None:
    if not now.trainer_steps:
        tell_once("lapse", lapse=kind, line=users_line())


@around("torch.autograd", "backward")
def _backward(original: Any, *args: Any, **kwargs: Any) -> Any:
    _seen.cleared_line = None
    for optimizer, left in list(_left_over.items()):
        is_kept = left.weight.grad is left.gradient
        if is_kept and (left.gradient.any() if left.is_added_to else torch.equal(left.gradient, left.numbers)):
            left.is_added_to = True
        else:
            del _left_over[optimizer]
    return original(*args, **kwargs)


@around("torch.optim.optimizer", "Optimizer.zero_grad")
@around("torch.nn.modules.module", "Module.zero_grad")
def _clear(original: Any, *args: Any, **kwargs: Any) -> Any:
    _seen.cleared_line = users_line()
    return original(*args, **kwargs)


def _stepped(optimizer: Any, *_: Any) -> None:
    if now.trainer_steps:
        return
    _seen.step_line, _seen.cleared_at_step = users_line(), _seen.cleared_line
    left = _left_over.pop(optimizer, None)
    if left and left.is_added_to and left.weight.grad is left.gradient:
        _lapse("no-zero-grad")
    # A library that steps with flat or sharded copies also clears them.
    weights = (one for group in optimizer.param_groups for one in group["params"] if type(one) is torch.nn.Parameter)
    plain = (one for one in weights if type(one.grad) is torch.Tensor and not one.grad.is_sparse)
    if (weight := next((one for one in plain if one.grad.any()), None)) is not None:
        _left_over[optimizer] = _LeftOver(weight, weight.grad, weight.grad.detach().clone())


@around("torch.amp.grad_scaler", "GradScaler.scale GradScaler.unscale_ GradScaler.update")
def _scaling(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    _seen.is_scaled = original.__name__ == "scale" and scaler.is_enabled()
    return original(scaler, *args, **kwargs)


@around("torch.nn.utils", "clip_grad_norm_ clip_grad_value_")
def _clip(original: Any, *args: Any, **kwargs: Any) -> Any:
    limit = args[1] if args[1:] else kwargs.get("max_norm", kwargs.get("clip_value"))
    if _seen.is_scaled and isinstance(limit, (int, float)) and limit <= USUAL_CLIP_LIMIT:
        _lapse("scaled-clip")
    return original(*args, **kwargs)


def check_graph(nodes: Iterable[Any]) -> None:
    for node in nodes:
        for given, _ in node.next_functions[:1]:
            if kind := _TWICE.get((type(node).__name__, type(given).__name__)):
                _lapse(kind)


@around("torch.optim.lr_scheduler", "LRScheduler.__init__")
def _scheduler(original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    original(scheduler, *args, **kwargs)
    _seen.schedulers.append((scheduler, users_line()))


def summary() -> dict[str, Any]:
    is_idle = all(getattr(scheduler, "last_epoch", None) == 0 for scheduler, _ in _seen.schedulers)
    idle = next((line for _, line in _seen.schedulers if is_idle), None)
    return {"step_line": _seen.step_line, "cleared_line": _seen.cleared_at_step, "idle_schedule_line": idle}


register_optimizer_step_post_hook(_stepped)
