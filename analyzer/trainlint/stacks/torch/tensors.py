"""Tensors, of which only the dtype, the need for a gradient and the checkpoints passed through are followed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

from trainlint.model import Cast, Fact, Reason, Span
from trainlint.script.containers import Dict, List, Slice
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
    Hidden,
    Items,
    Native,
    Obj,
    Site,
    Unknown,
    Value,
    constant,
    each,
    join,
    options,
    or_else,
    present,
    reasons_of,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import any_of, citing, doubted, pick, truthy
from trainlint.stacks.core.state import RunState
from trainlint.stacks.torch import shards
from trainlint.stacks.torch.acts import SPENT, did, note_total
from trainlint.stacks.torch.dtypes import (
    AUTOCAST,
    BLOCK,
    COMPUTE,
    FLOAT,
    INTEGER,
    LOADING,
    NO_GRAD,
    SCALAR,
    SCRIPTED,
    DType,
    named,
    promote,
)

if TYPE_CHECKING:
    from trainlint.stacks.torch.checkpoint import Block

KEEPS_DTYPE = frozenset(
    {"view", "reshape", "transpose", "permute", "contiguous", "flatten", "unflatten", "squeeze", "unsqueeze", "t"}
    | {"expand", "expand_as", "view_as", "repeat", "repeat_interleave", "split", "chunk", "unbind", "narrow", "flip"}
    | {"clone", "cuda", "cpu", "masked_fill", "index_select", "gather", "tril", "triu", "roll", "neg"}
    | {"abs", "clamp", "tanh", "sigmoid", "relu", "silu", "gelu", "dropout", "pad", "cos", "sin", "movedim"}
)
# From AT_FORALL_FP32 and its neighbours in torch 2.13.0's ATen/autocast_mode.h; `normalize` calls `norm`.
_WIDENED = frozenset(
    {"pow", "rsqrt", "exp", "log", "softmax", "log_softmax", "softplus", "layer_norm", "group_norm", "normalize"}
    | {"sum", "norm", "cumsum"}
)
_REDUCTIONS = frozenset({"sum", "norm", "mean", "var", "std"})
DIFFERENTIABLE = frozenset(
    {"square", "sqrt", "logsigmoid", "einsum", "cosine_similarity", "conv1d", "conv2d", "interpolate", "where"}
    | {"cross_entropy", "mse_loss", "nll_loss", "l1_loss", "kl_div", "binary_cross_entropy_with_logits"}
    | {"binary_cross_entropy", "smooth_l1_loss"}
)
_NUMBERS = frozenset({"size", "dim", "numel", "item", "tolist", "all", "any"})
_SIZES: dict[object, Value] = {DType.fp32: Const(4), DType.fp16: Const(2), DType.bf16: Const(2)}
_TO_INTEGERS = frozenset({"long", "int", "bool", "argmax", "eq", "ne", "nonzero"})


class Number(Unknown):
    """A size, or a number computed from one: unknown, but no tensor."""

    def operate(self, ev: Evaluator, operator: str, other: Value) -> Value | None:
        return self if isinstance(other, Const | Number) else None

    def item(self, ev: Evaluator, key: Value) -> Value:
        return self

    def elements(self, ev: Evaluator) -> Items:
        return Items((self,), sampled=True)

    def joined(self, other: Value) -> Value | None:
        return other if isinstance(other, Unknown) else None


NUMBER = Number("it depends on the data", exists=True)


_ADDED_HISTORY = Hidden("what operations in place have added to a tensor's history")


@dataclass(slots=True, eq=False)
class _Sources(Value):
    sources: frozenset[object]

    def joined(self, other: Value) -> Value | None:
        return _Sources(self.sources | other.sources) if isinstance(other, _Sources) else None


_ORIGIN = Hidden("the last operation that changed a tensor's numbers, or their places")
_RESHAPES = frozenset(
    {"view", "reshape", "transpose", "permute", "contiguous", "flatten", "squeeze", "unsqueeze", "clone", "cuda", "cpu"}
)


@dataclass(slots=True, eq=False)
class Origin(Value):
    """An operation, such as "softmax", "divided", "leaf" or "[1:]". That of a loss is its reduction."""

    kind: str
    site: Site | None = None
    operand: Value = UNKNOWN


_NO_ORIGIN = Origin("")


class GraphEnd(NamedTuple):
    """In a tensor's history: a line past which no gradient flows back."""

    reason: Reason


