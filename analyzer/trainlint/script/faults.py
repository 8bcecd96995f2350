"""Operations of the program that raise on the values that it gives them.

These are only suspicions until the `Cautious` evaluator meets them too. Each looks at a value that has no
alternatives, since a failure of one alternative decides nothing.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from trainlint.model import Crash, Reason
from trainlint.script.containers import Dict, List
from trainlint.script.functions import Frame, Scope
from trainlint.script.objects import Class, Instance
from trainlint.script.values import MISSING, Const, Display, Obj, Site, Value, constant, is_none, reasons_of
from trainlint.sources.python import Definition

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

_SCALARS = (str, int, float, bool, type(None))
_NAMED = (
    Definition,
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.ClassDef,
    ast.ExceptHandler,
    ast.MatchAs,
    ast.MatchStar,
)


def bound_in(body: Iterable[ast.AST]) -> set[str]:
    """The names that this code binds on any path."""
    names: set[str | None] = set()
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, _NAMED):
            names.add(node.name)
        elif isinstance(node, ast.MatchMapping):
            names.add(node.rest)
    return set(filter(None, names))


@lru_cache(maxsize=256)
def _bound_by(node: ast.AST) -> set[str]:
    return bound_in([node])


def names_in(owner: Obj) -> tuple[str, ...]:
    return tuple(name for name in owner.slots if isinstance(name, str) and not name.startswith("__"))


def undefined(ev: Evaluator, node: ast.Name, frame: Frame) -> None:
    name, scope = node.id, frame.scope
    if name.startswith("__") or scope.globals.star_imports or not ev.trusts(scope, name):
        return
    if scope.code.path.endswith("__init__.py"):
        return  # Importing a submodule binds its name here.
    is_local = frame.function is not None and name in _bound_by(frame.function.node)
    is_bound = is_local or any(name in _bound_by(node) for node in scope.code.statements())
    visible: list[str] = []
    holder: Scope | None = scope
    while holder:
        visible += names_in(holder)
        holder = holder.parent
    if is_bound:
        error, advice = "UnboundLocalError" if is_local else "NameError", "give it a value on this path too"
        crash = Crash("unbound", error, f"name '{name}' has no value yet", advice=advice)
    elif name in sys.stdlib_module_names:
        crash = Crash("name", "NameError", f"name '{name}' is not defined", advice=f"add `import {name}`")
    else:
        crash = Crash("name", "NameError", f"name '{name}' is not defined", (), name, tuple(visible))
    ev.suspect(crash, Site(scope.code, node))


def read_attribute(ev: Evaluator, owner: Value, name: str, site: Site) -> None:
    """`owner` was not seen to have this attribute."""
    if name.startswith("_") and "__" in name:  # Python provides it, or has renamed a private one to it.
        return
    if is_none(owner):
        used_none(ev, owner, f"object has no attribute '{name}'", site, "AttributeError")
    elif isinstance(owner, Dict) and owner.attribute_access and not isinstance(site.node, ast.Call):
        _lacks(ev, owner, name, "AttributeError", f"the config has no key '{name}'", site)
    elif isinstance(owner, Instance) and (name in owner.never_has or (owner.is_plain and ev.trusts(owner))):
        classes = [entry for entry in (owner.cls.mro if owner.cls else ()) if isinstance(entry, Class)]
        there = tuple(name for holder in (owner, *classes) for name in names_in(holder))
        message = f"'{owner.class_name}' object has no attribute '{name}'"
        advice = owner.never_has.get(name) or ("" if owner.cls else f"declare `--{name}`, or set the attribute")
        ev.suspect(Crash("attribute", "AttributeError", message, (), name, there, advice), site)


def read_item(ev: Evaluator, owner: Value, key: Value, site: Site) -> None:
    index = constant(key)
    if isinstance(owner, Dict):
        if (
            isinstance(key, Const)
            and type(index) in _SCALARS
            and owner.lookup(index) is owner.lookup(str(index)) is MISSING
            and not any(isinstance(other, Instance) for other in owner.store.slots)  # It may equal this key.
        ):
            _lacks(ev, owner, str(index), "KeyError", repr(index), site, key)
    elif type(index) is int and (isinstance(owner, Display) or owner is ev.argv):
        items = ev.elements(owner)
        # A shell variable may stand for many words.
        is_counted = items.exact and (owner is not ev.argv or all(isinstance(word, Const) for word in items.items))
        if is_counted and not -len(items.items) <= index < len(items.items):
            kind, advice = ("list", "pass the argument") if isinstance(owner, List) else ("tuple", "")
            ev.suspect(Crash("operation", "IndexError", f"{kind} index out of range", advice=advice), site)
    else:
        used_none(ev, owner, "object is not subscriptable", site)


def _lacks(ev: Evaluator, owner: Dict, name: str, error: str, message: str, site: Site, *causes: Value) -> None:
    if ev.trusts(owner):
        reasons = (*([Reason(f"this has no `{name}`", owner.span)] if owner.span else []), *reasons_of(*causes))
        absent = Crash("key", error, message, reasons, name, names_in(owner.store), f"add `{name}`")
        ev.suspect(owner.why_absent(name) or absent, site)


def used_none(ev: Evaluator, value: Value, complaint: str, site: Site | None, error: str = "TypeError") -> None:
    if isinstance(value, Const) and value.value is None and _is_written(value):
        ev.suspect(
            Crash("operation", error, f"'NoneType' {complaint}", reasons_of(value), advice=advice_on(value)), site
        )


def unpack(ev: Evaluator, value: Value, count: int, site: Site) -> None:
    used_none(ev, value, "object is not iterable", site)
    if isinstance(value, Display) and value.exact and (given := len(value.items)) != count:
        message = f"{'too many' if given > count else 'not enough'} values to unpack (expected {count}, got {given})"
        reasons = (Reason(f"this gives {given}", value.site and value.site.span),)
        ev.suspect(Crash("operation", "ValueError", message, reasons, advice=f"unpack {given} values"), site)


def attempt(
    ev: Evaluator, function: Callable[..., object] | None, operands: Sequence[Value], site: Site | None
) -> None:
    """Really try an operation on scalars whose result could not be computed."""
    scalars = [one.value for one in operands if isinstance(one, Const) and type(one.value) in _SCALARS]
    if function is None or len(scalars) < len(operands) or not all(map(_is_written, operands)):
        return
    try:
        function(*scalars)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        advice = max(map(advice_on, operands), default="")
        ev.suspect(Crash("operation", type(error).__name__, str(error), reasons_of(*operands), advice=advice), site)
    except OverflowError:
        pass


def advice_on(value: Value) -> str:
    text = constant(value)
    if isinstance(text, str) and any(
        str(one.span and one.span.path).endswith((".yaml", ".yml")) for one in reasons_of(value)
    ):
        mantissa, _, exponent = text.lower().partition("e")
        if mantissa.replace(".", "", 1).isdigit() and exponent.lstrip("+-").isdigit() and len(exponent) < 5:
            return (
                f"write `{mantissa}{'' if '.' in mantissa else '.0'}e{int(exponent):+}`: PyYAML reads `{text}` as text"
            )
    return "give it a value, or test for None first" if is_none(value) else ""


def _is_written(value: Value) -> bool:
    """Whether a line of the user's is behind it, and not only a model of a library."""
    return any(reason.span and not reason.is_pin for reason in reasons_of(value))
