"""How HfArgumentParser reads a dataclass field's annotation: in a library's classes or a project's."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Literal, TypeAlias, cast

Kind: TypeAlias = Literal["bool", "int", "float", "str", "list", "dict", "other"]
Demand: TypeAlias = Literal["switch", "bool", "int", "float", "str"] | list[object]
"""What a flag's value has to be: of a type, or among choices. A "switch" is a bool whose value may be left out."""


def kind(annotation: ast.expr | None) -> Kind:
    """The type of the value: of a union with `str`, the other member."""
    names = set(type_names(annotation))
    names = names - {"str"} or names
    is_plain = len(names) == 1 and names <= {"bool", "int", "float", "str", "list", "dict"}
    return cast(Kind, names.pop()) if is_plain else "other"


def type_names(annotation: ast.expr | None) -> list[str]:
    """The members of a union, in lower case and without None."""
    return [name.lower() for member in _members(annotation) for name in _types(member) if name != "NoneType"]


def demand(
    annotation: ast.expr | None, has_default: bool, choices: object = None, enums: Mapping[str, list[object]] = {}
) -> Demand | None:
    """None where it is not certain. `choices` are the field's own, and a default of None counts as none."""
    members = _members(annotation)
    names = [_name(member) for member in members]
    given = [name for name in names if name != "NoneType"]
    if enum := next((name for name in given if name in enums and (len(given) == 1 or {*names} == {name, "str"})), None):
        return enums[enum]
    if given == ["Literal"]:
        items = _items(members[names.index("Literal")])
        values: list[object] = [item.value for item in items if isinstance(item, ast.Constant)]
        return values if len(values) == len(items) else None
    if given == ["bool"]:
        return "switch" if has_default or names == given else "bool"
    if given == ["str"] and isinstance(choices, list | tuple):
        return list(choices)
    return cast(Demand, given[0]) if given in (["int"], ["float"], ["str"]) else None


def _members(annotation: ast.expr | None) -> list[ast.expr]:
    if isinstance(annotation, ast.BinOp):
        return _members(annotation.left) + _members(annotation.right)
    if annotation is None or _name(annotation) not in ("Optional", "Union", "InitVar"):
        return [annotation] if annotation else []
    members = [member for item in _items(annotation) for member in _members(item)]
    return [*members, ast.Constant(None)] if _name(annotation) == "Optional" else members


def _types(member: ast.expr) -> list[str]:
    if _name(member) != "Literal":
        return [_name(member)]
    return [type(item.value).__name__ for item in _items(member) if isinstance(item, ast.Constant)]


def _name(node: ast.expr) -> str:
    if isinstance(node, ast.Subscript):
        return _name(node.value)
    if isinstance(node, ast.Constant):
        return "NoneType" if node.value is None else ""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _items(node: ast.expr) -> list[ast.expr]:
    if not isinstance(node, ast.Subscript):
        return []
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
