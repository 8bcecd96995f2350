"""What a backward pass, a clearing and an optimizer's step each need of the others."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainlint.model import Reason
from trainlint.model.loop import LapseKind
from trainlint.script.containers import Dict, List
from trainlint.script.evaluator import Evaluator
from trainlint.script.objects import Slot
from trainlint.script.values import (
    MISSING,
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Items,
    Obj,
    Value,
    constant,
    now,
    options,
    present,
    reasons_of,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import doubted
from trainlint.stacks.core.state import RunState
from trainlint.stacks.torch import losses
from trainlint.stacks.torch.acts import LAST_BACKWARD, Did, Need, Subject, did, expect, last_backwards, training_loops
from trainlint.stacks.torch.tensors import Parameter, Tensor, history_of, origin_of

if TYPE_CHECKING:
    from trainlint.stacks.torch.modules import Module

_BUILT = Key("the script has built this optimizer. It is in doubt where none of its weights is known", bool)
CLIPPED = Key("the script clips the gradients", bool)
_SCALED = Key("the latest backward pass left scaled gradients", bool)
_LEAF = Key[object]("where the latest loss was made without a graph")
_NOTHING: frozenset[Obj] = frozenset()
_PLAIN = ("torch.", "transformers.", "bitsandbytes.")
"""Their optimizers' `step` applies the gradients, and does no more."""


class Holder(Subject):
    """An optimizer, as far as the order of the loop goes."""

    weights = Slot[Value](Const(_NOTHING))
    """The set of parameters that it may hold, where all of them are known."""
    cleared = Slot[Value](NONE)
    """The `Did` that last cleared all of its gradients."""
    cleared_each_turn = Slot[Value](NONE)
    """The `Did` of a clearing that no test guards."""
    stepped_in_some_turns = Slot[Value](NONE)
    """The `Did` of a step that follows only some of a loop's backward passes."""
    on_step = Slot[Value](NONE)
    """Its scheduler's `Native`."""

    def hold(self, given: Value) -> None:
        before, parameters = constant(self.weights), list(_perhaps_in(self.ev, given))
        is_known = before is not None and parameters and all(isinstance(one, Parameter) for one in parameters)
        self.weights = Const(before.union(parameters)) if is_known else UNKNOWN
        if self.base.startswith(_PLAIN):
            is_seen = any(isinstance(one, Parameter) for one in parameters)
            unseen = doubted(TRUE, "what the model, which is not followed, does to its own gradients")
            self.state.note(_BUILT.of(self), TRUE if is_seen else self.state.get(_BUILT.of(self), unseen))


def _perhaps_in(ev: Evaluator, given: Value, depth: int = 3) -> Iterator[Value]:
    for option in options(present(given)):
        if depth and isinstance(option, Dict | Items | List):
            for item in [option["params"]] if isinstance(option, Dict) else ev.elements(option).items:
                yield from _perhaps_in(ev, item, depth - 1)
        else:
            yield option


def weights_of(subject: Obj | None) -> frozenset[Obj]:
    """What an act on it touches; nothing where that is not known."""
    if isinstance(subject, Holder):
        return constant(subject.weights) or _NOTHING
    listing = getattr(subject, "parameters", None)
    return frozenset(listing() if listing else filter(None, [subject]))


def clear(subject: Holder | Module, call: Call) -> None:
    act = did(subject.ev, "zero_grad", subject, call)
    for optimizer in subject.state.subjects(_BUILT):
        if optimizer is subject or _NOTHING < weights_of(optimizer) <= weights_of(subject):
            optimizer.cleared = Const(act, (Reason("this clears the gradients", call.span),))
            if act.loops and call.site and _is_unguarded(call.site.node, act.loops[-1].node):
                optimizer.cleared_each_turn = optimizer.cleared
                _check_accumulation(optimizer)


def _is_unguarded(call: ast.AST, loop: ast.AST) -> bool:
    return any(isinstance(statement, ast.Expr) and statement.value is call for statement in getattr(loop, "body", ()))


def _check_accumulation(optimizer: Holder) -> None:
    """Either of the two acts may come first in the loop."""
    state, cleared = optimizer.state, constant(optimizer.cleared_each_turn)
    for stepped in map(constant, options(optimizer.stepped_in_some_turns)):
        if cleared and stepped and cleared.loops == stepped.loops and constant(state[keys.DRIVER]) == "torch":
            reasons = (*reasons_of(optimizer.cleared_each_turn), Reason("only some turns step", stepped.span))
            expect(state, Need("cleared-early", TRUE, reasons, is_fatal=False), Call(site=state.ev.site))


def backward(state: RunState, loss: Value, call: Call, called: list[Module], scaled: Value) -> None:
    origin = origin_of(loss)
    leaf = loss if isinstance(loss, Tensor) and origin.kind == "leaf" else None
    act = did(state.ev, "backward", leaf, call)
    state.note(LAST_BACKWARD, Const(act, (Reason("the gradients are computed here", call.span),)))
    state.note(_LEAF, Const(origin.site.span) if leaf and origin.site else MISSING)
    state.note(_SCALED, scaled)
    if not training_loops(state):
        return
    here = Reason("the gradients are computed here", call.span)
    if constant(state[keys.DRIVER]) == "deepspeed":
        expect(state, Need("no-step", TRUE, (here,), ("step",), None, called), call)
    if not (optimizers := list(state.subjects(_BUILT))):
        return
    learning = frozenset(weight for module in called for weight in module.parameters() if weight.grad.truth())
    for optimizer in optimizers:
        if not weights_of(optimizer) or weights_of(optimizer) & learning:
            reasons = (here, Reason("this optimizer never steps", optimizer.span))
            expect(state, Need("no-step", _seen(optimizer), reasons, ("step",), optimizer, [optimizer]), call)
    if all(map(weights_of, optimizers)):
        for need in _left_out(optimizers, learning, history_of(loss)):
            expect(state, need, call)


