"""A project's own copy or patch of a library, which may differ from every release."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product

from trainlint.script.evaluator import Evaluator
from trainlint.script.objects import Class
from trainlint.script.process import Process
from trainlint.script.values import Value
from trainlint.sources.pins import packages_of
from trainlint.sources.python import Definition, PythonModule, read_module
from trainlint.sources.workspace import Unreadable, Workspace

PATCHERS = frozenset(
    {"adapters", "axolotl", "habana_frameworks", "intel_extension_for_pytorch", "mindspeed", "swift", "torch_mlu"}
    | {"torch_musa", "torch_npu", "unsloth", "unsloth_zoo"}
)
"""Importing one of these rewrites parts of other libraries."""
MAX_DEPTH = 4
_HOLDS_ARGUMENTS = re.compile(r"hparams|args|argument|(config|trainer)\.py$")
_HOLDS_CHECKOUTS = re.compile(r"(?i)src|libs?|deps|ext(?:ernals?)?|vendor|(?:third|3rd)[-_]?party|submodules|packages")


def own_copy(process: Process, library: str) -> str | None:
    """The folder of its package."""
    folders = (os.path.join(folder, package) for folder in process.search_path for package in packages_of(library))
    return next((folder for folder in folders if process.workspace.is_file(f"{folder}/__init__.py")), None)


def is_rewritten(ev: Evaluator, library: str, *names: str) -> bool:
    """Whether the project has its own copy of the library, or something patches it under one of these names."""
    process = ev.process
    patched = {re.sub(r"\.__(init|new)__$", "", patch).rpartition(".")[2] for patch in ev.patches.slots}
    patchers = PATCHERS.difference(packages_of(library))
    is_patched = not patched.isdisjoint(names) or not patchers.isdisjoint(process.imported)
    return is_patched or has_copy(process, library)


def has_copy(process: Process, library: str) -> bool:
    """Also true where a module of the project, such as its own `datasets.py`, has the library's name."""
    modules = (f"{folder}/{package}.py" for folder, package in product(process.search_path, packages_of(library)))
    is_shadowed = any(map(process.workspace.is_file, modules))
    return is_shadowed or bool(own_copy(process, library) or any(_checkouts(process.workspace, process.root, library)))


def code_has(ev: Evaluator, pattern: str, lineage: Iterable[Value] | None = None) -> bool:
    """In the run's code, followed or not. With a `lineage`, `self`'s attributes count only in its classes."""
    for path in ev.importer.files:
        with suppress(Unreadable):
            module = read_module(ev.process.workspace, path)
            if module.has(pattern) if lineage is None else module.ask(_has_beyond_self, pattern):
                return True
    classes = (cls.site for cls in lineage or () if isinstance(cls, Class))
    return any(site.module.has_in(site.node, pattern) for site in classes)


def _has_beyond_self(module: PythonModule, pattern: str) -> bool:
    return re.search(pattern, re.sub(r"self(?<!\wself)\.\w+(?![\w.])", "", module.masked)) is not None


def copy_declares(process: Process, library: str, name: str) -> bool:
    """Whether a copy has an argument of this name. One that is not on the path may be installed with `pip -e`."""
    workspace = process.workspace
    copies = filter(None, (own_copy(process, library), *_checkouts(workspace, process.root, library)))
    return any(_declares(workspace, copy, name) for copy in dict.fromkeys(copies))


def _checkouts(workspace: Workspace, root: str, library: str) -> Iterator[str]:
    """The packages in folders that are named after the library, such as `third_party/trl-0.20.0`."""
    parents = [root, *(f"{root}/{name}" for name in workspace.list_dir(root) if _HOLDS_CHECKOUTS.fullmatch(name))]
    for parent, package in product(parents, packages_of(library)):
        for name in workspace.list_dir(parent):
            if library in re.sub(r"[-_]", "", name).lower():
                folders = (f"{parent}/{name}/{package}", f"{parent}/{name}/src/{package}")
                yield from (folder for folder in folders if workspace.is_file(f"{folder}/__init__.py"))


def _declares(workspace: Workspace, copy: str, name: str) -> bool:
    names = {name, name.removeprefix("no_")}
    for path in filter(lambda path: _HOLDS_ARGUMENTS.search(path, len(copy)), _modules(workspace, copy, MAX_DEPTH)):
        with suppress(Unreadable):
            module = read_module(workspace, path)
            # Parsing is slow, and a file that never spells the name cannot declare it.
            if module.has(re.escape(name.removeprefix("no_"))) and not names.isdisjoint(_declared(module.statements())):
                return True
    return False


def _declared(body: Iterable[ast.AST], in_class: bool = False) -> Iterator[str]:
    """The fields of the classes, and the parameters of their constructors."""
    for node in body:
        if isinstance(node, Definition) and (node.is_class or node.name == "__init__"):
            node = node.parse()
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and in_class:
            yield node.target.id
        elif isinstance(node, ast.FunctionDef):
            yield from (parameter.arg for parameter in (*node.args.args, *node.args.kwonlyargs))
        elif isinstance(node, ast.stmt | ast.ExceptHandler):
            yield from _declared(ast.iter_child_nodes(node), in_class or isinstance(node, ast.ClassDef))


def _modules(workspace: Workspace, folder: str, depth: int) -> Iterator[str]:
    for name in workspace.list_dir(folder):
        if name.endswith(".py"):
            yield os.path.join(folder, name)
        elif depth > 1 and name.isidentifier() and name not in ("models", "__pycache__"):
            yield from _modules(workspace, os.path.join(folder, name), depth - 1)
