"""Tokens of masked source. They give nodes their positions, at a fraction of the cost of libcst's metadata."""

from __future__ import annotations

import ast
import re
from bisect import bisect_right
from typing import Any, TypeVar

N = TypeVar("N", bound=ast.AST)

# A name is told by the ASCII that it cannot hold: a range over all of Unicode is a hundred times slower to compile.
_TOKEN = re.compile(
    r"[^\x00-@\[-^`{-\x7f][^\x00-/:-@\[-^`{-\x7f]*"
    r"|[][(){},;]"
    r'|["`]\$*'
    r"|0[xX][0-9a-fA-F_]+|0[oObB][0-9_]+|(?:[0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)(?:[eE][-+]?[0-9][0-9_]*)?[jJ]?"
    r"|\.\.\.|->|(?:\*\*|//|<<|>>|[-+*/%&|^@<>=!:])=?"
    r"|[^\s\\]"
)


class Cursor:
    """Moves over the tokens while a tree is lowered in source order."""

    def __init__(self, code: str, masked: str, first_line: int) -> None:
        self.code = code
        self.matches = list(_TOKEN.finditer(masked))
        self.tokens = [*map(re.Match.group, self.matches), ""]
        self.index = 0
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", code))]
        self._first_line = first_line

    def skip(self, token: str) -> None:
        if self.tokens[self.index] == token:
            self.index += 1

    def step(self) -> None:
        """Move over one token or, from an opening bracket, over all that it holds."""
        depth = 0
        while True:
            depth += (self.tokens[self.index] in ("(", "[", "{")) - (self.tokens[self.index] in (")", "]", "}"))
            self.index += 1
            if not depth:
                return

    def position(self, offset: int) -> tuple[int, int]:
        index = bisect_right(self._line_starts, offset) - 1
        return index + self._first_line, offset - self._line_starts[index]

    def place(self, node: N, first: int, beyond: int = 0) -> N:
        """Give `node` the range from token `first` to the last token passed, and `beyond` more."""
        placed: Any = node
        placed.lineno, placed.col_offset = self.position(self.matches[first].start())
        placed.end_lineno, placed.end_col_offset = self.position(self.matches[self.index - 1 + beyond].end())
        return node


class FixedCursor(Cursor):
    """For the inside of an f-string, where every node shares the string's range."""

    def __init__(self, string: ast.expr) -> None:
        self.index = 0
        self._string = string

    def skip(self, token: str) -> None:
        """The inside of a string has no tokens."""

    def place(self, node: N, first: int, beyond: int = 0) -> N:
        return ast.copy_location(node, self._string)
