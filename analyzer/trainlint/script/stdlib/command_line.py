"""Matches a command's words to a parser's options, as argparse does. Every parser that is modelled shares it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeGuard

from trainlint.knowledge.annotations import Demand
from trainlint.model import Cause, Doubt, Span
from trainlint.script.containers import List
from trainlint.script.stdlib.files import parse_json_text
from trainlint.script.values import (
    ANY_ITEMS,
    MISSING,
    TRUE,
    UNKNOWN,
    Const,
    Items,
    Unknown,
    Value,
    constant,
    doubt_of,
    may_be_missing,
    reasons_of,
)

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

NO_LAUNCH = Doubt("no launch command gives the script's arguments", Cause.SURROUNDINGS)
_NUMBER = re.compile(r"[-+]?(\d{1,30}\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
PLACEHOLDER = re.compile(r"[${<%@]|^__|^\?\?\?$")
"""In a value that Hydra, sed or a template fills in later."""
BOOLEANS = dict.fromkeys(("yes", "true", "t", "y", "1"), True) | dict.fromkeys(("no", "false", "f", "n", "0"), False)
"""The words that HfArgumentParser takes for a bool, in any case."""


@dataclass(slots=True, eq=False)
class Argument(Const):
    """A word of the launch command."""

    span: Span | None = None
    assigned: Value | None = None
    """What follows the `=` in `--flag=value` or `key=value`."""


@dataclass(frozen=True, slots=True)
class Option:
    flags: tuple[str, ...]
    """Empty for a positional argument."""
    dest: str
    nargs: int | str | None = None
    const: Value | None = None
    """The value of the bare flag."""
    exact: bool = True
    """Whether it is certain how many words it takes."""


@dataclass
class Parsed:
    values: dict[str, Value] = field(default_factory=dict)
    given: list[tuple[Option, Value, Value]] = field(default_factory=list)
    """Each flag that an option took, with its value: MISSING where it needs one and certainly has none."""
    rest: list[Value] = field(default_factory=list)
    strays: list[Value] = field(default_factory=list)
    """The plain words among the rest that certainly belong to no flag."""
    doubt: str = ""
    """Why an option that is not among the values may have been given all the same."""


def words(ev: Evaluator) -> Items:
    """The program's arguments as they stand, without its name."""
    argv = ev.elements(ev.outside_name("sys.argv"))
    return Items(argv.items[1:]) if argv.exact else ANY_ITEMS


def is_flag(word: Value) -> bool:
    text = constant(word)
    if not isinstance(text, str) or len(text) < 2 or not text.startswith("-") or _NUMBER.fullmatch(text):
        return False
    return " " not in text.partition("=")[0]


def split_assignment(word: Value) -> tuple[str, Value | None]:
    if not isinstance(word, Const) or not isinstance(word.value, str):
        return "", None
    name, equals, text = word.value.partition("=")
    assigned = word.assigned if isinstance(word, Argument) else None
    return name, (assigned or Const(text, word.reasons)) if equals else None


def span_of(word: Value) -> Span | None:
    return word.span if isinstance(word, Argument) else word.literal if isinstance(word, Const) else None


def parse(options: Sequence[Option], given: Items, abbreviations: bool = True) -> Parsed:
    parsed = Parsed(doubt=NO_LAUNCH if given.sampled else "")
    by_flag = {flag: option for option in options for flag in option.flags}
    positionals = [option for option in options if not option.flags]
    queue = list(given.items)
    is_closed = True
    while queue:
        word = queue[0]
        if not isinstance(word, Const) and (not positionals or may_be_missing(word)):
            parsed.doubt = doubt_of(queue.pop(0))
        elif constant(word) == "--" and positionals:  # What follows is no flag, whatever it looks like.
            parsed.values.update((option.dest, UNKNOWN) for option in positionals)
            break
        elif not is_flag(word):
            if positionals:
                option = positionals.pop(0)
                parsed.values[option.dest] = _consume(option, word, queue)
            else:
                parsed.strays += [word] if is_closed and str(constant(word)).strip() else []
                parsed.rest.append(queue.pop(0))
                is_closed = False
        else:
            flag, assigned = split_assignment(queue.pop(0))
            found = by_flag.get(flag) or (_abbreviated(by_flag, flag) if abbreviations else None)
            if not found and (found := by_flag.get(flag[:2])):  # `-n4`, or `-vq`
                tail = Const(constant(word)[2:], reasons_of(word))
                assigned = None if found.nargs == 0 else tail
                queue[:0] = [] if assigned else [Argument(f"-{tail.value}", tail.reasons, None, span_of(word))]
            is_closed = found is not None and (found.exact or assigned is not None)
            if found:
                is_bare = found.nargs is None and not assigned and not given.sampled and _no_value_in(queue)
                parsed.values[found.dest] = _consume(found, word, [assigned] if assigned else queue, bool(assigned))
                parsed.given.append((found, word, MISSING if is_bare else parsed.values[found.dest]))
            elif positionals and " " in constant(word):
                parsed.values[positionals[0].dest] = UNKNOWN
            else:
                parsed.rest.append(word)
                while not assigned and queue and not is_flag(queue[0]) and not positionals:
                    parsed.rest.append(queue.pop(0))
    return parsed


