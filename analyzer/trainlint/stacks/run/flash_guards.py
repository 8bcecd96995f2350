"""Whether float32 can reach each flash-attn call of a file, with no run to say what the inputs are.

The function around a call is evaluated first. If that lets float32 through, so are its callers, and theirs.
"""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import takewhile
from typing import Any

from trainlint.knowledge.flash_kernels import inputs_of
from trainlint.model import Cause, FlashSite, Plan, Problem, Reason, SourceFile, Span, Versions
from trainlint.script.evaluator import OutOfSteps
from trainlint.script.functions import Frame, Function, Scope
from trainlint.script.library import TableLibrary
from trainlint.script.names import lookup
from trainlint.script.objects import Class, Instance
from trainlint.script.paths import PathEnded
from trainlint.script.process import Process
from trainlint.script.values import OPEN, TRUE, UNKNOWN, Call, Const, Value, reasons_of
from trainlint.sites.scopes import word
from trainlint.sources.ignores import folders_up
from trainlint.sources.python import Definition, PythonModule, read_module
from trainlint.sources.workspace import Unreadable, Workspace
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.run.start import LIBRARIES, RECURSION_LIMIT
from trainlint.stacks.run.what_if import Hypothesis, WhatIf
from trainlint.stacks.torch.dtypes import FLOAT32
from trainlint.stacks.torch.modules import Module

MAX_STEPS = 40_000
"""For one evaluation of one function."""
MAX_CALLERS = 4
"""How far out callers are followed: a helper's attention, its layer, the stack of layers, and the model."""

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_ENTRIES = ("forward", "__call__")
_TRIED = (Hypothesis.FLOAT32, Hypothesis.AUTOCAST, Hypothesis.WIDENED)
_ENTERS_AUTOCAST = r"autocast\b(?!\([^)]*enabled=False)"
_GAVE_UP = (OutOfSteps, RecursionError, Unreadable)


@dataclass(frozen=True)
class _Unit:
    """A function, a method of `owner`, or a statement at the top level."""

    node: ast.stmt
    owner: ast.stmt | None
    code: PythonModule

    @property
    def name(self) -> str:
        """Empty for a statement."""
        return "" if _is_class(self.node) else getattr(self.node, "name", "")

    def mentions(self, name: str) -> bool:
        placed: Any = self.node
        return any(placed.lineno <= line <= placed.end_lineno for line in self.code.lines_with(word(name)))


def with_guards(
    file: SourceFile, workspace: Workspace, root: str, remember: Callable[[str, Callable[[], Any]], Any]
) -> SourceFile:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION_LIMIT))
    sites, problems = [], [*file.problems]
    kernels = [(site.span, site.callee, site.function) for site in file.flash_calls]
    verdicts = remember(f"guards {root} {kernels}", partial(_verdicts, file, workspace, root))
    for site, found in zip(file.flash_calls, verdicts, strict=True):
        if isinstance(found, Problem):
            problems.append(found)
        else:
            sites.append(replace(site, guard=found.guard, float32=found.float32, widened_by=found.widened_by))
    return replace(file, flash_calls=tuple(sites), problems=tuple(dict.fromkeys(problems)))


def _verdicts(file: SourceFile, workspace: Workspace, root: str) -> list[FlashSite | Problem]:
    judge, verdicts = _Judge(file, workspace, root), list[FlashSite | Problem]()
    for site in file.flash_calls:
        try:
            verdicts.append(judge.verdict(site))
        except Unreadable as error:
            verdicts.append(error.problem)
        except _GAVE_UP:
            why = f"the code around this flash-attn call was not followed within the limit of {MAX_STEPS:,} steps"
            verdicts.append(Problem(site.callee, why, Cause.LIMIT))
    return verdicts


