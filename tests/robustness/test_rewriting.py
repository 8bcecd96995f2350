"""Renaming, aliasing or reformatting a whole case changes no verdict."""

import ast
import json
import re
import tempfile
from collections import Counter
from contextlib import suppress
from functools import cache

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from support.projects import CASES, lint, read

PROJECTS = sorted(twin for twin in CASES.glob("*/*/*") if twin.is_dir())


def renamed_locals(tree):
    """Only a name that is nothing but a function's own variable: others may be part of an interface."""
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    inside = {id(node) for function in functions for statement in function.body for node in ast.walk(statement)}
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    own = {node.id for node in names if isinstance(node.ctx, ast.Store) and id(node) in inside}
    own -= {node.id for node in names if id(node) not in inside} | other_bindings(tree)
    fresh = {name: f"v{number}_" for number, name in enumerate(sorted(own))}
    for node in names:
        node.id = fresh.get(node.id, node.id)


def aliased_imports(tree):
    """`from a import b` becomes `from a import b as other`, and keeps `b` for the modules that import it."""
    for statement in tree.body:
        for alias in statement.names[:] if isinstance(statement, ast.ImportFrom) else ():
            uses = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == alias.name]
            rebound = alias.name in other_bindings(tree, alias) or any(isinstance(n.ctx, ast.Store) for n in uses)
            if alias.name != "*" and statement.module != "__future__" and not alias.asname and not rebound:
                other = f"a{statement.lineno}_{len(statement.names)}"
                statement.names.append(ast.alias(alias.name, other))
                for node in uses:
                    node.id = other


def other_bindings(tree, but=None):
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.alias) and node is not but:
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler):
            found.add(node.name)
        elif isinstance(node, ast.arg):
            found.add(node.arg)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            found.update(node.names)
        if isinstance(node, ast.ClassDef):
            found.update(name.id for line in node.body for name in ast.iter_child_nodes(line) if type(name) is ast.Name)
    return found


def rewritten(name, text, python_changes, indent):
    if name.endswith(".py"):
        tree = ast.parse(text)
        for change in python_changes:
            change(tree)
        return re.sub(r"(?m)^(?: {4})+", lambda run: " " * (len(run[0]) // 4 * indent), ast.unparse(tree)) + "\n"
    if name.endswith(".json"):
        return json.dumps(json.loads(text, object_pairs_hook=without_duplicates), indent=indent - 1, sort_keys=True)
    if name.endswith((".yaml", ".yml")):
        return yaml.safe_dump(yaml.safe_load(text), indent=indent, default_flow_style=indent % 2 == 1)
    return text


def without_duplicates(pairs):
    if len(dict(pairs)) < len(pairs):
        raise ValueError("rewriting would drop a duplicate key")
    return dict(pairs)


def rewritten_project(project, python_changes, indent):
    files = read(project)
    for name, text in files.items():
        # What does not parse is the case's fault, and stays as it is.
        with suppress(SyntaxError, ValueError, yaml.YAMLError):
            files[name] = rewritten(name, text, python_changes, indent)
    return files


def verdict(files):
    with tempfile.TemporaryDirectory() as root:
        return Counter((f.code, f.severity) for f in lint(root, {name: text.encode() for name, text in files.items()}))


@cache
def original_verdict(project):
    return verdict(read(project))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(PROJECTS),
    st.lists(st.sampled_from([renamed_locals, aliased_imports]), unique=True),
    st.integers(2, 8),
)
def test_rewriting_changes_no_verdict(project, python_changes, indent):
    assert verdict(rewritten_project(project, python_changes, indent)) == original_verdict(project)