class Tensor(Obj):
    __slots__ = ("_history", "state", "whole")

    def __init__(
        self, state: RunState, dtype: Value, grad: Value = FALSE, history: frozenset[object] = frozenset()
    ) -> None:
        super().__init__()
        self.state = state
        self.slots.update(dtype=dtype, requires_grad=grad)
        self._history = history
        self.whole: Tensor | None = None
        """What this may be a view of."""

    @property
    def history(self) -> frozenset[object]:
        """The checkpointed blocks and the leaf tensors that a gradient from here may flow back to."""
        added = present(self[_ADDED_HISTORY])
        return self._history | added.sources if isinstance(added, _Sources) else self._history

    def depend_on(self, sources: frozenset[object]) -> None:
        self.state.ev.write(self, _ADDED_HISTORY, _Sources(self.history | sources))

    @property
    def dtype(self) -> Value:
        return self.slots["dtype"]

    @property
    def grad(self) -> Value:
        return self.slots["requires_grad"]

    def made_by(self, kind: str, operand: Value = UNKNOWN) -> Tensor:
        self.slots[_ORIGIN] = Origin(kind, self.state.ev.site, operand)
        return self

    def made_as(self, source: Value) -> Tensor:
        if isinstance(source, Tensor) and _ORIGIN in source.slots:
            self.slots[_ORIGIN] = source[_ORIGIN]
        return self

    def like(self, dtype: Value | None = None) -> Tensor:
        return result_of(self.state, dtype or self.dtype, [self])

    def truth(self) -> bool | None:
        return None

    def joined(self, other: Value) -> Value | None:
        if type(self) is not Tensor or type(other) is not Tensor:
            return None
        why = "it depends on the data"
        dtype, grad = join((self.dtype, other.dtype), why), join((self.grad, other.grad), why)
        return Tensor(self.state, dtype, grad, self.history | other.history)

    def is_instance(self, class_name: str) -> bool | None:
        return True if class_name.endswith(".Tensor") else False if class_name.startswith("builtins.") else None

    def view(self, *others: Value) -> Tensor:
        part = result_of(self.state, self.dtype, [self, *others])
        part.whole = self
        return part

    @property
    def source(self) -> Tensor:
        return self.whole.source if self.whole else self

    @property
    def shows_weights(self) -> bool:
        """Whether it is a parameter, or a view or copy of one."""
        return isinstance(self.source, Parameter)

    def _without_graph(self, dtype: Value) -> Tensor:
        site = self.state.ev.site if self.grad.truth() else None
        cuts = {GraphEnd(Reason("the graph ends here", site.span))} if site else ()
        return Tensor(self.state, dtype, FALSE, frozenset(cuts))

    def detached(self) -> Tensor:
        twin = self._without_graph(self.dtype)
        twin.whole = self if self.shows_weights else None
        return twin

    def item(self, ev: Evaluator, key: Value) -> Value:
        # One entry of a weight may well be a tensor with no dimensions.
        is_entry = isinstance(self, Parameter | Buffer) and isinstance(constant(key), int)
        return self.like(UNKNOWN) if is_entry else self.view().sliced(key)

    def sliced(self, key: Value) -> Tensor:
        last = key.items[-1] if isinstance(key, Items) and key.items else None
        kept = last.known if isinstance(last, Slice) else None
        return self.made_by("[1:]" if kept == slice(1, None) else "[:-1]" if kept == slice(None, -1) else "")

    def set_item(self, ev: Evaluator, key: Value, value: Value) -> None:
        self.absorb(value)

    def absorb(self, *sources: Value) -> None:
        """An operation in place makes the tensor depend on its sources."""
        if origin_of(self).kind != "[1:]":  # Labels that are masked stay where they are.
            self.state.ev.write(self, _ORIGIN, MISSING)
        self._note_change()
        if not self.state.ev.contexts[NO_GRAD].truth() and not isinstance(self, Parameter):
            self.depend_on(history_of(Items(sources)))
            self.state.ev.write(self, "requires_grad", any_of((self.grad, *map(grad_of, sources))))
            self._tell_whole()

    def _tell_whole(self) -> None:
        whole = self.whole if self.grad.truth() is not False else None
        while whole and not isinstance(whole, Parameter) and not whole.grad.truth():
            self.state.ev.write(whole, "requires_grad", Unknown("part of the tensor is made to need a gradient"))
            whole = whole.whole

    def elements(self, ev: Evaluator) -> Items:
        return Items((self.like(),), sampled=True)

    def operate(self, ev: Evaluator, operator: str, other: Value) -> Value:
        if operator == "MatMult":
            _multiply(self.state, self, other)
            return result_of(self.state, autocast_or(self.state, self.dtype), [self, other])
        dtype = self.dtype
        if not isinstance(other, Const | Number):
            dtype = promote(dtype, dtype_of(other))
        elif constant(dtype) is DType.integer and (operator == "Div" or not isinstance(constant(other), int)):
            dtype = UNKNOWN
        if isinstance(scripted := ev.contexts[SCRIPTED], Const) and operator in ("Add", "Sub", "Mult", "Div"):
            autocast = ev.contexts[AUTOCAST]
            dtype = pick(autocast, Const(DType.fp32, (*scripted.reasons, *reasons_of(autocast))), dtype)
        return self._combined(operator, other, dtype)

    def operate_in_place(self, ev: Evaluator, operator: str, other: Value) -> Value:
        self._note_change()
        return self._combined(operator, other, self.dtype)

    def _note_change(self) -> None:
        if self.state.ev.cautious and isinstance(self, Parameter):
            did(self.state.ev, "load", self)

    def _combined(self, operator: str, other: Value, dtype: Value) -> Tensor:
        result = result_of(self.state, dtype, [self, other])
        if _ORIGIN in self.slots and origin_of(self).kind == "leaf" and isinstance(other, Const | Number):
            return result.made_as(self)
        if operator == "Add" and SPENT in self.slots:
            note_total(self.state, self, other)
        elif SPENT in self.slots and not isinstance(other, Tensor):
            result.slots[SPENT] = self[SPENT]
        return result.made_by("divided", other) if operator == "Div" and isinstance(other, Const) else result

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        if name == "requires_grad":
            self.require_grad(value)
        elif name == "data":
            self.cast(dtype_of(value))

    def cast(self, dtype: Value) -> None:
        self.state.ev.write(self, "dtype", dtype)

    def require_grad(self, needed: Value) -> None:
        ev = self.state.ev
        span, had_none = ev.site.span if ev.site else None, self.grad.truth() is False
        ev.write(self, "requires_grad", citing(truthy(needed), *ev.because("requires_grad is set", span), first=True))
        if not isinstance(self, Parameter):
            if had_none:
                ev.write(self, _ORIGIN, Origin("leaf", ev.site))
            self.depend_on(frozenset({self}))
            self._tell_whole()

    def attribute(self, ev: Evaluator, name: str) -> Value:
        if name in ("dtype", "requires_grad"):
            return self.dtype if name == "dtype" else self.grad
        if name in ("shape", "ndim", "device"):
            return NUMBER
        if name in ("data", "T"):
            return self.detached() if name == "data" else self.view()
        if name in ("grad", "grad_fn", "is_cuda") or name.startswith(("ds_", "_")):
            return join((UNKNOWN, MISSING), UNKNOWN.why)
        return Native(partial(self.method, name))

    def method(self, name: str, call: Call) -> Value:
        if name.endswith("_") and name not in ("requires_grad_", "detach_"):
            self.absorb(*call.args, *call.keywords.values())
            return self
        if name in KEEPS_DTYPE:
            part = self.view(*(argument for argument in call.args if isinstance(argument, Tensor)))
            return part.made_as(self) if name in _RESHAPES else part.made_by(name)
        if name == "element_size":
            return each(self.dtype, lambda dtype: _SIZES.get(constant(dtype), NUMBER))
        if name in _NUMBERS:
            return NUMBER
        if name in _TO_INTEGERS:
            return self._without_graph(INTEGER)
        if target := cast_target(self.state, name, call):
            is_moved = target is MISSING or self.dtype is SCALAR
            return (self.view() if is_moved else self.like(or_else(target, self.dtype))).made_as(self)
        if name == "detach":
            return self.detached()
        if name.startswith("new_"):
            return Tensor(self.state, call.get(None, "dtype", self.dtype))
        if name == "requires_grad_":
            self.require_grad(call.get(0, "requires_grad", TRUE))
            return self
        if name == "backward":
            return self.state.ev.call(External("torch.autograd.backward"), call.with_args([self]))
        result = apply_function(self.state, name, call.with_args([self, *call.args]))
        if isinstance(result, Tensor) and name in ("mean", "sum") and origin_of(self).kind == "leaf":
            return result.made_as(self)
        return result.made_by(name) if isinstance(result, Tensor) and name == "softmax" else result

    def invalidate(self, ev: Evaluator, why: str) -> None:
        for slot in ("dtype", "requires_grad"):
            ev.write(self, slot, doubted(self[slot], why))


