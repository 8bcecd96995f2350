"""Looking names up, and binding the targets of assignments."""

from __future__ import annotations

import ast
import builtins
from typing import TYPE_CHECKING

from trainlint.script import faults
from trainlint.script.containers import List, sample
from trainlint.script.functions import Frame, Scope
from trainlint.script.objects import Lazy, forced
from trainlint.script.values import (
    ANY_ITEMS,
    MISSING,
    UNKNOWN,
    Either,
    External,
    Items,
    Obj,
    Site,
    Value,
    present,
)

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

_BUILTINS = {name: External(f"builtins.{name}") for name in dir(builtins)}
INDIRECT = frozenset({Either, Lazy})


def lookup(ev: Evaluator, name: str, scope: Scope) -> Value:
    """MISSING where no scope is seen to have the name."""
    holder: Scope | None = scope
    while holder:
        if value := holder.slots.get(name):
            return forced(present(value)) if type(value) in INDIRECT else value
        holder = holder.parent
    if name in _BUILTINS:
        return _BUILTINS[name]
    for package in reversed(scope.globals.star_imports):
        if ev.knows(f"{package}.{name}"):
            return ev.outside_name(f"{package}.{name}")
    return MISSING


def set_name(ev: Evaluator, name: str, value: Value, scope: Scope) -> None:
    ev.write(scope.redirected.get(name, scope), name, value)


def bind(ev: Evaluator, target: ast.expr, value: Value, frame: Frame) -> None:
    """Assign to a target; MISSING deletes it."""
    if isinstance(target, ast.Name):
        scope = frame.scope
        ev.write(scope.redirected.get(target.id, scope), target.id, value)
    elif isinstance(target, ast.Attribute):
        ev.assign(ev.evaluate(target.value, frame), target.attr, value)
    elif isinstance(target, ast.Subscript):
        owner, key = ev.evaluate(target.value, frame), ev.evaluate(target.slice, frame)
        if not isinstance(owner, Obj):
            value.expose()
        ev.for_each(owner, lambda option: option.set_item(ev, key, value))
    elif isinstance(target, (ast.Tuple, ast.List)):
        if ast.Starred in map(type, target.elts):
            parts = _parts(ev, target.elts, value)
        else:
            faults.unpack(ev, value, len(target.elts), Site(frame.scope.code, target))
            parts = [MISSING] * len(target.elts) if value is MISSING else ev.unpack(value, len(target.elts))
        for element, part in zip(target.elts, parts, strict=True):
            bind(ev, element.value if type(element) is ast.Starred else element, part, frame)


def _parts(ev: Evaluator, targets: list[ast.expr], value: Value) -> list[Value]:
    """For targets of which one is starred."""
    star = [*map(type, targets)].index(ast.Starred)
    sequence, after = ev.elements(value), len(targets) - star - 1
    if not sequence.exact or len(sequence.items) < len(targets) - 1:
        alike = sample(sequence) if sequence.sampled and len(sequence.items) == 1 else UNKNOWN
        return [*[alike] * star, List(ANY_ITEMS), *[alike] * after]
    end = len(sequence.items) - after
    return [*sequence.items[:star], List(Items(sequence.items[star:end])), *sequence.items[end:]]
