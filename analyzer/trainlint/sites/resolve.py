"""What an expression may refer to: a library's function, or a module, class or function of the project."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from trainlint.knowledge import flash_kernels
from trainlint.model import Reason
from trainlint.sites.loading import FileScopes
from trainlint.sites.scopes import END, Binding, Function, Position, Scope, start_of
from trainlint.sites.targets import LIBRARIES, is_kernel_class, is_target
from trainlint.sources.ignores import folders_up
from trainlint.sources.python import last_name, read_module
from trainlint.sources.workspace import Unreadable, Workspace

MAX_STEPS = 100_000

_TRANSPARENT = frozenset({"staticmethod", "torch.compile", "torch.compiler.disable", "torch._dynamo.disable"})


class TooComplex(Exception):
    """The budget of steps for one file is spent."""


@dataclass(frozen=True)
class Expression:
    node: ast.expr
    scope: Scope


@dataclass(frozen=True)
class External:
    """Something outside the project, by its dotted name."""

    name: str
    partials: tuple[tuple[ast.Call, Scope], ...] = ()
    via: tuple[Reason, ...] = ()


@dataclass(frozen=True)
class Package:
    """A module or package of the project, by its path without a suffix."""

    stem: str


@dataclass(frozen=True)
class Instance:
    of: Scope


Value: TypeAlias = External | Package | Instance | Scope | Expression | None
"""A Scope is a function or class, an Expression is a literal, and None is unknown."""


def _cut_at_cycles(find: Callable[..., list[Value]]) -> Callable[..., list[Value]]:
    """A question that is already being answered, as for `f = wrap(f)`, gives nothing more."""

    def guarded(resolver: Resolver, *question: object) -> list[Value]:
        if (key := (find, *question)) in resolver._active:
            return []
        resolver._active.add(key)
        try:
            return find(resolver, *question)
        finally:
            resolver._active.discard(key)

    return guarded


class Resolver:
    def __init__(self, workspace: Workspace, root: str) -> None:
        self._workspace = workspace
        self._root = root
        self._files: dict[str, FileScopes] = {}
        self._active: set[object] = set()
        self._steps = 0

    def file(self, path: str) -> FileScopes:
        """Raises Unreadable."""
        if path not in self._files:
            self._files[path] = FileScopes(read_module(self._workspace, path))
        return self._files[path]

    def step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise TooComplex

    def values(self, node: ast.expr, scope: Scope) -> list[Value]:
        self.step()
        if isinstance(node, ast.Name):
            found = self._named(scope, node.id, start_of(node))
            return found if found or scope.reaching(node.id, start_of(node)) else [External(node.id)]
        if isinstance(node, ast.Attribute):
            return _union(self.attribute(owner, node.attr, scope) for owner in self.values(node.value, scope))
        if isinstance(node, ast.Call):
            return _union(self._result(callee, node, scope) for callee in self.values(node.func, scope))
        if isinstance(node, ast.IfExp | ast.BoolOp):
            options = node.values if isinstance(node, ast.BoolOp) else [node.body, node.orelse]
            return _union(self.values(option, scope) for option in options)
        if isinstance(node, ast.Subscript):
            return _union(self._entries(table, node.slice) for table in self.values(node.value, scope))
        if isinstance(node, ast.Lambda):
            return [scope.file.inner.get(node)]
        return (
            [Expression(node, scope)]
            if isinstance(node, ast.Constant | ast.Dict | ast.Tuple | ast.List | ast.Set)
            else [None]
        )

    @_cut_at_cycles
    def binding(self, binding: Binding) -> list[Value]:
        scope = binding.scope
        if binding.kind == "definition":
            return [scope.file.inner[binding.node]]
        if binding.kind == "import":
            return self._import(binding.imported, scope)
        if binding.kind == "parameter":
            return self._parameter(binding)
        if binding.kind not in ("value", "item") or binding.value is None:
            return [None]
        values = self.values(binding.value, scope)
        if binding.kind == "item":
            values = _union(self._entries(row, ast.Constant(binding.index)) for row in values)
        alias = scope.reason(f"`{binding.name}` is bound to it here", binding.node)
        return [_through(value, alias) for value in values]

    @_cut_at_cycles
    def returned(self, function: Scope) -> list[Value]:
        return _union(
            [_through(value, function.reason("it is returned here", node)) for value in self.values(node, function)]
            for node in function.returns
        )

    def attribute(self, owner: Value, name: str, scope: Scope) -> list[Value]:
        if isinstance(owner, External):
            dotted = f"{owner.name}.{name}"
            return (self._patches(owner, name, scope) if is_target(dotted) else []) or [External(dotted)]
        if isinstance(owner, Package):
            return self._member(owner, name)
        if isinstance(owner, Instance | Scope):
            return self._class_attribute(owner.of if isinstance(owner, Instance) else owner, name) or [None]
        return [None]

    def lineage(self, cls: Scope) -> list[Value]:
        """A class and its bases, nearest first."""
        found: list[Value] = [cls]
        for value in found:
            if isinstance(value, Scope) and isinstance(value.node, ast.ClassDef) and value.parent:
                bases = _union(self.values(base, value.parent) for base in value.node.bases)
                found += [base for base in bases if base not in found]
        return found

    def receivers(self, call: ast.Call, scope: Scope, slot: int | str) -> Iterator[Binding]:
        """The parameters in this file that take the call's argument at this position, or of this name."""
        for callee in self.values(call.func, scope):
            is_class = isinstance(callee, Scope) and callee.is_class
            for function in self.attribute(callee, "__init__", scope) if is_class else [callee]:
                if isinstance(function, Scope) and function.file is scope.file:
                    names = [name for name in function.parameters if name not in ("self", "cls")]
                    for name in names[slot : slot + 1] if isinstance(slot, int) else [slot]:
                        yield from (binding for binding in function.named(name) if binding.kind == "parameter")

    def _named(self, scope: Scope, name: str, position: Position) -> list[Value]:
        bindings = scope.reaching(name, position)
        return self._bound(bindings) if bindings else self._starred(scope, name)

    def _bound(self, bindings: Iterable[Binding]) -> list[Value]:
        return _union(map(self.binding, bindings))

    def _parameter(self, binding: Binding) -> list[Value]:
        function, outer = binding.scope, binding.scope.parent
        assert outer
        if outer.is_class and function.parameters[:1] == [binding.name] and not _decorated(function, "staticmethod"):
            return [Instance(outer)]
        default = [(binding.value, outer)] if binding.value else []
        return [*_union(self.values(*given) for given in (*default, *binding.passed)), None]

    def _result(self, callee: Value, call: ast.Call, scope: Scope) -> list[Value]:
        if isinstance(callee, Scope):
            return [Instance(callee)] if callee.is_class else self.returned(callee)
        name = callee.name if isinstance(callee, External) else ""
        if name == "dict":
            return [Expression(call, scope)]
        if re.fullmatch(flash_kernels.HUB_LOADER, name):
            return [External(flash_kernels.HUB)]
        if isinstance(callee, External) and is_kernel_class(name):
            return [External(f"{name}.forward") if _uses_kernel(callee, call) else None]
        if name == "importlib.import_module" and call.args and isinstance(call.args[0], ast.Constant):
            return self._import(str(call.args[0].value), scope)
        if name == "getattr" and len(call.args) > 1 and isinstance(key := call.args[1], ast.Constant):
            found = (self.attribute(owner, str(key.value), scope) for owner in self.values(call.args[0], scope))
            return _union([*found, *(self.values(default, scope) for default in call.args[2:])])
        if name == "super" and scope.parent and scope.parent.is_class:
            return [Instance(base) for base in self.lineage(scope.parent)[1:2] if isinstance(base, Scope)] or [None]
        if not call.args or (name != "functools.partial" and name not in _TRANSPARENT):
            return [None]
        wrapped = self.values(call.args[0], scope)
        if name in _TRANSPARENT:
            return wrapped
        return [replace(v, partials=(*v.partials, (call, scope))) if isinstance(v, External) else None for v in wrapped]

    def _entries(self, table: Value, key: ast.expr) -> list[Value]:
        if isinstance(table, Expression) and isinstance(table.node, ast.Tuple | ast.List):
            items = (item for index, item in enumerate(table.node.elts) if not _differ(ast.Constant(index), key))
            return _union(self.values(item, table.scope) for item in items) or [None]
        if not (isinstance(table, Expression) and isinstance(table.node, ast.Dict)):
            return [None]
        entries = zip(table.node.keys, table.node.values, strict=True)
        chosen = [value for name, value in entries if not _differ(name, key)]
        return [*_union(self.values(value, table.scope) for value in chosen), None]

    def _patches(self, owner: External, name: str, scope: Scope) -> list[Value]:
        """What this file puts in place of a library's function."""
        patches = scope.file.attributes(name)
        return self._bound(patch for patch in patches if owner.name in map(_name_of, self._owners(patch)))

    @_cut_at_cycles
    def _owners(self, assignment: Binding) -> list[Value]:
        return self.values(assignment.owner, assignment.scope) if assignment.owner else []

    def _class_attribute(self, cls: Scope, name: str) -> list[Value]:
        for ancestor in self.lineage(cls) if cls.is_class else ():
            if not isinstance(ancestor, Scope):
                continue
            assigned = [
                assignment
                for assignment in ancestor.file.attributes(name)
                if {ancestor, Instance(ancestor)} & {*self._owners(assignment)}
            ]
            if found := self._bound([*assigned, *ancestor.named(name)[-1:]]):
                return _union(
                    self.returned(value) if isinstance(value, Scope) and _decorated(value, "property") else [value]
                    for value in found
                )
        return []

    @_cut_at_cycles
    def _starred(self, scope: Scope, name: str) -> list[Value]:
        for star in reversed(scope.file.root.named("*")):
            if is_target(star.imported[:-1] + name):
                return [External(star.imported[:-1] + name)]
            found = self._import(star.imported[:-1] + name, scope)
            if any(isinstance(value, Scope) or is_target(_name_of(value)) for value in found):
                return found
        return []

    def _import(self, imported: str, scope: Scope) -> list[Value]:
        parts = imported.lstrip(".").split(".")
        level = len(imported) - len(imported.lstrip("."))
        start = self._import_root(parts[0], level, scope) if level or parts[0] not in LIBRARIES else ""
        if not start:
            owner, _, name = imported.rpartition(".")
            return self.attribute(External(owner), name, scope) if owner else [External(name)]
        return self._member(Package(os.path.join(start, *parts[:-1])), parts[-1])

    def _import_root(self, package: str, level: int, scope: Scope) -> str:
        """The project's folder from which an import starts; empty where the package is not the project's."""
        folders = folders_up(os.path.dirname(scope.file.module.path))
        if level:
            return folders[min(level, len(folders)) - 1]
        inside = [folder for folder in folders if folder == folders[0] or folder.startswith(self._root)]
        places = (*inside, os.path.join(self._root, "src"))
        return next((place for place in places if self._exists(os.path.join(place, package))), "")

    def _exists(self, stem: str) -> bool:
        return self._workspace.is_file(stem + ".py") or self._workspace.is_dir(stem)

    def _member(self, package: Package, name: str) -> list[Value]:
        paths = (os.path.join(package.stem, "__init__.py"), package.stem + ".py")
        found: list[Value] = []
        for path in filter(self._workspace.is_file, paths):
            try:
                root = self.file(path).root
            except Unreadable:
                return [None]
            found = found or self._named(root, name, END)
        submodule = os.path.join(package.stem, name)
        return found or [Package(submodule) if self._exists(submodule) else None]


