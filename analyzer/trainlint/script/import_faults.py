"""Imports of what the project's own packages and modules lack."""

from __future__ import annotations

import ast
import os
import re
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from trainlint.model import Crash, Reason, Span
from trainlint.script.faults import bound_in, names_in
from trainlint.script.values import Site
from trainlint.sources.workspace import Unreadable

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator
    from trainlint.script.imports import ProjectModule

_GENERATED = re.compile(r"^_|version|_pb2|cuda|_ext$|_cpp$|_ops?$|^(lib|git_)")
_BUILT = re.compile(r"\.(pyx|c|cc|cpp|cu|rs|proto|f90|py\.in)$|^(setup\.py|CMakeLists\.txt|Makefile)$")
_RECIPES = ("setup.py", "pyproject.toml", "CMakeLists.txt")
_COMPILES = re.compile(r"(?i)ext[-_]modules|cythonize|maturin|bind\w*_add_module")


def home_of(ev: Evaluator, top: str) -> str | None:
    """The folder that provides a top-level name, unless another or an installed package may do so instead."""
    process, is_file = ev.process, ev.process.workspace.is_file
    stems = [os.path.join(folder, top) for folder in dict.fromkeys(process.search_path)]
    found = [stem for stem in stems if is_file(f"{stem}.py") or is_file(f"{stem}/__init__.py")]
    found = found or [stem for stem in stems if process.workspace.is_dir(stem)]
    if not found or not ev.importer.path_is_known:
        return None
    folder, added = os.path.dirname(found[0]), process.search_path[len(process.python_path) :]
    if len(found) > 1 and (added or found[0] != stems[0]):
        return None
    is_told = found[0] == stems[0] or folder in added or "PYTHONPATH" in process.env
    is_pinned = process.versions[top.replace("_", "-")].source is not None
    return folder if is_told or (process.workspace.is_dir(found[0]) and not is_pinned) else None


def check_absolute(ev: Evaluator, parts: list[str], site: Site) -> None:
    """No folder of the project has this dotted name."""
    if len(parts) > 1 and ev.importer.locate(parts[0]) and (home := _sure_home(ev, parts)):
        check_submodule(ev, os.path.join(home, parts[0]), parts[1:], site)


def check_submodule(ev: Evaluator, package: str, parts: list[str], site: Site) -> None:
    while len(parts) > 1 and ev.process.workspace.is_dir(os.path.join(package, parts[0])):
        package, parts = os.path.join(package, parts[0]), parts[1:]
    is_package = ev.process.workspace.is_file(os.path.join(package, "__init__.py"))
    scope = getattr(ev.importer.load(package), "scope", None) if is_package else None
    if scope and ev.trusts(scope) and "__path__" not in scope.slots and not _may_hold(ev, package, parts[0]):
        there = tuple(name.partition(".")[0] for name in ev.process.workspace.list_dir(package))
        is_file, above = ev.process.workspace.is_file, (Path(package), *Path(package).parents)
        names = [folder.name for folder in takewhile(lambda folder: is_file(str(folder / "__init__.py")), above)]
        message = f"No module named '{'.'.join([*reversed(names), parts[0]])}'"
        ev.suspect(Crash("module", "ModuleNotFoundError", message, (), parts[0], there), site)


def check_name(ev: Evaluator, module: ProjectModule, node: ast.ImportFrom, name: str, site: Site) -> None:
    """`module` was not seen to have a name that is imported from it."""
    scope, dotted = module.scope, node.module or ""
    if not scope or scope.star_imports or "__getattr__" in scope.slots or name.startswith("__"):
        return
    if module.folder and (
        _may_hold(ev, module.folder, name) or not (node.level or _sure_home(ev, [*dotted.split("."), name]))
    ):
        return
    if ev.trusts(scope, name) and name not in bound_in(scope.code.statements()):
        reasons = (Reason(f"this has no `{name}`", Span(scope.code.path)),)
        message = f"cannot import name '{name}' from '{'.' * node.level}{dotted}'"
        ev.suspect(Crash("module", "ImportError", message, reasons, name, names_in(scope)), site)


def _sure_home(ev: Evaluator, parts: list[str]) -> str | None:
    """Away from the script, only a submodule that is there shows that no installed namesake is meant."""
    home = home_of(ev, parts[0])
    is_beside = home in (*ev.process.python_path[:1], ev.process.started_in)
    return home if is_beside or (len(parts) > 2 and ev.importer.locate(".".join(parts[:2]))) else None


def _may_hold(ev: Evaluator, package: str, name: str) -> bool:
    """A build may also add a compiled or generated module."""
    listed = ev.process.workspace.list_dir(package)
    if _GENERATED.search(name) or any(entry.partition(".")[0] == name or _BUILT.search(entry) for entry in listed):
        return True
    root = Path(ev.process.root)
    folders = [folder for folder in Path(package).parents if folder.is_relative_to(root)]
    return any(name in _extensions(ev, str(folder / recipe)) for folder in folders for recipe in _RECIPES)


def _extensions(ev: Evaluator, recipe: str) -> list[str]:
    """The words of a file that compiles something."""
    with suppress(Unreadable):
        text = ev.process.workspace.read_bytes(recipe).decode(errors="replace")
        return re.findall(r"\w+", text) if _COMPILES.search(text) else []
    return []
