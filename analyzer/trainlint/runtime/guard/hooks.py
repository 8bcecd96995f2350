"""Hooks that observe a job and cannot change or break it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class GuardError(RuntimeError):
    """The guard stopped a job that would crash, or silently fail to train."""


class Hook:
    """Calls `observe` and drops its result. A fault in it goes to `on_fault` and not to the job."""

    def __init__(
        self, observe: Callable[..., object] | None = None, on_fault: Callable[[Exception], None] | None = None
    ) -> None:
        self._observe, self._on_fault = observe, on_fault

    def __call__(self, *arguments: Any) -> None:
        if self._observe is None or self._on_fault is None:
            return
        try:
            self._observe(*arguments)
        except GuardError:
            raise
        except Exception as error:
            self._on_fault(error)

    def __reduce__(self) -> tuple[type[Hook], tuple[()]]:
        # A copy of the model, made for an average or saved whole, gets a hook that does nothing.
        return Hook, ()


class Hooks:
    """A set of hooks that are removed together."""

    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self._on_fault = on_fault
        self._handles: list[Any] = []

    def add(self, register: Callable[[Hook], object], observe: Callable[..., object]) -> None:
        self._handles.append(register(Hook(observe, self._on_fault)))

    def around(self, module: Any, enter: Callable[..., object], leave: Callable[..., object]) -> None:
        """`leave` also runs when the forward pass raises, except on torch before 2.1."""
        self.add(module.register_forward_pre_hook, enter)
        try:
            self.add(lambda hook: module.register_forward_hook(hook, always_call=True), leave)
        except TypeError:
            self.add(module.register_forward_hook, leave)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
