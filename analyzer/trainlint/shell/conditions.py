"""`test`, `[` and `[[`. None is an unknown outcome."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from trainlint.shell.chars import Chars
from trainlint.shell.expansion import Expander
from trainlint.shell.patterns import glob_of, matches
from trainlint.sources.shell.lexer import Token
from trainlint.sources.shell.limits import check_nesting

_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}


class _Operand(NamedTuple):
    value: Chars
    glob: str


def negate(outcome: bool | None) -> bool | None:
    return None if outcome is None else not outcome


def any_of(outcomes: Sequence[bool | None]) -> bool | None:
    return True if True in outcomes else None if None in outcomes else False


def plain_test(arguments: Sequence[Chars], expander: Expander) -> bool | None:
    return _expression([_Operand(value, glob_of([(value.text, True)])) for value in arguments], expander, 0)


def extended_test(tokens: Sequence[Token], expander: Expander) -> bool | None:
    """The inside of `[[ ]]`, where words are not split and the right side of `==` is a pattern."""
    return _expression([_Operand(expander.string(t.parts), expander.glob(t.parts)) for t in tokens], expander, 0)


def _split(operands: list[_Operand], separators: tuple[str, str]) -> list[list[_Operand]]:
    groups: list[list[_Operand]] = [[]]
    depth = 0
    for operand in operands:
        depth += (operand.value.text == "(") - (operand.value.text == ")")
        if depth == 0 and groups[-1] and operand.value.text in separators:
            groups.append([])
        else:
            groups[-1].append(operand)
    return groups


def _expression(operands: list[_Operand], expander: Expander, depth: int) -> bool | None:
    check_nesting(depth)
    if len(groups := _split(operands, ("||", "-o"))) > 1:
        return any_of([_expression(group, expander, depth + 1) for group in groups])
    if len(groups := _split(operands, ("&&", "-a"))) > 1:
        return negate(any_of([negate(_expression(group, expander, depth + 1)) for group in groups]))
    match [operand.value.text for operand in operands]:
        case []:
            return False
        case [_]:
            return negate(operands[0].value.empty)
        case ["!", *_]:
            return negate(_expression(operands[1:], expander, depth + 1))
        case ["(", *_, ")"]:
            return _expression(operands[1:-1], expander, depth + 1)
        case [flag, _]:
            return _unary(flag, operands[1].value, expander)
        case [_, symbol, _]:
            return _binary(operands[0].value, symbol, operands[2])
    return None


def _unary(flag: str, value: Chars, expander: Expander) -> bool | None:
    shell = expander.shell
    if flag in ("-z", "-n"):
        return value.empty if flag == "-z" else negate(value.empty)
    if flag == "-v" and value.known:
        shell.presumed.append(value.text)
        return not shell.state.get(value.text).absent
    # What is not there now may be there on the machine that runs the job.
    path = shell.state.path(value)
    if path and flag in ("-e", "-f", "-r", "-d"):
        shell.presumed.append("")
        shell.tested.add(path)
        exists = {"-d": shell.workspace.is_dir, "-f": shell.workspace.is_file}.get(flag, shell.workspace.exists)
        return True if shell.in_project(path) and exists(path) else None
    return None


def _binary(left: Chars, symbol: str, right: _Operand) -> bool | None:
    if symbol in ("=", "==", "!="):
        equal = matches(left, right.glob) if right.glob else left.empty
        return negate(equal) if symbol == "!=" else equal
    if symbol in _COMPARISONS and all(re.fullmatch(r"\s*-?[0-9]{1,18}\s*", v.text) for v in (left, right.value)):
        return _COMPARISONS[symbol](int(left.text), int(right.value.text))
    if symbol == "=~" and left.known and re.fullmatch(r"[\w-]+", right.value.text):
        return right.value.text in left.text
    return None
