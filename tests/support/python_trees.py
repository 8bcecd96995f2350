"""Helpers to compare on-demand parsing with `ast.parse`."""

import ast

from trainlint.sources.python import Definition, read_module
from trainlint.sources.workspace import Workspace


def module_of(code, path="/project/code.py"):
    return read_module(Workspace({path: code if isinstance(code, bytes) else code.encode()}), path)


def rows(nodes, column=lambda line, offset: offset, placed=True):
    """Every node and value in source order. Inside an f-string, positions are left out."""
    for node in nodes:
        node = node.parse() if isinstance(node, Definition) else node
        if not isinstance(node, ast.AST):
            yield repr(node)
            continue
        row = (type(node).__name__,)
        if placed and hasattr(node, "lineno"):
            start, end = column(node.lineno, node.col_offset), column(node.end_lineno, node.end_col_offset)
            row += (node.lineno, start, node.end_lineno, end)
        yield row
        for name, value in ast.iter_fields(node):
            if name != "kind":
                yield name
                children = value if isinstance(value, list) else [value]
                yield from rows(children, column, placed and not isinstance(node, ast.JoinedStr))


def expected_rows(code):
    lines = [line.encode() for line in code.split("\n")]
    return list(rows(ast.parse(code).body, lambda line, offset: len(lines[line - 1][:offset].decode())))
