"""Statements."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from trainlint.masking import mask
from trainlint.model import Crash, Reason
from trainlint.script import definitions, faults, loops, narrowing
from trainlint.script.containers import Dict, List
from trainlint.script.functions import Frame, Function, Scope, Suspended, guessed_context
from trainlint.script.handlers import MAY_FAIL, caught_by, jumps, may_catch, recovering
from trainlint.script.imports import whether_installed
from trainlint.script.names import bind, set_name
from trainlint.script.objects import Class, Instance
from trainlint.script.operators import arithmetic, compare
from trainlint.script.paths import Raised
from trainlint.script.values import (
    MAX_REASONS,
    MISSING,
    NONE,
    SOMETHING,
    TRUE,
    UNEXPLAINED,
    UNKNOWN,
    Call,
    Site,
    Value,
    constant,
    doubt_of,
    each,
    reasons_of,
    remembered,
    site_at,
)
from trainlint.sources.python import Definition, last_name

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

Guard = tuple[Value, ast.expr, str]
"""A test's result, the test, and the path of its file."""

_SWALLOW = ("suppress", "raises", "assertRaises", "catch")
_CODE_SUFFIXES = (".py", ".ipynb")


def _assign(ev: Evaluator, node: ast.Assign, frame: Frame) -> None:
    value = ev.evaluate(node.value, frame)
    for target in node.targets:
        ev.site = site_at((frame.scope.code, node))
        if type(target) is not ast.Name:
            ev.interfaces.unpacks(ev.site)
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
    test, otherwise = ev.evaluate(node.test, frame), partial(ev.execute, node.orelse, frame)
    if test.truth() is None:
        why = _doubt(test, node.test, frame)
        is_periodic = bool(ev.loops) and _takes_remainder(node.test)
        ev.periodic += is_periodic
        try:
            narrowing.branch(ev, node.test, frame, partial(ev.execute, node.body, frame), otherwise, why)
        finally:
            ev.periodic -= is_periodic
        return
    ev.guards.append((test, node.test, frame.scope.code.path))
    try:
        _choose(ev, test, node.test, node.body, otherwise, frame)
    except Raised as raised:
        # What lies behind a check of the launch's settings is the next thing that the user will meet.
        last, stop = node.body[-1], raised.site and raised.site.node
        is_check = not node.orelse and stop in (last, getattr(last, "value", last))
        if not (raised.is_suspected and is_check and ev.process.argv is not None):
            raise
        ev.passed.add(frame.scope.code.span(stop or last))
    finally:
        ev.guards.pop()


@remembered
def _takes_remainder(test: ast.expr) -> bool:
    return any(isinstance(part, ast.Mod) for part in ast.walk(test))


def cited(guards: Sequence[Guard]) -> tuple[Reason, ...]:
    """The lines behind the tests' results, but for the tests' own. The innermost come first."""
    return tuple(
        one
        for test, written, path in reversed(guards)
        for one in reasons_of(test)
        if not (one.span and one.span.path == path and written.lineno <= one.span.line <= (written.end_lineno or 0))
    )[:MAX_REASONS]


def _assert(ev: Evaluator, node: ast.Assert, frame: Frame) -> None:
    """Evaluation goes on past one that fails, as it does past any check that the program makes."""
    test = ev.evaluate(node.test, frame)
    if test.truth() is False and not ev.environment["PYTHONOPTIMIZE"].truth():
        if ev.is_decided:
            reasons = cited([*ev.guards, (test, node.test, frame.scope.code.path)])
            message = _message(ev, node.msg, frame) or " ".join(frame.scope.code.source(node.test).split())
            ev.suspect(Crash("raise", "AssertionError", message, reasons), Site(frame.scope.code, node))
        ev.fail("AssertionError")


def _message(ev: Evaluator, written: ast.expr | None, frame: Frame) -> str:
    if written is None:
        return ""
    with ev.muted():
        text = constant(ev.evaluate(written, frame))
    return " ".join((text if isinstance(text, str) else _as_written(written, frame)).split())