class _Judge:
    def __init__(self, file: SourceFile, workspace: Workspace, root: str) -> None:
        folders = [*folders_up(os.path.dirname(file.path), root), os.path.join(root, "src")]
        process = Process(workspace, root, root, Versions(), None, {}, folders, LIBRARIES)
        state = RunState(Plan(Span(file.path), root), process, WhatIf)
        assert isinstance(state.ev, WhatIf)
        self.ev, self.ev.state = state.ev, state
        self.ev.libraries.append(TableLibrary(state, [library]))
        self.ev.kernels = {site.span: inputs_of(site.function) for site in file.flash_calls}
        self.code = read_module(workspace, file.path)
        self.statements = _readable(self.code)
        self._instance, self._evaluate, self._users = cache(self._build), cache(self._suppose), cache(self._find_users)
        self._has_autocast = bool(self.code.lines_with(_ENTERS_AUTOCAST))
        self.scope = self._run_module(self.statements, Const("model"))
        # Switches such as `HAS_FLASH = False` are set by other code.
        for name, value in [*self.scope.slots.items()]:
            if isinstance(value, Const) and isinstance(value.value, bool | None):
                self.ev.write(self.scope, name, UNKNOWN)

    def verdict(self, site: FlashSite) -> FlashSite:
        trail = [*_trail(self.code, self.statements, site.span)]
        if not trail:  # It is in a decorator.
            return site
        nodes = [block[index] for block, index in trail]
        start = next((at for at, node in enumerate(nodes) if isinstance(_parsed(node), _FUNCTIONS)), 0)
        unit = _Unit(nodes[start], next(filter(_is_class, reversed(nodes[:start])), None), self.code)
        while site.span not in self._evaluate(unit, Hypothesis.NONE)[0]:
            if not self._add_detour(trail[start:], site.span, self._evaluate(unit, Hypothesis.NONE)[1]):
                return site
            self._evaluate.cache_clear()
        if not (wide := self._exposure(unit, site.span, (unit,))):
            return replace(
                site, guard=Reason("float32 is cast, refused or sent elsewhere on the way here", site.callee)
            )
        causes = reasons_of(*wide.values()) if len(wide) < len(inputs_of(site.function)) else ()
        return replace(site, float32=tuple(wide), widened_by=tuple(cause for cause in causes if cause.span))

    def _exposure(self, unit: _Unit, call: Span, chain: tuple[_Unit, ...]) -> dict[str, Value]:
        """The inputs of the call that are float32 by some way through `unit`."""
        outcomes = (self._evaluate(unit, one)[0].get(call) for one in _TRIED)
        wide = next(filter(None, outcomes), None) or {}
        # A cast to a dtype that is passed in is only as good as what the callers pass.
        takes_dtype = bool(unit.name) and any("dtype" in one.arg for one in _parsed(unit.node).args.args)
        if not (wide or takes_dtype) or self._is_cast_by_base(unit):
            return {}
        # Float32 that comes from its own layers is out of its callers' hands, unless they turn autocast on.
        if wide and not self._has_autocast and self._evaluate(unit, Hypothesis.WEIGHTS)[0].get(call):
            return wide
        is_called = False
        for caller in self._callers(unit) if len(chain) <= MAX_CALLERS else ():
            with suppress(*_GAVE_UP):
                if caller not in chain and call in self._evaluate(caller, Hypothesis.NONE)[0]:
                    if outer := self._exposure(caller, call, (*chain, caller)):
                        return outer
                    is_called = True
        return {} if is_called else wide

    def _is_cast_by_base(self, unit: _Unit) -> bool:
        """transformers' `...FlashAttention2.forward` casts, and then calls this method (4.35 to 4.42)."""
        owner = self._instance(unit.owner) if unit.owner and unit.name == "_flash_attention_forward" else None
        return owner is not None and owner.base.endswith("FlashAttention2") and not owner.overrides("forward")

    def _callers(self, unit: _Unit) -> Iterator[_Unit]:
        """Those that may call it. Evaluating them shows which do."""
        if unit.owner and unit.name in _ENTRIES:
            yield from self._users(_parsed(unit.owner).name, not isinstance(self._instance(unit.owner), Module))
        elif unit.name and not self.code.lines_with(rf"(?<!self)\.\w+ *= *(\w+\()?{unit.name}\b(?! *\()"):
            # A function that is patched onto a class has callers elsewhere.
            owner = self._instance(unit.owner) if unit.owner else None
            for base in owner.cls.mro[1:] if owner and owner.cls else ():
                if isinstance(base, Class):
                    methods = _units(base.code, _parsed(base.site.node).body, unit.owner, unit.name)
                    yield from (method for method in methods if method.name)
            yield from self._users(unit.name)

    def _find_users(self, name: str, calls_it: bool = True, depth: int = 2) -> list[_Unit]:
        """A module's class is not called for its result: whoever keeps an instance calls that."""
        found: list[_Unit] = []
        for unit in _units(self.code, self.statements, None, name):
            if unit.name == "__init__" and unit.owner:
                methods = _units(self.code, _parsed(unit.owner).body, unit.owner)
                found += (method for method in methods if method.name in _ENTRIES)
            elif unit.name and calls_it:
                found.append(unit)
            elif depth:
                aliases = [getattr(target, "id", "") for target in getattr(unit.node, "targets", ())] or [unit.name]
                found += (user for alias in filter(None, aliases) for user in self._users(alias, calls_it, depth - 1))
        return [*dict.fromkeys(found)]

    def _add_detour(self, trail: Sequence[tuple[Sequence[ast.stmt], int]], call: Span, visited: set[ast.stmt]) -> bool:
        """Make a way to a call in a handler, in a dead arm, or in a function that is only defined."""
        ev, anchor = self.ev, trail[0][0][trail[0][1]]
        goal: ast.AST
        detour: Callable[[Frame], object]
        for block, index in trail[1:]:
            if (goal := block[index]) not in visited:
                first = next(at for at, node in enumerate(block) if node not in visited)
                if first == 0 and isinstance(anchor, _FUNCTIONS):
                    detour = partial(self._enter, anchor, None)
                else:
                    detour = partial(ev.execute, block[first:])
                anchor, goal = block[first - 1] if first else anchor, block[first]
                break
            anchor = block[index]
        else:
            calls = [node for node in ast.walk(anchor) if type(node) is ast.Call and self.code.span(node) == call]
            if not calls:
                return False
            goal, detour = calls[0], partial(ev.evaluate, calls[0])
        return ev.detours.setdefault(anchor, {}).setdefault(goal, detour) is detour

    def _suppose(self, unit: _Unit, hypothesis: Hypothesis) -> tuple[dict[Span, dict[str, Value]], set[ast.stmt]]:
        ev, owner = self.ev, self._instance(unit.owner) if unit.owner else None

        def run() -> None:
            if unit.name:
                return self._enter(unit.node, owner, Frame(Scope(self.code, self.scope)))
            scope = self._run_module([*takewhile(lambda node: node is not unit.node, self.statements)], UNKNOWN)
            return ev.execute([unit.node], Frame(scope))

        ev.steps_left = MAX_STEPS
        return ev.suppose(hypothesis, run), ev.visited

    def _run_module(self, statements: Sequence[ast.stmt], name: Value) -> Scope:
        scope = Scope(self.code)
        scope.slots.update(__name__=name, __file__=Const(self.code.path))
        for statement in statements:
            self._attempt(partial(self.ev.execute, [statement], Frame(scope)))
        return scope

    def _enter(self, definition: ast.stmt, owner: Instance | None, frame: Frame) -> None:
        """Call a function with unknown arguments."""
        ev, node = self.ev, _parsed(definition)
        required = [*node.args.posonlyargs, *node.args.args][: -len(node.args.defaults) or None]
        inputs = [ev.input(parameter.arg) for parameter in required]
        if required and required[0].arg == "self":
            inputs[0] = owner or _opened(Module(ev.state))
        call = Call(inputs, more_args=True, more_keywords=True)
        cls = owner.cls if owner else None
        function = ev.attribute(cls, node.name) if cls else self._define(definition, frame)
        is_bound = bool(required) and required[0].arg == "cls"
        with suppress(PathEnded):
            ev.call(function, call.with_args(inputs[is_bound:]))
        if node.body[0] not in ev.visited:  # A decorator hides it.
            ev.call(Function(node, frame.scope, cls), call)

    def _define(self, definition: ast.stmt, frame: Frame) -> Value:
        """Afresh, since its name may have been reused, or its arm not taken."""
        scope, detours = Scope(self.code, frame.scope), self.ev.detours.pop(definition, {})
        try:
            self.ev.execute([definition], Frame(scope))
        finally:
            self.ev.detours[definition] = detours
        return lookup(self.ev, _parsed(definition).name, scope)

    def _build(self, definition: ast.stmt) -> Instance:
        ev = self.ev
        ev.steps_left = MAX_STEPS
        cls = self._define(definition, Frame(self.scope))
        instance = cls.allocate(ev) if isinstance(cls, Class) else Module(ev.state)
        self._attempt(partial(instance.construct, Call(more_args=True, more_keywords=True)))
        for weight in instance.parameters() if isinstance(instance, Module) else ():
            if not isinstance(weight.dtype, Const):
                weight.cast(FLOAT32)
        return _opened(instance)

    def _attempt(self, action: Callable[[], object]) -> None:
        """What it has not set up when it fails stays unknown."""
        self.ev.steps_left = MAX_STEPS
        with suppress(PathEnded, *_GAVE_UP):
            action()


