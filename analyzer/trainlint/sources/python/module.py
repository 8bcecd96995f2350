"""A Python file or notebook whose functions and classes are parsed only when they are asked for."""

from __future__ import annotations

import ast
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, TypeAlias

from trainlint.model import Problem, Span
from trainlint.sources.notebook import MAX_NOTEBOOK_BYTES, parse_notebook
from trainlint.sources.python.limits import Refused
from trainlint.sources.python.magics import plain_python
from trainlint.sources.python.mask import mask
from trainlint.sources.python.outline import Cut, body_start, split_block
from trainlint.sources.python.parsing import host_accepts, host_accepts_file, parse_piece
from trainlint.sources.text import Text, decode
from trainlint.sources.workspace import Unreadable, Workspace

Parsed: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

BATCH_CHARACTERS = 20_000


class Definition(ast.stmt):
    """A `def` or `class` at module level or directly in a class, not yet parsed."""

    _fields = ()

    def __init__(self, module: PythonModule, cut: Cut) -> None:
        self.name = cut.name
        self.is_class = cut.kind == "class"
        self.decorators = cut.decorators
        self.cut = cut
        self.lineno, self.col_offset = module.text.position(cut.header)[0], len(cut.indent)
        self.end_lineno, column = module.text.position(cut.start + len(module.masked[cut.start : cut.end].rstrip()))
        self.end_col_offset = column - 1
        self._module = module
        self._parsed: Parsed | None = None

    def parse(self) -> Parsed:
        """Raises Unreadable. A class's methods are again Definitions."""
        if self._parsed is None:
            node = self._module.parse_header(self.cut) if self.is_class else self._module.parse_definition(self.cut)
            if isinstance(node, ast.ClassDef) and (members := self._module.members(self.cut)):
                node.body = self._module.block(members)
                node.end_lineno, node.end_col_offset = self.end_lineno, self.end_col_offset
            self._parsed = node
        return self._parsed


