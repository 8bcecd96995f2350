"""Scopes and the project's own functions."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from trainlint.model import Cause, Problem, Span
from trainlint.script.containers import Dict
from trainlint.script.paths import Exit
from trainlint.script.reachable import expose_reachable
from trainlint.script.signatures import Parameters
from trainlint.script.values import (
    OPEN,
    SOMETHING,
    UNKNOWN,
    Call,
    Const,
    External,
    Items,
    Obj,
    Unknown,
    Value,
    each,
    join,
    or_else,
    remembered,
)
from trainlint.sources.python import Definition, PythonModule
from trainlint.sources.workspace import Unreadable

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator
    from trainlint.script.objects import Class

MAX_CALL_DEPTH = 48
MAX_RECURSION = 3

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Scope(Obj):
    __slots__ = ("code", "parent", "redirected", "star_imports", "volatile")

    def __init__(self, code: PythonModule, parent: Scope | None = None) -> None:
        super().__init__()
        self.code = code
        self.parent = parent
        self.redirected: dict[str, Scope] = {}
        """Names declared `global` or `nonlocal`, with the scope that holds each."""
        self.star_imports: list[str] = []
        self.volatile: set[str] | None = parent.volatile if parent else None
        """The evaluator's. Without it, a function that is exposed is taken to reach all of its scopes."""

    @property
    def fully_known(self) -> bool:
        is_open = self.has_gaps or self.star_imports or self.code.path.endswith(".ipynb")
        return not is_open and (self.parent is None or self.parent.fully_known)

    def expose(self) -> None:
        super().expose()
        if self.parent and self.volatile is None:
            self.parent.expose()

    @property
    def globals(self) -> Scope:
        scope = self
        while scope.parent:
            scope = scope.parent
        return scope


@dataclass(slots=True)
class Frame:
    scope: Scope
    function: Function | None = None
    first_argument: Value = UNKNOWN
    owner: Class | None = None
    """The class whose body is being evaluated."""
    returns: Exit | None = None
    loops: list[tuple[Exit, Exit]] = field(default_factory=list)
    """Where `break` and `continue` go."""
    cleanups: list[tuple[int, Sequence[ast.stmt]]] = field(default_factory=list)
    """The enclosing `finally` blocks, each with the number of loops around it."""
    yielded: list[Value] | None = None
    on_yield: Callable[[Value], None] | None = None


class Function(Obj):
    """Its body is parsed when it is first called."""

    __slots__ = ("_defaults", "closure", "definition", "owner")

    def __init__(self, definition: Definition | FunctionNode, closure: Scope, owner: Class | None = None) -> None:
        super().__init__()
        self.definition = definition
        self.closure = closure
        self.owner = owner
        self._defaults: dict[str, Value] = {}

    def expose(self) -> None:
        if self.closure.volatile is None:
            self.closure.expose()
        elif not self.exposed:
            self.exposed = True
            expose_reachable(self, self.closure.volatile)

    def nodes(self) -> Sequence[ast.AST]:
        try:
            return nodes_of(self.node)
        except Unreadable:
            return []

    @property
    def is_generator(self) -> bool:
        try:
            return _yields(self.node)
        except Unreadable:
            return False

    @property
    def name(self) -> str:
        return getattr(self.definition, "name", "<lambda>")

    @property
    def node(self) -> FunctionNode:
        node = self.definition.parse() if isinstance(self.definition, Definition) else self.definition
        assert not isinstance(node, ast.ClassDef)
        return node

    @property
    def span(self) -> Span:
        start = self.closure.code.span(self.definition)
        return Span(start.path, start.line, start.column, start.line, start.column + len("def"), start.cell)

    def parameters(self) -> Mapping[str, ast.expr | None]:
        """The named parameters with their defaults; none where the function does not parse."""
        try:
            return _parameters(self.node.args)
        except Unreadable:
            return {}

    def default(self, ev: Evaluator, name: str, node: ast.expr) -> Value:
        if name not in self._defaults:
            with ev.muted():  # Python evaluates it at the `def`, and in the scope of its class.
                is_late = ev.cautious and not isinstance(node, ast.Constant)
                self._defaults[name] = UNKNOWN if is_late else ev.evaluate(node, Frame(self.closure))
        return self._defaults[name]

    def attribute(self, ev: Evaluator, name: str) -> Value | None:
        return Const(self.name) if name == "__name__" else self.slots.get(name)

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        ev.write(self, name, value)

    def invoke(self, ev: Evaluator, call: Call, on_yield: Callable[[Value], None] | None = None) -> Value:
        if len(ev.stack) > MAX_CALL_DEPTH or ev.stack.count(self.definition) >= MAX_RECURSION:
            self.expose()
            if len(ev.stack) > MAX_CALL_DEPTH:
                ev.unchecked.append(
                    Problem(self.span, f"calls nest deeper than the limit of {MAX_CALL_DEPTH}", Cause.LIMIT)
                )
            return ev.not_followed(call, f"{self.name}() recurses")
        try:
            node = self.node
        except Unreadable as error:
            ev.unreadable(error.problem)
            return ev.not_followed(call, f"{self.name}() does not parse")
        is_checked = call.written and not self.has_gaps
        if is_checked and not _signature(node.args).check(ev, call, self.name, lambda: self.span) and ev.cautious:
            return ev.not_followed(call, "the call does not fit")  # What it would do with the wrong arguments is moot.
        if ev.cautious and not on_yield and self.is_generator:
            ev.perhaps(partial(self._run, ev, node, call, None))
            return SOMETHING
        return self._run(ev, node, call, on_yield)

    def _run(self, ev: Evaluator, node: FunctionNode, call: Call, on_yield: Callable[[Value], None] | None) -> Value:
        scope = Scope(self.closure.code, self.closure)
        self._bind(ev, node.args, call, scope)
        returns = ev.paths.new_exit()
        frame = Frame(scope, self, call.args[0] if call.args else UNKNOWN, None, returns, [], [], None, on_yield)
        ev.stack.append(self.definition)
        ev.entered[node] = self.closure
        try:
            if isinstance(node, ast.Lambda):
                return ev.evaluate(node.body, frame)
            result = ev.paths.until(returns, lambda: ev.execute(node.body, frame))
        finally:
            ev.stack.pop()
        return result if frame.yielded is None else Items(tuple(frame.yielded), sampled=True)

    def _bind(self, ev: Evaluator, spec: ast.arguments, call: Call, scope: Scope) -> None:
        count = len(spec.posonlyargs) + len(spec.args)
        parameters = _parameters(spec)
        given = min(count, len(call.args))
        for position, (name, default) in enumerate(parameters.items()):
            if position < given:
                scope.slots[name] = call.args[position]
                continue
            absent = self.default(ev, name, default) if default else UNKNOWN
            if call.more_keywords or (call.more_args and position < count):
                absent = join((absent, UNKNOWN), "some arguments are computed at run time")
            scope.slots[name] = or_else(call.keywords[name], absent) if name in call.keywords else absent
        if spec.vararg:
            scope.slots[spec.vararg.arg] = Items(tuple(call.args[count:]), call.more_args)
        if spec.kwarg:
            rest = Dict((name, value) for name, value in call.keywords.items() if name not in parameters)
            rest.key_spans.update(call.keyword_spans.items())
            if call.more_keywords:
                rest.slots[OPEN] = Unknown("some arguments are computed at run time")
            scope.slots[spec.kwarg.arg] = rest


