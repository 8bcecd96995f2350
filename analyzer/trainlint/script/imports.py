"""Imports: the project's modules are evaluated, and any other becomes an outside name."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainlint.model import Cause, Doubt, Reason
from trainlint.script import import_faults
from trainlint.script.containers import Dict, List
from trainlint.script.functions import Frame, Scope
from trainlint.script.names import set_name
from trainlint.script.objects import Class, Instance, forced
from trainlint.script.paths import Raised, Slot
from trainlint.script.process import IMPORTED
from trainlint.script.values import (
    MISSING,
    TRUE,
    UNKNOWN,
    Const,
    External,
    Obj,
    Site,
    Unknown,
    Value,
    may_be_missing,
    present,
)
from trainlint.sources.python import read_module
from trainlint.sources.workspace import Unreadable

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

_ALWAYS_INSTALLED = frozenset({"torch", "transformers", "numpy", "yaml", "packaging", "datasets", "tqdm"})


class ProjectModule(Value):
    """A module or package of the project."""

    def __init__(self, folder: str | None, scope: Scope | None) -> None:
        self.folder = folder
        self.scope = scope

    @property
    def fully_known(self) -> bool:
        # A package may also hold compiled modules.
        return (
            not self.folder
            and self.scope is not None
            and self.scope.fully_known
            and self.scope["__getattr__"] is MISSING
        )

    def expose(self) -> None:
        if self.scope:
            self.scope.expose()

    def attribute(self, ev: Evaluator, name: str) -> Value | None:
        if self.scope and name in self.scope.slots:
            return present(self.scope[name])
        if self.folder and (child := ev.importer.load(os.path.join(self.folder, name))):
            return child
        if self.scope and self.scope.star_imports:
            return External(f"{self.scope.star_imports[-1]}.{name}")
        return MISSING if self.fully_known else None

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        if self.scope:
            ev.write(self.scope, name, value)


class Importer:
    def __init__(self, ev: Evaluator) -> None:
        self.ev = ev
        self.files: list[str] = []
        self._modules: dict[str, Value | None] = {}
        self._effects: dict[str, dict[Slot, Value]] = {}
        """What each module's first import did to everything else."""
        self._imported = Obj()
        self.path_is_known = True
        """Whether every change to `sys.path` was followed."""

    def run_main(self, path: str) -> Scope | None:
        module = self._evaluate(path, None, "__main__")
        return module.scope if isinstance(module, ProjectModule) else None

    def load(self, stem: str) -> Value | None:
        """The module at this path, less its suffix; None where there is none."""
        ev, is_new = self.ev, self._imported[stem] is MISSING
        if is_new:
            ev.write(self._imported, stem, TRUE)
        if stem not in self._modules:
            self._effects[stem] = ev.paths.once(lambda: self._load(stem))[1]
        elif is_new:
            # It was evaluated on another path, whose effects have been undone.
            for (obj, key), value in self._effects.get(stem, {}).items():
                ev.write(obj, key, value)
        return self._modules[stem]

    def _load(self, stem: str) -> Value:
        workspace, init = self.ev.process.workspace, os.path.join(stem, "__init__.py")
        if workspace.is_file(init) or workspace.is_file(f"{stem}.py"):
            path, folder = (init, stem) if workspace.is_file(init) else (f"{stem}.py", None)
            module = self._evaluate(path, folder, os.path.basename(stem), stem)
            return (module.scope if isinstance(module, ProjectModule) else None) or UNKNOWN
        self._modules[stem] = ProjectModule(stem, None) if workspace.is_dir(stem) else None
        return UNKNOWN

    def locate(self, dotted: str) -> str | None:
        """The folder from which the project provides this module."""
        process, parts = self.ev.process, dotted.split(".")
        if parts[0] in process.libraries or parts[0] in sys.stdlib_module_names:
            return None
        if self.ev.cautious and not import_faults.home_of(self.ev, parts[0]):
            return None
        for folder in process.search_path:
            stem = os.path.join(folder, *parts)
            if process.workspace.is_file(f"{stem}.py") or process.workspace.is_file(f"{stem}/__init__.py"):
                return folder
        # A folder without `__init__.py` counts only if it holds code, since `data/` and `wandb/` seldom do.
        for folder in process.search_path:
            stem = os.path.join(folder, *parts)
            if process.workspace.is_dir(stem) and any(n.endswith(".py") for n in process.workspace.list_dir(stem, 200)):
                return folder
        return None

    def definitions_of(self, name: str) -> list[Value]:
        """What the modules that have been imported hold under this name."""
        return [exported(module, name) for module in list(self._modules.values()) if module]

    def expose_registries(self) -> None:
        """A module that is imported unseen may add itself to any of the others' collections."""
        for module in self._modules.values():
            for value in module.scope.slots.values() if isinstance(module, ProjectModule) and module.scope else ():
                if isinstance(value, Dict | List | Instance | Class):
                    value.expose()

    def resolve(self, dotted: str, site: Site | None = None) -> list[Value]:
        """The modules along a dotted name, outermost first."""
        parts = dotted.split(".")
        if (folder := self.locate(dotted)) is not None:
            return self._descend(folder, parts)
        if site:
            import_faults.check_absolute(self.ev, parts, site)
            self.ev.interfaces.imports(dotted, site)
        changes, key = self.ev.process.changes, (IMPORTED, parts[0])
        if site and not self.ev.handlers and may_be_missing(changes[key]):
            self.ev.write(changes, key, Const(True, (Reason(f"{parts[0]} is imported", site.span),)))
        elif site and parts[0] in self.ev.process.patchers and changes[key] is MISSING:
            self.ev.write(changes, key, UNKNOWN)
        return [External(".".join(parts[:count])) for count in range(1, len(parts) + 1)]

    def run_import(self, node: ast.Import, scope: Scope) -> None:
        for alias in node.names:
            chain = self.resolve(alias.name, Site(scope.code, node))
            set_name(self.ev, alias.asname or alias.name.partition(".")[0], chain[-1 if alias.asname else 0], scope)

    def run_import_from(self, node: ast.ImportFrom, scope: Scope) -> None:
        if node.level:
            folder = os.path.normpath(os.path.join(scope.code.path, *[".."] * node.level))
            module = self._descend(folder, node.module.split("."))[-1] if node.module else self.load(folder) or UNKNOWN
            if isinstance(module, Unknown) and node.module:
                import_faults.check_submodule(self.ev, folder, node.module.split("."), Site(scope.code, node))
        else:
            module = self.resolve(node.module or "", Site(scope.code, node))[-1]
        for alias in node.names:
            if alias.name == "*":
                self._import_all(module, scope)
            elif isinstance(module, ProjectModule):
                # Left lazy, so that importing a class does not parse it.
                if (found := module.attribute(self.ev, alias.name)) in (None, MISSING):
                    import_faults.check_name(self.ev, module, node, alias.name, Site(scope.code, alias))
                found = self.ev.fail("ImportError") if found is MISSING else found or UNKNOWN
                set_name(self.ev, alias.asname or alias.name, found, scope)
            else:
                self.ev.interfaces.reads(module, alias.name, Site(scope.code, node))
                set_name(self.ev, alias.asname or alias.name, self.ev.attribute(module, alias.name), scope)

    def optional_package(self, body: Sequence[ast.stmt], scope: Scope) -> str | None:
        """A package that these statements import and that may not be installed."""
        for node in body:
            if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                dotted = node.names[0].name if isinstance(node, ast.Import) else node.module or ""
                if not self.installed(dotted):
                    return dotted.partition(".")[0]
        return None

    def installed(self, dotted: str) -> bool:
        """Whether the module is certainly there."""
        package = dotted.partition(".")[0]
        declared = self.ev.process.versions[package.replace("_", "-")].source is not None
        return (
            declared or package in _ALWAYS_INSTALLED or package in sys.stdlib_module_names or bool(self.locate(dotted))
        )

    def _descend(self, folder: str, parts: list[str]) -> list[Value]:
        chain = []
        for part in parts:
            folder = os.path.join(folder, part)
            chain.append(self.load(folder) or Unknown(f"the module {part} is not on disk"))
        return chain

    def _import_all(self, module: Value, scope: Scope) -> None:
        if isinstance(module, External):
            scope.globals.star_imports.append(module.name)
        elif isinstance(module, ProjectModule) and module.scope:
            scope.globals.star_imports += module.scope.star_imports
            for name, value in list(module.scope.slots.items()):
                if not name.startswith("_"):
                    set_name(self.ev, name, value, scope)
        # `__all__` may name more than was seen.
        scope.has_gaps |= not module.fully_known or exported(module, "__all__") is not MISSING

    def _evaluate(self, path: str, folder: str | None, name: str, stem: str = "") -> Value:
        ev = self.ev
        self.files.append(path)
        try:
            code = read_module(ev.process.workspace, path)
            if problem := code.syntax_problem():
                # A notebook's user skips a cell that does not run.
                ev.unchecked.append(problem) if path.endswith(".ipynb") else ev.unreadable(problem)
            body = _as_if_eager(code.statements()) if folder else code.statements()
        except Unreadable as error:
            ev.unreadable(error.problem)
            self._modules[stem] = broken = Unknown(f"{os.path.basename(path)} does not parse")
            return broken
        scope = Scope(code)
        scope.volatile = ev.volatile
        scope.slots.update(__name__=Const(name), __file__=Const(path))
        self._modules[stem] = module = ProjectModule(folder, scope)
        outer = ev.sampling_layers, ev.handlers, ev.sampling_since
        ev.sampling_layers, ev.handlers, ev.sampling_since = False, 0, -1
        try:
            with ev.muted(body is not code.statements()):
                ev.execute(body, Frame(scope))
        except Raised:
            if name == "__main__":
                raise
            scope.has_gaps = True
        finally:
            ev.sampling_layers, ev.handlers, ev.sampling_since = outer
        return module


def whether_installed(package: str) -> Doubt:
    return Doubt(f"it depends on whether {package} is installed", Cause.SURROUNDINGS)


def _as_if_eager(body: Sequence[ast.stmt]) -> Sequence[ast.stmt]:
    """A package that swaps itself for Hugging Face's `_LazyModule` provides what it imports for type checkers."""
    last = body[-1] if body else None
    if isinstance(last, ast.If) and _mentions([last.test], "TYPE_CHECKING") and _mentions([last], "_LazyModule"):
        return [*body[:-1], *(last.orelse if _mentions(last.body, "_LazyModule") else last.body)]
    return body


def _mentions(trees: Sequence[ast.AST], name: str) -> bool:
    return any(isinstance(node, ast.Name) and node.id == name for tree in trees for node in ast.walk(tree))


def exported(module: Value, name: str) -> Value:
    """A module's own definition of `name`, or MISSING."""
    return forced(present(module.scope[name])) if isinstance(module, ProjectModule) and module.scope else MISSING
