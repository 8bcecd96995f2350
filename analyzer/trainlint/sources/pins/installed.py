"""An installed library's own sources, read file by file as they are asked about, and never imported."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from trainlint.knowledge.declarations import GATHERS, KIND, MENTIONED, UNREAD, Members, declarations, exports
from trainlint.sources.workspace import Unreadable, Workspace

MAX_DEPTH = 3


class Installed:
    """A `Source` of knowledge/namespace.py."""

    def __init__(self, workspace: Workspace, folder: str) -> None:
        self._workspace, self._folder = workspace, folder
        self._owners = cache(self._read)

    def __call__(self, owner: str, name: str) -> Any:
        members = self._owners(owner.partition(":")[0]).get(owner, {})
        if GATHERS in members and name.isidentifier() and members.get(name, MENTIONED) == MENTIONED:
            is_submodule = self._owners(f"{owner}.{name}")
            for module in () if is_submodule else self._under(members[GATHERS], name.lower(), MAX_DEPTH):
                if name in self._parsed(f"{self._stem(module)}.py", _exports, [name]):
                    return f">{module}:{name}"
        return members.get(name)

    def _stem(self, module: str) -> str:
        return os.path.join(self._folder, *module.split("."))

    def _read(self, module: str) -> dict[str, Members]:
        stem, workspace = self._stem(module), self._workspace
        for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if workspace.is_file(path):
                return self._parsed(path, _reader(module), {module: UNREAD})  # type: ignore[no-any-return]
        folder, name = os.path.split(stem)
        if "." in module and any(one.startswith(f"{name}.") for one in workspace.list_dir(folder)):
            return {module: UNREAD}
        return {module: {KIND: "package"}} if workspace.is_dir(stem) else {}

    def _under(self, package: str, wanted: str, depth: int) -> Iterator[str]:
        """The folder that the wanted name starts with comes first, since there are hundreds."""
        names = self._workspace.list_dir(self._stem(package))
        for name in sorted(names, key=lambda name: not wanted.startswith(re.sub("_", "", name))):
            if name.endswith(".py"):
                yield f"{package}.{name.removesuffix('.py')}"
            elif depth > 1 and name.isidentifier() and name != "__pycache__":
                yield from self._under(f"{package}.{name}", wanted, depth - 1)

    def _parsed(self, path: str, parser: Any, otherwise: object) -> Any:
        try:
            return self._workspace.parsed(path, parser)
        except Unreadable:
            return otherwise


@cache
def _reader(module: str) -> Any:
    return lambda path, content: declarations(content, module, path.endswith("__init__.py"))


def _exports(path: str, content: bytes) -> list[str]:
    return exports(content)
