"""Activation checkpointing: what goes into a block, what is inside it, and in which mode it is recomputed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from trainlint.model import Change, Reason, SetKey, SetValue, Span
from trainlint.model.checkpointing import RefusedCall
from trainlint.script.containers import Dict, List
from trainlint.script.convert import to_fact
from trainlint.script.evaluator import Evaluator
from trainlint.script.values import (
    FALSE,
    MISSING,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    External,
    Items,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    join,
    now,
    options,
)
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import all_of, any_of, doubted, labelled_if, negation, pick, truthy
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.dtypes import BLOCK, DEPTH, FORWARD, NO_GRAD
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.tensors import Parameter, Tensor, grad_of, history_of, open_block, tensors_in

UNSEEN = Key("checkpointing may be on in a way that was not followed", bool)
FORCED_MODE = Key[object]("the `Mode` that a framework's patch of torch's checkpoint forces")
LAST_PASSAGE = Key[object]("the latest `Block` that ran this module")

# Each is noted of one `Use`, and becomes the field of `CheckpointUse` with its name.
ACTIVE = Key("a step gets to this use", bool)
REENTRANT = Key("it is reentrant", bool)
TRAINABLE = Key("its blocks hold trainable weights", bool)
FROZEN = Key("its blocks hold frozen weights of this kind", bool)
STARVED = Key("a block with trainable weights gets no input that needs a gradient", bool)
REPEATED = Key("a block runs twice for one backward pass", bool)
PARTIAL_BACKWARD = Key("a backward pass for some gradients only goes through it", bool)
HIDDEN_INPUTS = Key("the inputs that need a gradient are inside containers", bool)
HIDDEN_OUTPUTS = Key("its outputs are inside containers", bool)
CACHE = Key("its blocks write a KV cache", bool)
RECAST_INPUTS = Key("an FSDP2 unit inside it casts float32 inputs", bool)
SHARES_GRAPH = Key("two of its blocks use one computed tensor that is no input of theirs", bool)
_CAPTURED = Key("a block has used this tensor, and it was no input of that block", bool)

_NON_REENTRANT_ONLY = ("debug", "context_fn")
TORCH_KEYWORDS = (
    *("function", "use_reentrant", "preserve_rng_state", "determinism_check", "early_stop"),
    *("respect_saved_tensors_hooks", *_NON_REENTRANT_ONLY),
)


@dataclass(frozen=True, eq=False)
class Mode(Value):
    """A choice of checkpointing mode, and where the user would change it."""

    reentrant: Value
    explicit: bool = False
    place: Span | None = None
    keys: tuple[str, ...] = ("use_reentrant",)
    strays: tuple[Reason, ...] = ()
    """Keys beside the mode that torch does not know."""
    verifies: bool = True
    """Whether torch compares what is recomputed with what was saved."""

    def joined(self, other: Value) -> Value | None:
        if not isinstance(other, Mode):
            return None
        reentrant = join((self.reentrant, other.reentrant), "checkpointing is enabled in more than one way")
        return Mode(reentrant, self.explicit and other.explicit, self.place, self.keys)

    def changes(self, reentrant: bool) -> tuple[Change, ...]:
        if self.explicit and isinstance(self.reentrant, Const) and self.reentrant.literal:
            return (SetValue(self.reentrant.literal, reentrant),)
        return (SetKey(self.place, self.keys, reentrant),) if self.place else ()


@dataclass(frozen=True)
class Use:
    kind: Literal["call", "model", "wrapper", "deepspeed"]
    span: Span | None
    mode: Mode = field(compare=False)
    keywords: tuple[Reason, ...] = field(default=(), compare=False)


@dataclass(eq=False)
class Block(Value):
    """One passage through a checkpoint."""

    use: Use
    inputs: frozenset[object]
    modules: list[Module] = field(default_factory=list)
    touched: list[Parameter] = field(default_factory=list)
    """The parameters that its code uses directly."""
    given: list[Value] = field(default_factory=list)
    """The arguments of its modules."""
    depth: int = 0
    outermost_call: Value = MISSING
    """Tells apart two forward passes of the model."""
    previous: Value = MISSING
    """The last passage through the same module, on the path that led here."""
    began: int = field(default_factory=now)

    @property
    def learner(self) -> Module | None:
        """The first of its modules with weights that train."""
        return next((m for m in self.modules if any(p.grad.truth() is not False for p in m.parameters())), None)

    def parameters(self) -> list[Parameter]:
        return list(dict.fromkeys([*(p for module in self.modules for p in module.parameters()), *self.touched]))


def run_block(state: RunState, use: Use, function: Value, call: Call, active: Value = TRUE) -> Value:
    ev = state.ev
    if ev.contexts[NO_GRAD].truth():
        return ev.call(function, call)
    if isinstance(forced := state[FORCED_MODE], Mode) and use.kind in ("call", "model"):
        use = Use(use.kind, use.span, forced, use.keywords)
    arguments = [*call.args, *call.keywords.values()]
    depth, outer = constant(ev.contexts[DEPTH]) or 0, open_block(state)
    block = Block(use, history_of(Items(tuple(arguments))), depth=depth, outermost_call=ev.contexts[FORWARD])
    state.trace.record(use, use)
    state.note(ACTIVE.of(use), active)
    state.note(REENTRANT.of(use), use.mode.reentrant)
    with ev.within(BLOCK, block):
        output = ev.call(function, call)
    if outer:
        outer.modules += block.modules
    state.trace.record(block)
    if module := block.learner:
        block.previous = state[LAST_PASSAGE.of(module)]
        state.note(LAST_PASSAGE.of(module), block)
    direct = any_of([*map(grad_of, arguments), *([UNKNOWN] if call.more_args else [])])
    trainable = _describe(state, block, direct, arguments)
    if direct.truth() and not call.more_args:
        _note_captures(state, block, arguments)
    state.flag(HIDDEN_OUTPUTS.of(use), each(output, lambda result: _hides_tensors(state, result, call)))
    return _through(output, block, pick(use.mode.reentrant, direct, any_of((direct, trainable))))


def _describe(state: RunState, block: Block, direct: Value, arguments: list[Value]) -> Value:
    """Note the block's facts, and tell whether it holds trainable weights."""
    use, parameters = block.use, block.parameters()
    unseen = [] if block.modules or parameters else [Unknown("what the checkpointed function calls is not known")]
    trainable = any_of([*(parameter.grad for parameter in parameters), *unseen])
    containers = [argument for argument in arguments if isinstance(argument, Items | List | Dict)]
    nested = any_of(grad_of(tensor) for container in containers for tensor in tensors_in(container))
    recomputed = any_of((direct, trainable))
    for kind in ("linear", "other"):
        held = (parameter for parameter in parameters if (parameter.kind == "linear") == (kind == "linear"))
        frozen = any_of([*(negation(p.grad) for p in held if p.grad is not TRUE), *unseen])
        frozen = frozen if use.mode.verifies else Unknown("torch's check of the recompute is turned off")
        state.flag(FROZEN.of((use, kind)), _reasons_of_first(frozen, recomputed))
    state.flag(TRAINABLE.of(use), trainable)
    state.flag(HIDDEN_INPUTS.of(use), all_of(nested, negation(direct)))
    state.flag(STARVED.of(use), _reasons_of_first(_lacks_grad(direct, arguments), trainable, negation(nested)))
    return trainable


