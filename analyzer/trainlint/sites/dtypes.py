"""What an expression says about a dtype."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

from trainlint.sites.resolve import Expression, External, Resolver
from trainlint.sites.scopes import Scope, start_of
from trainlint.sources.python import last_name

MAX_DEPTH = 8

_HALF = re.compile(r"torch\.(?:b?float16|half|float8_\w+|(?:cuda\.)?(?:Half|BFloat16)Tensor)")
_WIDE = re.compile(r"torch\.(?:float(?:32|64)?|double|(?:cuda\.)?(?:Float|Double)Tensor)")
_CHOSEN = re.compile(r"dtype|precision|(?:compute|data|half)_type", re.IGNORECASE)
_LAYER_PARTS = frozenset({"self", "weight", "bias", "config", "args", "cfg"})


@dataclass(frozen=True)
class Dtypes:
    """The dtypes that an expression may name or list. All fields are empty for anything else, such as a device."""

    half: bool = False
    wide: bool = False
    chosen: bool = False
    """A setting, autocast's dtype or a weight's."""
    tensors: tuple[tuple[ast.Name, Scope], ...] = ()
    """The local tensors whose dtype it is."""

    def __or__(self, other: Dtypes) -> Dtypes:
        return Dtypes(
            self.half or other.half, self.wide or other.wide, self.chosen or other.chosen, self.tensors + other.tensors
        )


def dtypes(node: ast.expr, scope: Scope, resolver: Resolver, depth: int = 0) -> Dtypes:
    resolver.step()
    found = Dtypes()
    if isinstance(node, ast.Attribute) and node.attr == "dtype":
        return dtype_of(node.value, scope)
    for part in _parts(node, scope, resolver) if depth < MAX_DEPTH else ():
        found |= dtypes(part.node, part.scope, resolver, depth + 1)
    if found == Dtypes() and isinstance(node, ast.Name | ast.Attribute):
        names = [value.name for value in resolver.values(node, scope) if isinstance(value, External)]
        found = Dtypes(any(map(_HALF.fullmatch, names)), any(map(_WIDE.fullmatch, names)))
    named = node.func if isinstance(node, ast.Call) else node.value if isinstance(node, ast.Subscript) else node
    return Dtypes(chosen=True) if found == Dtypes() and _CHOSEN.search(last_name(named)) else found


def dtype_of(tensor: ast.expr, scope: Scope) -> Dtypes:
    while isinstance(tensor, ast.Subscript):
        tensor = tensor.value
    if isinstance(tensor, ast.Name) and tensor.id not in _LAYER_PARTS:
        return Dtypes(tensors=((tensor, scope),))
    return Dtypes(chosen=True)


def _parts(node: ast.expr, scope: Scope, resolver: Resolver) -> list[Expression]:
    """The expressions from which `node` takes its value or its items."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set | ast.BoolOp | ast.IfExp):
        return [Expression(part, scope) for part in alternatives(node)]
    if isinstance(node, ast.Name):
        bindings = scope.reaching(node.id, start_of(node))
        if parts := [Expression(b.value, b.scope) for b in bindings if b.value and b.kind != "item"]:
            return parts
    if isinstance(node, ast.Name | ast.Attribute):
        return [value for value in resolver.values(node, scope) if isinstance(value, Expression)]
    return []


def alternatives(node: ast.Tuple | ast.List | ast.Set | ast.BoolOp | ast.IfExp) -> list[ast.expr]:
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    return node.values if isinstance(node, ast.BoolOp) else node.elts
