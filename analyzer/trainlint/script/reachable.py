"""What a function that is not followed could change, as far as its own text tells."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from trainlint.script.containers import Dict
from trainlint.script.values import MISSING, UNKNOWN, Obj, Value, expose_all

if TYPE_CHECKING:
    from trainlint.script.functions import Function, Scope


def expose_reachable(function: Function, volatile: set[str]) -> None:
    """Reading `args.lr` or `config["lr"]` gives away that value, and not its owner."""
    assigned, used = _uses(function.nodes())
    volatile.update(assigned)
    for node in used:
        _reached(node, function).expose()


@lru_cache(maxsize=256)
def _uses(nodes: Sequence[ast.AST]) -> tuple[list[str], list[ast.expr]]:
    """The outer names that it may assign, and each distinct chain of attributes and items that it uses."""
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute | ast.Subscript)}
    chains = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute | ast.Subscript))
    distinct = {getattr(node, "id", node): node for node in chains if node not in inner}
    assigned = [name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names]
    return assigned, list(distinct.values())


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
