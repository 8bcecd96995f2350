"""An installed library's own sources, read file by file as they are asked about, and never imported."""

from __future__ import annotations

import os
from functools import cache
from typing import Any

from trainlint.knowledge.declarations import GATHERS, KIND, MENTIONED, UNREAD, Members, declarations, exports
from trainlint.sources.workspace import Unreadable, Workspace

MAX_DEPTH = 5


class Installed:
    """A `Source` of knowledge/namespace.py."""

    def __init__(self, workspace: Workspace, folder: str) -> None:
        self._workspace, self._folder = workspace, folder
        self._owners, self._parts, self._exported = cache(self._read), cache(self._list), cache(self._gather)

    def __call__(self, owner: str, name: str) -> Any:
        members = self._owners(owner.partition(":")[0]).get(owner, {})
        if GATHERS in members and name.isidentifier() and members.get(name, MENTIONED) == MENTIONED:
            parts = {} if self._owners(f"{owner}.{name}") else self._parts(members[GATHERS])
            # There are hundreds of models, so the one that the name starts with comes first.
            for part in sorted(parts, key=lambda part: not name.lower().startswith(parts[part])):
                if module := self._exported(part).get(name):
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
        if workspace.is_file(os.path.join(stem, "__init__.pyi")):
            return {module: UNREAD}
        return {module: {KIND: "package"}} if workspace.is_dir(stem) else {}

    def _list(self, package: str) -> dict[str, str]:
        """Its modules and folders, each with its name as a class's would start."""
        names = (name.removesuffix(".py") for name in self._workspace.list_dir(self._stem(package)))
        return {f"{package}.{name}": name.replace("_", "") for name in names if name.isidentifier() and name[0] != "_"}

    def _gather(self, module: str) -> dict[str, str]:
        """The names that it or the files under it export, with their modules."""
        if self._workspace.is_file(path := f"{self._stem(module)}.py"):
            return dict.fromkeys(self._parsed(path, _exports, []), module)
        parts = self._parts(module) if module.count(".") < MAX_DEPTH else {}
        return {name: home for part in parts for name, home in self._exported(part).items()}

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
