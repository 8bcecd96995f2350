"""Statements."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from trainlint.masking import mask
from trainlint.model import Reason
from trainlint.script import definitions, loops, narrowing
from trainlint.script.containers import Dict, List
from trainlint.script.functions import Frame, Scope, Suspended, guessed_context
from trainlint.script.handlers import caught_by, recovering
from trainlint.script.imports import whether_installed
from trainlint.script.names import bind, set_name
from trainlint.script.objects import Class, Instance
from trainlint.script.operators import arithmetic, compare
from trainlint.script.paths import Raised
from trainlint.script.values import (
    MISSING,
    NONE,
    SOMETHING,
    TRUE,
    UNEXPLAINED,
    UNKNOWN,
    Call,
    Site,
    Value,
    doubt_of,
    each,
    reasons_of,
)
from trainlint.sources.python import Definition, last_name

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

_CODE_SUFFIXES = (".py", ".ipynb")


def _assign(ev: Evaluator, node: ast.Assign, frame: Frame) -> None:
    value = ev.evaluate(node.value, frame)
    for target in node.targets:
        ev.site = Site(frame.scope.code, node)
        bind(ev, target, value, frame)


def _annotated(ev: Evaluator, node: ast.AnnAssign, frame: Frame) -> None:
    if isinstance(frame.scope, Class) and isinstance(node.target, ast.Name):
        frame.scope.annotations[node.target.id] = node.annotation
    if node.value:
        bind(ev, node.target, ev.evaluate(node.value, frame), frame)


def _augmented(ev: Evaluator, node: ast.AugAssign, frame: Frame) -> None:
    current, operand = ev.evaluate(node.target, frame), ev.evaluate(node.value, frame)
    if isinstance(current, List) and isinstance(node.op, ast.Add):
        current.extend(ev, ev.elements(operand))
    elif isinstance(current, Dict):
        current.update(ev, operand)
    else:
        name = type(node.op).__name__
        result = each(
            current, lambda old: old.operate_in_place(ev, name, operand) or arithmetic(ev, name, old, operand)
        )
        bind(ev, node.target, result, frame)


def _delete(ev: Evaluator, node: ast.Delete, frame: Frame) -> None:
    for target in node.targets:
        bind(ev, target, MISSING, frame)


def _if(ev: Evaluator, node: ast.If, frame: Frame) -> None:
    test, otherwise = ev.evaluate(node.test, frame), lambda: ev.execute(node.orelse, frame)
    if test.truth() is None:
        why = _doubt(test, node.test, frame)
        narrowing.branch(ev, node.test, frame, lambda: ev.execute(node.body, frame), otherwise, why)
    else:
        _choose(ev, test, node.test, node.body, otherwise, frame)


def _doubt(test: Value, written: ast.expr, frame: Frame) -> str:
    why = doubt_of(test)
    return (
        f"it depends on `{mask(' '.join(frame.scope.code.source(written).split()))[:60]}`"
        if why is UNEXPLAINED
        else why
    )


def _choose(
    ev: Evaluator, test: Value, written: ast.expr, body: Sequence[ast.stmt], otherwise: Callable[[], None], frame: Frame
) -> None:
    truth = test.truth()
    if truth is None:
        ev.paths.branch([lambda: ev.execute(body, frame), otherwise], _doubt(test, written, frame))
    elif not truth:
        otherwise()
    else:
        outside = [r for r in reasons_of(test) if r.span and not r.span.path.endswith(_CODE_SUFFIXES)][:1]
        depth = len(ev.deciding)
        ev.deciding += [Reason("switched on here", reason.span) for reason in outside]
        try:
            ev.execute(body, frame)
        finally:
            del ev.deciding[depth:]


def _match(ev: Evaluator, node: ast.Match, frame: Frame) -> None:
    subject = ev.evaluate(node.subject, frame)

    def attempt(index: int) -> None:
        if index < len(node.cases):
            case = node.cases[index]
            test = _matches(ev, case.pattern, subject, frame)
            if case.guard and test.truth() is not False:
                guard = ev.evaluate(case.guard, frame)
                test = guard if test.truth() or guard.truth() is False else UNKNOWN
            _choose(ev, test, node.subject, case.body, lambda: attempt(index + 1), frame)

    attempt(0)


def _matches(ev: Evaluator, pattern: ast.pattern, subject: Value, frame: Frame) -> Value:
    if isinstance(pattern, ast.MatchValue):
        return compare(ev, "Eq", subject, ev.evaluate(pattern.value, frame))
    if isinstance(pattern, ast.MatchOr):
        results = [_matches(ev, option, subject, frame) for option in pattern.patterns]
        return max(results, key=lambda result: {False: 0, None: 1, True: 2}[result.truth()])
    if isinstance(pattern, ast.MatchAs) and pattern.pattern is None:
        set_name(ev, pattern.name or "_", subject, frame.scope)
        return TRUE
    return UNKNOWN


def _try(ev: Evaluator, node: ast.Try, frame: Frame) -> None:
    """The body is taken to succeed, unless it certainly raises or imports a package that may not be installed."""

    def handle() -> None:
        arms = [lambda handler=handler: _handle(ev, handler, frame) for handler in node.handlers]
        ev.paths.branch(arms, "an exception is handled") if len(arms) > 1 else arms[0]()

    def attempt() -> None:
        caught = [caught_by(handler) for handler in recovering(node)]
        ev.handlers += bool(caught)
        outer, ev.expected = ev.expected, ev.expected.union(*caught)
        try:
            ev.execute(node.body, frame)
        except Raised:
            if not node.handlers:
                raise
            failed = True
        else:
            failed = False
        finally:
            ev.handlers -= bool(caught)
            ev.expected = outer
        handle() if failed else ev.execute(node.orelse, frame)

    optional = ev.importer.optional_package(node.body, frame.scope) if node.handlers else None
    frame.cleanups.append((len(frame.loops), node.finalbody))
    try:
        if optional:
            ev.paths.branch([attempt, handle], whether_installed(optional))
        else:
            attempt()
    finally:
        frame.cleanups.pop()
    ev.execute(node.finalbody, frame)


def _clean_up(ev: Evaluator, frame: Frame, loops: int) -> None:
    """Run the `finally` blocks that a jump leaves: those entered inside this many loops, or more."""
    pending = frame.cleanups
    try:
        while frame.cleanups and frame.cleanups[-1][0] >= loops:
            *frame.cleanups, (_, body) = frame.cleanups
            ev.execute(body, frame)
    finally:
        frame.cleanups = pending


def _handle(ev: Evaluator, handler: ast.ExceptHandler, frame: Frame) -> None:
    if handler.name:
        set_name(ev, handler.name, SOMETHING, frame.scope)
    ev.execute(handler.body, frame)


def _with(ev: Evaluator, node: ast.With | ast.AsyncWith, frame: Frame, index: int = 0) -> None:
    if index == len(node.items):
        return ev.execute(node.body, frame)
    item = node.items[index]

    def block(entered: Value) -> None:
        if item.optional_vars:
            bind(ev, item.optional_vars, entered, frame)
        _with(ev, node, frame, index + 1)

    manager = ev.evaluate(item.context_expr, frame)
    if isinstance(manager, Suspended):
        return manager.around(ev, block)
    is_own = isinstance(manager, Instance) and manager.overrides("__enter__")
    with ev.context(guessed_context(ev, manager, item.context_expr, frame)), ev.keeping_contexts():
        block(ev.call_method(manager, "__enter__", Call()) if is_own else manager)
    return None


def _return(ev: Evaluator, node: ast.Return, frame: Frame) -> None:
    value = ev.evaluate(node.value, frame) if node.value else NONE
    if frame.returns:
        _clean_up(ev, frame, 0)
        ev.paths.leave(frame.returns, value)


def _jump(ev: Evaluator, node: ast.Break | ast.Continue, frame: Frame) -> None:
    if frame.loops:
        _clean_up(ev, frame, len(frame.loops))
        ev.paths.leave(frame.loops[-1][isinstance(node, ast.Continue)])


def _raise(ev: Evaluator, node: ast.Raise, frame: Frame) -> None:
    site, call = Site(frame.scope.code, node), node.exc if isinstance(node.exc, ast.Call) else None
    if node.exc and last_name(call.func if call else node.exc) == "SystemExit":
        ev.exit(ev.evaluate(call.args[0], frame) if call and call.args else NONE, site)
    raise Raised(site)


def _redirect(ev: Evaluator, node: ast.Global | ast.Nonlocal, frame: Frame) -> None:
    for name in node.names:
        holder: Scope | None = frame.scope.parent
        while isinstance(node, ast.Nonlocal) and holder and name not in holder.slots:
            holder = holder.parent
        frame.scope.redirected[name] = (isinstance(node, ast.Nonlocal) and holder) or frame.scope.globals


HANDLERS: dict[type, Callable[[Evaluator, Any, Frame], object]] = {
    ast.Expr: lambda ev, node, frame: ev.evaluate(node.value, frame),
    ast.Assign: _assign,
    ast.AnnAssign: _annotated,
    ast.AugAssign: _augmented,
    ast.Delete: _delete,
    ast.If: _if,
    ast.Match: _match,
    ast.For: loops.run_for,
    ast.AsyncFor: loops.run_for,
    ast.While: loops.run_while,
    ast.Try: _try,
    ast.With: _with,
    ast.AsyncWith: _with,
    ast.Return: _return,
    ast.Break: _jump,
    ast.Continue: _jump,
    ast.Raise: _raise,
    ast.Global: _redirect,
    ast.Nonlocal: _redirect,
    ast.Import: lambda ev, node, frame: ev.importer.run_import(node, frame.scope),
    ast.ImportFrom: lambda ev, node, frame: ev.importer.run_import_from(node, frame.scope),
    ast.FunctionDef: definitions.define,
    ast.AsyncFunctionDef: definitions.define,
    ast.ClassDef: definitions.define,
    Definition: definitions.define,
}