class WaryResolver(Resolver):
    """Gives all that an expression may ever be, where `Resolver` gives what it most likely is. A fix rests on this."""

    def __init__(self, likely: Resolver) -> None:
        super().__init__(likely._workspace, likely._root)
        self._files = likely._files

    def _named(self, scope: Scope, name: str, position: Position) -> list[Value]:
        """A loop, or a call made early or late, may see any binding in the scope."""
        owners = dict.fromkeys(binding.scope for binding in scope.reaching(name, position))
        bindings = [binding for owner in owners for binding in owner.named(name)]
        root = scope.file.root
        settled = max((binding.since for binding in bindings if binding.block.holds(END)), default=(0, 0))
        stars = root.named("*") if set(owners) <= {root} and name not in LIBRARIES else []
        shadowed = any(star.since > settled and not is_target(star.imported[:-1] + name) for star in stars)
        found = _union([self._bound(bindings), self._starred(scope, name) if shadowed or not bindings else []])
        return [*found, None] if found and shadowed else found

    def _patches(self, owner: External, name: str, scope: Scope) -> list[Value]:
        """A patch may not have been applied."""
        return [*super()._patches(owner, name, scope), External(f"{owner.name}.{name}")]

    def _class_attribute(self, cls: Scope, name: str) -> list[Value]:
        """Any code that holds the object may overwrite it."""
        return [*super()._class_attribute(cls, name), None]


