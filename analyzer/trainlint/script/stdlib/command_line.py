"""Matches a command's words to a parser's options, as argparse does. Every parser that is modelled shares it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trainlint.model import Cause, Doubt, Span
from trainlint.script.containers import List
from trainlint.script.stdlib.files import parse_json_text
from trainlint.script.values import (
    ANY_ITEMS,
    Const,
    Items,
    Unknown,
    Value,
    constant,
    doubt_of,
    may_be_missing,
)

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

NO_LAUNCH = Doubt("no launch command gives the script's arguments", Cause.SURROUNDINGS)
_NUMBER = re.compile(r"[-+]?(\d{1,30}\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WORDS = {"true": True, "false": False, "none": None, "null": None}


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
            is_closed = found is not None and (found.exact or assigned is not None)
            if found:
                parsed.values[found.dest] = _consume(found, word, [assigned] if assigned else queue, bool(assigned))
            else:
                parsed.rest.append(word)
                while not assigned and queue and not is_flag(queue[0]) and not positionals:
                    parsed.rest.append(queue.pop(0))
    return parsed


def refused(parsed: Parsed) -> Iterator[tuple[str, Span | None]]:
    """What a strict parser stops at, as it is spelt."""
    flags = [(split_assignment(word)[0], span_of(word)) for word in parsed.rest if is_flag(word)]
    yield from (flag for flag in flags if flag[0] not in ("-h", "--help", "--"))
    if not flags and not parsed.doubt:
        yield from ((str(constant(word)), span_of(word)) for word in parsed.strays[:1])


def _abbreviated(by_flag: dict[str, Option], prefix: str) -> Option | None:
    matches = {option.dest: option for flag, option in by_flag.items() if flag.startswith(prefix)}
    return matches.popitem()[1] if len(matches) == 1 and prefix.startswith("--") else None


def _consume(option: Option, flag: Value, queue: list[Value], attached: bool = False) -> Value:
    limit = option.nargs if isinstance(option.nargs, int) else 1 if option.nargs in (None, "?") else len(queue)
    taken: list[Value] = []
    while queue and len(taken) < limit and (attached or option.nargs == "..." or not is_flag(queue[0])):
        taken.append(queue.pop(0))
    if option.nargs not in (None, "?", 0):
        return List(Items(tuple(taken), any(isinstance(word, Unknown) for word in taken)))
    if taken:
        return taken[0]
    if isinstance(option.const, Const) and isinstance(flag, Const):
        return Const(option.const.value, flag.reasons)
    return option.const or Unknown(f"{constant(flag)} has no value")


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
