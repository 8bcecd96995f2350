"""A Python file or notebook whose functions and classes are parsed only when they are asked for.

In the editor a module tells its `on_read` of each question that is put to it, and a result outlives an edit that
changes none of the answers. Whoever takes `data`, `text` or `masked` has read it all. A cache that is keyed by
a module would hide its reads from the second reader, so use `ask`, which remembers too.
"""

from __future__ import annotations

import ast
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate, groupby
from typing import Any, TypeAlias, TypeVar

from trainlint.model import Problem, Span
from trainlint.sources.notebook import MAX_NOTEBOOK_BYTES, parse_notebook
from trainlint.sources.python.limits import Refused
from trainlint.sources.python.magics import plain_python
from trainlint.sources.python.mask import mask, without_comments
from trainlint.sources.python.outline import Cut, members_of, split_block
from trainlint.sources.python.parsing import MAX_REMEMBERED_CHARACTERS, host_accepts, host_accepts_file, parse_piece
from trainlint.sources.text import Text, decode
from trainlint.sources.workspace import Unreadable, Workspace

T = TypeVar("T")
Parsed: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

BATCH_CHARACTERS = 20_000
MAX_REMEMBERED_FUNCTIONS = 256

WHOLE = f"{__name__}._whole "
"""The question that is put by reading all of a file."""

_QUESTIONS: dict[str, Callable[[PythonModule, str], object]] = {}


class Definition(ast.stmt):
    """A `def` or `class` at module level or directly in a class, not yet parsed."""

    _fields = ()

    def __init__(self, module: PythonModule, cut: Cut) -> None:
        self.name = cut.name
        self.is_class = cut.kind == "class"
        self.decorators = cut.decorators
        self.cut = cut
        self.lineno, self.col_offset = module._text.position(cut.header)[0], len(cut.indent)
        self.end_lineno, column = module._text.position(module._end_of(cut))
        self.end_col_offset = column - 1
        self._module = module
        self._parsed: Parsed | None = None

    def parse(self) -> Parsed:
        """Raises Unreadable. A class's methods are again Definitions."""
        if self._module.on_read and not self.is_class:
            self._module.on_read(self._question)
        if self._parsed is None:
            node = self._module.parse_header(self.cut) if self.is_class else self._module.parse_definition(self.cut)
            if isinstance(node, ast.ClassDef) and (members := self._module.members(self.cut)):
                node.body = self._module.block(members)
                node.end_lineno, node.end_col_offset = self.end_lineno, self.end_col_offset
            self._parsed = node
        return self._parsed

    @cached_property
    def _question(self) -> str:
        return _named(_code, self._module._piece_at(self.lineno))