class Parameter(Tensor):
    __slots__ = ("kind", "partitioned", "quantized", "span", "twin")

    def __init__(
        self, state: RunState, dtype: Value, kind: Literal["linear", "norm", "adapter", "other"] = "other"
    ) -> None:
        super().__init__(state, dtype, TRUE)
        self.kind = kind
        self.quantized = False
        self.partitioned = False
        """Made under `zero.Init`."""
        self.span: Span | None = None
        """Where the script makes it, with random values."""
        self.twin: Parameter | None = None
        """The embedding to which this head may be tied."""

    def require_grad(self, needed: Value) -> None:
        super().require_grad(needed)
        self.set_trainable(self.grad)

    def set_trainable(self, needed: Value) -> None:
        self.state.ev.write(self, "requires_grad", needed)
        if self.twin and needed.truth() is not False and not self.twin.grad.truth():
            why = "the embedding may be tied to the head, which trains"
            self.state.ev.write(self.twin, "requires_grad", doubted(self.twin.grad, why))

    @property
    def dtype(self) -> Value:
        return or_else(self.state.ev.contexts[COMPUTE], self.slots["dtype"])

    def cast(self, dtype: Value) -> None:
        if not self.quantized:
            super().cast(dtype)

    def attribute(self, ev: Evaluator, name: str) -> Value:
        return Const(DType.other) if self.quantized and name == "dtype" else super().attribute(ev, name)

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        if name == "data" and self.partitioned and ev.site:
            note_cast(self.state, dtype_of(value), ev.site.span)
        super().assign(ev, name, value)