def _readable(code: PythonModule) -> Sequence[ast.stmt]:
    """The top level, less the statements that do not parse."""
    with suppress(Unreadable):
        return code.statements()
    statements: list[ast.stmt] = []
    for cut in code.cuts:
        with suppress(Unreadable):
            statements += code.block([cut])
    return statements


def _opened(instance: Instance) -> Instance:
    instance.store({OPEN: UNKNOWN, "training": TRUE})
    return instance


def _parsed(node: Any) -> Any:
    return node.parse() if isinstance(node, Definition) else node


def _is_class(node: ast.stmt) -> bool:
    return node.is_class if isinstance(node, Definition) else isinstance(node, ast.ClassDef)


def _blocks(node: ast.stmt) -> Iterator[Sequence[ast.stmt]]:
    node = _parsed(node)
    for holder in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        yield from filter(None, (getattr(holder, name, None) for name in ("body", "orelse", "finalbody")))


def _trail(code: PythonModule, block: Sequence[ast.stmt], call: Span) -> Iterator[tuple[Sequence[ast.stmt], int]]:
    """The statements around a call, outermost first, each as a place in its block."""
    for index, node in enumerate(block):
        if not (call.cell or node.lineno <= call.line <= (node.end_lineno or 0)):
            continue
        span = code.span(node)
        if span.cell == call.cell and (span.line, span.column) <= (call.line, call.column) < (
            span.end_line,
            span.end_column,
        ):
            yield block, index
            for inner in _blocks(node):
                yield from _trail(code, inner, call)


def _units(code: PythonModule, block: Sequence[ast.stmt], owner: ast.stmt | None, name: str = "") -> Iterator[_Unit]:
    """Those that use `name`, if one is given. No other class is parsed."""
    for node in block:
        unit = _Unit(node, owner, code)
        if name and (getattr(node, "name", "") == name or not unit.mentions(name)):
            continue
        if _is_class(node):
            yield from _units(code, _parsed(node).body, node, name)
        elif unit.name or not (blocks := [*_blocks(node)]):
            yield unit
        else:
            yield from (inner for each in blocks for inner in _units(code, each, owner, name))
