"""The first training step: the backward pass, and the facts about the model as it stands then."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import is_

from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Hidden,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    join,
    may_be_missing,
    options,
    or_else,
)
from trainlint.stacks.core.logic import all_of, any_of, by_default, doubted, negation, test
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.checkpoint import Block
from trainlint.stacks.torch.distributed import BYPASSES_DDP, is_distributed
from trainlint.stacks.torch.dtypes import DType
from trainlint.stacks.torch.modules import PART_FROZEN, Module, Wrapper, parameters_in
from trainlint.stacks.torch.tensors import Parameter, Tensor, grad_of, history_of

MAX_PASSAGES_BACK = 3
ORIGIN = Hidden("how a pretrained model was loaded: a Record whose slots are facts of the model")
ADAPTER = Hidden("the adapter that peft added: a Record whose slots are facts of the model")


def backward(state: RunState, loss: Value, call: Call) -> Value:
    _pass_gradient(state, loss, call.get(None, "inputs"), call)
    state.ev.milestones += 1
    if state.facts["trains"].truth():
        return NONE
    state.note("trains", state.here(True, "training starts here", call.span))
    state.note("loss_has_grad", grad_of(loss))
    if state.facts["driver"] is MISSING:
        _plain_loop(state)
    return NONE


@library.function("unknown.backward")
def _unknown_backward(state: RunState, call: Call, name: str) -> Value:
    """`loss.backward()` on a loss from unmodelled code, or `engine.backward(loss)` on an unmodelled engine."""
    receiver, *arguments = call.args
    if (arguments or not state.called) and state.facts["driver"] is MISSING:
        state.note("driver", Unknown("the training step is run by code that is not modelled"))
        state.note("model", UNKNOWN)
    return backward(state, arguments[0] if arguments else receiver, call)


def _plain_loop(state: RunState) -> None:
    state.note("driver", Const("torch"))
    alone = by_default("none", "nothing wraps the model")
    state.note("sharding", state.fact("sharding", alone if is_distributed(state).truth() is not None else UNKNOWN))
    state.note("grad_scaler", state.fact("grad_scaler"))
    if state.facts[BYPASSES_DDP].truth() and state.called:
        state.note("sharding", Unknown("the forward pass does not go through DDP"))
    full = by_default(DType.fp32, "no autocast")
    state.note("precision", each(state.fact("autocast", NONE), lambda dtype: full if is_none(dtype) else dtype))
    learning = [module for module in state.called if any_of(p.grad for p in module.parameters()).truth() is not False]
    describe(state, max(learning, key=lambda module: len(module.parameters()), default=UNKNOWN))


def _pass_gradient(state: RunState, outputs: Value, targets: Value, call: Call) -> None:
    """Note what a backward pass from `outputs` does to the checkpointed blocks. `targets` restricts it."""
    history = history_of(outputs)
    blocks = [block for block in state.facts.slots if isinstance(block, Block) and block in history]
    # Of a loss that was not followed, all that is known is which blocks ran before it.
    presumed = isinstance(outputs, Unknown)
    blocks, state.since_backward = state.since_backward if presumed else blocks, []
    for block in blocks:
        repeats = _repeats(state, block, frozenset(blocks), call)
        if presumed or may_be_missing(state.facts[block]):
            repeats = all_of(repeats, join((TRUE, FALSE), "it is not known which forward passes the loss comes from"))
        state.flag((block.use, "repeated"), repeats)
        state.flag(
            (block.use, "partial_backward"), FALSE if is_none(targets) else _reaches(state, block, targets, call)
        )


def _repeats(state: RunState, block: Block, in_graph: frozenset[Block], call: Call) -> Value:
    """Whether an earlier passage through the block's module is part of the same graph."""
    twice = state.here(True, "a block runs twice for this backward pass", call.span)

    def search(earlier: Value, depth: int) -> Value:
        if not isinstance(earlier, Block) or not depth:
            return FALSE
        if earlier not in in_graph:
            return each(earlier.previous, lambda before: search(before, depth - 1))
        # Within one pass, a sampled layer may have stood for two different ones.
        sampled = any(module.stands_for_several for module in block.modules)
        distinct = earlier.outermost_call != block.outermost_call or not sampled
        return twice if distinct else UNKNOWN

    return each(block.previous, lambda earlier: search(earlier, MAX_PASSAGES_BACK))