class PythonModule:
    """`text` is the code with LF line ends. For a notebook it is the code cells in a row, as plain Python."""

    def __init__(self, text: Text, cells: Sequence[tuple[int, int]] = ()) -> None:
        self.path = text.path
        self.text = text
        self._cell_starts = [start for _, start in cells] or [0]
        self._cell_numbers = [number for number, _ in cells]
        self._regions = list(zip(self._cell_starts, [*self._cell_starts[1:], len(text.content)], strict=True))
        self._members: dict[Cut, list[Cut]] = {}
        self._statements: list[ast.stmt] | None = None
        self._left_out: Problem | None = None
        self._spans: dict[ast.AST, Span] = {}

    @cached_property
    def masked(self) -> str:
        """The code without its strings and comments, at the same offsets."""
        return "".join(mask(self.text.content[start:end]) for start, end in self._regions)

    @cached_property
    def cuts(self) -> list[Cut]:
        """The outline of the top level."""
        return [cut for start, end in self._regions for cut in split_block(self.masked, start, end)]

    def members(self, cut: Cut) -> list[Cut]:
        """The outline of a definition's body; empty where that is on the header's line."""
        if cut not in self._members:
            start = body_start(self.masked, cut)
            self._members[cut] = split_block(self.masked, start, cut.end) if start else []
        return self._members[cut]

    def statements(self) -> Sequence[ast.stmt]:
        """The top level. Raises Unreadable, except that a notebook leaves out the cells that do not parse."""
        if self._statements is None:
            statements: list[ast.stmt] = []
            for _, cuts in groupby(self.cuts, lambda cut: bisect_right(self._cell_starts, cut.start)):
                try:
                    statements += self.block([*cuts])
                except Unreadable as error:
                    if not self._cell_numbers:
                        raise
                    self._left_out = self._left_out or error.problem
            self._statements = statements
        return self._statements

    def block(self, cuts: Sequence[Cut]) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        for _, group in groupby(cuts, _batch):
            first, *rest = group
            if first.kind == "other":
                statements += self.parse(first._replace(end=rest[-1].end) if rest else first)
            else:
                statements.append(Definition(self, first))
        return statements

    def parse(self, cut: Cut, tail: str = "") -> Sequence[ast.stmt]:
        """All of a cut, with `tail` added to it. Raises Unreadable."""
        code, masked = self.text.content[cut.start : cut.end] + tail, self.masked[cut.start : cut.end] + tail
        try:
            return parse_piece(self.path, code, masked, self.text.position(cut.start)[0], bool(cut.indent))
        except Refused as error:
            line = max(min(error.line, self.text.position(cut.end - 1)[0]), 1)
            span = self._span(line, error.column, line, error.column + 1)
            raise Unreadable(Problem(span, error.reason, error.cause)) from None

    def parse_definition(self, cut: Cut, tail: str = "") -> Parsed:
        node = self.parse(cut, tail)[0]
        assert isinstance(node, Parsed)
        return node

    def parse_header(self, cut: Cut) -> Parsed:
        """A definition with `pass` for its indented body."""
        members = self.members(cut)
        if not members:
            return self.parse_definition(cut)
        header = self.parse_definition(cut._replace(end=members[0].start), f"{members[0].indent}pass\n")
        # A copy, since the caller may fill in the body and the parse is remembered.
        return ast.copy_location(type(header)(**dict(ast.iter_fields(header))), header)

    def span(self, node: ast.AST) -> Span:
        if (span := self._spans.get(node)) is None:
            placed: Any = node
            span = self._span(placed.lineno, placed.col_offset, placed.end_lineno, placed.end_col_offset)
            self._spans[node] = span
        return span

    def source(self, node: ast.AST) -> str:
        placed: Any = node
        start = self.text.offset(placed.lineno, placed.col_offset + 1)
        return self.text.content[start : self.text.offset(placed.end_lineno, placed.end_col_offset + 1)]

    def syntax_problem(self) -> Problem | None:
        """The first place in the whole file that does not parse."""
        return self._syntax_problem

    @cached_property
    def valid_on_host(self) -> bool:
        """Whether this interpreter parses the whole file: a second opinion on a piece that was refused."""
        return host_accepts_file(self.text.content)

    @cached_property
    def _syntax_problem(self) -> Problem | None:
        if not self._cell_numbers and self.cuts and self.cuts[0].indent:
            line = self.text.position(self.cuts[0].start)[0]
            return Problem(self._span(line, 0, line, len(self.cuts[0].indent)), "unexpected indent")
        pending = self.cuts[::-1]
        try:
            while pending:
                cut = pending.pop()
                members = self.members(cut) if cut.kind == "class" else []
                pending += reversed(members)
                code = self.text.content[cut.start : members[0].start if members else cut.end]
                # What the host refuses may only be newer than it, so libcst has the last word.
                if members and not host_accepts(f"{code}{members[0].indent}pass", bool(cut.indent)):
                    self.parse_header(cut)
                elif not members and not host_accepts(code, bool(cut.indent)):
                    self.parse(cut)
        except Unreadable as error:
            return error.problem
        if self._cell_numbers:
            self.statements()  # A cell that the host accepts may still be past a limit.
        return self._left_out

    def _span(self, line: int, column: int, end_line: int, end_column: int) -> Span:
        if not self._cell_numbers:
            return Span(self.path, line, column + 1, end_line, end_column + 1)
        index = bisect_right(self._cell_starts, self.text.offset(line, 1)) - 1
        above = self.text.position(self._cell_starts[index])[0] - 1
        return Span(self.path, line - above, column + 1, end_line - above, end_column + 1, self._cell_numbers[index])


def read_module(workspace: Workspace, path: str) -> PythonModule:
    """Raises Unreadable."""
    if path.endswith(".ipynb"):
        return workspace.parsed(path, _from_notebook, MAX_NOTEBOOK_BYTES)
    return workspace.parsed(path, _from_source)


def _from_source(path: str, content: bytes) -> PythonModule:
    text = decode(path, content)
    return PythonModule(replace(text, content=_with_lf(text.readable)))


def _from_notebook(path: str, content: bytes) -> PythonModule:
    notebook = parse_notebook(path, content)
    cells = [cell for cell in notebook.cells if cell.kind == "code" and notebook.language == "python"]
    sources = [plain_python(_with_lf(cell.text.content)) + "\n" for cell in cells]
    starts = accumulate(map(len, sources), initial=0)
    numbered = [(cell.number, start) for cell, start in zip(cells, starts, strict=False)]
    return PythonModule(Text(path, "".join(sources)), numbered)


def _with_lf(content: str) -> str:
    return content.replace("\r\n", "\n").replace("\r", "\n")


def _batch(cut: Cut) -> object:
    """Neighbouring statements share one call of libcst; a definition stands alone."""
    return cut.start // BATCH_CHARACTERS if cut.kind == "other" else cut