class Buffer(Tensor):
    __slots__ = ()

    @property
    def dtype(self) -> Value:
        # Some engines cast buffers with the parameters, and some do not.
        return self.slots["dtype"] if self.state.ev.contexts[COMPUTE] is MISSING else UNKNOWN


def note_cast(state: RunState, dtype: Value, span: Span) -> None:
    """A cast of parameters that `zero.Init` has partitioned."""
    if constant(dtype) in FLOAT and state[keys.TRAINS] is MISSING:
        state.trace.record(
            Cast(span, to_fact(dtype, keys.float_name), Fact(), bool(state.ev.contexts[LOADING].truth())), span
        )


def cast_target(state: RunState, method: str, call: Call) -> Value | None:
    """The dtype that `.half()`, `.to(...)` and the like cast to: MISSING for a move, None for any other method."""
    if method in ("to", "type", "type_as"):
        unlisted = UNKNOWN if call.more_args or call.more_keywords else MISSING
        target = call.keywords.get("dtype") or next(filter(_may_be_dtype, reversed(call.args)), unlisted)
        dtype = each(target, _target_dtype)
    elif method in ("half", "float", "bfloat16", "double"):
        dtype = Const(named(method))
    else:
        return None
    return citing(dtype, *state.ev.because("cast here", call.span)[:1], first=True)


def _may_be_dtype(argument: Value) -> bool:
    return any(
        isinstance(option, Tensor) or isinstance(constant(option), DType) or type(option) is Unknown
        for option in options(argument)
    )


def _target_dtype(target: Value) -> Value:
    if isinstance(target, Tensor):
        return target.dtype
    return target if isinstance(constant(target), DType) or type(target) is Unknown else MISSING


def tensors_in(value: Value, depth: int = 2) -> Iterator[Value]:
    """The tensors in a value, and whatever else in it might be one."""
    for option in options(value):
        if isinstance(option, Tensor) or (isinstance(option, Unknown) and not isinstance(option, Number)):
            yield option
        elif depth and isinstance(option, Items | List | Dict):
            contents = option.view(keys=False) if isinstance(option, Dict) else option
            for item in (contents.contents if isinstance(contents, List) else contents).items:
                yield from tensors_in(item, depth - 1)


def dtype_of(value: Value) -> Value:
    return each(value, lambda option: option.dtype if isinstance(option, Tensor) else UNKNOWN)


def grad_of(value: Value) -> Value:
    """Whether an argument is itself a tensor that needs a gradient."""

    def needs(option: Value) -> Value:
        return option.grad if isinstance(option, Tensor) else UNKNOWN if any(tensors_in(option, 0)) else FALSE

    return each(value, needs)


def origin_of(value: Value) -> Origin:
    origin = value[_ORIGIN] if isinstance(value, Tensor) else MISSING
    return origin if isinstance(origin, Origin) else _NO_ORIGIN


