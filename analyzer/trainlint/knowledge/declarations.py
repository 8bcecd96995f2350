"""What one file of a library declares. The tables are generated with this, and installed sources are read with it.

Every doubt is settled towards "it is there, and takes anything".
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

Members = dict[str, Any]
"""Of a module or class. A value is one of the five below, a function as `def self,a,b=,*,c=,**`, or `>module:name`."""

MENTIONED = 1
"""The code names it, so it may be there. Any definition outranks this."""
STORED = 2
"""Instances get it, which hides a method of that name."""
OPAQUE = 3
PROPERTY = "property"
CLASS = "class"

# Keys that are not names.
KIND, STARS, EXPORTS, GATHERS, BASES, FIELDS, OPEN = "", "*", "=", "+", "<", "@", "?"
CALLS = "()"
"""After a trainer's method: what it uses of `self`, as `name`, or `name 2 keyword` for a call."""

# How far an owner is open, each including those before it.
INSTANCES, NAMES, SUBMODULES = 1, 2, 3

UNREAD: Members = {KIND: "package", OPEN: SUBMODULES}
"""A module that is compiled, or left out of the tables."""

_KEEPS_SIGNATURE = re.compile(
    r"staticmethod|classmethod|abstractmethod|override|final|deprecated|deprecate_kwarg|contextmanager|(lru_)?cache"
    r"|no_grad|inference_mode|_disable_dynamo|_use_grad_for_differentiable|_(exception|time)_logger|compatibility"
    r"|\w*docstring\w*|requires|export|instrument_w_nvtx|profiling_decorator|_defaults_from_env_vars"
    r"|dataclass|use_kernel_forward_from_hub|use_kernel(ized)?_func(_from_hub)?|total_ordering"
)
_INERT_BASES = frozenset({"object", "ABC", "Generic", "Protocol"})
_COMPUTES_GLOBALS = re.compile(r"\b(globals\(\)(?!\[.__file__)|locals\(\)\[|vars\(\)|exec\(|modules\[__name__\])")
_COMPUTES_ATTRIBUTES = re.compile(
    r"(?:setattr(?:__)?\(\s*self,|self\.(?:add_module|register_(?:buffer|parameter|module))\()\s*[^\s\"']"
    r"|self\.__dict__(?:\.update|\[| =)|vars\(self\)"
)
_COMPUTES_MEMBERS = re.compile(r"setattr\(\s*cls|cls\.__init__ =")
_ON_SELF = re.compile(r"(?:self|cls)\.(\w+)( =|: .* = )?|(?:attr(?:__)?|register_\w+|add_module)\([\w\s,]*[\"'](\w+)")
_ON_OTHERS = re.compile(r"\.(?<!self\.)(?<!config\.)(\w+) = |setattr\((?!self,)[\w.]+, [\"'](\w+)")


def declarations(source: bytes, module: str, is_package: bool) -> dict[str, Members]:
    """The members of the module, and of each class under `module:Class`."""
    try:
        text = source.decode("utf-8-sig")
        return _File(text, module, is_package).read(ast.parse(text))
    except (SyntaxError, ValueError, RecursionError):
        return {module: UNREAD}


def exports(source: bytes) -> list[str]:
    """What Hugging Face's `define_import_structure` takes from a file, which it does not parse either."""
    listed = re.findall(rb"\n__all__ \+?= \[([^]]*)", source)
    return [name.decode() for names in listed for name in re.findall(rb"[\"'](\w+)[\"']", names)]


def set_on_others(source: bytes) -> set[str]:
    """The attributes that the file gives to objects and modules that are not its own."""
    return {first or second for first, second in _ON_OTHERS.findall(source.decode(errors="replace"))}