def _note_captures(state: RunState, block: Block, arguments: list[Value]) -> None:
    """A reentrant block's backward pass stops at its inputs, but goes on into the graph of any other tensor."""
    older = {one for one in block.given if type(one) is Tensor and one.born < block.began and one.grad.truth()}
    for tensor in older.difference(*map(tensors_in, arguments)):
        if any(isinstance(source, Parameter) and source.grad.truth() for source in tensor.history):
            state.flag(SHARES_GRAPH.of(block.use), state.get(_CAPTURED.of(tensor)))
            state.note(_CAPTURED.of(tensor), TRUE)


def _reasons_of_first(cause: Value, *conditions: Value) -> Value:
    return all_of(cause, *(each(c, lambda o: Const(o.value) if isinstance(o, Const) else o) for c in conditions))


def _lacks_grad(direct: Value, arguments: list[Value]) -> Value:
    first = grad_of(arguments[0]) if arguments and isinstance(arguments[0], Tensor) else UNKNOWN
    # The hidden state needs no gradient, and the other arguments are likely masks and positions.
    if isinstance(direct, Unknown) and first.truth() is False:
        return doubted(negation(first), "another of the block's arguments may need a gradient")
    return negation(direct)


def _hides_tensors(state: RunState, output: Value, call: Call) -> Value:
    if isinstance(output, Dict) and any(isinstance(tensor, Tensor) for tensor in tensors_in(output)):
        return Const(True, (Reason("the function returns a dict", output.span or call.span),))
    return UNKNOWN if isinstance(output, Unknown) else FALSE


