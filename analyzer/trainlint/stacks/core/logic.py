"""Three-valued logic on the evaluator's values, keeping the reasons."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from trainlint.model import Reason
from trainlint.script.values import (
    FALSE,
    MAX_REASONS,
    MISSING,
    TRUE,
    Const,
    Unknown,
    Value,
    doubt_of,
    each,
    is_none,
    join,
    options,
    reasons_of,
)


def test(value: Value, predicate: Callable[[Any], object]) -> Value:
    """Whether a constant passes; unknown for anything else."""
    return convert(value, lambda plain: bool(predicate(plain)))


def convert(value: Value, function: Callable[[Any], object]) -> Value:
    def apply(option: Value) -> Value:
        if isinstance(option, Const):
            return Const(function(option.value), option.reasons, option.literal)
        return Unknown(doubt_of(option))

    return each(value, apply)


def truthy(value: Value) -> Value:
    def apply(option: Value) -> Value:
        truth = option.truth()
        if truth is None:
            return Unknown(doubt_of(option))
        return Const(truth, option.reasons, option.literal) if isinstance(option, Const) else TRUE if truth else FALSE

    return each(value, apply)


def negation(value: Value) -> Value:
    return convert(truthy(value), lambda truth: not truth)


def any_of(values: Iterable[Value]) -> Value:
    undecided: list[Value] = []
    refuted: Value = FALSE
    for value in values:
        truth = value.truth()
        if truth:
            return value if isinstance(value, Const) else truthy(value)
        if truth is None:
            undecided.append(value)
        elif refuted is FALSE and isinstance(value, Const) and value.value is False and value.reasons:
            refuted = value
    return join(map(truthy, undecided), doubt_of(*undecided)) if undecided else refuted


def all_of(*values: Value) -> Value:
    """Perhaps true only where there is evidence for each part."""
    for value in values:
        if value.truth() is False:
            return truthy(value)
    undecided = [value for value in values if value.truth() is None]
    evidence = [next((option for option in options(value) if option.truth()), MISSING) for value in values]
    if MISSING in evidence:
        return Unknown(doubt_of(*undecided))
    held = Const(True, reasons_of(*evidence), next((o.literal for o in evidence if isinstance(o, Const)), None))
    return join((held, FALSE), doubt_of(*undecided)) if undecided else held


def pick(condition: Value, then: Value, otherwise: Value) -> Value:
    truth = condition.truth()
    return join((then, otherwise), doubt_of(condition)) if truth is None else then if truth else otherwise


def labelled_if(label: object, flag: Value, otherwise: Value) -> Value:
    """`label`, for the flag's own reasons, where the flag is on."""
    return each(truthy(flag), lambda on: otherwise if on.truth() is False else convert(on, lambda _: label))


def or_if_none(value: Value, default: Value) -> Value:
    return each(value, lambda option: default if is_none(option) else option)


def only_if(condition: Value, then: Value, otherwise: Value) -> Value:
    """Like `pick`, but `then` is an alternative only where there is evidence for the condition."""
    if condition.truth() is None and not any(option.truth() for option in options(condition)):
        return doubted(otherwise, doubt_of(condition))
    return pick(condition, then, otherwise)


def doubted(value: Value, why: str) -> Value:
    return join((value, Unknown(why)), why)


def citing(value: Value, *reasons: Reason, first: bool = False) -> Value:
    """`value` with more reasons, after its own or before them."""

    def cite(option: Value) -> Value:
        if not isinstance(option, Const):
            return option
        merged = (*reasons, *option.reasons) if first else (*option.reasons, *reasons)
        return Const(option.value, tuple(dict.fromkeys(merged))[: MAX_REASONS + 1], option.literal)

    return each(value, cite)


def by_default(value: object, text: str) -> Const:
    return Const(value, (Reason(text),))
