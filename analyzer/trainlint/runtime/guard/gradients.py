"""Which trainable weights a step leaves without a gradient."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from trainlint.runtime.guard.hooks import Hooks


class GradientWatch:
    def __init__(self, model: Any, on_fault: Callable[[Exception], None]) -> None:
        self._model = model
        self._reached: set[str] = set()
        self._hooks = Hooks(on_fault)

    def start(self) -> None:
        """DeepSpeed takes each gradient away as it arrives, so `.grad` alone does not tell."""
        for name, weight in self._trainable().items():
            self._hooks.add(weight.register_hook, partial(self._note, name))

    def stop(self) -> None:
        self._hooks.remove()

    def at_step_of(self, optimizer: Any) -> list[str] | None:
        """The weights without a gradient; None if the optimizer trains some other model."""
        trainable = self._trainable()
        stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        own = {name: weight for name, weight in trainable.items() if id(weight) in stepped}
        # An optimizer over flat or master copies, as DeepSpeed's is, holds none of the model's weights.
        if not own and not self._reached:
            return None
        return [name for name, weight in (own or trainable).items() if not self._has_gradient(name, weight)]

    def _trainable(self) -> dict[str, Any]:
        return {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}

    def _note(self, name: str, gradient: object) -> None:
        if gradient is not None:
            self._reached.add(name)

    def _has_gradient(self, name: str, weight: Any) -> bool:
        on_another_rank = weight.numel() == 0 and not hasattr(weight, "ds_id")
        return name in self._reached or weight.grad is not None or on_another_rank
