"""Inside an arm of `if`, a variable keeps only the alternatives that can lead there."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from trainlint.script.functions import Frame, Scope
from trainlint.script.values import MISSING, Either, Obj, Value, join, options

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

Slot = tuple[Obj, str]
Arm = Callable[[], Value | None]

_ATOMS = (ast.Name, ast.Constant)
_DISPLAYS = (ast.Tuple, ast.List, ast.Set)


def branch(ev: Evaluator, test: ast.expr, frame: Frame, then: Arm, otherwise: Arm, why: str) -> Value:
    before: dict[Slot, Value] = {}

    def arm(outcome: bool, action: Arm) -> Value | None:
        for part, wanted in _implied(test, outcome):
            if slot := _subject(part, frame):
                before.setdefault(slot, slot[0][slot[1]])
                _narrow(ev, slot, part, wanted, frame)
        return action()

    result = ev.paths.branch([partial(arm, True, then), partial(arm, False, otherwise)], why)
    # A value that comes through whole is the same value, which libraries may test by identity.
    for (owner, name), value in before.items():
        if set(options(owner[name])) == set(options(value)):
            ev.write(owner, name, value)
    return result


def _implied(test: ast.expr, outcome: bool) -> Iterator[tuple[ast.expr, bool]]:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _implied(test.operand, not outcome)
    elif not isinstance(test, ast.BoolOp):
        yield test, outcome
    elif isinstance(test.op, ast.And) == outcome:
        for operand in test.values:
            yield from _implied(operand, outcome)


def _subject(test: ast.expr, frame: Frame) -> Slot | None:
    """The one variable or attribute with alternatives that a test without side effects is about."""
    subject, others = test, list[ast.expr]()
    if isinstance(test, ast.Compare):
        subject, others = test.left, test.comparators
    elif isinstance(test, ast.Call) and getattr(test.func, "id", "") == "isinstance" and len(test.args) == 2:
        subject, others = test.args[0], test.args[1:]
    slot = _slot(subject, frame.scope)
    if not slot or not isinstance(slot[0][slot[1]], Either):
        return None
    return slot if all(map(_is_pure, others)) else None


def _is_pure(node: ast.expr) -> bool:
    if isinstance(node, _DISPLAYS):
        return all(map(_is_pure, node.elts))
    return _is_pure(node.value) if isinstance(node, ast.Attribute) else isinstance(node, _ATOMS)


def _slot(node: ast.expr, scope: Scope | None) -> Slot | None:
    if isinstance(node, ast.Attribute):
        outer = _slot(node.value, scope)
        owner = outer[0][outer[1]] if outer else MISSING
        return (owner, node.attr) if isinstance(owner, Obj) else None
    while scope and isinstance(node, ast.Name):
        if node.id in scope.slots:
            return scope, node.id
        scope = scope.parent
    return None


def _narrow(ev: Evaluator, slot: Slot, test: ast.expr, wanted: bool, frame: Frame) -> None:
    owner, name = slot
    value = owner[name]
    if not isinstance(value, Either):
        return

    def allows(option: Value) -> bool:
        owner.slots[name] = option
        try:
            return option is MISSING or ev.evaluate(test, frame).truth() is not (not wanted)
        finally:
            owner.slots[name] = value

    if kept := [option for option in value.options if allows(option)]:
        ev.write(owner, name, join(kept, value.why))
