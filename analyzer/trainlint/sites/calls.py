"""Between a function's parameters and the arguments of its calls."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from trainlint.sites.resolve import Instance, Resolver
from trainlint.sites.scopes import Function, Scope, last_names_in, word
from trainlint.sources.python import last_name

_IMPLICIT = ("self", "cls", "ctx")
_MAY_MAKE_INSTANCE = (ast.Call, ast.IfExp)


def explicit_parameters(function: Scope, call: ast.Call) -> list[str]:
    """The parameters that a call's positional arguments fill."""
    names = function.parameters
    passes_self = isinstance(call.func, ast.Name) or (bool(call.args) and last_name(call.args[0]) == "self")
    return names[1:] if names and names[0] in _IMPLICIT and not passes_self else names


def arguments_for(parameter: str, function: Scope, call: ast.Call) -> list[ast.expr]:
    """What a call passes for a parameter: several expressions for `*args`, and none for a default."""
    names = explicit_parameters(function, call)
    if parameter in names:
        for index, argument in enumerate(call.args):
            if isinstance(argument, ast.Starred) or names.index(parameter) == index:
                return [argument]
    vararg = function.node.args.vararg if isinstance(function.node, Function) else None
    if vararg and vararg.arg == parameter:
        return call.args[len(names) :]
    return [keyword.value for keyword in call.keywords if keyword.arg == parameter]


def helpers(call: ast.Call, scope: Scope, resolver: Resolver) -> list[Scope]:
    """The project's functions that a call may run."""
    return [value for value in resolver.values(call.func, scope) if isinstance(value, Scope) and not value.is_class]


def callers(function: Scope, resolver: Resolver) -> Iterator[tuple[ast.Call, Scope]]:
    """The calls of a function in its own file, and of a method in the files of its class's bases."""
    cls = function.parent if function.parent and function.parent.is_class else None
    names = {function.name, *(b.name for b in function.file.bindings if b.value is function.node)} - {""}
    if cls and function.name in ("forward", "__call__"):
        function.file.load_matches(word(cls.name))
        made = ((b.name, b.value) for b in function.file.bindings if isinstance(b.value, _MAY_MAKE_INSTANCE))
        names |= {"apply", *(name for name, value in made if cls.name in last_names_in(value))}
    family = [base for base in resolver.lineage(cls) if isinstance(base, Scope)] if cls else []
    for file in dict.fromkeys(scope.file for scope in (function, *family)):
        for name in sorted(names):
            file.load_matches(rf"{word(name)}(?<!def {name})\s*\(")
        for call, scope in [*file.calls]:
            if (
                last_name(call.func) in names
                and scope is not function
                and _runs(call, scope, function, family, resolver)
            ):
                yield call, scope


def escapes(function: Scope) -> bool:
    """Whether a function is installed as a method, so that it has callers elsewhere."""
    if not function.name:
        return False
    function.file.load_matches(word(function.name) + r"(?!\s*\()")
    installed = [binding.value for bindings in function.file.assigned.values() for binding in bindings if binding.value]
    values = [value.args[0] if isinstance(value, ast.Call) and value.args else value for value in installed]
    return any(isinstance(value, ast.Name) and value.id == function.name for value in values)


def _runs(call: ast.Call, scope: Scope, function: Scope, family: list[Scope], resolver: Resolver) -> bool:
    callees = resolver.values(call.func, scope)
    if function in callees:
        return True
    if not family:
        return False
    if function.name in ("forward", "__call__") and Instance(family[0]) in callees:
        return True
    if not isinstance(call.func, ast.Attribute):
        return False
    owners = resolver.values(call.func.value, scope)
    if call.func.attr == "apply":
        return family[0] in owners
    # A base class's method calls the override.
    return call.func.attr == function.name and any(Instance(base) in owners for base in family)