def _through(output: Value, block: Block, grad: Value) -> Value:
    def passed(value: Value) -> Value:
        if isinstance(value, Items):
            return Items(tuple(each(item, passed) for item in value.items), value.sampled, value.length)
        if not isinstance(value, Tensor):
            return value
        return Tensor(value.state, value.dtype, grad, value.history | block.inputs | {block})

    return each(output, passed)


def as_switch(value: Value) -> Value:
    """A name from a module that is not on disk may be a constant of either value."""
    return Unknown(f"it comes from {value.name}") if isinstance(value, External) else truthy(value)


def verifies(call: Call) -> bool:
    return bool(constant(call.get(None, "determinism_check")) != "none")


def mode_of_call(state: RunState, call: Call) -> Mode:
    given = call.get(None, "use_reentrant")
    absent = Const(True, (Reason("use_reentrant is not given, so torch runs it reentrant", call.span),))
    reentrant = each(given, lambda value: absent if is_none(value) else as_switch(value))
    return Mode(reentrant, not any(map(is_none, options(given))), call.span, verifies=verifies(call))


def forwarded(call: Call) -> tuple[Call, tuple[Reason, ...]]:
    """The call that the wrapped function gets, and the keywords that the reentrant mode refuses."""
    keywords = {name: value for name, value in call.keywords.items() if name not in TORCH_KEYWORDS}
    refused = [*keywords, *(name for name in _NON_REENTRANT_ONLY if call.get(None, name).truth())]
    reasons = tuple(
        Reason(name, call.keyword_span(name)) for name in refused if call.keywords[name] is call.get(None, name)
    )
    return Call(call.args[1:], keywords, call.site, call.more_args), reasons


@library.function("torch.utils.checkpoint.checkpoint", "torch.utils.checkpoint.checkpoint_sequential")
def _checkpoint(state: RunState, call: Call, name: str) -> Value:
    if name.endswith("sequential"):
        mode = mode_of_call(state, Call([], {"use_reentrant": call.get(3, "use_reentrant")}, call.site))
        layers = state.ev.elements(call.get(0, "functions"))
        chain = _Chain(layers.items) if layers.items else UNKNOWN
        return run_block(
            state,
            Use("call", call.span, mode),
            chain,
            Call([call.get(2, "input")], site=call.site),
            checkpointed_here(state, call),
        )
    inner, keywords = forwarded(call)
    use = Use("call", call.span, mode_of_call(state, call), keywords)
    return run_block(state, use, call.get(0, "function"), inner, checkpointed_here(state, call))


def checkpointed_here(state: RunState, call: Call) -> Value:
    return state.here(True, "checkpointed here", call.span)


@dataclass(slots=True, eq=False)
class _Chain(Value):
    layers: tuple[Value, ...]

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        hidden = call.get(0)
        for layer in self.layers:
            hidden = ev.call(layer, Call([hidden], site=call.site))
        return hidden


@library.function("torch.utils.checkpoint.CheckpointFunction.apply")
def _reentrant_function(state: RunState, call: Call, name: str) -> Value:
    use = Use("call", call.span, Mode(state.here(True, "this is torch's reentrant function", call.span), True))
    return run_block(state, use, call.get(0), call.with_args(call.args[2:]), checkpointed_here(state, call))


def refuse(state: RunState, what: str, error: str, advice: str, when: Value) -> None:
    """Record a call that raises where `when` holds, unless the script is ready for that very exception."""
    if any(option.truth() for option in options(when)) and error.partition(":")[0] not in state.ev.expected:
        state.attempt(RefusedCall(what, to_fact(when, bool), error, advice), what)


@dataclass(slots=True, eq=False)
class Checkpointer(Value):
    """The `_gradient_checkpointing_func` that transformers gives a model."""

    state: RunState
    mode: Mode
    switch: Value

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        inner, keywords = forwarded(call)
        use = Use("model", call.span, self.mode, (*self.mode.strays, *keywords))
        return run_block(self.state, use, call.get(0), inner, self.switch)

    def joined(self, other: Value) -> Value | None:
        mode = self.mode.joined(other.mode) if isinstance(other, Checkpointer) else None
        return Checkpointer(self.state, mode, self.switch) if isinstance(mode, Mode) else None


def frozen_kind(state: RunState, use: Use) -> Value:
    linear, other = state[FROZEN.of((use, "linear"))], state[FROZEN.of((use, "other"))]

    return labelled_if("other", other, labelled_if("linear", linear, Const("none")))