def refused(parsed: Parsed) -> Iterator[tuple[str, Span | None, Value]]:
    """What a strict parser stops at, as it is spelt, with the value that goes with it."""
    for word, following in zip(parsed.rest, [*parsed.rest, None][1:], strict=True):
        flag, assigned = split_assignment(word)
        if is_flag(word) and flag not in ("-h", "--help", "--"):
            yield flag, span_of(word), assigned or (following if following and not is_flag(following) else TRUE)
    if not any(map(is_flag, parsed.rest)) and not parsed.doubt:
        yield from ((str(constant(word)), span_of(word), UNKNOWN) for word in parsed.strays[:1])


def _abbreviated(by_flag: dict[str, Option], prefix: str) -> Option | None:
    matches = {option.dest: option for flag, option in by_flag.items() if flag.startswith(prefix)}
    return matches.popitem()[1] if len(matches) == 1 else None


def _no_value_in(queue: list[Value]) -> bool:
    """Whether every Python's argparse takes the next word for a flag, or there is none."""
    return not queue or re.fullmatch(r"--?[A-Za-z]\S*", str(constant(queue[0]))) is not None


def is_final(text: object) -> TypeGuard[str]:
    """A blank comes from a broken line continuation, which has a rule of its own."""
    return isinstance(text, str) and not text.isspace() and not PLACEHOLDER.search(text)


def complaint(demand: Demand | None, word: Value) -> str:
    """What argparse says of a value that does not meet the demand; empty where it does, or may."""
    text = constant(word)
    if word is MISSING:
        return "" if demand in (None, "switch") else "expected one argument"
    if not is_final(text):
        return ""
    if isinstance(demand, list):
        return "" if text in map(str, demand) else f"invalid choice: {text!r}"
    if demand in ("bool", "switch"):
        return "" if text.lower() in BOOLEANS else f"Truthy value expected: got {text}"
    try:
        {"int": int, "float": float}.get(str(demand), str)(text)
    except ValueError:
        return f"invalid {demand} value: {text!r}"
    return ""


def _consume(option: Option, flag: Value, queue: list[Value], attached: bool = False) -> Value:
    limit = option.nargs if isinstance(option.nargs, int) else 1 if option.nargs in (None, "?") else len(queue)
    taken: list[Value] = []
    while queue and len(taken) < limit and (attached or option.nargs == "..." or not is_flag(queue[0])):
        taken.append(queue.pop(0))
    if option.nargs not in (None, "?", 0):
        return List(Items(tuple(taken), any(isinstance(word, Unknown) for word in taken)))
    if taken:
        return taken[0]
    if option.nargs is None or option.const is None:
        return Unknown(f"{constant(flag)} has no value")
    if isinstance(option.const, Const) and isinstance(flag, Const):
        return Const(option.const.value, flag.reasons)
    return option.const


def literal(word: Value) -> Value:
    """A word as parsers that guess its type read it."""
    if not isinstance(word, Const) or not isinstance(word.value, str):
        return word
    text = word.value
    if text.startswith(("{", "[")):
        return parse_json_text(word)
    if _NUMBER.fullmatch(text):
        return Const(int(text) if text.lstrip("+-").isdigit() else float(text), word.reasons, word.literal)
    return Const(_WORDS.get(text.lower(), text), word.reasons, word.literal)