@lru_cache(maxsize=256)
def nodes_of(function: FunctionNode) -> Sequence[ast.AST]:
    return tuple(ast.walk(function))


@remembered
def _yields(function: FunctionNode) -> bool:
    return not {ast.Yield, ast.YieldFrom}.isdisjoint(map(type, nodes_of(function)))


@remembered
def _parameters(spec: ast.arguments) -> Mapping[str, ast.expr | None]:
    positional = [*spec.posonlyargs, *spec.args]
    defaults = [*[None] * (len(positional) - len(spec.defaults)), *spec.defaults, *spec.kw_defaults]
    return {named.arg: default for named, default in zip([*positional, *spec.kwonlyargs], defaults, strict=True)}


@remembered
def _signature(spec: ast.arguments) -> Parameters:
    return Parameters.of(spec, [name for name, default in _parameters(spec).items() if default is None])


@dataclass(slots=True, eq=False)
class Partial(Value):
    """A callable with some arguments bound: a `functools.partial`, or a method."""

    function: Value
    bound: Call

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        bound = self.bound
        merged = Call(
            bound.args + call.args,
            {**bound.keywords, **call.keywords},
            call.site,
            bound.more_args or call.more_args,
            bound.more_keywords or call.more_keywords,
            {**bound.keyword_spans, **call.keyword_spans},
            call.written,
            call.configured,
        )
        return ev.call(self.function, merged)

    def expose(self) -> None:
        self.function.expose()
        self.bound.expose()

    def attribute(self, ev: Evaluator, name: str) -> Value | None:
        return self.function if name in ("func", "__func__") else None

    def joined(self, other: Value) -> Value | None:
        same = isinstance(other, Partial) and other.function is self.function and other.bound == self.bound
        return self if same else None


def method(function: Value, receiver: Value) -> Partial:
    return Partial(function, Call([receiver]))


class _Wrapper(Value):
    __slots__ = ()
    function: Value

    def expose(self) -> None:
        self.function.expose()


@dataclass(slots=True, eq=False)
class Descriptor(_Wrapper):
    """A `staticmethod`, `classmethod` or `property`."""

    kind: str
    function: Value

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        return ev.call(self.function, call)


@dataclass(slots=True, eq=False)
class Decorated(_Wrapper):
    """A function that runs inside a context manager, as under `@torch.no_grad()`."""

    function: Value
    manager: Value

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        with self.manager.context(ev):
            return ev.call(self.function, call)


@dataclass(slots=True, eq=False)
class ContextFunction(_Wrapper):
    function: Value

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        return Suspended(self.function, call)


@dataclass(slots=True, eq=False)
class Suspended(Value):
    """A call of a `@contextmanager` function. The `with` block is evaluated where the function yields."""

    function: Value
    call: Call

    def around(self, ev: Evaluator, block: Callable[[Value], object]) -> None:
        entered = False

        def resume(value: Value) -> None:
            nonlocal entered
            entered = True
            # The function's own `try` cleans up; it seldom swallows the block's errors.
            ev.handlers, inner = handlers, ev.handlers
            try:
                block(value)
            finally:
                ev.handlers = inner

        handlers = ev.handlers
        if isinstance(self.function, Function):
            self.function.invoke(ev, self.call, resume)
        if not entered:
            block(UNKNOWN)

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        return call.get(0)


def guessed_context(ev: Evaluator, manager: Value, written: ast.expr, frame: Frame) -> Value:
    """A manager that is not followed may still hold a library's setting. All there is to go by is how it is spelt."""

    def guess(option: Value) -> Value:
        if not isinstance(option, Unknown | Suspended) or not ev.knows("unknown.context"):
            return option
        return ev.call(External("unknown.context"), Call([Const(frame.scope.code.source(written))]))

    return each(manager, guess)
