"""Learning-rate schedules: how long each is, and how often it therefore has to be stepped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

from trainlint.model import Reason
from trainlint.script.functions import Function
from trainlint.script.loops import Loop
from trainlint.script.objects import Slot
from trainlint.script.operators import arithmetic
from trainlint.script.paths import PathEnded
from trainlint.script.values import (
    FALSE,
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Native,
    Value,
    constant,
    is_none,
    reasons_of,
)
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.acts import Need, Subject, certainty, did, expect, shared, training_loops
from trainlint.stacks.torch.batches import Batches, through_loader
from trainlint.stacks.torch.gradients import Holder

_WARM_UP_FROM_ZERO = frozenset({"linear", "cosine", "cosine_with_restarts", "polynomial", "constant_with_warmup"})
"""`get_scheduler`'s names for them, in transformers 4.57.6's optimization.py."""
ONE_CYCLE_RISE = 0.3


class Scheduler(Subject):
    built = Slot[Value](TRUE)
    length = Slot[Value](UNKNOWN)
    warm_up = Slot[Value](UNKNOWN)
    starts_at_zero = Slot[Value](FALSE)
    has_callable = False

    def call___init__(self, call: Call) -> None:
        self.built = self.state.here(True, "the script builds a scheduler", call.span)
        self.has_callable = len(call.args) > 3 or not is_none(call.get(None, "lr_scheduler_callable"))
        by_name = self.base.endswith("get_scheduler")
        self.store({"optimizer": (optimizer := call.get(int(by_name), "optimizer", UNKNOWN))})
        name = constant(call.get(0, "name")) if by_name else self.class_name
        if isinstance(optimizer, Holder):
            is_plain = name and not (self.cls or name.endswith(("constant", "constant_schedule", "DummyScheduler")))
            optimizer.on_step = Native(self._expect_steps) if is_plain or self.ev.cautious else NONE
        if is_none(call.get(None, "last_epoch")) and not self.cls:
            self._measure(name or "", call.with_args(call.args[1 + by_name :]))

    def _measure(self, name: str, call: Call) -> None:
        if name == "CosineAnnealingLR":
            self.length = call.get(0, "T_max")
        elif name == "OneCycleLR":
            total, per_epoch = call.get(1, "total_steps"), call.get(3, "steps_per_epoch")
            self.length = per_epoch if isinstance(per_epoch, Batches) else total
            self.warm_up = arithmetic(self.ev, "Mult", self.length, call.get(4, "pct_start", Const(ONE_CYCLE_RISE)))
        elif name == "LambdaLR" and isinstance(factor := call.get(0, "lr_lambda"), Function):
            with self.ev.muted(), suppress(PathEnded):
                self.starts_at_zero = Const(constant(self.ev.call(factor, Call([Const(0)]))) == 0)
        elif name in _WARM_UP_FROM_ZERO or (name.endswith("_with_warmup") and "min_lr" not in name):
            self.warm_up, self.length = call.get(0, "num_warmup_steps"), call.get(1, "num_training_steps")
            self.starts_at_zero = Const(isinstance(self.warm_up, Batches) or _number(self.warm_up) > 0)

    def _expect_steps(self, call: Call) -> None:
        """Its optimizer steps here."""
        loops = through_loader(training_loops(self.state))
        stays_cold = isinstance(self.warm_up, Batches) or _number(self.warm_up) >= _epochs(loops) > 1
        by_batch = bool(loops) and (stays_cold or isinstance(self.length, Batches))
        optimizer = self["optimizer"]
        assert isinstance(optimizer, Holder)
        reasons = (Reason("the schedule is made here", self.span), Reason("the optimizer steps here", call.span))
        need = Need("no-schedule", TRUE, reasons, ("schedule",), optimizer, [self, optimizer])
        expect(self.state, need._replace(is_fatal=bool(self.starts_at_zero.truth())), call)
        if by_batch or (loops and self.ev.cautious):
            expect(self.state, need._replace(kind="slow-schedule", loops=loops, is_fatal=False), call)

    def call_step(self, call: Call) -> None:
        optimizer, loops = self["optimizer"], through_loader(self.ev.loops)
        did(self.ev, "schedule", optimizer if isinstance(optimizer, Holder) else None, call)
        is_plain = not call.args and not call.keywords and certainty(self.ev).truth()
        if is_plain and _number(self.length) == _epochs(loops) > 1 and not shared(loops, self.loops):
            sized = Reason("its length is the number of epochs", self.span)
            reasons = (Reason("this steps it after every batch", call.span), sized, *reasons_of(self.length)[:1])
            expect(self.state, Need("fast-schedule", TRUE, reasons, is_fatal=False), call)


def _number(value: Value) -> float:
    return plain if isinstance(plain := constant(value), int | float) else 0


def _epochs(loops: Sequence[Loop]) -> int:
    """How often the innermost of them starts; 0 where that is not known."""
    return math.prod(loop.turns or 0 for loop in loops[:-1])


@library.class_(
    r"^torch\.optim\.lr_scheduler\.(\w+LR|_?LRScheduler|ReduceLROnPlateau|CosineAnnealingWarmRestarts)$",
    r"^(transformers|diffusers)\.(optimization\.)?get_(scheduler|\w+_schedule\w*)$",
    "accelerate:DummyScheduler",
)
def _scheduler(state: RunState, name: str) -> Scheduler:
    return Scheduler(state, name)
