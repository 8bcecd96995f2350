"""Follows one forward pass, module by module."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from trainlint.model import Fact, FlashUse, Reason
from trainlint.runtime.guard.checkpoints import CheckpointLog, Running
from trainlint.runtime.guard.frames import listed, module_of, span_of, tensors_in
from trainlint.runtime.guard.hooks import Hook, Hooks


class ForwardTrace:
    """Starts inside the root module's call, so it hooks only the modules below."""

    def __init__(self, root: Any, on_fault: Callable[[Exception], None]) -> None:
        self._root = root
        self._running = [Running("", root, grad_enabled=True)]
        self._gave_fp32: list[str] = []
        self._already_raised = sys.exc_info()[1]
        self._hooks = Hooks(on_fault)
        self.checkpoints = CheckpointLog(self._running, lambda observe: Hook(observe, on_fault))
        self.flash: FlashUse | None = None

    def start(self) -> None:
        import torch

        for name, module in self._root.named_modules():
            if module is not self._root and not isinstance(module, torch.jit.ScriptModule):
                self._hooks.around(module, partial(self._enter, name), partial(self._leave, name))

    def stop(self) -> None:
        self._hooks.remove()

    def failure(self) -> BaseException | None:
        """The exception that is unwinding the forward pass. The innermost module to ask is the one blamed."""
        error = sys.exc_info()[1]
        if error is None or error is self._already_raised:
            return None
        self.flash = self.flash or self._fp32_flash_call(error)
        return error

    def _enter(self, name: str, module: Any, _inputs: object) -> None:
        import torch

        self.checkpoints.module_starts(name, module)
        self._running.append(Running(name, module, torch.is_grad_enabled()))

    def _leave(self, name: str, module: Any, _inputs: object, output: object) -> None:
        if not self.failure() and _holds_fp32(output):
            self._gave_fp32.append(name)
        if self._running[-1].module is module:
            self._running.pop()

    def _fp32_flash_call(self, error: BaseException) -> FlashUse | None:
        for (caller, line), (callee, _) in pairwise(traceback.walk_tb(error.__traceback__)):
            if not module_of(callee).startswith("flash_attn") or not callee.f_code.co_name.startswith("flash_attn"):
                continue
            given = callee.f_locals
            inputs = [name for name in ("q", "k", "v", "qkv", "kv") if _holds_fp32(given.get(name))]
            if not inputs:
                return None
            current = self._running[-1]
            who = f"{current.name or 'the model'} ({type(current.module).__name__})"
            reasons = [Reason(f"{who} hands float32 {listed(inputs)} to {callee.f_code.co_name}")]
            if sources := [name for name in self._gave_fp32 if name.rpartition(".")[0] == current.name]:
                reasons.append(Reason(f"float32 came out of {listed(sources)}"))
            return FlashUse(span_of(caller, line), reached=Fact.of(True), fp32=Fact.of(True, *reasons))
        return None


def _holds_fp32(value: object) -> bool:
    import torch

    return any(tensor.dtype is torch.float32 for tensor in tensors_in(value))
