"""Evaluates model code that no run feeds, under a hypothesis about its dtypes.

In a run, what is lost from sight stays unknown. Here it is read as a person would read it: an unknown tensor has the
hypothesis's dtype, an unknown operation keeps its input's, and a dtype that comes from a setting or a weight is half.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial

from trainlint.model import Span
from trainlint.script import narrowing
from trainlint.script.evaluator import Evaluator
from trainlint.script.functions import Frame, Scope
from trainlint.script.names import set_name
from trainlint.script.objects import Instance, Lazy, forced
from trainlint.script.paths import PathEnded, Raised
from trainlint.script.process import Process
from trainlint.script.values import (
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    External,
    Native,
    Unknown,
    Value,
    constant,
    doubt_of,
    each,
    is_none,
    options,
)
from trainlint.sources.python import last_name
from trainlint.stacks.core.state import RunState
from trainlint.stacks.torch.dtypes import AUTOCAST, DEPTH, FLOAT, FLOAT32, SCALAR, DType
from trainlint.stacks.torch.tensors import KEEPS_DTYPE, NUMBER, Number, Parameter, Tensor, autocast_or


class Hypothesis(Enum):
    NONE = "no dtype is known, so every test of one goes both ways; it shows what can be reached at all"
    FLOAT32 = "inputs are float32, and so is what the layers return"
    WEIGHTS = "inputs are half, but the layers return float32"
    AUTOCAST = "inputs and projections are half, and float32 tables or norms may widen them"
    WIDENED = "the same, but a query or key that is passed in has been widened already"


class _Setting(Unknown):
    """A dtype that a setting or a weight decides."""

    def truth(self) -> bool:
        return True


_HALF = Const(DType.bf16)
_SETTING = _Setting("a setting or a weight decides this dtype", exists=True)
_TENSOR_METHODS = KEEPS_DTYPE | {"to", "type", "type_as", "half", "bfloat16", "float", "element_size", "detach"}

# What a value that is not known is taken for, by its name.
_A_DTYPE = re.compile(r"dtype|precision|(?:compute|data|half)_type", re.IGNORECASE)
_A_NUMBER = re.compile(r"scal(?:e|ing)|factor")
_A_ROTARY_TABLE = re.compile(r"(?:^|_)(?:cos|sin|freqs|rope_cache)(?:$|_)")
_A_PROJECTION = re.compile(
    r"proj|linear|dense|qkv$|query_key_value|^(?:to_|w_?)[qkv]+$|^c_attn$|^W_pack$", re.IGNORECASE
)
_A_CACHE = re.compile(r"past_\w+|layer_past|(?:kv_)?cache")
_NO_ACTIVATION = re.compile(
    r"self|weight|bias|config|args|cfg|module|model|param|^layer$|^attn$|proj|coder$|former$|net$"
)
_QUERY_OR_KEY = re.compile(r"x?(?:q|k|query|queries|keys?)(?![a-z]|_val|_pad|_len)")


class WhatIf(Evaluator):
    state: RunState

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self.hypothesis = Hypothesis.NONE
        self.kernels: Mapping[Span, Sequence[str]] = {}
        """The calls to watch, with the names of their inputs."""
        self.arrivals: dict[Span, dict[str, Value]] = {}
        """The calls that were reached, with the dtype of each input that was float32."""
        self.visited: set[ast.stmt] = set()
        self.detours: dict[ast.stmt, dict[ast.AST, Callable[[Frame], object]]] = {}
        """Code that no path leads to, by the statement before which it is tried."""
        self._latest: dict[ast.expr, Value] = {}
        self._made_from: dict[Value, list[Value]] = {}

    def suppose(self, hypothesis: Hypothesis, action: Callable[[], object]) -> dict[Span, dict[str, Value]]:
        self.hypothesis, self.arrivals, self.visited = hypothesis, {}, set()
        autocast = _HALF if hypothesis in (Hypothesis.AUTOCAST, Hypothesis.WIDENED) else NONE
        try:
            with self.within(DEPTH, Const(1)), self.within(AUTOCAST, autocast):
                self._aside(action)
        finally:
            self.hypothesis = Hypothesis.NONE
        return self.arrivals

    def input(self, name: str) -> Value:
        is_widened = self.hypothesis is Hypothesis.WIDENED and _QUERY_OR_KEY.match(name)
        return Tensor(self.state, FLOAT32) if is_widened else UNKNOWN

    def _aside(self, action: Callable[[], object]) -> None:
        """Evaluate on a path that is then dropped."""

        def attempt() -> None:
            action()
            raise PathEnded

        with suppress(PathEnded):
            self.paths.branch([attempt], "it is only tried")

    def execute(self, body: Sequence[ast.stmt], frame: Frame) -> None:
        for node in body:
            self.visited.add(node)
            for detour in self.detours.get(node, {}).values():
                self._aside(partial(self._take, detour, frame))
            if isinstance(node, ast.Assert):
                self._assert(node.test, frame)
            elif isinstance(node, ast.ImportFrom) and self._can_wait(node):
                for alias in node.names:
                    later = Lazy(partial(self._import, node, alias, frame))
                    set_name(self, alias.asname or alias.name, later, frame.scope)
            else:
                super().execute([node], frame)

    def _take(self, detour: Callable[[Frame], object], frame: Frame) -> None:
        returns = self.paths.new_exit()
        inner = Frame(frame.scope, frame.function, frame.first_argument, returns=returns)
        self.paths.until(returns, partial(detour, inner))

    def _assert(self, test: ast.expr, frame: Frame) -> None:
        def fail() -> None:
            raise Raised(self.site)

        holds = self.evaluate(test, frame)
        if holds.truth() is None:
            narrowing.branch(self, test, frame, lambda: None, fail, doubt_of(holds))
        elif not holds.truth():
            fail()

    def _can_wait(self, node: ast.ImportFrom) -> bool:
        """The project's other modules are read only if one of their names is used."""
        return node.names[0].name != "*" and bool(node.level or self.importer.locate(node.module or ""))

    def _import(self, node: ast.ImportFrom, alias: ast.alias, frame: Frame) -> Value:
        scope, single = Scope(frame.scope.code), ast.ImportFrom(node.module, [alias], node.level)
        self.importer.run_import_from(ast.copy_location(single, node), scope)
        return forced(scope[alias.asname or alias.name])

    def evaluate(self, node: ast.expr, frame: Frame) -> Value:
        value = each(super().evaluate(node, frame), _as_one_half)
        if isinstance(node, ast.Attribute) and node.attr == "dtype":
            value = self._dtype_attribute(node.value, value)
        elif isinstance(node, ast.Name) and _A_CACHE.fullmatch(node.id) and any(map(is_none, options(value))):
            value = NONE  # Training passes no cache.
        else:
            value = self._guess(node, value)
        self._latest[node] = value
        return value

    def _dtype_attribute(self, written: ast.expr, found: Value) -> Value:
        owner = self._latest[written]
        if self.hypothesis is Hypothesis.NONE:
            return UNKNOWN
        if isinstance(owner, Instance) and isinstance(owner["dtype"], Const) and not is_none(found):
            return found
        is_input = not any(_NO_ACTIVATION.search(last_name(part)) for part in ast.walk(written))
        is_activation = any(type(one) is Tensor or (is_input and _is_lost(one)) for one in options(owner))
        return self.dtype_of(owner) if is_activation else _SETTING

    def _guess(self, node: ast.expr, value: Value) -> Value:
        if isinstance(node, ast.BinOp):
            left = self._latest[node.left]
            is_factor = isinstance(node.left, ast.Attribute) or isinstance(left, Const | Number)
            return self._like(value, self._latest[node.right] if is_factor else left)
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            sides = self._latest[node.left], self._latest[node.comparators[0]]
            is_literal = any(last_name(side).startswith("float") for side in (node.left, *node.comparators))
            differ = _SETTING in sides and DType.fp32 in map(constant, sides) and not is_literal
            value = Const(isinstance(node.ops[0], ast.NotEq | ast.NotIn | ast.IsNot)) if differ else value
        if not any(map(_is_lost, options(value))):
            return value
        if isinstance(node, ast.Compare) or NUMBER in map(self._latest.get, _operands(node)):
            return _replacing(value, NUMBER)  # A test's result is no dtype, whatever it comes to be called.
        name = last_name(node.value if isinstance(node, ast.Subscript) else getattr(node, "func", node))
        if _A_DTYPE.search(name):
            return each(value, lambda one: _SETTING if _is_lost(one) or is_none(one) else one)
        if isinstance(node, ast.Call):
            return value
        if _A_ROTARY_TABLE.search(name) or "cache" in name:
            return _replacing(value, Tensor(self.state, FLOAT32 if _A_ROTARY_TABLE.search(name) else _HALF))
        return NUMBER if _A_NUMBER.search(name) else value

    def dtype_of(self, value: Value) -> Value:
        """Float32 if it is on any path."""
        supposed = FLOAT32 if self.hypothesis is Hypothesis.FLOAT32 else _HALF
        dtypes = [
            dtype if isinstance(dtype, Const) else _HALF if dtype is _SETTING else supposed
            for one in options(value)
            if not is_none(one)
            for dtype in options(one.dtype if isinstance(one, Tensor) else UNKNOWN)
        ]
        return max(dtypes, key=lambda dtype: dtype.value is DType.fp32, default=supposed)

    def _like(self, result: Value, source: Value) -> Value:
        """`result`, with the dtype of `source` where its own is lost."""
        if not _has_tensor(source) or constant(self.dtype_of(source)) not in FLOAT:
            return result
        return _replacing(result, Tensor(self.state, self.dtype_of(source)))

    def _as_tensor(self, value: Value) -> Value:
        if type(value) is not Tensor and not _is_lost(value):
            return value
        if self.hypothesis is Hypothesis.NONE:
            return Tensor(self.state, UNKNOWN)
        is_settled = isinstance(value, Tensor) and (isinstance(value.dtype, Const) or value.dtype is SCALAR)
        return value if is_settled else Tensor(self.state, self.dtype_of(value))

    def _call_method(self, receiver: Value, name: str, call: Call) -> Value:
        if not (isinstance(receiver, Tensor) or (name in _TENSOR_METHODS and _is_lost(receiver))):
            return super()._call_method(receiver, name, call)
        if name in ("to", "type", "type_as"):
            convert = self._as_tensor if name == "type_as" else lambda target: target
            call = call.with_args([each(given, lambda one: _as_dtype(convert(one))) for given in call.args])
        receiver = self._as_tensor(receiver)
        return self._like(super()._call_method(receiver, name, call), receiver)

    def call(self, callee: Value, call: Call) -> Value:
        if (span := call.span) and span in self.kernels:
            return self._arrive(span, call)
        name = callee.name if isinstance(callee, External) else ""
        if name == "torch.is_autocast_enabled" and self.hypothesis is Hypothesis.NONE:
            return UNKNOWN
        if name == "torch.is_autocast_enabled" and constant(self.contexts[DEPTH]) == 1:
            # A module's own cast counts though it is made only under autocast, as `custom_fwd`'s does.
            return TRUE
        if name in ("torch._assert", "torch._check") and call.get(0, "cond", TRUE).truth() is False:
            raise Raised(call.site)
        if name.endswith(".custom_fwd") and not is_none(call.get(None, "cast_inputs")):
            decorator = super().call(callee, call)
            return Native(lambda decorating: Native(partial(self._under_autocast, self.call(decorator, decorating))))
        if name == "torch.nn.functional.linear":  # Its input may have been cast to suit the weights.
            return Tensor(self.state, autocast_or(self.state, self.dtype_of(call.get(1, "weight"))))
        if name.startswith(("builtins.", "math.")):
            return super().call(callee, call)
        if "dtype" in call.keywords and self.hypothesis is not Hypothesis.NONE:  # Modules are built under that one.
            call.keywords["dtype"] = _replacing(call.keywords["dtype"], _HALF)
        result, given = super().call(callee, call), [*call.args, *call.keywords.values()]
        if not given or not any(map(_is_lost, options(result))):
            return result
        written = getattr(call.site and call.site.node, "func", None)
        if len(given) == 1 and written and _A_PROJECTION.search(last_name(written)):
            return self._projected()
        source = given[1] if name in ("torch.where", "torch.einsum") and len(given) > 1 else given[0]
        if (kept := self._like(result, source)) is not result:
            self._made_from[kept] = given
        return kept

    def unpack(self, value: Value, count: int) -> list[Value]:
        """Each result of an unknown function is like the argument in its place."""
        given, parts = self._made_from.get(value, [])[:count], super().unpack(value, count)
        for index, argument in enumerate(given):
            parts[index] = self._like(UNKNOWN, argument) if _has_tensor(argument) else parts[index]
        return parts

    def _projected(self) -> Value:
        return Tensor(self.state, autocast_or(self.state, FLOAT32))

    def _under_autocast(self, function: Value, call: Call) -> Value:
        with self.within(AUTOCAST, _HALF):
            return self.call(function, call.with_args([each(given, self._as_tensor) for given in call.args]))

    def _arrive(self, span: Span, call: Call) -> Value:
        wide = self.arrivals.setdefault(span, {})
        for position, name in enumerate(self.kernels[span]):
            given = self._projected() if name == "x" else call.get(position, name)
            # A cache is made to suit the query, and version 1's `flash_attn_func` takes one packed tensor.
            is_input = not position or not (name.endswith("_cache") or isinstance(given, Const | Number))
            if is_input and constant(dtype := self.dtype_of(given)) is DType.fp32:
                wide.setdefault(name, dtype)
        return Tensor(self.state, self.dtype_of(call.get(0, self.kernels[span][0])))


def _is_lost(value: Value) -> bool:
    if isinstance(value, Tensor) and not isinstance(value, Parameter):
        return any(isinstance(dtype, Unknown) and dtype is not SCALAR for dtype in options(value.dtype))
    return isinstance(value, Unknown) and not isinstance(value, Number)


def _as_one_half(value: Value) -> Value:
    """Which half precision a setting gives is not known, and two kinds would combine to float32."""
    if type(value) is Tensor and constant(value.dtype) is DType.fp16:
        return value.like(_HALF)
    return _HALF if constant(value) is DType.fp16 else value


def _replacing(value: Value, guess: Value) -> Value:
    return each(value, lambda one: guess if _is_lost(one) else one)


def _operands(node: ast.expr) -> Sequence[ast.expr]:
    return node.values if isinstance(node, ast.BoolOp) else [node.operand] if isinstance(node, ast.UnaryOp) else []


def _has_tensor(value: Value) -> bool:
    return any(isinstance(one, Tensor) for one in options(value))


def _as_dtype(target: Value) -> Value:
    is_half = isinstance(target, External) and target.name.endswith((".HalfTensor", ".BFloat16Tensor"))
    return _HALF if is_half or target is _SETTING or isinstance(target, Parameter) else target