def _as_written(message: ast.expr, frame: Frame) -> str:
    if isinstance(message, ast.JoinedStr):
        return "".join(_as_written(part, frame) for part in message.values)
    if isinstance(message, ast.FormattedValue):
        return f"{{{ast.unparse(message.value)}}}"
    return str(message.value) if isinstance(message, ast.Constant) else frame.scope.code.source(message)


def _doubt(test: Value, written: ast.expr, frame: Frame) -> str:
    why = doubt_of(test)
    return _depends_on(frame.scope.code.source(written)) if why is UNEXPLAINED else why


@remembered
def _depends_on(source: str) -> str:
    return f"it depends on `{mask(' '.join(source.split()))[:60]}`"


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
    for name in faults.bound_in([pattern]):
        set_name(ev, name, UNKNOWN, frame.scope)
    return UNKNOWN


def _try(ev: Evaluator, node: ast.Try, frame: Frame) -> None:
    """The body is taken to succeed, unless it certainly raises or imports a package that may not be installed."""

    def handle(handlers: Sequence[ast.ExceptHandler] = node.handlers) -> None:
        arms = [lambda handler=handler: _handle(ev, handler, frame) for handler in handlers]
        ev.paths.branch(arms, "an exception is handled") if len(arms) > 1 else arms[0]()

    def attempt() -> None:
        caught = [caught_by(handler) for handler in recovering(node)]
        ev.handlers += bool(caught)
        outer, ev.expected = ev.expected, ev.expected.union(*caught)
        try:
            ev.execute(node.body, frame)
        except Raised as raised:
            if not (taking := [one for one in node.handlers if may_catch(caught_by(one), raised.error)]):
                raise
        else:
            taking = []
        finally:
            ev.handlers -= bool(caught)
            ev.expected = outer
        handle(taking) if taking else ev.execute(node.orelse, frame)

    optional = ev.importer.optional_package(node.body, frame.scope) if node.handlers else None
    frame.cleanups.append((len(frame.loops), node.finalbody))
    raised = None
    try:
        with ev.muted(ev.cautious and any(map(jumps, node.finalbody))):
            if optional:
                ev.paths.branch([attempt, handle], whether_installed(optional))
            elif ev.cautious and recovering(node):
                ev.paths.branch([attempt, lambda: ev.paths.branch([handle], "an exception is handled")], MAY_FAIL)
            else:
                attempt()
    except Raised as error:
        if not (ev.handlers and node.finalbody):
            raise
        raised = error.with_traceback(None)  # The run goes on, with what the `finally` did.
    finally:
        frame.cleanups.pop()
    ev.execute(node.finalbody, frame)
    if raised:
        raise raised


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
    swallows = last_name(getattr(item.context_expr, "func", item)).startswith(_SWALLOW)
    if isinstance(manager, Instance) and manager.cls:
        manager.has_gaps = True  # Its `__exit__` is not followed.
    if ev.cautious and isinstance(manager, Instance) and manager.cls:
        manager.expose()
        leave = manager.cls.member("__exit__")
        returns = (
            one.value for one in (leave.nodes() if isinstance(leave, Function) else ()) if isinstance(one, ast.Return)
        )
        swallows |= any(value and getattr(value, "value", True) for value in returns)
    with ev.context(guessed_context(ev, manager, item.context_expr, frame)), ev.keeping_contexts(), ev.muted(swallows):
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
    error = last_name(call.func if call else node.exc) if node.exc else ""
    if not error[:1].isupper() or error.startswith(("Stop", "KeyboardInterrupt")):
        raise Raised(site)  # One that was caught goes on its way, an iterator ends, or the script stops itself.
    message = _message(ev, call.args[0], frame) if call and call.args and ev.is_decided else ""
    ev.refuse(Crash("raise", error, message), site)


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
    ast.Assert: _assert,
    ast.Global: _redirect,
    ast.Nonlocal: _redirect,
    ast.Import: lambda ev, node, frame: ev.importer.run_import(node, frame.scope),
    ast.ImportFrom: lambda ev, node, frame: ev.importer.run_import_from(node, frame.scope),
    ast.FunctionDef: definitions.define,
    ast.AsyncFunctionDef: definitions.define,
    ast.ClassDef: definitions.define,
    Definition: definitions.define,
}
