"""Limits that are checked before libcst sees any code: it overflows the stack, or stalls, far beyond them."""

from __future__ import annotations

import re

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
_BLOCK_LINE = re.compile(r"^([ \t]*)(?:(elif)\b|(?=\S))", re.MULTILINE)


class Refused(Exception):
    """Code that does not parse or is beyond a limit. The column starts at 0."""

    def __init__(self, reason: str, line: int, column: int = 0) -> None:
        super().__init__(reason)
        self.reason = reason
        self.line = line
        self.column = column


def check_size(code: str, line: int) -> None:
    if len(code) > MAX_STATEMENT_CHARACTERS:
        raise Refused(_beyond("statement too long", MAX_STATEMENT_CHARACTERS, "characters"), line)


def check_complexity(cursor: Cursor, masked: str) -> None:
    excess = _excess_in_expressions(cursor, masked) or _excess_in_blocks(masked)
    if excess:
        reason, offset = excess
        raise Refused(reason, *cursor.position(offset))


def _beyond(what: str, limit: int, unit: str) -> str:
    return f"{what}: the limit is {limit:,} {unit}"


def _excess_in_expressions(cursor: Cursor, masked: str) -> tuple[str, int] | None:
    if len(cursor.matches) > MAX_STATEMENT_TOKENS:
        return _beyond("statement too long", MAX_STATEMENT_TOKENS, "tokens"), cursor.matches[0].start()
    # `chain` bounds the depth of the tree at this token, and a comma takes it back to `floor`.
    outer: list[tuple[int, int]] = []
    chain = floor = strings = previous_end = 0
    for token, match in zip(cursor.tokens, cursor.matches, strict=False):
        if not outer:
            gap = masked[previous_end : match.start()]
            if token == ";" or gap.count("\n") > gap.count("\\"):
                chain = floor = strings = 0
        previous_end = match.end()
        strings = strings + 1 if token[0] == STRING else 0
        if token in _OPERATORS:
            chain += 1
        elif token == "lambda":
            chain = floor = chain + 1
        elif token == ",":
            chain = floor
        elif token in "([{":
            outer.append((chain, floor))
            chain = floor = chain + 1
        elif token in ")]}" and outer:
            chain, floor = outer.pop()
            chain += 1
        elif token[0] == BROKEN_STRING:
            return "unterminated string, or an f-string field that is too long or too deep", match.start()
        if len(outer) > MAX_BRACKET_DEPTH:
            return _beyond("brackets nested too deeply", MAX_BRACKET_DEPTH, "levels"), match.start()
        if chain > MAX_CHAINED_OPERATORS:
            return _beyond("expression too long", MAX_CHAINED_OPERATORS, "chained operators"), match.start()
        if strings > MAX_ADJACENT_STRINGS:
            return _beyond("expression too long", MAX_ADJACENT_STRINGS, "adjacent strings"), match.start()
    return None


def _excess_in_blocks(masked: str) -> tuple[str, int] | None:
    if masked.count("\n") < MAX_INDENTATION_LEVELS:
        return None
    blocks: list[tuple[int, int]] = []
    for line in _BLOCK_LINE.finditer(masked):
        width, elifs = len(line[1]), None
        while blocks and blocks[-1][0] >= width:
            elifs = blocks.pop()[1]
        if elifs is None or masked.startswith("if", line.end()):
            elifs = blocks[-1][1] if blocks else 0
        blocks.append((width, elifs + bool(line[2])))
        if blocks[-1][1] > MAX_ELIFS:
            return _beyond("`if` statement too long", MAX_ELIFS, "`elif` clauses"), line.end(1)
        if len(blocks) > MAX_INDENTATION_LEVELS:
            return _beyond("blocks nested too deeply", MAX_INDENTATION_LEVELS, "levels"), line.end(1)
    return None
