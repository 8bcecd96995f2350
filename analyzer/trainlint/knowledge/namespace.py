"""Looks names up in one release of each library, as Python's imports and attribute lookups would."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from trainlint.knowledge.declarations import (
    BASES,
    CLASS,
    EXPORTS,
    FIELDS,
    INSTANCES,
    KIND,
    MENTIONED,
    NAMES,
    OPEN,
    STARS,
    STORED,
    SUBMODULES,
)

Source: TypeAlias = Callable[[str, str], Any]
"""One release of one package: what a module or class declares under a name. See declarations.py."""

MAX_ALIASES = 24

_IN_NO_SOURCE = re.compile(
    # transformers 5 derives these from other names, in `_LazyModule` and `_LegacyModuleAliasFinder`.
    r"transformers\.(.*\.)?(\w*(Tokenizer|Fast)|image_processing_\w+_fast)"
    # What Hugging Face's lazy modules keep for themselves.
    r"|.*\.(_class_to_module|_\w*import_\w+|_modules|_name|_object\w+|DummyObject|requires_backends)"
    # torch's compiled code adds these to each device's module.
    r"|torch\.(cuda|xpu|mps|mtia|sparse)(\.sparse)?\.([A-Z_]|has_|default_)\w*"
)
_ADDED_BY_PYTHON = re.compile(r"_\w*__\w*|__\w*|_abc_impl|_is_(runtime_)?protocol")
_MODULE = "torch.nn.modules.module:Module"
"""Its `__getattr__` gives only what a subclass registers."""


class Symbol(NamedTuple):
    kind: Literal["module", "class", "function", "defined", "present", "unknown", "unset", "absent"]
    """An `unset` attribute is absent, unless an instance gets it under a computed name."""
    path: str = ""
    """Where it is defined: `module`, `module:name` or `module:Class.name`."""
    declared: str = ""
    """Of a function."""

    @property
    def is_missing(self) -> bool:
        return self.kind in ("absent", "unset")


PRESENT, UNKNOWN, ABSENT = Symbol("present"), Symbol("unknown"), Symbol("absent")


class Namespace:
    def __init__(self, source_of: Callable[[str], Source | None]) -> None:
        self._source_of = source_of
        self.consulted: dict[str, Source | None] = {}
        """By package, in the order of their first use."""

    def entry(self, owner: str, name: str) -> Any:
        package = owner.partition(":")[0].partition(".")[0]
        if package not in self.consulted:
            self.consulted[package] = self._source_of(package)
        source = self.consulted[package]
        return source(owner, name) if source else None

    def missing_module(self, dotted: str) -> str | None:
        """The outermost module of `import dotted` that is certainly not there."""
        parent, *parts = dotted.split(".")
        for part in parts if self.entry(parent, KIND) else ():
            module = f"{parent}.{part}"
            if not self.entry(module, KIND):
                is_aliased = self.entry(parent, OPEN) == SUBMODULES or self.entry(parent, part)
                return None if is_aliased or _IN_NO_SOURCE.fullmatch(module) else module
            parent = module
        return None

    def find(self, dotted: str, as_owner: bool = False) -> Symbol:
        """Where a submodule and a function share a name, it is the submodule that has members."""
        package, *parts = dotted.split(".")
        found = self._module(package)
        for index, part in enumerate(parts, 1):
            owner, found = found, self.member(found, part)
            if (as_owner or index < len(parts)) and owner.kind == "module":
                submodule = self._module(f"{owner.path}.{part}")
                if submodule.kind == "module" and found != submodule:
                    found = submodule if found.kind == "function" else UNKNOWN
        return found

    def member(self, owner: Symbol, name: str, seen: tuple[str, ...] = ()) -> Symbol:
        if owner.kind == "class":
            return self.inherited(self.lineage([owner]), name)
        path = f"{owner.path}:{name}"
        if owner.kind != "module" or len(seen) > MAX_ALIASES:
            return UNKNOWN
        module, submodule = owner.path, self._module(f"{owner.path}.{name}")
        entry = None if path in seen else self.entry(module, name)
        if entry and entry != MENTIONED:
            return self._declared(path, entry, (*seen, path))
        if submodule.kind == "module" or path in seen:
            return submodule
        is_open = self.entry(module, OPEN) or name.startswith("__") or _IN_NO_SOURCE.fullmatch(f"{module}.{name}")
        for star in reversed(self.entry(module, STARS) or ()):
            exported = self.entry(star, EXPORTS)
            # Hugging Face's dummy modules stand in for names that are listed beside them.
            if (exported is None or name in exported.split()) and ".dumm" not in star:
                found = self.member(self._module(star), name, (*seen, path))
                if found not in (ABSENT, UNKNOWN):
                    return found
                is_open = is_open or found is UNKNOWN
        return PRESENT if entry else UNKNOWN if is_open else ABSENT

    def lineage(self, bases: Sequence[Symbol], depth: int = 0) -> list[str]:
        """The paths of the classes in the order of lookup, with "" for one that is not known."""
        paths = []
        for base in bases:
            if base.kind != "class" or depth > MAX_ALIASES:
                paths.append("")
            else:
                above = [self._declared("", alias, ()) for alias in self.entry(base.path, BASES) or ()]
                paths += [base.path, *self.lineage(above, depth + 1)]
        return [path for index, path in enumerate(paths) if not path or path not in paths[index + 1 :]]

    def inherited(self, lineage: Sequence[str], name: str, on_instance: bool = False) -> Symbol:
        entries = [self.entry(path, name) for path in lineage]
        for path, entry in zip(lineage, entries, strict=True):
            if not path or (self.entry(path, OPEN) or 0) >= NAMES:
                return PRESENT if any(entries) else UNKNOWN
            if entry not in (None, MENTIONED, STORED):
                is_hidden = on_instance and STORED in entries
                return PRESENT if is_hidden else self._declared(f"{path}.{name}", entry, ())
        others = [path for path in lineage if path != _MODULE and on_instance]
        if any(entries):
            return PRESENT
        if _ADDED_BY_PYTHON.fullmatch(name) or any(self.entry(path, "__getattr__") for path in others):
            return UNKNOWN
        return Symbol("unset") if any(self.entry(path, OPEN) == INSTANCES for path in others) else ABSENT

    def constructor(self, lineage: Sequence[str]) -> Symbol:
        for index, path in enumerate(lineage):
            if not path or self.entry(path, "__new__") or (self.entry(path, OPEN) or 0) >= NAMES:
                return UNKNOWN
            if self.entry(path, "__init__") not in (None, MENTIONED):
                return self.inherited(lineage[index:], "__init__")
            if self.entry(path, FIELDS) is not None:
                above = lineage[index:]
                if not all(one and (self.entry(one, OPEN) or 0) < NAMES for one in above):
                    return UNKNOWN
                fields = (name for one in above for name in (self.entry(one, FIELDS) or "").split(",") if name)
                return Symbol("function", f"{path}.__init__", ",".join(["def self,*args", *(f"{f}=" for f in fields)]))
        return UNKNOWN

    def _module(self, dotted: str) -> Symbol:
        return Symbol("module", dotted) if self.entry(dotted, KIND) else UNKNOWN

    def _declared(self, path: str, entry: object, seen: tuple[str, ...]) -> Symbol:
        if entry == CLASS:
            return Symbol("class", path)
        if isinstance(entry, str) and entry.startswith(">"):
            module, _, names = entry[1:].partition(":")
            found = self._module(module)
            for name in filter(None, names.split(".")):
                found = self.member(found, name, seen)
            return PRESENT if found.is_missing or found is UNKNOWN else found
        return Symbol("function", path, entry) if isinstance(entry, str) and " " in entry else Symbol("defined", path)
