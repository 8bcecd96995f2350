"""The guard as a callback of transformers' Trainer."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from trainlint.runtime.guard.first_step import PATIENCE_SECONDS, Guard, guard
from trainlint.runtime.guard.messages import COMPILED, NOT_CHECKED, say


class GuardCallback:
    """`Trainer(..., callbacks=[GuardCallback()])`. The options are `guard`'s.

    It does not derive from `TrainerCallback`, so that naming it imports no library.
    """

    def __init__(self, *, stop: bool = True, ignore: Collection[str] = (), patience: float = PATIENCE_SECONDS) -> None:
        self._options: dict[str, Any] = {"stop": stop, "ignore": ignore, "patience": patience}
        self.guard: Guard | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **context: Any) -> None:
        self.on_train_end()
        if args.torch_compile:
            say(f"{NOT_CHECKED}: {COMPILED}")
            return
        optimizer = context.get("optimizer")
        scaler = getattr(optimizer, "scaler", None)
        self.guard = guard(model, optimizer=getattr(optimizer, "optimizer", optimizer), scaler=scaler, **self._options)

    def on_step_end(self, *_: object, **__: object) -> None:
        if self.guard:
            self.guard.close()

    on_train_end = on_step_end

    def __getattr__(self, event: str) -> Callable[..., None]:
        if event.startswith("on_"):
            return lambda *_, **__: None
        raise AttributeError(event)
