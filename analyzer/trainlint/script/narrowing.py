"""Inside an arm of `if`, a variable keeps only the alternatives that can lead there."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from trainlint.script.functions import Frame, Scope
from trainlint.script.values import MISSING, Either, Obj, Value, join, options, remembered

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

Slot = tuple[Obj, str]
Arm = Callable[[], Value | None]

_ATOMS = (ast.Name, ast.Constant)
_DISPLAYS = (ast.Tuple, ast.List, ast.Set)


def branch(ev: Evaluator, test: ast.expr, frame: Frame, then: Arm, otherwise: Arm, why: str) -> Value:
    implied = _narrowing(test)
    for subject, _, _ in implied[True] + implied[False]:
        if _slot_with_alternatives(subject, frame.scope):
            break
    else:
        return ev.paths.branch((then, otherwise), why)
    before: dict[Slot, Value] = {}

    def arm(outcome: bool, action: Arm) -> Value | None:
        for subject, part, wanted in implied[outcome]:
            if slot := _slot_with_alternatives(subject, frame.scope):
                before.setdefault(slot, slot[0][slot[1]])
                _narrow(ev, slot, part, wanted, frame)
        return action()

    result = ev.paths.branch([partial(arm, True, then), partial(arm, False, otherwise)], why)
    # A value that comes through whole is the same value, which libraries may test by identity.
    for (owner, name), value in before.items():
        if set(options(owner[name])) == set(options(value)):
            ev.write(owner, name, value)
    return result


@remembered
def _narrowing(test: ast.expr) -> dict[bool, list[tuple[ast.expr, ast.expr, bool]]]:
    """For each outcome, the parts that it settles: what each is about, the part, and its result."""
    return {
        outcome: [(subject, part, wanted) for part, wanted in _implied(test, outcome) if (subject := _subject(part))]
        for outcome in (True, False)
    }


def _implied(test: ast.expr, outcome: bool) -> Iterator[tuple[ast.expr, bool]]:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _implied(test.operand, not outcome)
    elif not isinstance(test, ast.BoolOp):
        yield test, outcome
    elif isinstance(test.op, ast.And) == outcome:
        for operand in test.values:
            yield from _implied(operand, outcome)


def _subject(test: ast.expr) -> ast.expr | None:
    """The one variable or attribute that a test without side effects is about."""
    subject, others = test, list[ast.expr]()
    if isinstance(test, ast.Compare):
        subject, others = test.left, test.comparators
    elif isinstance(test, ast.Call) and getattr(test.func, "id", "") == "isinstance" and len(test.args) == 2:
        subject, others = test.args[0], test.args[1:]
    return subject if isinstance(subject, ast.Name | ast.Attribute) and all(map(_is_pure, others)) else None


def _slot_with_alternatives(subject: ast.expr, scope: Scope) -> Slot | None:
    slot = _slot(subject, scope)
    return slot if slot and type(slot[0].slots.get(slot[1])) is Either else None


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
