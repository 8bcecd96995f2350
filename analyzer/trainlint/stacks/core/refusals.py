"""Judges the rows in which the tables list what a library refuses.

A row holds from the release `since` and below `before`, for the classes or variants in `for`, and names its `source`
file. It applies when every entry of `when` is true. Each is a Python expression over the settings and conditions that
the caller looks up, and `error` and `advice` may name them as an f-string does. An unknown release is perhaps a recent
one, except to a `pinned` row: it refuses what was once usual, so the setting suggests an old release. `kind` or `topic`
says which rule reports it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from itertools import product
from types import CodeType
from typing import Any, NoReturn

from trainlint.knowledge.tables import load
from trainlint.model import Cause, Crash, Doubt, Reason, Truth
from trainlint.script.containers import List
from trainlint.script.stdlib.command_line import PLACEHOLDER
from trainlint.script.values import (
    TRUE,
    UNKNOWN,
    Call,
    Const,
    External,
    Items,
    Site,
    Unknown,
    Value,
    constant,
    doubt_of,
    is_none,
    join,
    options,
    reasons_of,
)
from trainlint.sources.pins.declared import CHECKOUT
from trainlint.stacks.core.copies import has_copy
from trainlint.stacks.core.logic import all_of, doubted, negation
from trainlint.stacks.core.state import RunState

Row = dict[str, Any]
Lookup = Callable[[str], Value]

_TEXTS = ("error", "advice")
_BUILTINS = {"__builtins__": {one.__name__: one for one in (all, any, float, int, isinstance, len, list, set, str)}}


class _UndecidedError(Exception):
    pass


class _Object:
    """Stands for a value of which an expression may ask only whether it is None, and perhaps whether it is true."""

    def __init__(self, truth: bool | None) -> None:
        self.truth = truth

    def __bool__(self) -> bool:
        return self._undecided() if self.truth is None else self.truth

    def _undecided(self, *_: object) -> NoReturn:
        raise _UndecidedError

    __eq__ = __ne__ = __hash__ = __str__ = _undecided
    __class__ = property(_undecided)


class _Names(dict[str, Any]):
    """Gives each value as Python's own, and keeps those that were read."""

    def __init__(self, state: RunState, lookup: Lookup) -> None:
        self.state, self.lookup = state, lookup
        self.read: list[Value] = []

    def __missing__(self, name: str) -> object:
        if name in _BUILTINS["__builtins__"]:
            raise KeyError(name)
        return self._plain(self.lookup(name))

    def _plain(self, value: Value) -> object:
        self.read.append(value)
        if isinstance(value, Const):
            return _Object(True) if isinstance(value.value, str) and PLACEHOLDER.search(value.value) else value.value
        if isinstance(value, List | Items) and (contents := self.state.ev.elements(value)).exact:
            return [self._plain(item) for item in contents.items]
        if isinstance(value, External) or len(options(value)) > 1 or (isinstance(value, Unknown) and not value.exists):
            raise _UndecidedError
        return _Object(value.truth())


@cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<a row of a table>", "eval")


def evaluate(state: RunState, expression: str, lookup: Lookup) -> Value:
    """The expression is one of our tables', never the user's. It is tried on each alternative of what it names."""
    code = _compiled(expression)
    named = {name: lookup(name) for name in code.co_names if name not in _BUILTINS["__builtins__"]}

    def outcome(chosen: Mapping[str, Value]) -> Value:
        names = _Names(state, chosen.__getitem__)
        try:
            result = eval(code, _BUILTINS, names)
            result = result if expression.startswith(("f'", 'f"')) else bool(result)
        except (_UndecidedError, TypeError, ArithmeticError, LookupError, ValueError):
            return Unknown(doubt_of(*names.read))
        # That a setting is absent is no line to cite.
        cited = [value for value in names.read if isinstance(value, Const) and not is_none(value)]
        return Const(result, reasons_of(*cited), next((value.literal for value in cited if value.literal), None))

    choices = product(*map(options, named.values()))
    return join((outcome(dict(zip(named, one, strict=True))) for one in choices), doubt_of(*named.values()))


def conditions(state: RunState, row: Row, lookup: Lookup) -> Value:
    held = []
    for expression in row["when"]:
        held.append(evaluate(state, expression, lookup))
        if not any(option.truth() for option in options(held[-1])):
            break
    return all_of(*held)


def bounds(state: RunState, library: str, row: Row, reaches: Callable[[str, str], Value]) -> list[Value]:
    lower = [reaches(library, row["since"])] if "since" in row else []
    return lower + ([negation(state.since(library, row["before"]))] if "before" in row else [])


def in_release(state: RunState, library: str, row: Row, last_read: str, title: str = "") -> Value:
    is_newer = state.ev.process.versions[library].at_most(last_read) is Truth.NO
    unread = Doubt(f"{title or library} is newer than {last_read}, the last release that was read", Cause.RELEASE)
    reaches = state.since if row.get("pinned") else state.at_least
    return all_of(*bounds(state, library, row, reaches), doubted(TRUE, unread) if is_newer else TRUE)


def is_stock(state: RunState, library: str) -> bool:
    """Whether the library is as it was read. Unsloth rewrites TRL's classes, and mends their arguments."""
    process = state.ev.process
    source = process.versions[library].source
    is_own = has_copy(process, library) or (source is not None and source.text.startswith(CHECKOUT))
    is_older = process.versions[library].at_least(load("refusals")["from"][library]) is Truth.NO
    return not is_own and not is_older and not (library == "trl" and "unsloth" in process.imported)


def check(state: RunState, subject: str, lookup: Lookup, site: Site | None, variant: str = "") -> None:
    """Raise what knowledge/data/refusals.json lists under `subject`, where the files decide all but the release."""
    table, library = load("refusals"), subject.partition(".")[0]
    for row in table["rows"][subject]:
        if variant not in row.get("for", (variant,)) or not (held := conditions(state, row, lookup)).truth():
            continue
        if is_stock(state, library):
            said, advice = (constant(evaluate(state, f"f{row[key]!r}", lookup)) or row[key] for key in _TEXTS)
            error, _, message = said.partition(": ")
            raised = Crash(row.get("kind", "refusal"), error, message, reasons_of(held), advice=advice)
            raise_if(state, in_release(state, library, row, table["read"][library]), raised, site)


def crash(error: str, message: str, reasons: tuple[Reason, ...], advice: str) -> Crash:
    """A refusal that takes more than a row to find."""
    return Crash("refusal", error, message, reasons, advice=advice)


def raise_if(state: RunState, condition: Value, raised: Crash, site: Site | None) -> None:
    """A condition that is only perhaps true gives a warning, and one with no evidence gives nothing."""
    if any(option.truth() for option in options(condition)):
        state.ev.when(condition, lambda: state.ev.crash(raised, site))


def arguments(call: Call, defaults: Mapping[str, object], positional: int = 0, **conditions: Value) -> Lookup:
    """Looks names up in a call. The first `positional` of the `defaults` are in the order of the signature."""
    order = {name: index for index, name in enumerate(defaults) if index < positional}
    return lambda name: (
        conditions.get(name) or call.get(order.get(name), name, Const(defaults[name]) if name in defaults else UNKNOWN)
    )