def history_of(value: Value) -> frozenset[object]:
    return frozenset[object]().union(*(tensor.history for tensor in tensors_in(value) if isinstance(tensor, Tensor)))


def open_block(state: RunState) -> Block | None:
    block = state.ev.contexts[BLOCK]
    return None if block is MISSING else cast("Block", block)


def result_of(state: RunState, dtype: Value, inputs: Iterable[Value]) -> Tensor:
    """The result of a differentiable operation."""
    if (is_off := state.ev.contexts[NO_GRAD]).truth():
        return Tensor(state, dtype, FALSE, frozenset(map(GraphEnd, reasons_of(is_off)[:1])))
    sources = [source for value in inputs for source in (options(value) if isinstance(value, Tensor) else (value,))]
    if block := open_block(state):
        block.touched += [source for source in sources if isinstance(source, Parameter)]
    grads = [grad_of(source) for source in sources]
    grads += [grad_of(inner) for source in sources if isinstance(source, Items | List) for inner in tensors_in(source)]
    history = sources[0].history if len(sources) == 1 and isinstance(sources[0], Tensor) else None
    return Tensor(state, dtype, any_of(grads), history_of(Items(tuple(sources))) if history is None else history)


def autocast_or(state: RunState, dtype: Value) -> Value:
    """The dtype of a matrix product."""
    return each(state.ev.contexts[AUTOCAST], lambda autocast: autocast if autocast.truth() is not False else dtype)


def apply_function(state: RunState, name: str, call: Call) -> Value:
    """A function of torch on tensors, by its last name."""
    first, inputs = call.get(0, "input", UNKNOWN), [*call.args, *call.keywords.values()]
    if name in KEEPS_DTYPE:
        return result_of(state, dtype_of(first), [first])
    if name in ("cat", "concat", "stack"):
        dtypes = [dtype_of(item) for item in state.ev.elements(first).items] or [UNKNOWN]
        combined = dtypes[0]
        for dtype in dtypes[1:]:
            combined = promote(combined, dtype)
        return result_of(state, combined, [first])
    if name in ("matmul", "bmm", "linear", "scaled_dot_product_attention"):
        _multiply(state, first, call.get(1, "weight"))
        return result_of(state, autocast_or(state, dtype_of(first)), inputs)
    if name in ("add", "sub", "mul", "div") and isinstance(first, Tensor):
        return first.operate(state.ev, "Mult", call.get(1, "other"))
    if name in _WIDENED or name in _REDUCTIONS:
        return result_of(state, _dtype_after(state, name, call), inputs)
    if name == "einsum" and len(call.args) == 3:
        return result_of(state, autocast_or(state, promote(dtype_of(call.args[1]), dtype_of(call.args[2]))), inputs)
    if name == "outer":
        return result_of(state, promote(dtype_of(first), dtype_of(call.get(1))), inputs)
    if not any(isinstance(tensor, Tensor) for value in inputs for tensor in tensors_in(value)):
        return UNKNOWN
    result = result_of(state, UNKNOWN, inputs)
    if name not in DIFFERENTIABLE and result.grad.truth() is not False:
        result.slots["requires_grad"] = Unknown(f"{name}() may not be differentiable")
    return result


def _multiply(state: RunState, *factors: Value) -> None:
    """Two shards fit each other, but one does not fit the data."""
    if state[shards.LATEST] is not MISSING:
        weights = [factor.source for factor in factors if isinstance(factor, Tensor) and factor.shows_weights]
        if len(weights) == 1:
            shards.use(state, weights[0], by_its_layer=False)


def _dtype_after(state: RunState, name: str, call: Call) -> Value:
    is_total = name in _REDUCTIONS and len(call.args) == 1 and not call.keywords
    if is_total or dtype_of(call.get(0, "input")) is SCALAR:
        return SCALAR
    if "dtype" in call.keywords or (name in _REDUCTIONS and not call.get(None, "keepdim").truth()):
        return call.keywords.get("dtype", UNKNOWN) if name not in _REDUCTIONS else UNKNOWN
    widened = Const(DType.fp32, (Reason(f"autocast runs {name} in float32", call.span),))
    given = dtype_of(call.get(0, "input"))
    return pick(state.ev.contexts[AUTOCAST], widened, given) if name in _WIDENED else given


def data_tensor(state: RunState, dtype: Value = UNKNOWN) -> Tensor:
    return Tensor(state, dtype, Const(False, (Reason("the batch needs no gradient"),)))
