"""The first training step: the backward pass, and the facts about the model as it stands then."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import is_

from trainlint.model import Crash, Step
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Hidden,
    Obj,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    join,
    options,
    or_else,
    reasons_of,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import all_of, any_of, by_default, doubted, negation, test
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch import checkpoint, gradients, losses, samplers
from trainlint.stacks.torch.acts import did
from trainlint.stacks.torch.checkpoint import Block
from trainlint.stacks.torch.distributed import BYPASSES_DDP, is_distributed
from trainlint.stacks.torch.dtypes import DType
from trainlint.stacks.torch.modes import GRADIENTS_SWITCHED
from trainlint.stacks.torch.modules import BUILT, CALLED, PART_FROZEN, Module, Wrapper, parameters_in
from trainlint.stacks.torch.tensors import GraphEnd, Parameter, Tensor, grad_of, history_of

MAX_PASSAGES_BACK = 3
ONE = Const(1)
ORIGIN = Hidden("how a pretrained model was loaded: an object whose slots are keys of the run's state")
ADAPTER = Hidden("the adapter that peft added: an object whose slots are keys of the run's state")
TRAINED = Key[object]("the module that is trained")


@dataclass(frozen=True, eq=False)
class Optimizes:
    """An event: the script builds an optimizer."""

    parameters: Sequence[Value]


def optimize(state: RunState) -> None:
    """An optimizer steps. Before any backward pass that means nothing."""
    if state[keys.TRAINS] is not MISSING:
        state.ev.step(Step.OPTIMIZE)


@library.function("unknown.step")
def _unknown_step(state: RunState, call: Call, name: str) -> Value:
    """With arguments it is a scheduler's or an environment's, unless they lead to the optimizer."""
    did(state.ev, "schedule")
    if len(call.args) == 1 and not call.keywords:
        did(state.ev, "step")
    if state.ev.cautious:
        call.expose()
    optimize(state)
    return UNKNOWN


def backward(state: RunState, loss: Value, call: Call, scaled: Value = FALSE, divisor: Value = ONE) -> Value:
    """The loss may have been `scaled` against underflow, and a library may divide it for accumulation."""
    _pass_gradient(state, loss, call.get(None, "inputs"), call)
    state.ev.site = call.site or state.ev.site
    state.ev.step(Step.BACKWARD)
    called = list(state.subjects(CALLED))
    gradients.backward(state, loss, call, called, scaled)
    losses.backward(state, loss, call, divisor)
    samplers.backward(state, call, called)
    if state[keys.TRAINS].truth():
        return NONE
    state.note(keys.TRAINS, state.here(True, "training starts here", call.span))
    state.note(keys.LOSS_HAS_GRAD, grad_of(loss))
    if isinstance(loss, Tensor) and loss.grad.truth() is False:
        _raise_without_graph(state, loss, call)
    if state[keys.DRIVER] is MISSING:
        _plain_loop(state)
    return NONE


def _raise_without_graph(state: RunState, loss: Tensor, call: Call) -> None:
    called: list[Module] = list(state.subjects(CALLED))
    needs = [parameter.grad for module in called for parameter in module.parameters()]
    is_unseen = state.ev.cautious and any(part.has_gaps for module in called for part in module.modules())
    if not needs or is_unseen:
        return
    cuts = [source.reason for source in loss.history if isinstance(source, GraphEnd)]
    if all(need.truth() is False for need in needs):
        reasons, advice = reasons_of(*needs), "every weight is frozen: leave those that should learn trainable"
    elif cuts and state[GRADIENTS_SWITCHED] is MISSING:
        reasons = tuple(sorted(cuts, key=str))
        advice = "compute the loss from the model's output with autograd on, and without `detach` or `argmax`"
    else:
        return
    message = "element 0 of tensors does not require grad and does not have a grad_fn"
    crash = Crash("operation", "RuntimeError", message, reasons, advice=advice, phase="in its first step")
    state.ev.suspect(crash, call.site)


@library.function("unknown.backward")
def _unknown_backward(state: RunState, call: Call, name: str) -> Value:
    """`loss.backward()` on a loss from unmodelled code, or `engine.backward(loss)` on an unmodelled engine."""
    receiver, *arguments = call.args
    if (arguments or not any(state.subjects(CALLED))) and state[keys.DRIVER] is MISSING:
        state.note(keys.DRIVER, Unknown("the training step is run by code that is not modelled"))
        state.note(keys.MODEL, UNKNOWN)
    return backward(state, arguments[0] if arguments else receiver, call)


def _plain_loop(state: RunState) -> None:
    state.note(keys.DRIVER, Const("torch"))
    alone = by_default("none", "nothing wraps the model")
    state.note(keys.SHARDING, state.get(keys.SHARDING, alone if is_distributed(state).truth() is not None else UNKNOWN))
    state.note(keys.GRAD_SCALER, state.get(keys.GRAD_SCALER))
    called: list[Module] = list(state.subjects(CALLED))
    if state[BYPASSES_DDP].truth() and called:
        state.note(keys.SHARDING, Unknown("the forward pass does not go through DDP"))
    full = by_default(DType.fp32, "no autocast")
    state.note(keys.PRECISION, each(state.get(keys.AUTOCAST, NONE), lambda dtype: full if is_none(dtype) else dtype))
    learning = [module for module in called if any_of(p.grad for p in module.parameters()).truth() is not False]
    describe(state, max(learning, key=lambda module: len(module.parameters()), default=UNKNOWN))


def _pass_gradient(state: RunState, outputs: Value, targets: Value, call: Call) -> None:
    """Note what a backward pass from `outputs` does to the checkpointed blocks. `targets` restricts it."""
    history, presumed = history_of(outputs), isinstance(outputs, Unknown)
    # Of a loss that was not followed, all that is known is which blocks ran since the last one.
    since = max(constant(time) or 0 for time in options(state.ev.latest[Step.BACKWARD]))
    passages = [e for e in state.trace.events(Block) if (e.what.began > since if presumed else e.what in history)]
    in_graph = frozenset(passage.what for passage in passages)
    for block, certain in ((passage.what, passage.reached.known) for passage in passages):
        repeats = _repeats(state, block, in_graph, call)
        if presumed or not certain:
            repeats = all_of(repeats, join((TRUE, FALSE), "it is not known which forward passes the loss comes from"))
        state.flag(checkpoint.REPEATED.of(block.use), repeats)
        state.flag(
            checkpoint.PARTIAL_BACKWARD.of(block.use),
            FALSE if is_none(targets) else _reaches(state, block, targets, call),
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
        distinct = earlier.outermost_call is not block.outermost_call or not sampled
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
        state.note(keys.MODEL, UNKNOWN)
        return
    state.note(TRAINED, model)
    state.note(keys.MODEL, TRUE)
    modules, parameters = model.modules(), model.parameters()
    opaque = not parameters or any(
        isinstance(module, Wrapper) and isinstance(module.inner, Unknown) for module in modules
    )
    for key, name, default in (
        (keys.MODEL_ADAPTER, "adapter", "none"),
        (keys.MODEL_QUANTIZATION, "quantization", "none"),
        (keys.MODEL_ATTENTION, "attention", "default"),
    ):
        state.note(key, UNKNOWN if opaque else by_default(default, f"no {name} is chosen"))
    for slot in (ORIGIN, ADAPTER):
        state.ev.for_each(model.find(slot), lambda facts: _note_all(state, facts))
    adapters = [parameter["dtype"] for parameter in parameters if parameter.kind == "adapter"]
    weights = [parameter["dtype"] for parameter in parameters if parameter.kind != "adapter"]
    state.note(keys.MODEL_ADAPTER_DTYPE, state.merged(adapters))
    state.note(keys.MODEL_DTYPE, weights[0] if weights else UNKNOWN)
    state.note(keys.MODEL_OWN_CLASSES, Const(frozenset(module.class_name for module in modules if module.cls)))
    stock = [module for module in modules if not module.cls and not module.base.startswith(("torch", "peft"))]
    state.note(keys.MODEL_STOCK, Const(bool(stock)))
    state.note(keys.MODEL_HAS_CONFIG, _has_config(state, model))
    state.note(
        keys.ZERO_INIT, state.get(keys.MODEL_ZERO_INIT, Const(any(parameter.partitioned for parameter in parameters)))
    )
    unseen = [Unknown("part of the model is not in the files")] if opaque else []
    frozen = (negation(parameter.grad) for parameter in parameters if parameter.grad is not TRUE)
    state.note(keys.MODEL_FROZEN, any_of([*frozen, or_else(model.find(PART_FROZEN), FALSE), *unseen]))
    _describe_trainable(state, parameters, unseen, {weight for module in stock for weight in module.parameters()})


def _note_all(state: RunState, facts: Value) -> None:
    for key, value in facts.slots.items() if isinstance(facts, Obj) else ():
        state.note(key, value)


def _has_config(state: RunState, model: Module) -> Value:
    config = state.ev.find_attribute(model, "config")
    if any(isinstance(option, Unknown) for option in options(config)):
        return UNKNOWN
    return each(config, lambda option: FALSE if option is MISSING else TRUE)


def _describe_trainable(
    state: RunState, parameters: Sequence[Value], unseen: list[Unknown], stock: set[Parameter]
) -> None:
    """The parameters that count are those given to the script's own optimizers, or else all."""
    built = [event for event in state.trace.events(Optimizes) if event.what.parameters]
    certain = [parameter for event in built if event.reached.known for parameter in event.what.parameters]
    groups = [[*certain, *event.what.parameters] for event in built if not event.reached.known]
    groups += [certain or [*parameters]] if certain or not groups else []
    # Of several models in a plain loop, an optimizer that is not followed may step any.
    is_guess = not built and constant(state[keys.DRIVER]) == "torch" and len(list(state.subjects(BUILT))) > 1

    def holds(predicate: Callable[[Sequence[Parameter]], Iterable[Value]]) -> Value:
        def of_group(group: Sequence[Value]) -> Value:
            known = [parameter for parameter in group if isinstance(parameter, Parameter)]
            return any_of([*predicate(known), *(unseen if len(known) == len(group) else [UNKNOWN])])

        return join(map(of_group, groups), "which optimizer is built differs from one path to another")

    for key, half in ((keys.MODEL_TRAINABLE_FP16, DType.fp16), (keys.MODEL_TRAINABLE_BF16, DType.bf16)):
        trainable = holds(partial(_trainable_in, half))
        state.note(key, doubted(trainable, "the optimizer is not known") if is_guess else trainable)

    def undecayed(known: Sequence[Parameter]) -> Iterable[Value]:
        yield from (parameter.grad for parameter in known if parameter.kind == "norm")
        # Biases are not modelled, and the project's own layers are likely to have them.
        own = (parameter for parameter in known if parameter.kind != "adapter" and parameter not in stock)
        yield from (Unknown("a layer may have a bias") for parameter in own if parameter.grad.truth() is not False)
        yield state.get(keys.MODEL_TRAINS_BIAS)

    state.note(keys.MODEL_TRAINS_UNDECAYED, holds(undecayed))


def _trainable_in(half: DType, parameters: Sequence[Parameter]) -> Iterable[Value]:
    # Most parameters share their values, so each pair is judged once. A set would cite tied pairs in any order.
    pairs = dict.fromkeys((parameter["dtype"], parameter.grad) for parameter in parameters if not parameter.quantized)
    ordered = sorted(pairs, key=lambda pair: str(constant(pair[0])) + str(pair[1].truth()))
    return (all_of(test(dtype, partial(is_, half)), grad) for dtype, grad in ordered)
