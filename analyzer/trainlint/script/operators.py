"""Arithmetic and comparison."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trainlint.model.versions import release
from trainlint.script.containers import MAX_ITEMS, Dict, List
from trainlint.script.convert import NotPlain, to_plain
from trainlint.script.values import (
    Const,
    Either,
    External,
    Items,
    Unknown,
    Value,
    constant,
    derived,
    doubt_of,
    each,
    is_none,
    may_be_missing,
    present,
)

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

MAX_TEXT = 20_000
MAX_INT_BITS = 256

ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Div": operator.truediv,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Pow": operator.pow,
    "LShift": operator.lshift,
    "RShift": operator.rshift,
    "BitOr": operator.or_,
    "BitAnd": operator.and_,
    "BitXor": operator.xor,
}
ORDER = {"Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt, "GtE": operator.ge}
_DOUBTFUL = (Unknown, Either)
WIDE_FORMAT = re.compile(r"\d{4}|\*")


class VersionText(Const):
    """`torch.__version__`, which compares as a version and not as text."""


def bounded(result: object) -> bool:
    if isinstance(result, int):
        return result.bit_length() <= MAX_INT_BITS
    return not isinstance(result, (str, bytes)) or len(result) <= MAX_TEXT


def arithmetic(ev: Evaluator, name: str, left: Value, right: Value) -> Value:
    if type(left) is Either:
        return each(left, lambda option: arithmetic(ev, name, option, right))
    if type(right) is Either:
        return each(right, lambda option: arithmetic(ev, name, left, option))
    if isinstance(left, Const) and (isinstance(right, Const) or name == "Mod"):
        return derived(_compute(name, left.value, right), left, right)
    modelled = left.operate(ev, name, right) or right.operate(ev, name, left)
    return modelled or _combine(ev, name, left, right) or Unknown(doubt_of(left, right), exists=True)


def _compute(name: str, left: Any, operand: Value) -> object:
    try:
        right = to_plain(operand)
        if name not in ARITHMETIC or explodes(name, left, right):
            return None
        result = ARITHMETIC[name](left, right)
    except (NotPlain, ArithmeticError, TypeError, ValueError, LookupError):
        return None
    return result if bounded(result) else None


def explodes(name: str, left: Any, right: Any) -> bool:
    if name in ("Pow", "LShift"):
        return isinstance(right, int) and right > MAX_INT_BITS
    if name == "Mod":
        return isinstance(left, str | bytes) and bool(WIDE_FORMAT.search(str(left)))
    text, count = (left, right) if isinstance(right, int) else (right, left)
    return name == "Mult" and isinstance(text, str | bytes) and len(text) * count > MAX_TEXT


def _combine(ev: Evaluator, name: str, left: Value, right: Value) -> Value | None:
    if name == "BitOr" and isinstance(left, Dict):
        merged = left.copy(ev)
        merged.update(ev, right)
        return merged
    if name == "BitOr" and isinstance(left, External) and isinstance(right, External):
        return Items((left, right))
    if not isinstance(left, (List, Items)):
        return None
    first, count = ev.elements(left), constant(right)
    if name == "Add":
        second = ev.elements(right)
        result = Items((first.items + second.items)[:MAX_ITEMS], first.sampled or second.sampled)
        result.sampled |= len(result.items) == MAX_ITEMS
    elif name == "Mult":
        fits = isinstance(count, int) and count * len(first.items) <= MAX_ITEMS
        result = Items(first.items * count, first.sampled) if fits else Items(first.items, sampled=True)
    else:
        return None
    return List(result) if isinstance(left, List) else result


def compare(ev: Evaluator, name: str, left: Value, right: Value) -> Value:
    if type(left) is Either:
        return each(left, lambda option: compare(ev, name, option, right))
    if type(right) is Either:
        return each(right, lambda option: compare(ev, name, left, option))
    has_set = (isinstance(left, List) and left.is_set) or (isinstance(right, List) and right.is_set)
    if has_set and "In" not in name and "Is" not in name:
        return derived(None, left, right)  # Its items are in no order.
    if name in ORDER:
        try:
            sides = to_plain(left), to_plain(right)
            if isinstance(left, VersionText):
                sides = release(sides[0]), release(sides[1])
            return derived(ORDER[name](*sides), left, right)
        except (NotPlain, TypeError, ValueError, AttributeError):
            return derived(None, left, right)
    answer = contains(ev, right, left) if name in ("In", "NotIn") else equal(left, right, name.startswith("Is"))
    return derived(None if answer is None else answer != ("Not" in name), left, right)


def equal(left: Value, right: Value, identity: bool = False) -> bool | None:
    if isinstance(left, Const) and isinstance(right, Const):
        return bool(left.value == right.value) and (not identity or type(left.value) is type(right.value))
    if isinstance(left, _DOUBTFUL) or isinstance(right, _DOUBTFUL):
        other, constant_side = (left, right) if isinstance(right, Const) else (right, left)
        return False if is_none(constant_side) and isinstance(other, Unknown) and other.exists else None
    if isinstance(left, External) or isinstance(right, External):
        # Two outside names may be one object.
        return True if left == right else False if is_none(left) or is_none(right) else None
    if identity or left is right or is_none(left) or is_none(right):
        return left is right
    try:
        return bool(to_plain(left) == to_plain(right))
    except NotPlain:
        return False if {type(left), type(right)} in ({Dict, Const}, {List, Const}) else None


def contains(ev: Evaluator, container: Value, item: Value) -> bool | None:
    if isinstance(container, Const):
        texts = isinstance(container.value, str) and isinstance(constant(item), str)
        return constant(item) in container.value if texts else None
    if isinstance(container, Dict) or not container.elements(ev):
        return container.contains(item)
    sequence = ev.elements(container)
    may_hold = sequence.sampled
    for element in sequence.items:
        if (answer := equal(present(element), item)) and not may_be_missing(element):
            return True
        may_hold |= answer is not False
    return None if may_hold else False