class PythonModule:
    """`text` is the code with LF line ends. For a notebook it is the code cells in a row, as plain Python."""

    def __init__(self, text: Text, cells: Sequence[tuple[int, int]] = (), data: bytes = b"") -> None:
        self.path = text.path
        self.on_read: Callable[[str], object] | None = None
        self._text, self._data = text, data
        self._answers: dict[str, Any] = {}
        self._cell_starts = [start for _, start in cells] or [0]
        self._cell_numbers = [number for number, _ in cells]
        self._regions = list(zip(self._cell_starts, [*self._cell_starts[1:], len(text.content)], strict=True))
        self._members: dict[Cut, list[Cut]] = {}
        self._statements: list[ast.stmt] | None = None
        self._left_out: Problem | None = None
        self._spans: dict[ast.AST, Span] = {}
        self._codes: dict[ast.AST, tuple[str, str]] = {}

    @property
    def text(self) -> Text:
        self._reads(_whole)
        return self._text

    @property
    def data(self) -> bytes:
        """A Python file as it is saved."""
        self._reads(_whole)
        return self._data

    @property
    def masked(self) -> str:
        """The code without its strings and comments, at the same offsets."""
        self._reads(_whole)
        return self._masked

    def ask(self, question: Callable[[PythonModule, str], T], argument: str = "") -> T:
        """`question(self, argument)`, for a function at the top level of its module that reads nothing else."""
        self._reads(question, argument)
        found: T = self.answer(_named(question, argument))
        return found

    def answer(self, question: str) -> Any:
        """To a question that `on_read` was told of, perhaps by an earlier version of the file."""
        if question not in self._answers:
            name, _, argument = question.partition(" ")
            on_read, self.on_read = self.on_read, None
            try:
                self._answers[question] = _QUESTIONS[name](self, argument)
            finally:
                self.on_read = on_read
        return self._answers[question]

    def has(self, pattern: str) -> bool:
        """Whether it matches in the code, without its strings and comments."""
        return self.ask(_has, pattern)

    def has_in(self, node: ast.AST, pattern: str) -> bool:
        """The same within a class or function."""
        placed: Any = node
        if self.on_read:
            self._reads(_matches, f"{self._piece_at(placed.lineno)} {pattern}")
        return re.search(pattern, self._masked[self._extent(placed)]) is not None

    def lines_with(self, pattern: str) -> Sequence[int]:
        """The line of each match in the code, to compare with those of nodes."""
        self._reads(_layout)
        return self.ask(_lines_with, pattern)

    def spells(self, pattern: str) -> bool:
        """Whether it matches anywhere, in strings and comments too."""
        return self.ask(_spells, pattern)

    def _reads(self, question: Callable[[PythonModule, str], object], argument: str = "") -> None:
        if self.on_read:
            self.on_read(_named(question, argument))

    @cached_property
    def _masked(self) -> str:
        return "".join(mask(self._text.content[start:end]) for start, end in self._regions)

    @cached_property
    def cuts(self) -> list[Cut]:
        """The outline of the top level."""
        return [cut for start, end in self._regions for cut in split_block(self._masked, start, end)]

    @cached_property
    def pieces(self) -> list[Cut]:
        """The outline in order, classes' members included. A question names one by its index, not by its line."""
        pieces, pending = [], self.cuts[::-1]
        while pending:
            pieces.append(cut := pending.pop())
            pending += reversed(self.members(cut)) if cut.kind == "class" else ()
        return pieces

    def pieces_at(self, offsets: Iterable[int]) -> list[int]:
        """The index of each piece that holds one of them, or -1 above the first."""
        return [*dict.fromkeys(bisect_right(self._piece_starts, offset) - 1 for offset in offsets)]

    def masked_statement(self, cut: Cut) -> str:
        """Of a piece that is no definition, and so is part of the outline."""
        return self._masked[cut.start : cut.end]

    @cached_property
    def _piece_starts(self) -> list[int]:
        return [cut.start for cut in self.pieces]

    def _piece_at(self, line: int) -> str:
        return str(*self.pieces_at([self._text.offset(line, 1)]))

    def _end_of(self, cut: Cut) -> int:
        return cut.start + len(self._masked[cut.start : cut.end].rstrip())

    def members(self, cut: Cut) -> list[Cut]:
        """The outline of a definition's body; empty where that is on the header's line."""
        if cut not in self._members:
            self._members[cut] = members_of(self._masked, cut)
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
        if not self.on_read or cut.kind != "def" or tail:
            return self._in_one_piece(cut, tail)
        line = self._text.position(cut.start)[0]
        self._reads(_code, self._piece_at(line))
        if cut.end - cut.start <= MAX_REMEMBERED_CHARACTERS:
            slot = _function_at(self.path, line, self._text.content[cut.start : cut.end])
            with suppress(Unreadable):
                slot[:] = slot or [self._by_statement(cut)]
                return slot
        return self._in_one_piece(cut)

    def _by_statement(self, cut: Cut) -> ast.stmt:
        """The same tree, for a function that is being edited: a key then costs only the statement that it falls in."""
        members = self.members(cut)
        if len(members) < 2:
            return self._in_one_piece(cut)[0]
        function = self.parse_header(cut)
        function.body = [node for member in members for node in self._in_one_piece(member)]
        function.end_lineno, function.end_col_offset = function.body[-1].end_lineno, function.body[-1].end_col_offset
        return function

    def _in_one_piece(self, cut: Cut, tail: str = "") -> Sequence[ast.stmt]:
        code, masked = self._text.content[cut.start : cut.end] + tail, self._masked[cut.start : cut.end] + tail
        try:
            return parse_piece(self.path, code, masked, self._text.position(cut.start)[0], bool(cut.indent))
        except Refused as error:
            line = max(min(error.line, self._text.position(cut.end - 1)[0]), 1)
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
        placed: Any = node
        if (span := self._spans.get(node)) is None:
            span = self._span(placed.lineno, placed.col_offset, placed.end_lineno, placed.end_col_offset)
            self._spans[node] = span
        return span

    def source(self, node: ast.AST) -> str:
        """Of a node that has been parsed, or of a Definition."""
        placed: Any = node
        if self.on_read and (placed.lineno < placed.end_lineno or isinstance(node, Definition)):
            self._reads(_written, self._piece_at(placed.lineno))
        return self._text.content[self._extent(placed)]

    def code_of(self, function: ast.AST) -> tuple[str, str]:
        """A parsed function's lines from its first decorator on, less comments: masked, and as written."""
        if function not in self._codes:
            first: Any = next(iter(getattr(function, "decorator_list", ())), function)
            extent = slice(self._text.offset(first.lineno, 1), self._extent(function).stop)
            self._codes[function] = without_comments(self._masked[extent], self._text.content[extent])
        return self._codes[function]

    def _extent(self, node: Any) -> slice:
        offset = self._text.offset
        return slice(offset(node.lineno, node.col_offset + 1), offset(node.end_lineno, node.end_col_offset + 1))

    def syntax_problem(self) -> Problem | None:
        """The first place in the whole file that does not parse."""
        return self._syntax_problem

    @property
    def valid_on_host(self) -> bool:
        """Whether this interpreter parses the whole file: a second opinion on a piece that was refused."""
        return self.ask(_is_valid_on_host)

    @cached_property
    def _syntax_problem(self) -> Problem | None:
        if not self._cell_numbers and self.cuts and self.cuts[0].indent:
            line = self._text.position(self.cuts[0].start)[0]
            return Problem(self._span(line, 0, line, len(self.cuts[0].indent)), "unexpected indent")
        try:
            for cut in self.pieces:
                members = self.members(cut) if cut.kind == "class" else []
                code = self._text.content[cut.start : members[0].start if members else cut.end]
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
        index = bisect_right(self._cell_starts, self._text.offset(line, 1)) - 1
        above = self._text.position(self._cell_starts[index])[0] - 1
        return Span(self.path, line - above, column + 1, end_line - above, end_column + 1, self._cell_numbers[index])


