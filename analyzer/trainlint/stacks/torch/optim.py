"""Optimizers, the gradient scaler, `autograd.grad` and saving."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import partial

from trainlint.model import Fact, Reason, Save, Step
from trainlint.script import faults
from trainlint.script.containers import Dict
from trainlint.script.evaluator import Evaluator
from trainlint.script.objects import Slot
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Items,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    now,
    options,
    present,
)
from trainlint.stacks.core import keys, refusals
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import citing, truthy
from trainlint.stacks.core.state import Modelled, RunState, library
from trainlint.stacks.torch import shards
from trainlint.stacks.torch.acts import Need, Subject, did, expect, training_loops
from trainlint.stacks.torch.functions import Setting
from trainlint.stacks.torch.gradients import CLIPPED, Holder, clear, expect_unscaled, step, weights_of
from trainlint.stacks.torch.modules import Module, RawWeights, parameters_in, without_engine
from trainlint.stacks.torch.step import TRAINED, Optimizes, backward, optimize
from trainlint.stacks.torch.tensors import Tensor

USUAL_CLIP_LIMIT = 100
PATCHED_SCALER = Key("the script replaces the scaler's unscaling, to allow half-precision gradients", bool)
OWN_SCALER = Key("the script's own scaler scales the loss", bool)
GATHERED_BY_HAND = Key("the script has gathered the weights since it trained, and is taken to write those last", bool)


def check_numbers(ev: Evaluator, settings: Iterable[Value], call: Call) -> None:
    """Each of torch's optimizers checks that its settings are not negative."""
    for value in settings:
        if isinstance(constant(value), str):
            faults.attempt(ev, partial(operator.le, 0.0), [value], call.site)


class _Groups(Unknown):
    """An optimizer's `param_groups`, or one of them."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(exists=True)
        self.optimizer = optimizer

    def item(self, ev: Evaluator, key: Value) -> Value:
        return self if constant(key) == "params" or not isinstance(constant(key), str) else UNKNOWN

    def elements(self, ev: Evaluator) -> Items:
        return Items((self,), sampled=True)

    def set_item(self, ev: Evaluator, key: Value, value: Value) -> None:
        did(ev, "schedule", self.optimizer) if constant(key) == "lr" else self.escape(ev)

    def attribute(self, ev: Evaluator, name: str) -> None:
        self.escape(ev)

    def escape(self, ev: Evaluator) -> None:
        self.optimizer.filled = NONE
        self.expose()

    def expose(self) -> None:
        self.optimizer.expose()


class Optimizer(Holder):
    kind = Slot[Value](UNKNOWN)
    fused = Slot[Value](FALSE)
    filled = Slot[Value](NONE)
    """When it got its parameters, unless the script may have changed its groups since."""

    def call___init__(self, call: Call) -> None:
        self.state.trace.record(Optimizes(list(parameters_in(self.ev, call.get(0, "params", UNKNOWN)))))
        self.filled = Const(now())
        self.hold(call.get(0, "params", UNKNOWN))
        if self.base.startswith("torch."):
            check_numbers(self.ev, (call.get(1, "lr"), call.get(None, "eps"), call.get(None, "weight_decay")), call)
        self.fused = truthy(call.get(None, "fused", FALSE)) if self.base.startswith("torch.") else FALSE
        if self.base.startswith("torch."):
            lookup = refusals.arguments(call, {"momentum": 0, "dampening": 0} if len(call.args) < 3 else {})
            refusals.check(self.state, "torch.Optimizer", lookup, call.site, self.base.rpartition(".")[2])
        self.kind = self.state.here(
            self.base if self.cls is None else self.class_name, "the optimizer is built", call.span
        )
        self.state.note(keys.CALL.of(("optimizer", call.site)), call.with_args([self.kind]))

    def call_add_param_group(self, call: Call) -> None:
        self.hold(call.get(0, "param_group"))
        self.filled = NONE

    def invalidate(self, ev: Evaluator, why: str) -> None:
        self.filled = NONE
        super().invalidate(ev, why)

    def get_param_groups(self) -> Value:
        return _Groups(self)

    def call_step(self, call: Call) -> Value:
        closure = call.get(0, "closure")
        loss = NONE if is_none(closure) else self.ev.call(closure, Call(site=call.site))
        self.ev.site = call.site or self.ev.site
        self.ev.when(self.fused, lambda: self.ev.step(Step.FUSED_UNSCALE))
        is_sharded = self.state[shards.LATEST] is not MISSING
        if is_sharded and "param_groups" not in self.slots and (time := constant(self.filled)):
            shards.check_optimizer(self.state, weights_of(self), Reason("the optimizer is built here", self.span), time)
        step(self, call)
        optimize(self.state)
        return loss

    def call_zero_grad(self, call: Call) -> None:
        self.ev.step(Step.ZERO_GRAD)
        clear(self, call)


@library.class_(
    r"^torch\.optim\.(\w+\.)?(Adam\w*|SGD|RMSprop|Adagrad|Adafactor|Adadelta|NAdam|RAdam|Muon|LBFGS)$",
    r"^deepspeed\.ops\..*(Adam|Lion|Adagrad|Lamb)$",
    r"^bitsandbytes\.optim\.\w+$",
    r"^\w+\.(.*\.)?(Adam|AdamW|SGD|Lion|Lamb|LAMB|Prodigy)(8bit|32bit|ScheduleFree)?$",
    "transformers:AdamW",
    "transformers:Adafactor",
    "accelerate:DummyOptim",
)
def _optimizer(state: RunState, name: str) -> Optimizer:
    return Optimizer(state, name)


def note_optimizer(state: RunState, optimizer: Value) -> None:
    """The optimizer that the user's code hands to a library."""
    absent = Const("none")
    state.note(
        keys.OPTIMIZER,
        each(optimizer, lambda o: o.kind if isinstance(o, Optimizer) else absent if is_none(o) else UNKNOWN),
    )