class _File:
    def __init__(self, text: str, module: str, is_package: bool) -> None:
        self.text, self.lines, self.module = text, text.split("\n"), module
        self.package = module if is_package else module.rpartition(".")[0]
        self.members: Members = {KIND: "package" if is_package else "module"}
        self.owners = {module: self.members}

    def read(self, tree: ast.Module) -> dict[str, Members]:
        members = self.members
        is_lazy = "= _LazyModule(" in self.text
        for node in _statements(tree.body):
            self._declare(node, is_lazy)
        for names in re.findall(r" global (\w[\w, ]*)", self.text):
            members |= dict.fromkeys(re.findall(r"\w+", names), OPAQUE)
        if self.text.count("__all__") != 1:
            members.pop(EXPORTS, None)
        if "__getattr__" in members or (not is_lazy and _COMPUTES_GLOBALS.search(self.text)):
            members.setdefault(OPEN, NAMES)
        if "__path__" in members:
            members[OPEN] = SUBMODULES
        if is_lazy or "sys.meta_path" in self.text:
            for name in re.findall(r"[\"'.](\w+)[\"']", self.text):
                members.setdefault(name, MENTIONED)
        if is_lazy and "define_import_structure(" in self.text:
            members[GATHERS] = self.module if "." in self.module else f"{self.module}.models"
            members.pop(STARS, None)
        return self.owners

    def _declare(self, node: ast.stmt, is_lazy: bool) -> None:
        members = self.members
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                _bind(members, alias.asname or top, _alias(alias.name if alias.asname else top))
        elif isinstance(node, ast.ImportFrom):
            above = self.package.rsplit(".", node.level - 1)[0] if node.level else ""
            origin = ".".join(filter(None, (above, node.module)))
            for alias in node.names:
                if alias.name == "*":
                    members.setdefault(STARS, []).append(origin)
                else:
                    _bind(members, alias.asname or alias.name, _alias(f"{origin}:{alias.name}"))
        elif isinstance(node, ast.ClassDef):
            members[node.name] = OPAQUE if node.name in members else CLASS
            self.owners[f"{self.module}:{node.name}"] = self._class(node)
        elif isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name | ast.Subscript):
            if _dotted(target) == "sys.modules" and not is_lazy:
                members[OPEN] = SUBMODULES
            elif isinstance(target, ast.Name) and target.id == "__all__":
                with suppress(ValueError, TypeError):
                    members[EXPORTS] = " ".join(sorted(ast.literal_eval(node.value)))
            is_alias = isinstance(target, ast.Name) and isinstance(node.value, ast.Name | ast.Attribute)
            origin = _dotted(node.value) if is_alias else ""
            for name in _targets(node):
                _bind(members, name, f">{self.module}:{origin}" if origin and len(node.targets) == 1 else OPAQUE)
        else:
            _define(members, node)
            self._patch(node)

    def _patch(self, node: ast.stmt) -> None:
        """A class is changed after its definition."""
        match node:
            case ast.Assign(targets=[ast.Attribute(value=owner, attr=name)]):
                self.owners.get(f"{self.module}:{_dotted(owner)}", {})[name] = OPAQUE
            case ast.Expr(value=ast.Call(func=ast.Name(id="setattr"), args=[owner, *_])):
                self.owners.get(f"{self.module}:{_dotted(owner)}", {})[OPEN] = NAMES

    def _class(self, node: ast.ClassDef) -> Members:
        bases = [name for name in map(_dotted, node.bases) if name.rpartition(".")[2] not in _INERT_BASES]
        members: Members = {BASES: [f">{self.module}:{name}" for name in bases]}
        methods = {one.name for one in node.body if isinstance(one, ast.FunctionDef)}
        for statement in _statements(node.body):
            _define(members, statement)
            if isinstance(statement, ast.FunctionDef) and node.name.endswith("Trainer"):
                members[statement.name + CALLS] = _uses_of_self(statement, methods)
        if "dataclass" in _decorators(node):
            fields = (one.target for one in _statements(node.body) if isinstance(one, ast.AnnAssign))
            members[FIELDS] = ",".join(map(_dotted, fields))
        text = "\n".join(self.lines[node.lineno : node.end_lineno])
        for name, stored, quoted in _ON_SELF.findall(text):
            if stored:
                members[name] = STORED if members.get(name, MENTIONED) in (MENTIONED, STORED) else OPAQUE
            members.setdefault(name or quoted, MENTIONED)
        has_metaclass = any(one.arg == "metaclass" and "ABCMeta" not in _dotted(one.value) for one in node.keywords)
        if (
            has_metaclass
            or _COMPUTES_MEMBERS.search(text)
            or not all(map(_KEEPS_SIGNATURE.fullmatch, _decorators(node)))
        ):
            members[OPEN] = NAMES
        elif _COMPUTES_ATTRIBUTES.search(text):
            members[OPEN] = INSTANCES
        return members


