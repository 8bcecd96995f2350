"""Expressions."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from trainlint.model import Reason, Span
from trainlint.script import faults, loops, narrowing
from trainlint.script.containers import Dict, List, Slice
from trainlint.script.functions import Frame, Function, Scope
from trainlint.script.names import INDIRECT, bind, lookup
from trainlint.script.objects import Globals, Super
from trainlint.script.operators import ARITHMETIC, ORDER, WIDE_FORMAT, arithmetic, bounded, compare, explodes
from trainlint.script.values import (
    MISSING,
    NONE,
    SOMETHING,
    SPREAD,
    UNKNOWN,
    Call,
    Const,
    Display,
    Either,
    Items,
    Site,
    Unknown,
    Value,
    constant,
    derived,
    doubt_of,
    each,
    join,
    options,
    reasons_of,
    site_at,
)

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator


def _constant(ev: Evaluator, node: ast.Constant, frame: Frame) -> Value:
    if not (value := ev.literals.get(node)):
        span = frame.scope.code.span(node)
        value = ev.literals[node] = Const(node.value, (Reason("set here", span),), span)
    return value


def _name(ev: Evaluator, node: ast.Name, frame: Frame) -> Value:
    if (value := frame.scope.slots.get(node.id)) and type(value) not in INDIRECT:
        return value
    if (value := lookup(ev, node.id, frame.scope)) is not MISSING:
        return value
    faults.undefined(ev, node, frame)
    if frame.scope.fully_known:
        ev.fail("NameError")
    return Unknown(f"`{node.id}` is not defined in the files")


def _attribute(ev: Evaluator, node: ast.Attribute, frame: Frame) -> Value:
    owner = ev.evaluate(node.value, frame)
    ev.site = site_at((frame.scope.code, node))
    ev.interfaces.reads(owner, node.attr, ev.site)
    return ev.attribute(owner, node.attr, ev.site)


def _subscript(ev: Evaluator, node: ast.Subscript, frame: Frame) -> Value:
    owner, key = ev.evaluate(node.value, frame), ev.evaluate(node.slice, frame)
    faults.read_item(ev, owner, key, site_at((frame.scope.code, node)))
    return ev.item(owner, key)


def _slice(ev: Evaluator, node: ast.Slice, frame: Frame) -> Value:
    return Slice(*(ev.evaluate(bound, frame) if bound else NONE for bound in (node.lower, node.upper, node.step)))


def _call(ev: Evaluator, node: ast.Call, frame: Frame) -> Value:
    function = node.func
    if type(function) is ast.Attribute:
        receiver, call = ev.evaluate(function.value, frame), _arguments(ev, node, frame)
        ev.interfaces.calls(receiver, function.attr, call)
        return ev.call_method(receiver, function.attr, call)
    name = function.id if type(function) is ast.Name else ""
    if name == "super" and frame.function and frame.function.owner:
        return Super(frame.first_argument, ev.evaluate(node.args[0], frame) if node.args else frame.function.owner)
    if name in ("globals", "exec"):
        return _reflect(ev, name, frame.scope.globals)
    callee, call = ev.evaluate(function, frame), _arguments(ev, node, frame)
    ev.interfaces.calls(callee, "", call)
    faults.used_none(ev, callee, "object is not callable", call.site)
    return ev.call(callee, call)


def _reflect(ev: Evaluator, builtin: str, scope: Scope) -> Value:
    """Scripts use these two to override their own constants from a file or the command line."""
    scope.expose()
    if builtin == "globals":
        return Globals(scope)
    Globals(scope).invalidate(ev, "`exec` may change it")
    return NONE


def _arguments(ev: Evaluator, node: ast.Call, frame: Frame) -> Call:
    code = frame.scope.code
    call = Call([], {}, site_at((code, node)), False, False, {}, True)
    for argument in node.args:
        if type(argument) is not ast.Starred:
            value = ev.evaluate(argument, frame)
            if not call.more_args:
                call.args.append(value)
        elif (spread := ev.elements(ev.evaluate(argument.value, frame))).exact or not call.more_args:
            call.args += spread.items if spread.exact or spread.length else ()
            call.more_args |= not spread.exact
    for keyword in node.keywords:
        value = ev.evaluate(keyword.value, frame)
        if keyword.arg:
            call.keywords[keyword.arg], call.keyword_spans[keyword.arg] = value, site_at((code, keyword))
        else:
            spread_keywords(ev, call, value)
    ev.site = call.site
    return call


def spread_keywords(ev: Evaluator, call: Call, mapping: Value) -> None:
    """Add `**mapping` to a call."""
    dicts = [option for option in options(mapping) if isinstance(option, Dict)]
    is_unseen = any(not isinstance(option, Dict | Const) and option is not MISSING for option in options(mapping))
    call.more_keywords |= is_unseen or not dicts or any(option.open for option in dicts)
    call.written &= all(option.store.fully_known for option in dicts if option.store is not option)
    unseen = [Unknown(doubt_of(mapping)), MISSING] if is_unseen else []
    for option in dicts:
        if isinstance(option.place, Span):
            call.keyword_spans[SPREAD] = option.place
        for key, _ in option.entries():
            call.keywords[str(key)] = join([*(other.lookup(key) for other in dicts), *unseen], doubt_of(mapping))
            if key in option.key_spans:
                call.keyword_spans[str(key)] = option.key_spans[key]


def _sequence(ev: Evaluator, node: ast.Tuple | ast.List | ast.Set, frame: Frame) -> Value:
    items: list[Value] = []
    sampled = False
    for element in node.elts:
        if type(element) is ast.Starred:
            spread = ev.elements(ev.evaluate(element.value, frame))
            items += spread.items
            sampled |= spread.sampled
        else:
            items.append(ev.evaluate(element, frame))
    if isinstance(node, ast.Tuple):
        is_spread = ast.Starred in map(type, node.elts)
        return Items(tuple(items), sampled) if is_spread else Display(tuple(items), site=Site(frame.scope.code, node))
    return List(Items(tuple(items), sampled), isinstance(node, ast.Set))


def _dict(ev: Evaluator, node: ast.Dict, frame: Frame) -> Value:
    mapping = Dict(place=Site(frame.scope.code, node))
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            mapping.update(ev, ev.evaluate(value, frame))
        else:
            mapping.set_item(ev, ev.evaluate(key, frame), ev.evaluate(value, frame))
    return mapping


def _comprehension(ev: Evaluator, node: ast.ListComp | ast.SetComp | ast.GeneratorExp, frame: Frame) -> Value:
    contents = partial(loops.comprehend, ev, node.generators, _inner(frame), lambda inner: ev.evaluate(node.elt, inner))
    return (
        ev.perhaps(contents) if isinstance(node, ast.GeneratorExp) else List(contents(), isinstance(node, ast.SetComp))
    )


def _dict_comprehension(ev: Evaluator, node: ast.DictComp, frame: Frame) -> Value:
    def pair(inner: Frame) -> Value:
        return Items((ev.evaluate(node.key, inner), ev.evaluate(node.value, inner)))

    mapping = Dict()
    mapping.update(ev, loops.comprehend(ev, node.generators, _inner(frame), pair))
    return mapping


def _inner(frame: Frame) -> Frame:
    return Frame(Scope(frame.scope.code, frame.scope), frame.function, frame.first_argument)


def _boolean(ev: Evaluator, node: ast.BoolOp, frame: Frame) -> Value:
    stops_on = isinstance(node.op, ast.Or)
    undecided: list[Value] = []
    passed: list[Value] = []
    for operand in node.values:
        value = ev.perhaps(partial(ev.evaluate, operand, frame)) if undecided else ev.evaluate(operand, frame)
        if operand is node.values[-1] or (truth := value.truth()) is stops_on:
            break
        if truth is None:  # Only the alternatives that can stop the chain can be its result.
            undecided += [option for option in options(value) if option.truth() is not (not stops_on)]
        passed.append(value)
    if not undecided:
        return _also_because(value, *passed) if isinstance(constant(value), bool) else value
    why = doubt_of(*passed)
    if value.truth() is stops_on and isinstance(value, Const) and isinstance(value.value, bool | None):
        return value
    return join((*undecided, value), why)


def _also_because(value: Value, *conditions: Value) -> Value:
    if isinstance(value, Const) and conditions:
        return Const(value.value, reasons_of(value, *conditions), value.literal)
    return value


def _conditional(ev: Evaluator, node: ast.IfExp, frame: Frame) -> Value:
    test = ev.evaluate(node.test, frame)
    then, otherwise = partial(ev.evaluate, node.body, frame), partial(ev.evaluate, node.orelse, frame)
    if test.truth() is None:
        return _also_because(narrowing.branch(ev, node.test, frame, then, otherwise, doubt_of(test)), test)
    return _also_because(ev.when(test, then, otherwise), test)


def _unary(ev: Evaluator, node: ast.UnaryOp, frame: Frame) -> Value:
    value = ev.evaluate(node.operand, frame)
    if isinstance(node.op, ast.Not):
        return each(value, negate)
    if isinstance(value, Const) and isinstance(node.op, ast.USub) and isinstance(value.value, int | float):
        literal = frame.scope.code.span(node) if isinstance(node.operand, ast.Constant) else None
        return Const(-value.value, value.reasons, literal)
    return arithmetic(ev, "Mult", value, Const(-1)) if isinstance(node.op, ast.USub) else SOMETHING


def negate(value: Value) -> Value:
    truth = value.truth()
    return derived(None if truth is None else not truth, value)


def _binary(ev: Evaluator, node: ast.BinOp, frame: Frame) -> Value:
    left, right = ev.evaluate(node.left, frame), ev.evaluate(node.right, frame)
    ev.site = site_at((frame.scope.code, node))
    result = arithmetic(ev, name := type(node.op).__name__, left, right)
    if name == "Mod" and ev.loops:
        ev.loops[-1].modulus = right
    if isinstance(result, Unknown) and isinstance(left, Const) and not explodes(name, left.value, constant(right)):
        faults.attempt(ev, ARITHMETIC.get(name), (left, right), ev.site)
    return result


def _compare(ev: Evaluator, node: ast.Compare, frame: Frame) -> Value:
    left, right = ev.evaluate(node.left, frame), ev.evaluate(node.comparators[0], frame)
    later = [right]
    for operand in node.comparators[1:]:
        with ev.muted():  # The chain may have stopped.
            later.append(ev.evaluate(operand, frame))
    result = compare(ev, name := type(node.ops[0]).__name__, left, right)
    if name in ORDER and isinstance(result, Unknown):
        faults.attempt(ev, ORDER[name], (left, right), Site(frame.scope.code, node))
    if len(later) == 1:
        return result
    others = [compare(ev, type(op).__name__, later[i], later[i + 1]) for i, op in enumerate(node.ops[1:])]
    return min(result, *others, key=lambda one: {False: 0, None: 1, True: 2}[one.truth()])


def _formatted(ev: Evaluator, node: ast.JoinedStr, frame: Frame) -> Value:
    text: Value = Const("")
    for part in node.values:
        if isinstance(part, ast.FormattedValue):
            spec = constant(ev.evaluate(part.format_spec, frame)) if part.format_spec else ""
            piece = _format(ev.evaluate(part.value, frame), spec if part.conversion in (-1, ord("s")) else None)
        else:
            piece = Const(part.value) if isinstance(part, ast.Constant) else UNKNOWN
        text = arithmetic(ev, "Add", text, piece)
    reasons = (Reason("set here", frame.scope.code.span(node)),)
    return each(text, lambda option: _also_because(option, Const(None, reasons)))


def _format(value: Value, spec: str | None) -> Value:
    if isinstance(value, Either):
        return each(value, lambda option: _format(option, spec))
    if isinstance(value, Const) and spec is not None and not WIDE_FORMAT.search(spec):
        try:
            text = format(value.value, spec)
            return derived(text if bounded(text) else None, value)
        except (TypeError, ValueError, OverflowError):
            pass
    return Unknown(doubt_of(value))


def _walrus(ev: Evaluator, node: ast.NamedExpr, frame: Frame) -> Value:
    value = ev.evaluate(node.value, frame)
    bind(ev, node.target, value, frame)
    outer = None if frame.returns else frame.scope.parent
    while outer:  # In a comprehension, Python binds the name out there.
        outer.has_gaps, outer = True, outer.parent
    return value


def _yield(ev: Evaluator, node: ast.Yield | ast.YieldFrom, frame: Frame) -> Value:
    value = ev.evaluate(node.value, frame) if node.value else NONE
    if frame.on_yield:
        frame.on_yield(value)
    added = ev.elements(value).items if isinstance(node, ast.YieldFrom) else (value,)
    frame.yielded = [*(frame.yielded or ()), *(join((item, MISSING), "a generator decides") for item in added)]
    return UNKNOWN


HANDLERS: dict[type, Callable[[Evaluator, Any, Frame], Value]] = {
    ast.Constant: _constant,
    ast.Name: _name,
    ast.Attribute: _attribute,
    ast.Subscript: _subscript,
    ast.Slice: _slice,
    ast.Call: _call,
    ast.Tuple: _sequence,
    ast.List: _sequence,
    ast.Set: _sequence,
    ast.Dict: _dict,
    ast.ListComp: _comprehension,
    ast.SetComp: _comprehension,
    ast.GeneratorExp: _comprehension,
    ast.DictComp: _dict_comprehension,
    ast.BoolOp: _boolean,
    ast.IfExp: _conditional,
    ast.UnaryOp: _unary,
    ast.BinOp: _binary,
    ast.Compare: _compare,
    ast.JoinedStr: _formatted,
    ast.NamedExpr: _walrus,
    ast.Lambda: lambda ev, node, frame: Function(node, frame.scope),
    ast.Await: lambda ev, node, frame: ev.evaluate(node.value, frame),
    ast.Yield: _yield,
    ast.YieldFrom: _yield,
}
