"""Conversion between the evaluator's values, plain Python data, config nodes and facts."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import PurePath
from typing import Any, TypeVar

from trainlint.model import Cause, Doubt, Fact, Node, Reason
from trainlint.script.containers import Dict, List
from trainlint.script.values import (
    MISSING,
    OPEN,
    Const,
    Either,
    Items,
    Unknown,
    Value,
    doubt_of,
    join,
    may_be_missing,
    options,
    present,
    reasons_of,
)

T = TypeVar("T")

MAX_DEPTH = 12
MAX_PLAIN_ITEMS = 10_000


class NotPlain(Exception):
    """A value is not fully known."""


def to_plain(value: Value) -> Any:
    if isinstance(value, Const):
        return value.value
    budget = MAX_PLAIN_ITEMS

    def convert(value: Value, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if isinstance(value, Const):
            return value.value
        if depth < MAX_DEPTH and budget > 0:
            if isinstance(value, Items) and not value.sampled:
                return tuple(convert(item, depth + 1) for item in value.items)
            if isinstance(value, List):
                return list(convert(value.contents, depth))
            if isinstance(value, Dict) and not value.open:
                return {key: convert(item, depth + 1) for key, item in value.entries()}
        raise NotPlain

    return convert(value, 0)


def from_plain(data: object, reasons: tuple[Reason, ...] = ()) -> Value:
    if isinstance(data, dict):
        return Dict((key, from_plain(item, reasons)) for key, item in data.items())
    if isinstance(data, list | tuple):
        items = Items(tuple(from_plain(item, reasons) for item in data))
        return List(items) if isinstance(data, list) else items
    return Const(data, reasons)


def from_node(node: Node, name: str = "the value") -> Value:
    if not node.known:
        return Unknown(f"{name} is computed at run time")
    if isinstance(node.value, tuple):
        return List(Items(tuple(from_node(item, name) for item in node.value)))
    if not isinstance(node.value, dict):
        return Const(node.value, (Reason(f"{name} is set here", node.span),) if node.span else (), node.span)
    mapping = Dict(((key, from_node(item, key)) for key, item in node.value.items()), node.span)
    mapping.key_spans = {key: item.key_span for key, item in node.value.items() if item.key_span}
    if node.open:
        mapping.slots[OPEN] = Unknown("part of the config was not read")
    return mapping


def to_node(value: Value, depth: int = 0, seen: tuple[Value, ...] = ()) -> Node:
    if isinstance(value, Const):
        plain = str(value.value) if isinstance(value.value, PurePath) else value.value
        span = value.literal or next((reason.span for reason in value.reasons if reason.span), None)
        return Node(plain, span) if isinstance(plain, bool | int | float | str | None) else Node(None, known=False)
    if depth > MAX_DEPTH // 2 or value in seen:
        return Node(None, known=False)
    if isinstance(value, Dict):
        entries = {}
        for key, item in value.entries():
            if not may_be_missing(item):
                node = to_node(item, depth + 1, (*seen, value))
                key_span = value.key_span(key)
                entries[str(key)] = Node(node.value, node.span or key_span, key_span, node.known, node.open)
        return Node(entries, value.span, open=value.open or len(entries) < len(list(value.entries())))
    contents = value.contents if isinstance(value, List) else value
    if isinstance(contents, Items) and contents.exact:
        items = tuple(to_node(item, depth + 1, (*seen, value)) for item in contents.items)
        return Node(items, next((item.span for item in items), None))
    return Node(None, known=False)


def to_fact(value: Value, convert: Callable[[Any], T] = lambda plain: plain) -> Fact[T]:
    """What is known of `value` on the paths where it is there."""
    value = present(value)
    values: list[T] = []
    is_open = value is MISSING
    for option in () if is_open else options(value):
        try:
            plain = convert(to_plain(option))
        except (NotPlain, TypeError, ValueError):
            is_open = True
        else:
            values += [plain] if plain not in values else []
    literal = value.literal if isinstance(value, Const) else None
    why = "" if len(values) == 1 and not is_open else doubt_of(value)
    # The alternative that is switched on is the evidence, so its reasons come first.
    ranked = sorted(options(value), key=lambda option: not option.truth())
    return Fact(tuple(values), is_open, reasons_of(*ranked) or _inner_reasons(value), why, literal)


def from_fact(fact: Fact[object]) -> Value:
    why = fact.why_unknown or Doubt("it depends on a library's version", Cause.RELEASE)
    found = [from_plain(value, fact.reasons) for value in fact.values]
    if isinstance(known := found[0] if fact.known else None, Const):
        return Const(known.value, fact.reasons, fact.literal)
    return join([*found, *([Unknown(why)] if fact.open else [])], why)


def _inner_reasons(value: Value) -> tuple[Reason, ...]:
    if isinstance(value, Either):
        return ()
    contents = (
        value.contents if isinstance(value, List) else value.view(keys=False) if isinstance(value, Dict) else value
    )
    return reasons_of(*contents.items) if isinstance(contents, Items) else ()
