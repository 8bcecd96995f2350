"""Finds a release's classes and their bases."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

CLASS_HEADER = re.compile(r"^class (\w+)", re.MULTILINE)
ENUM_HEADER = re.compile(r"^class (\w+)\(ExplicitEnum\)", re.MULTILINE)

# Most files are the same in neighbouring releases.
parse = lru_cache(maxsize=128)(ast.parse)


@dataclass(frozen=True)
class Class:
    path: str
    node: ast.ClassDef

    def method(self, name: str) -> ast.FunctionDef | None:
        return next((item for item in self.node.body if isinstance(item, ast.FunctionDef) and item.name == name), None)


class Package:
    """The files of one release. A name resolves to a `Class`, or to a dotted name where it is another library's."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self.sources = sources
        self._homes: dict[str, list[str]] = {}
        for path in sorted(sources, key=lambda path: ("experimental" in path, path)):
            for name in CLASS_HEADER.findall(sources[path]):
                self._homes.setdefault(name, []).append(path)

    def find(self, name: str, under: str = "", outside: str = "") -> Class | None:
        """The class of that name, preferably from a path that starts with `under`."""
        homes = [path for path in self._homes.get(name, ()) if path != outside]
        for path in sorted(homes, key=lambda path: not path.startswith(under)):
            for node in parse(self.sources[path]).body:
                if isinstance(node, ast.ClassDef) and node.name == name:
                    return Class(path, node)
        return None

    @cached_property
    def enums(self) -> dict[str, list[object]]:
        """The values of transformers' enums, which TrainingArguments converts its fields to."""
        classes = (self.find(name) for source in self.sources.values() for name in ENUM_HEADER.findall(source))
        return {
            cls.node.name: [ast.literal_eval(item.value) for item in cls.node.body if isinstance(item, ast.Assign)]
            for cls in classes
            if cls
        }

    @cached_property
    def set_on_arguments(self) -> set[str]:
        """The attributes that trainers add to the arguments that they are given."""
        return {name for source in self.sources.values() for name in re.findall(r"args\.(\w+) = ", source)}

    def source(self, cls: Class) -> str:
        return "\n".join(self.sources[cls.path].split("\n")[cls.node.lineno : cls.node.end_lineno])

    def bases(self, cls: Class) -> list[Class | str]:
        return [self.resolve(ast.unparse(base), cls.path, before=cls.node.lineno) for base in cls.node.bases]

    def resolve(self, name: str, path: str, before: int) -> Class | str:
        """What `name` was last bound to in the file, above line `before`."""
        statements = [node for node in top_level(parse(self.sources[path]).body) if node.lineno < before]
        for node in reversed(statements):
            if isinstance(node, ast.ClassDef) and node.name == name:
                return Class(path, node)
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
                return self.resolve(ast.unparse(node.value), path, node.lineno)
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        return self._imported(alias.name, node, path)
        return name

    def _imported(self, name: str, statement: ast.ImportFrom, path: str) -> Class | str:
        parts = path.split("/")[: -statement.level] if statement.level else []
        parts += statement.module.split(".") if statement.module else []
        found = self.find(name, "/".join(parts), outside=path) if parts[0] == path.partition("/")[0] else None
        return found or f"{parts[0]}.{name}"


def top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """A module's statements in order, with those under `if`, `with` and `try` in place."""
    for node in body:
        if isinstance(node, (ast.If, ast.Try)):
            yield from top_level(node.body + node.orelse)
        elif isinstance(node, ast.With):
            yield from top_level(node.body)
        else:
            yield node