def _seen(optimizer: Holder) -> Value:
    return present(optimizer.state[_BUILT.of(optimizer)])


def _is_sgd(state: RunState) -> bool:
    """Its step grows with the gradient. Adam and its kin divide by the gradient's own size."""
    return {optimizer.class_name for optimizer in state.subjects(_BUILT)} == {"SGD"}


def _left_out(optimizers: list[Holder], learning: frozenset[Parameter], graph: frozenset[object]) -> Iterator[Need]:
    """Leaving pretrained weights out is a way to freeze them. New ones stay as they were initialised."""
    held = _NOTHING.union(*map(weights_of, optimizers))
    built = Reason("the optimizer is given its weights here", optimizers[-1].span)
    adapters = [weight for weight in learning if weight.kind == "adapter"]
    if adapters and held.isdisjoint(adapters):
        first = min(adapters, key=lambda weight: weight.born)
        yield Need(
            "left-out", TRUE, (built,), ("step",), first, [first, *optimizers], is_fatal=held.isdisjoint(learning)
        )
    for weight in sorted(learning - held, key=lambda weight: weight.born):
        if losses.OUTPUT in weight.slots and weight in graph:
            # A fixed random layer may be meant, but hardly behind layers that train.
            is_head = held.isdisjoint(learning) or not held.isdisjoint(history_of(weight[losses.OUTPUT]))
            reasons = (built, Reason("this layer is not among them", weight.span))
            yield Need("left-out", TRUE, reasons, ("step", "load"), weight, [weight, *optimizers], is_fatal=is_head)


def step(optimizer: Holder, call: Call) -> None:
    state = optimizer.state
    here = Reason("the optimizer steps here", call.span)
    if state[_BUILT.of(optimizer)] is not MISSING and state.ev.loops:
        holders = [optimizer, *weights_of(optimizer)]
        if _seen(optimizer).truth() or last_backwards(state):
            need = Need("no-backward", _seen(optimizer), (here,), ("backward",), optimizer, holders)
            _expect_gradient(optimizer, need, call)
        if loops := training_loops(state, optimizer.loops):
            # Clipping and unscaling shrink what is left over, so that it acts like momentum.
            piles_up = state[CLIPPED] is MISSING and state.get(_SCALED).truth() is False
            need = Need("no-zero-grad", _seen(optimizer), (here,), ("zero_grad",), optimizer, holders, loops)
            expect(state, need._replace(is_fatal=piles_up and _is_sgd(state)), call)
    if training_loops(state):
        if constant(state[keys.DRIVER]) == "torch":  # An optimizer that accelerate has prepared unscales.
            expect_unscaled(state, "scaled-step", here, call)
        losses.expect_divided(state, here, call)
        state.ev.for_each(optimizer.on_step, lambda hook: hook.invoke(state.ev, call))
    act, backwards = did(state.ev, "step", optimizer, call), last_backwards(state)
    is_each_turn = backwards and all(one.loops == act.loops and not one.is_periodic for one in backwards)
    if act.is_periodic and is_each_turn and constant(act.loops[-1].modulus) not in (None, 1):
        optimizer.stepped_in_some_turns = Const(act)
        _check_accumulation(optimizer)


def _expect_gradient(optimizer: Holder, need: Need, call: Call) -> None:
    state, cleared = optimizer.state, optimizer.cleared
    since = min(one.time if isinstance(one := constant(option), Did) else -1 for option in options(cleared))
    need = need._replace(times=(since, now()))
    if leaf := constant(state[_LEAF]):
        need = need._replace(kind="no-graph", reasons=(Reason("this tensor has no graph", leaf), *need.reasons))
    elif since > 0 and last_backwards(state):
        computed = reasons_of(state[LAST_BACKWARD])
        need = need._replace(kind="cleared-gradient", reasons=(*reasons_of(cleared), *computed, *need.reasons))
    expect(state, need, call)


def expect_unscaled(state: RunState, kind: LapseKind, here: Reason, call: Call) -> None:
    if state.get(_SCALED).truth() is not False and (backwards := last_backwards(state)):
        times = (min(act.time for act in backwards), now())
        scalers = [act.subject for act in state.trace.of(Did) if act.verb == "scale" and act.subject]
        holders = [*scalers, *state.subjects(_BUILT)]
        need = Need(kind, state.get(_SCALED), (here,), ("unscale",), None, holders, times=times)
        expect(state, need._replace(is_fatal=_is_sgd(state)), call)


def is_stepped(model: Module) -> bool:
    """Whether one of the script's optimizers may hold some of its trainable weights."""
    learning = {weight for weight in model.parameters() if weight.grad.truth()}
    held = map(weights_of, model.state.subjects(_BUILT))
    return bool(learning) and any(not weights or weights & learning for weights in held)
