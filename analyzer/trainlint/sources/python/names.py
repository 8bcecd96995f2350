"""The names in parsed Python."""

import ast


def last_name(node: ast.AST) -> str:
    """`c` for `a.b.c`, and for `c`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