def _reaches(state: RunState, block: Block, targets: Value, call: Call) -> Value:
    passes = state.here(True, "this asks for some gradients only", call.span)
    wanted = [targets] if isinstance(targets, Tensor) else state.ev.elements(targets).items
    inside = block.parameters()
    if any(target in block.inputs or target in inside for target in wanted):
        return passes
    known = list(parameters_in(state.ev, targets))
    if known and all(isinstance(target, Parameter) for target in known):
        return FALSE
    is_unseen = any(isinstance(target, Unknown) for target in (targets, *wanted))
    return doubted(passes, "what the gradient is taken with respect to is not known") if is_unseen else UNKNOWN


def describe(state: RunState, model: Value) -> None:
    """Note the facts about the model that is trained."""
    state.ev.for_each(model, lambda option: _describe(state, option))


def _describe(state: RunState, model: Value) -> None:
    while isinstance(model, Wrapper) and model.holds == "module":
        model = model.inner
    if not isinstance(model, Module):
        state.note("model", UNKNOWN)
        return
    state.trained = model
    state.note("model", TRUE)
    modules, parameters = model.modules(), model.parameters()
    opaque = not parameters or any(
        isinstance(module, Wrapper) and isinstance(module.inner, Unknown) for module in modules
    )
    for name, default in (("adapter", "none"), ("quantization", "none"), ("attention", "default")):
        state.note(f"model.{name}", UNKNOWN if opaque else by_default(default, f"no {name} is chosen"))
    for slot in (ORIGIN, ADAPTER):
        for record in options(model.find(slot)):
            for name, value in getattr(record, "slots", {}).items():
                state.note(f"model.{name}", value)
    adapters = [parameter["dtype"] for parameter in parameters if parameter.kind == "adapter"]
    weights = [parameter["dtype"] for parameter in parameters if parameter.kind != "adapter"]
    state.note("model.adapter_dtype", state.merged(adapters))
    state.note("model.dtype", weights[0] if weights else UNKNOWN)
    state.note("model.own_classes", Const(frozenset(module.class_name for module in modules if module.cls)))
    state.note(
        "model.stock",
        Const(any(not module.cls and not module.base.startswith(("torch", "peft")) for module in modules)),
    )
    state.note("model.has_config", _has_config(state, model))
    state.note(
        "zero_init", state.fact("model.zero_init", Const(any(parameter.partitioned for parameter in parameters)))
    )
    unseen = [Unknown("part of the model is not in the files")] if opaque else []
    frozen = (negation(parameter.grad) for parameter in parameters if parameter.grad is not TRUE)
    state.note("model.frozen", any_of([*frozen, or_else(model.find(PART_FROZEN), FALSE), *unseen]))
    _describe_trainable(state, _optimised(state, parameters), unseen)


def _has_config(state: RunState, model: Module) -> Value:
    config = state.ev.find_attribute(model, "config")
    if any(isinstance(option, Unknown) for option in options(config)):
        return UNKNOWN
    return each(config, lambda option: FALSE if option is MISSING else TRUE)


def _optimised(state: RunState, parameters: list[Parameter]) -> Sequence[Value]:
    """The parameters that an optimizer steps: those given to the script's own, or else all."""
    return [parameter for given in state.optimizers for parameter in given] or parameters


def _describe_trainable(state: RunState, parameters: Sequence[Value], unseen: list[Unknown]) -> None:
    known = [parameter for parameter in parameters if isinstance(parameter, Parameter)]
    unseen = unseen if len(known) == len(parameters) else [UNKNOWN]
    # Of several models in a plain loop, an optimizer that is not followed may step any.
    is_guess = not state.optimizers and constant(state.facts["driver"]) == "torch" and len(state.built) > 1
    # Most parameters share their values, so each pair is judged once. A set would cite tied pairs in any order.
    pairs = dict.fromkeys((parameter["dtype"], parameter.grad) for parameter in known if not parameter.quantized)
    ordered = sorted(pairs, key=lambda pair: str(constant(pair[0])) + str(pair[1].truth()))
    for half in (DType.fp16, DType.bf16):
        found = (all_of(test(dtype, partial(is_, half)), grad) for dtype, grad in ordered)
        trainable = any_of([*found, *unseen])
        state.note(
            f"model.trainable_{half.name}", doubted(trainable, "the optimizer is not known") if is_guess else trainable
        )
    undecayed = (parameter.grad for parameter in known if parameter.kind == "norm")
    state.note("model.trains_undecayed", any_of([*undecayed, state.fact("model.trains_bias"), *unseen]))