def is_nothing(value: Value) -> bool:
    """The `None` that stands in for a missing import, and is never called."""
    return isinstance(value, Expression) and isinstance(value.node, ast.Constant)


def _uses_kernel(module: External, call: ast.Call) -> bool:
    keywords = (keyword for made in (*(bound for bound, _ in module.partials), call) for keyword in made.keywords)
    asked = any(word.arg == "use_flash_attn" and getattr(word.value, "value", True) for word in keywords)
    return asked or not flash_kernels.is_optional(module.name)


def _union(groups: Iterable[Iterable[Value]]) -> list[Value]:
    return list(dict.fromkeys(value for group in groups for value in group))


def _through(value: Value, step: Reason) -> Value:
    return replace(value, via=(step, *value.via)) if isinstance(value, External) and is_target(value.name) else value


def _name_of(value: Value) -> str:
    return value.name if isinstance(value, External) else ""


def _differ(first: ast.expr | None, second: ast.expr) -> bool:
    return isinstance(first, ast.Constant) and isinstance(second, ast.Constant) and first.value != second.value


def _decorated(function: Scope, name: str) -> bool:
    decorators = getattr(function.node, "decorator_list", ()) if isinstance(function.node, Function) else ()
    return any(last_name(decorator).endswith(name) for decorator in decorators)