def read_module(workspace: Workspace, path: str) -> PythonModule:
    """Raises Unreadable."""
    if path.endswith(".ipynb"):
        return workspace.parsed(path, _from_notebook, MAX_NOTEBOOK_BYTES)
    if not (workspace.is_edited_live and path in workspace.overlay):
        return workspace.parsed(path, _from_source)
    module = workspace.with_overlay({}).parsed(path, _from_source)  # A view records nothing.
    module.on_read = partial(workspace.note_question, path)
    module.ask(_outline)
    return module


def answer(workspace: Workspace, path: str, question: str) -> object:
    """Raises Unreadable."""
    return workspace.parsed(path, _from_source).answer(question)


def place_of(line: int) -> str:
    """The question of what stands on a line. No other tells where a piece is."""
    return _named(_place, str(line))


def _named(question: Callable[[PythonModule, str], object], argument: str) -> str:
    _QUESTIONS[name := f"{question.__module__}.{question.__name__}"] = question
    return f"{name} {argument}"


def _whole(module: PythonModule, _: str) -> bytes:
    return module.data


def _outline(module: PythonModule, _: str) -> object:
    """All that a module shows before a function of it is parsed."""
    shown: list[object] = [module.syntax_problem()]
    for cut in module.pieces:
        if cut.kind == "def":
            shown.append((cut.indent, cut.name, cut.decorators))
        else:
            members = module.members(cut) if cut.kind == "class" else []
            shown.append(_uncommented(module, cut._replace(end=members[0].start) if members else cut))
    return shown


def _layout(module: PythonModule, _: str) -> list[int]:
    return [module._text.position(cut.start)[0] for cut in module.pieces]


def _place(module: PythonModule, line: str) -> object:
    """Which piece holds a line, and where that begins and ends. A class ends where its last piece does."""
    if (index := int(module._piece_at(int(line)))) < 0:
        return None
    cut = module.pieces[index]
    end = None if cut.kind == "class" and module.members(cut) else module._text.position(module._end_of(cut))
    return index, module._text.position(cut.start), module._text.position(cut.header), end


def _code(module: PythonModule, index: str) -> str:
    return "".join(_uncommented(module, cut) for cut in module.pieces[int(index) :][:1])


def _uncommented(module: PythonModule, cut: Cut) -> str:
    extent = slice(cut.start, module._end_of(cut))
    return without_comments(module._masked[extent], module._text.content[extent])[1]


def _written(module: PythonModule, index: str) -> list[str]:
    return [module._text.content[cut.start : module._end_of(cut)] for cut in module.pieces[int(index) :][:1]]


def _matches(module: PythonModule, argument: str) -> list[int]:
    index, _, pattern = argument.partition(" ")
    return [len(re.findall(pattern, module._masked[cut.start : cut.end])) for cut in module.pieces[int(index) :][:1]]


def _has(module: PythonModule, pattern: str) -> bool:
    return re.search(pattern, module.masked) is not None


def _lines_with(module: PythonModule, pattern: str) -> list[int]:
    return [module.text.position(match.start())[0] for match in re.finditer(pattern, module.masked)]


def _spells(module: PythonModule, pattern: str) -> bool:
    return re.search(pattern, module.text.content) is not None


def _is_valid_on_host(module: PythonModule, _: str) -> bool:
    return host_accepts_file(module.text.content)


@lru_cache(maxsize=MAX_REMEMBERED_FUNCTIONS)
def _function_at(path: str, line: int, code: str) -> list[ast.stmt]:
    """A slot for its tree. What is remembered about a function then outlasts the edits of others."""
    return []


def _from_source(path: str, content: bytes) -> PythonModule:
    text = decode(path, content)
    return PythonModule(replace(text, content=_with_lf(text.readable)), data=content)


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
