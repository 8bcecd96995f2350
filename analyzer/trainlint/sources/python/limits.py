"""Limits that are checked before libcst sees any code: it overflows the stack, or stalls, far beyond them."""

from __future__ import annotations

from trainlint.model import Cause
from trainlint.sources.python.mask import BROKEN_STRING, STRING
from trainlint.sources.python.tokens import Cursor

MAX_STATEMENT_CHARACTERS = 2_000_000
MAX_STATEMENT_TOKENS = 200_000
MAX_BRACKET_DEPTH = 100
MAX_CHAINED_OPERATORS = 500
MAX_ADJACENT_STRINGS = 2_000
MAX_ELIFS = 500
MAX_INDENTATION_LEVELS = 100

_OPERATORS = frozenset(
    {"+", "-", "*", "/", "//", "%", "**", "@", "&", "|", "^", "~", "<<", ">>", "."}
    | {"and", "or", "not", "if", "for", "await", "yield"}
)


class Refused(Exception):
    """Code that does not parse or is beyond a limit. The column starts at 0."""

    def __init__(self, reason: str, line: int, column: int = 0, cause: Cause = Cause.NOT_FOLLOWED) -> None:
        super().__init__(reason)
        self.cause = cause
        self.reason = reason
        self.line = line
        self.column = column


def check_size(code: str, line: int) -> None:
    if len(code) > MAX_STATEMENT_CHARACTERS:
        raise Refused(_beyond("statement too long", MAX_STATEMENT_CHARACTERS, "characters"), line, cause=Cause.LIMIT)


def check_complexity(cursor: Cursor, masked: str) -> None:
    nesting = _Nesting()
    previous_end = 0
    for count, (token, match) in enumerate(zip(cursor.tokens, cursor.matches, strict=False)):
        if not nesting.outer:
            gap = masked[previous_end : match.start()]
            if gap.count("\n") > gap.count("\\") or not count:
                nesting.start_line(token, len(gap.rpartition("\n")[2].rpartition("\f")[2].expandtabs()))
        previous_end = match.end()
        if token[0] == BROKEN_STRING:
            reason = "unterminated string, or an f-string field that is too long or too deep"
            raise Refused(reason, *cursor.position(match.start()))
        excess = nesting.add(token)
        if count == MAX_STATEMENT_TOKENS:
            excess = _beyond("statement too long", MAX_STATEMENT_TOKENS, "tokens")
        if excess:
            raise Refused(excess, *cursor.position(match.start()), Cause.LIMIT)


def _beyond(what: str, limit: int, unit: str) -> str:
    return f"{what}: the limit is {limit:,} {unit}"


class _Nesting:
    """Bounds the depth of the syntax tree, token by token."""

    def __init__(self) -> None:
        # `chain` counts the operators so far that may be above this token, and a comma takes it back to `floor`.
        # `below` is the height of the brackets closed since that comma, and `deepest` the depth reached before it.
        self.chain = self.floor = self.below = self.deepest = self.strings = 0
        self.outer: list[tuple[int, int, int, int]] = []
        # Each open block's indentation, and the `elif` clauses that lead to it.
        self.blocks = [(-1, 0)]

    def start_line(self, token: str, indentation: int) -> None:
        self.chain = self.floor = self.below = self.strings = 0
        elifs = 0
        while self.blocks[-1][0] >= indentation:
            elifs = self.blocks.pop()[1]
        elifs = max(elifs, self.blocks[-1][1]) if token in ("elif", "else") else self.blocks[-1][1]
        self.blocks.append((indentation, elifs + (token == "elif")))

    def add(self, token: str) -> str:
        """What is wrong, if this token goes beyond a limit."""
        self.strings = self.strings + 1 if token[0] == STRING else 0
        if token in _OPERATORS:
            self.chain += 1
        elif token == "lambda":
            self.chain = self.floor = self.chain + 1
        elif token in ",;":
            self.deepest = max(self.deepest, self.chain + self.below)
            self.chain, self.below = self.floor, 0
        elif token in "([{":
            self.outer.append((self.chain, self.floor, self.below, self.deepest))
            self.chain = self.floor = self.chain + 1
            self.below = self.deepest = 0
        elif token in ")]}" and self.outer:
            inside = max(self.deepest, self.chain + self.below)
            self.chain, self.floor, self.below, self.deepest = self.outer.pop()
            self.chain += 1
            self.below = max(self.below, inside - self.chain)
        return self._excess()

    def _excess(self) -> str:
        if len(self.outer) > MAX_BRACKET_DEPTH:
            return _beyond("brackets nested too deeply", MAX_BRACKET_DEPTH, "levels")
        if self.chain + self.below > MAX_CHAINED_OPERATORS:
            return _beyond("expression too long", MAX_CHAINED_OPERATORS, "chained operators")
        if self.strings > MAX_ADJACENT_STRINGS:
            return _beyond("expression too long", MAX_ADJACENT_STRINGS, "adjacent strings")
        if self.blocks[-1][1] > MAX_ELIFS:
            return _beyond("`if` statement too long", MAX_ELIFS, "`elif` clauses")
        if len(self.blocks) > MAX_INDENTATION_LEVELS:
            return _beyond("blocks nested too deeply", MAX_INDENTATION_LEVELS, "levels")
        return ""
