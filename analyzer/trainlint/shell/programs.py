"""What small, pure programs print. Any use that is not modelled here prints something unknown."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from trainlint.shell.arithmetic import calculate
from trainlint.shell.chars import EMPTY, HOLE, PAST_ITERATIONS, UNKNOWN, Chars
from trainlint.shell.state import State
from trainlint.sources.shell.limits import MAX_ITERATIONS

NEWLINE = Chars.of("\n")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
_Filter: TypeAlias = Callable[[list[str], str], Sequence[object] | None]
"""From arguments and input to lines of output."""


def unescape(value: Chars) -> Chars:
    parts = value.find_all(r"(?s)\\.?|[^\\]+")
    return Chars.join(Chars.of(_ESCAPES.get(part.text[1:])) if part.text[0] == "\\" else part for part in parts)


def count_through(first: int, step: int, last: int) -> list[Chars]:
    numbers = range(first, last + (1 if step > 0 else -1), step)
    return [Chars.of(number) for number in numbers] if len(numbers) <= MAX_ITERATIONS else [PAST_ITERATIONS]


def _echo(arguments: list[Chars], _: State) -> Chars:
    flags = ""
    while arguments and re.fullmatch(r"-[neE]+", arguments[0].text):
        flags, arguments = flags + arguments[0].text, arguments[1:]
    text = Chars.join(arguments, " ")
    return (unescape(text) if "e" in flags else text) + (EMPTY if "n" in flags else NEWLINE)


def _printf(arguments: list[Chars], _: State) -> Chars:
    if not arguments or arguments[0].text.startswith("-") or re.search(r"%(?![sd])", arguments[0].text):
        return UNKNOWN
    template, values, parts = unescape(arguments[0]).find_all(r"%[sd]|[^%]+"), arguments[:0:-1], []
    while True:
        remaining = len(values)
        parts += [(values.pop() if values else EMPTY) if part.text[0] == "%" else part for part in template]
        if len(values) in (0, remaining):
            return Chars.join(parts)


def _operands(arguments: list[Chars]) -> list[Chars]:
    return [argument for argument in arguments if argument.text not in ("--", "-f", "-e", "-m", "-s", "-P", "-L")]


def _dirname(arguments: list[Chars], _: State) -> Chars:
    path = Chars.join(_operands(arguments), HOLE).value
    return UNKNOWN if path is None else Chars.of(os.path.dirname(path.rstrip("/") or path) or ".") + NEWLINE


def _basename(arguments: list[Chars], _: State) -> Chars:
    path, suffix, *_rest = (*_operands(arguments), EMPTY, EMPTY)
    name = os.path.basename(path.text.rstrip("/"))
    if HOLE in name + suffix.text or path.text.startswith("-"):
        return UNKNOWN
    return Chars.of(name.removesuffix(suffix.text) or name) + NEWLINE


def _realpath(arguments: list[Chars], state: State) -> Chars:
    path = Chars.join(_operands(arguments), HOLE)
    return Chars.of(state.path(path) if state.cwd_known or path.text.startswith("/") else None) + NEWLINE


def _expr(arguments: list[Chars], state: State) -> Chars:
    expression = Chars.join(arguments, " ").text
    is_numeric = re.fullmatch(r"[-+*/%() 0-9]+", expression)
    return Chars.of(calculate(expression, state) if is_numeric else None) + NEWLINE


def _bc(arguments: list[Chars], state: State) -> Chars:
    return UNKNOWN if arguments else _expr([state.stdin.strip()], state)


def _seq(arguments: list[Chars], _: State) -> Chars:
    match = re.fullmatch(r"(?:-s ?(\S) )?((?:-?[0-9]{1,9} ){1,3})", Chars.join([*arguments, EMPTY], " ").text)
    if not match:
        return UNKNOWN
    *leading, last = map(int, match[2].split())
    first, step = (*leading, 1, 1)[:2]
    return Chars.join(count_through(first, step, last), match[1] or "\n") + NEWLINE if step else UNKNOWN


def _tr(arguments: list[Chars], state: State) -> Chars:
    texts = [unescape(argument).text for argument in arguments]
    match texts:
        case ["-d", old] if len(old) == 1 and old != HOLE:
            return state.stdin.replace(re.escape(old), EMPTY)
        case ["-cd" | "-dc", kept] if len(kept) == 1 and kept != HOLE and state.stdin.known:
            return Chars.of(kept * state.stdin.text.count(kept))
        case [old, new] if len(old) == len(new) == 1 and old != HOLE:
            return state.stdin.replace(re.escape(old), Chars.of(new))
    return UNKNOWN


def _wc(arguments: list[str], text: str) -> list[int] | None:
    counts = {"-l": text.count("\n"), "-w": len(text.split()), "-c": len(text.encode(errors="replace"))}
    return [counts[arguments[0]]] if len(arguments) == 1 and arguments[0] in counts else None


def _awk(arguments: list[str], text: str) -> list[object] | None:
    match = re.fullmatch(r"(?:-F ?([,:;/_-]) )?\{ *print +(NF|\$[1-9]|\$NF) *;? *\}", " ".join(arguments))
    if not match:
        return None
    rows = [line.split(match[1]) if line else [] for line in text.splitlines()]
    if match[2] == "NF":
        return [len(row) for row in rows]
    return ["".join(row[-1:] if match[2] == "$NF" else row[int(match[2][1]) - 1 :][:1]) for row in rows]


def _cut(arguments: list[str], text: str) -> list[str] | None:
    match = re.fullmatch(r"-d ?(.) -f ?([1-9])", " ".join(arguments))
    if not match:
        return None
    rows = [line.split(match[1]) for line in text.splitlines()]
    return ["".join(row[int(match[2]) - 1 :][:1]) if len(row) > 1 else row[0] for row in rows]


def _head(arguments: list[str], text: str) -> list[str] | None:
    match = re.fullmatch(r"-(?:n ?)?([0-9]{1,9})", " ".join(arguments))
    return text.splitlines()[: int(match[1])] if match else None


def _grep(arguments: list[str], text: str) -> list[str] | None:
    return [","] * text.count(",") if arguments == ["-o", ","] else None


def _on_known_input(function: _Filter) -> Callable[[list[Chars], State], Chars]:
    def run(arguments: list[Chars], state: State) -> Chars:
        if not all(value.known for value in (*arguments, state.stdin)):
            return UNKNOWN
        lines = function([argument.text for argument in arguments], state.stdin.text)
        return UNKNOWN if lines is None else Chars.of("".join(f"{line}\n" for line in lines))

    return run


PROGRAMS: dict[str, Callable[[list[Chars], State], Chars]] = {
    "awk": _on_known_input(_awk),
    "basename": _basename,
    "bc": _bc,
    "cut": _on_known_input(_cut),
    "dirname": _dirname,
    "echo": _echo,
    "expr": _expr,
    "grep": _on_known_input(_grep),
    "head": _on_known_input(_head),
    "printf": _printf,
    "pwd": lambda _, state: state.get("PWD") + NEWLINE,
    "readlink": _realpath,
    "realpath": _realpath,
    "seq": _seq,
    "tr": _tr,
    "wc": _on_known_input(_wc),
}
