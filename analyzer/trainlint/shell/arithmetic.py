"""Bash's integer arithmetic. None is an unknown number."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

from trainlint.shell.chars import Chars
from trainlint.shell.state import State
from trainlint.sources.shell.limits import MAX_NESTING

_TOKEN = re.compile(r"[\w#]+|\+\+|--|\*\*|<<|>>|&&|\|\||[-+*/%<>=!]=|[^\s\"]")
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %", "**")
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
_BITS = 64


def _divide(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError(exponent)
    return pow(base, exponent, 1 << _BITS)


_BINARY: dict[str, Callable[[int, int], int]] = {
    "||": lambda left, right: bool(left or right),
    "&&": lambda left, right: bool(left and right),
    "|": operator.or_,
    "^": operator.xor,
    "&": operator.and_,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
    "<<": lambda left, right: left << right % _BITS,
    ">>": lambda left, right: left >> right % _BITS,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": lambda left, right: left - _divide(left, right) * right,
    "**": _power,
}


def calculate(expression: str, state: State) -> int | None:
    """Evaluate `expression`, storing what it assigns."""
    tokens = _TOKEN.findall(expression)
    if not tokens:
        return 0
    calculator = _Calculator(tokens[::-1], state)
    try:
        value = calculator.sequence()
    except (ValueError, IndexError):
        for name in re.findall(r"([A-Za-z_]\w*)\s*(?:[-+*/%]?=(?!=)|\+\+|--)", expression):
            state.set(name, Chars.of(None))
        return None
    return None if calculator.tokens else value


def _apply(symbol: str, left: int | None, right: int | None) -> int | None:
    if left is None or right is None or (right == 0 and symbol in "/%"):
        return None
    half = 1 << _BITS - 1
    return (_BINARY[symbol](left, right) + half) % (1 << _BITS) - half


def _number(text: str) -> int | None:
    if match := re.fullmatch(r"(-?)(?:0[xX]([0-9a-fA-F]{1,15})|0([0-7]{0,20})|(?:10#0*)?([1-9][0-9]{0,17}))", text):
        return int(match[1] + (match[2] or match[3] or match[4] or "0"), 16 if match[2] else 8 if match[3] else 10)
    return None


class _Calculator:
    def __init__(self, tokens: list[str], state: State) -> None:
        self.tokens = tokens
        """Reversed, so that the next one is last."""
        self._state = state
        self._depth = 0

    def _accept(self, *symbols: str) -> str:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in symbols else ""

    def _expect(self, symbol: str) -> None:
        if not self._accept(symbol):
            raise ValueError(symbol)

    def sequence(self) -> int | None:
        value = self._binary(0)
        while self._accept(","):
            value = self._binary(0)
        return value

    def _binary(self, lowest: int) -> int | None:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise ValueError(self._depth)
        value = self._operand()
        while self.tokens and (level := _PRECEDENCE.get(self.tokens[-1], -1)) >= lowest:
            symbol = self.tokens.pop()
            value = _apply(symbol, value, self._binary(level + (symbol != "**")))
        if lowest == 0 and self._accept("?"):
            then = self._binary(0)
            self._expect(":")
            otherwise = self._binary(0)
            value = None if value is None else then if value else otherwise
        self._depth -= 1
        return value

    def _operand(self) -> int | None:
        token = self.tokens.pop()
        if token == "(":
            value = self.sequence()
            self._expect(")")
            return value
        if token in ("-", "+", "!", "~"):
            value = self._binary(len(_LEVELS))
            return _apply(*{"!": ("==", 0), "~": ("^", -1)}.get(token, (token, 0)), value)
        if token in ("++", "--") and self.tokens[-1].isidentifier():
            name = self.tokens.pop()
            return self._store(name, _apply(token[0], self._load(name), 1))
        return self._variable(token) if token.isidentifier() else _number(token)

    def _variable(self, name: str) -> int | None:
        value = self._load(name)
        if step := self._accept("++", "--"):
            self._store(name, _apply(step[0], value, 1))
        elif symbol := self._accept("=", "+=", "-=", "*=", "/=", "%="):
            right = self._binary(0)
            return self._store(name, right if symbol == "=" else _apply(symbol[0], value, right))
        return value

    def _load(self, name: str) -> int | None:
        return _number(self._state.get(name).text.strip() or "0")

    def _store(self, name: str, value: int | None) -> int | None:
        self._state.set(name, Chars.of(value))
        return value
