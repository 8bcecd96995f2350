"""What a function that is not followed could change, as far as its own text tells."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from trainlint.script.containers import Dict
from trainlint.script.values import MISSING, UNKNOWN, Obj, Value, expose_all

if TYPE_CHECKING:
    from trainlint.script.functions import Function, Scope


def expose_reachable(function: Function, volatile: set[str]) -> None:
    """Reading `args.lr` or `config["lr"]` gives away that value, and not its owner."""
    nodes = function.nodes()
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute | ast.Subscript)}
    for node in nodes:
        if isinstance(node, ast.Global | ast.Nonlocal):
            volatile.update(node.names)
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and node not in inner:
            _reached(node, function).expose()


def _reached(node: ast.expr, function: Function) -> Value:
    if isinstance(node, ast.Name):
        scope: Scope | None = None if node.id in function.parameters() else function.closure
        while scope and node.id not in scope.slots:
            scope = scope.parent
        return scope[node.id] if scope else UNKNOWN
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return UNKNOWN
    owner = _reached(node.value, function)
    holder = getattr(owner, "scope", owner)  # a module's
    key = node.attr if isinstance(node, ast.Attribute) else getattr(node.slice, "value", None)
    if isinstance(holder, Obj) and isinstance(node.ctx, ast.Load):
        if holder[key] is not MISSING:
            return holder[key]
        if isinstance(holder, Dict) and key in ("get", "items", "keys", "values"):
            expose_all(holder.store.slots.values())
            return UNKNOWN
    return owner