def _statements(body: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    """Those of one scope, under whatever conditions."""
    for node in body:
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for block in ("body", "handlers", "cases", "orelse", "finalbody"):
                yield from _statements(getattr(node, block, ()))


def _bind(members: Members, name: str, value: object) -> None:
    members[name] = value if members.get(name, value) in (value, MENTIONED) else OPAQUE


def _alias(target: str) -> object:
    return OPAQUE if re.split("[.:]", target)[0] in sys.stdlib_module_names else f">{target}"


def _define(members: Members, node: ast.stmt) -> None:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        if "overload" not in _decorators(node):
            _bind(members, node.name, _function(node))
        else:
            members.setdefault(node.name, MENTIONED)
    else:
        for name in _targets(node):
            _bind(members, name, OPAQUE)


def _targets(node: Any) -> list[str]:
    if isinstance(node, ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    parts = [*getattr(node, "targets", ()), *getattr(node, "items", ())]
    parts += filter(None, (getattr(node, "target", None), getattr(node, "name", None)))
    names = (name for part in parts for name in ast.walk(part) if isinstance(name, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def _function(node: ast.FunctionDef | ast.AsyncFunctionDef) -> object:
    decorators = _decorators(node)
    if {"property", "cached_property", "setter", "deleter"}.intersection(decorators):
        return PROPERTY
    kind = next((name for name in decorators if name in ("staticmethod", "classmethod")), "def")
    if not all(map(_KEEPS_SIGNATURE.fullmatch, decorators)):
        return f"{kind} *args,**"
    text = parameters(node.args)
    for one in node.decorator_list:
        if isinstance(one, ast.Call) and _dotted(one.func).endswith("deprecate_kwarg"):
            old = [*one.args, *(keyword.value for keyword in one.keywords if keyword.arg == "old_name")][0]
            # The old name stands in for the new one, which then need not be given.
            text = re.sub(r"(?<![*\w])(\w+)(?=,|$)", r"\1=", text) + ("" if "*" in text else ",*")
            text += f",{old.value!s}=" if isinstance(old, ast.Constant) else ",**"
    return f"{kind} {text}{'' if decorators else _returned(node)}"


def parameters(spec: ast.arguments) -> str:
    """As written, without annotations and the defaults' values."""
    ordered = [one.arg for one in (*spec.posonlyargs, *spec.args)]
    parts = [name + "=" * (len(ordered) - index <= len(spec.defaults)) for index, name in enumerate(ordered)]
    parts += ["*args"] if spec.vararg else ["*"] * bool(spec.kwonlyargs)
    parts += [one.arg + "=" * bool(default) for one, default in zip(spec.kwonlyargs, spec.kw_defaults, strict=True)]
    return ",".join(parts + ["**"] * bool(spec.kwarg))


def _returned(node: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    """The length of the tuple that it always returns."""
    last = node.body[-1]
    if not (isinstance(last, ast.Return) and isinstance(last.value, ast.Tuple)):
        return ""
    values = [one.value for one in _statements(node.body) if isinstance(one, ast.Return)]
    tuples = [one for one in values if isinstance(one, ast.Tuple) and ast.Starred not in map(type, one.elts)]
    return (
        f" {len(last.value.elts)}" if [len(one.elts) for one in tuples] == [len(last.value.elts)] * len(values) else ""
    )


def _uses_of_self(function: ast.FunctionDef, methods: set[str]) -> list[str]:
    uses = set()
    for node in ast.walk(function):
        used = node.func if isinstance(node, ast.Call) else node
        if isinstance(used, ast.Attribute) and _dotted(used.value) == "self" and isinstance(used.ctx, ast.Load):
            uses |= methods & {used.attr}
            if isinstance(node, ast.Call):
                spreads = ast.Starred in map(type, node.args) or not all(one.arg for one in node.keywords)
                shape = ["*"] if spreads else [str(len(node.args)), *(str(one.arg) for one in node.keywords)]
                uses.add(" ".join([used.attr, *shape]))
        elif isinstance(used, ast.Name) and used.id == "super":
            uses.add("super")
    called = {use.partition(" ")[0] for use in uses if " " in use}
    return sorted(uses - called)


def _decorators(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> list[str]:
    return [_dotted(one.func if isinstance(one, ast.Call) else one).rpartition(".")[2] for one in node.decorator_list]


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Subscript):
        return _dotted(node.value)
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"