class Scaler(Subject):
    enabled = Slot[Value](TRUE)

    def call___init__(self, call: Call) -> None:
        enabled = truthy(call.get(None, "enabled", TRUE))
        self.enabled = citing(enabled, *self.ev.because("the gradient scaler", call.span), first=True)

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        if "unscale" in name:
            self.state.note(PATCHED_SCALER, TRUE)

    def call_scale(self, call: Call) -> Value:
        self.state.note(OWN_SCALER, TRUE)
        self.state.note(keys.GRAD_SCALER, self.enabled)
        did(self.ev, "scale", self, call)
        return _Scaled(self, call.get(0, "outputs"))

    def call_unscale_(self, call: Call) -> None:
        self.ev.step(Step.UNSCALE)
        did(self.ev, "unscale", self, call)

    def call_step(self, call: Call) -> Value:
        optimizer = call.get(0, "optimizer")
        if not any(isinstance(one, Optimizer) and one.fused.truth() is not False for one in options(optimizer)):
            self.ev.step(Step.UNSCALE)
        did(self.ev, "unscale", self, call)
        if loops := training_loops(self.state, self.loops):
            need = Need(
                "no-scale", self.enabled, (Reason("the scaler steps here", call.span),), ("scale",), self, [self]
            )
            expect(self.state, need, call)
            expect(self.state, need._replace(kind="no-update", verbs=("update",), loops=loops), call)
        return self.ev.call_method(optimizer, "step", Call(site=call.site))

    def call_update(self, call: Call) -> None:
        did(self.ev, "update", self, call)


class _Scaled(Modelled):
    """A scaled loss. It is a class of its own so that the step is seen even where the loss is unknown."""

    def __init__(self, scaler: Scaler, loss: Value) -> None:
        super().__init__(scaler.state)
        self.scaler, self.loss = scaler, loss

    def call_backward(self, call: Call) -> Value:
        return backward(self.state, self.loss, call, scaled=self.scaler.enabled)


