"""Whether a file puts something else in place of a module's function."""

from __future__ import annotations

import ast
import re

from trainlint.sites.resolve import External, Package, Resolver, TooComplex
from trainlint.sites.scopes import word
from trainlint.sources.python import last_name
from trainlint.sources.workspace import Unreadable, Workspace

_SETTERS = ("setattr", "patch", "object")


def may_replace(name: str, path: str, workspace: Workspace, root: str) -> bool:
    """By assigning to that attribute of torch's or the project's module, by `setattr`, or by `mock.patch`."""
    resolver = Resolver(workspace, root)
    try:
        file = resolver.file(path)
        if not re.search(word(name), file.module.text.content):
            return False
        owners = [(binding.owner, binding.scope) for binding in file.attributes(name) if binding.owner]
        file.load_matches(r"(?:setattr|patch|patch\.object)\(")
        for call, scope in [*file.calls]:
            texts = [str(argument.value) for argument in call.args[:2] if isinstance(argument, ast.Constant)]
            if last_name(call.func) in _SETTERS and any(text.endswith(f".{name}") for text in texts):
                return True
            if last_name(call.func) in _SETTERS and name in texts:
                owners.append((call.args[0], scope))
        values = (value for owner, scope in owners for value in resolver.values(owner, scope))
        return any(isinstance(v, Package) or (isinstance(v, External) and v.name.startswith("torch.")) for v in values)
    except Unreadable:
        return False
    except (TooComplex, RecursionError):
        return True
