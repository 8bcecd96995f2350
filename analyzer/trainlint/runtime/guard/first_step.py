"""Watches a model's first training step, and applies the rules before its backward pass."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainlint import registry
from trainlint.model import Fact, Finding, Run
from trainlint.runtime.guard.forward import ForwardTrace
from trainlint.runtime.guard.frames import callers, is_a, listed, module_of, tensors_in
from trainlint.runtime.guard.gradients import GradientWatch
from trainlint.runtime.guard.hooks import GuardError, Hook, Hooks
from trainlint.runtime.guard.live_run import read_run, unwrapped
from trainlint.runtime.guard.messages import CHECKED, COMPILED, NOT_CHECKED, describe, say
from trainlint.runtime.guard.ranks import Vote, rank

START_UP_RULES = ("TL3", "TL4")
"""A job that has reached its first step is past the faults of its configs and its launch."""
PATIENCE_SECONDS = 60.0


def guard(
    model: Any,
    *,
    optimizer: Any = None,
    scaler: Any = None,
    stop: bool = True,
    ignore: Collection[str] = (),
    patience: float = PATIENCE_SECONDS,
) -> Guard:
    """Check `model` in its first training step. Call it on every rank, before or after the model is wrapped.

    An error raises `GuardError` on all ranks at the end of the first forward pass, or with `stop=False` is only
    printed. `ignore` lists rules by name or code. `patience` is how many seconds a rank waits for the others' verdicts.
    Give `optimizer` and `scaler` to have the trainable weights' dtypes checked.
    """
    if not is_a(model, "Module"):
        raise TypeError(f"trainlint.guard needs a torch module, and got {type(model).__name__}")
    if isinstance(ignore, str):
        ignore = [ignore]
    watcher = Guard(model, optimizer, scaler, stop, ignore, patience)
    Hook(watcher.start, watcher.give_up)()
    return watcher


class Guard:
    """`findings` fills at the end of the first forward pass, and `without_gradient` at the first optimizer step."""

    def __init__(
        self, model: Any, optimizer: Any, scaler: Any, stop: bool, ignore: Collection[str], patience: float
    ) -> None:
        self.findings: list[Finding] = []
        self.without_gradient: list[str] = []
        self._model, self._optimizer, self._scaler = unwrapped(model), optimizer, scaler
        self._stop, self._ignore = stop, frozenset(ignore)
        self._vote = Vote(patience)
        self._root_hooks, self._step_hook = Hooks(self.give_up), Hooks(self.give_up)
        self._gradients = GradientWatch(self._model, self.give_up)
        self._trace: ForwardTrace | None = None
        self._run = Run()
        self._judged = self._done = self._rule_failed = False

    def start(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        self._root_hooks.around(self._model, self._forward_starts, self._forward_ends)
        self._step_hook.add(register_optimizer_step_pre_hook, self._optimizer_steps)
        if _is_compiled(self._model):
            self._stand_down(COMPILED)
            self.close()

    def close(self) -> None:
        """Remove every hook now. The guard does so itself when the second step begins."""
        self._done = True
        if self._trace:
            self._trace.stop()
        self._trace = None
        self._gradients.stop()
        self._root_hooks.remove()
        self._step_hook.remove()

    def give_up(self, error: Exception) -> None:
        """A fault of the guard's own ends the guard, and not the job."""
        self._stand_down(f"it failed with {registry.describe(error)}")

    def _stand_down(self, why: str) -> None:
        # torch may be looping over the hooks just now, so they go when the next forward pass starts.
        if not self._done:
            self._done = True
            with suppress(Exception):
                say(f"{NOT_CHECKED}: {why}")
            with suppress(Exception):
                self._vote.cast()

    def _forward_starts(self, module: Any, _inputs: object) -> None:
        import torch

        if self._done:
            self.close()
        elif (
            module is self._model and module.training and torch.is_grad_enabled() and not (self._judged or self._trace)
        ):
            if any(module_of(frame) == "torch._dynamo.eval_frame" for frame in callers()):
                self._stand_down(COMPILED)
                return
            self._run = read_run(module, self._optimizer, self._scaler)
            self._trace = ForwardTrace(module, self.give_up)
            self._trace.start()

    def _forward_ends(self, _module: Any, _inputs: object, output: object) -> None:
        trace, self._trace = self._trace, None
        if trace is None:
            return
        trace.stop()
        checkpointing = trace.checkpoints.finish()
        if self._done:
            return
        if trace.failure() is None:
            self._judged = True
            self._gradients.start()
            needs_gradient = any(tensor.requires_grad for tensor in tensors_in(output))
            self._judge(replace(self._run, checkpointing=checkpointing, loss_has_grad=Fact.of(needs_gradient)))
        elif trace.flash:
            # The kernel's own exception is already stopping this rank.
            self.findings = self._apply(replace(self._run, flash_calls=(trace.flash,), flash_fp32=trace.flash.fp32))
            text = "\n".join(map(describe, self.findings))
            say(text)
            self._vote.cast(text)

    def _apply(self, run: Run) -> list[Finding]:
        rules = [rule for rule in registry.load_rules() if not rule.code.startswith(START_UP_RULES)]
        if not rules:
            raise LookupError("no rules are installed")
        findings, failures = registry.apply_rules([r for r in rules if self._ignore.isdisjoint((r.code, r.name))], run)
        self._rule_failed = bool(failures)
        for failure in failures:
            say(failure)
        return findings

    def _judge(self, run: Run) -> None:
        self.findings = self._apply(run)
        fatal = [finding for finding in self.findings if self._stop and finding.severity == "error"]
        for finding in self.findings:
            if finding not in fatal and (rank() == 0 or finding.severity == "error"):
                say(describe(finding))
        objection = own = "\n".join(map(describe, fatal))
        # A store that is gone must not hide this rank's own errors.
        with suppress(RuntimeError):
            self._vote.cast(own)
            objection = self._vote.outcome()
        if self._stop and (own or objection):
            self.close()
            raise GuardError(f"trainlint stopped the job before its first backward pass\n{own or objection}")
        if rank() == 0 and not (self.findings or objection or self._rule_failed):
            say(CHECKED)

    def _optimizer_steps(self, optimizer: Any, *_: object) -> None:
        missing = None if self._done else self._gradients.at_step_of(optimizer)
        if missing is None:
            return
        if not self._judged:
            self._stand_down("the model was not called in training mode before the first optimizer step")
            return
        self._done = True
        self._gradients.stop()
        self.without_gradient = missing
        if missing and rank() == 0:
            say(f"warning: {len(missing)} trainable weights got no gradient in the first step: {listed(missing, 8)}")


def _is_compiled(model: Any) -> bool:
    return any(is_a(part, "OptimizedModule") or getattr(part, "_compiled_call_impl", None) for part in model.modules())