@library.class_("torch:GradScaler")
def _scaler(state: RunState, name: str) -> Scaler:
    return Scaler(state, name)


@library.function("torch:clip_grad_norm_", "torch:clip_grad_norm", "torch:clip_grad_value_")
def _clip(state: RunState, call: Call, name: str) -> Value:
    state.note(CLIPPED, TRUE)
    limit = constant(call.get(1, "clip_value" if "value" in name else "max_norm"))
    # A limit may be meant for scaled gradients, or be infinite to measure their norm.
    if (isinstance(limit, int | float) and limit <= USUAL_CLIP_LIMIT) or state.ev.cautious:
        expect_unscaled(state, "scaled-clip", Reason("the gradients are clipped here", call.span), call)
    return SOMETHING


@library.function("torch.autograd.grad")
def _grad(state: RunState, call: Call, name: str) -> Value:
    backward(state, call.get(0, "outputs"), Call([], {"inputs": call.get(1, "inputs")}, call.site))
    return Items((Tensor(state, UNKNOWN, UNKNOWN),), sampled=True)


@library.function("torch.autograd.backward")
def _backward(state: RunState, call: Call, name: str) -> Value:
    return backward(state, call.get(0, "tensors"), call)


def raw_weights(value: Value, depth: int = 2) -> RawWeights | None:
    """The tensor straight from a model that this is, or holds."""
    if isinstance(value, RawWeights):
        return value
    if isinstance(value, Tensor) and value.shows_weights:
        return RawWeights(value.state[TRAINED])
    entries = value.entries() if depth and isinstance(value, Dict) else ()
    return next(filter(None, (raw_weights(present(item), depth - 1) for _, item in entries)), None)


def save_raw(state: RunState, saved: Value, function: str, call: Call, path: Value = NONE) -> None:
    """`path` is given where each rank that makes the call writes there."""
    if not (weights := raw_weights(saved)):
        return
    shards.write(weights.pieces, function, call, path)
    if not call.span or state[GATHERED_BY_HAND] is not MISSING or state.ev.contexts[shards.GATHERED].truth():
        return
    trained = {module for root in options(state[TRAINED]) if isinstance(root, Module) for module in root.modules()}
    if trained.intersection(options(without_engine(weights.owner))):
        state.trace.record(Save(call.span, Fact(), "raw", function), call.span)


def save_pretrained(model: Module, call: Call, only_adapter: bool) -> None:
    """transformers 4.57 gathers FSDP2's tensors if every rank calls it. peft 0.17 does not, but a later one may."""
    given = call.get(None, "state_dict")
    if weights := RawWeights(model, model.pieces(only_adapter)) if is_none(given) else raw_weights(given):
        may_gather = not (only_adapter and model.state.since("peft", "0.18").truth() is False)
        is_fsdp2 = weights.pieces and weights.pieces.unit.sharder == "fsdp2"
        save_raw(model.state, weights, "save_pretrained", call, UNKNOWN if is_fsdp2 and may_gather else NONE)


def gather(state: RunState) -> Value:
    _supersede_raw_saves(state)
    if state[keys.TRAINS] is not MISSING:
        state.note(GATHERED_BY_HAND, TRUE)
    return Setting(shards.GATHERED, TRUE)


def _supersede_raw_saves(state: RunState) -> None:
    """A script that goes on to gather the weights writes them again, properly."""
    for save in state.trace.of(Save):
        if save.kind == "raw":
            state.trace.retract(Save, save.span)


def save_by_config(state: RunState, function: str, call: Call) -> Value:
    _supersede_raw_saves(state)
    if call.span and state[TRAINED] is not MISSING:
        state.trace.record(Save(call.span, Fact(), "by-config", function), call.span)
    return SOMETHING


@library.function("torch.save", "safetensors:save_file")
def _save(state: RunState, call: Call, name: str) -> Value:
    save_raw(state, call.get(0, "obj"), name, call, call.get(1, "f" if name == "torch.save" else "filename", UNKNOWN))
    return NONE
