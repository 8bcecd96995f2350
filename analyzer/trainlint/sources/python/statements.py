"""From libcst's statements to the standard library's."""

from __future__ import annotations

import ast
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import libcst as cst

from trainlint.sources.python.expressions import BINARY, DELETE, Expressions, kind
from trainlint.sources.python.parsing import parse_on_host

_NO_TYPE_PARAMETERS: dict[str, Any] = {"type_params": []} if "type_params" in ast.FunctionDef._fields else {}
_PLAIN_STATEMENT = re.compile(r"(?:\([^)]*\)|\\\n|[^\n;])*")


class Statements(Expressions):
    def statements(self, nodes: Sequence[Any]) -> list[ast.stmt]:
        lowered: list[ast.stmt] = []
        for node in nodes:
            if isinstance(node, cst.SimpleStatementLine):
                lowered += self.statements(node.body)
                continue
            if isinstance(node, cst.FunctionDef | cst.ClassDef):
                lowered.append(self._definition(node))
            elif kind(node) == "TypeAlias":
                self.name(node.name, after=1)
                self._skip_type_parameters(node)
                self.after(1, node.value)
            else:
                first = self.cursor.index
                lowered.append(self.cursor.place(_LOWERINGS[kind(node)](self, node), first))
            self.cursor.skip(";")
        return lowered

    def _block(self, node: Any, after: int = 0) -> list[ast.stmt]:
        """The body of a clause, from `after` tokens before its colon."""
        if node is None:
            return []
        self.cursor.index += after + 1
        return self.statements(node.body.body)

    def _skip_type_parameters(self, node: Any) -> None:
        if node.type_parameters:
            self.cursor.step()

    def _definition(self, node: cst.FunctionDef | cst.ClassDef) -> ast.stmt:
        decorators = [self.after(1, decorator.decorator) for decorator in node.decorators]
        first = self.cursor.index
        self.cursor.skip("async")
        fields = {"name": self.name(node.name, after=1), "decorator_list": decorators, **_NO_TYPE_PARAMETERS}
        self._skip_type_parameters(node)
        self.cursor.skip("(")
        lowered: ast.stmt
        if isinstance(node, cst.ClassDef):
            bases, keywords = self.arguments([*node.bases, *node.keywords])
            self.cursor.skip(")")
            lowered = ast.ClassDef(bases=bases, keywords=keywords, body=self._block(node), **fields)
        else:
            parameters = self.parameters(node.params)
            self.cursor.skip(")")
            returns = self.optional(1, node.returns and node.returns.annotation)
            function = ast.AsyncFunctionDef if node.asynchronous else ast.FunctionDef
            lowered = function(args=parameters, returns=returns, body=self._block(node), **fields)
        return self.cursor.place(lowered, first)

    def _if(self, node: Any) -> ast.stmt:
        clauses = []
        while isinstance(node, cst.If):
            clauses.append((self.cursor.index, ast.If(self.after(1, node.test), self._block(node), [])))
            node = node.orelse
        rest = self._block(node, after=1)
        for first, clause in reversed(clauses):
            clause.orelse, rest = rest, [self.cursor.place(clause, first)]
        return rest[0]

    def _while(self, node: cst.While) -> ast.stmt:
        return ast.While(self.after(1, node.test), self._block(node), self._block(node.orelse, after=1))

    def _for(self, node: cst.For) -> ast.stmt:
        self.cursor.index += 2 if node.asynchronous else 1
        loop = ast.AsyncFor if node.asynchronous else ast.For
        return loop(self.target(node.target), self.after(1, node.iter), self._block(node), self._block(node.orelse, 1))

    def _with(self, node: cst.With) -> ast.stmt:
        parenthesized = isinstance(node.lpar, cst.LeftParen)
        self.cursor.index += parenthesized + (2 if node.asynchronous else 1)
        items = []
        for item in self.separated(node.items):
            manager = self.expression(item.item)
            self.cursor.skip("as")
            items.append(ast.withitem(manager, self.target(item.asname.name) if item.asname else None))
        return (ast.AsyncWith if node.asynchronous else ast.With)(items, self._block(node, after=parenthesized))

    def _try(self, node: cst.Try | cst.TryStar) -> ast.stmt:
        body = self._block(node, after=1)
        handlers = []
        for handler in node.handlers:
            first = self.cursor.index
            self.cursor.index += 1 + isinstance(node, cst.TryStar)
            caught = self.optional(0, handler.type)
            name = self.name(handler.name.name, after=1) if handler.name else None
            handlers.append(self.cursor.place(ast.ExceptHandler(caught, name, self._block(handler)), first))
        return ast.Try(body, handlers, self._block(node.orelse, after=1), self._block(node.finalbody, after=1))

    def _match(self, node: cst.Match) -> ast.stmt:
        lowered = ast.Match(self.after(1, node.subject), [])
        self.cursor.index += 1
        for case in node.cases:
            self.cursor.index += 1
            pattern = self._pattern()
            lowered.cases.append(ast.match_case(pattern, self.optional(1, case.guard), self._block(case)))
        return lowered

    def _pattern(self) -> Any:
        """The syntax of patterns is as old as the oldest host."""
        first = self.cursor.index
        while self.cursor.tokens[self.cursor.index] not in ("if", ":"):
            self.cursor.step()
        return self._on_host("match 0:\n case ", first, ": pass")[0].cases[0].pattern

    def _assign(self, node: cst.Assign) -> ast.stmt:
        targets = []
        for target in node.targets:
            targets.append(self.target(target.target))
            self.cursor.index += 1
        return ast.Assign(targets, self.expression(node.value))

    def _annotated(self, node: cst.AnnAssign) -> ast.stmt:
        target: Any = self.target(node.target)
        simple = int(isinstance(target, ast.Name) and not node.target.lpar)
        return ast.AnnAssign(target, self.after(1, node.annotation.annotation), self.optional(1, node.value), simple)

    def _augmented(self, node: cst.AugAssign) -> ast.stmt:
        target: Any = self.target(node.target)
        return ast.AugAssign(target, BINARY[kind(node.operator).removesuffix("Assign")], self.after(1, node.value))

    def _delete(self, node: cst.Del) -> ast.stmt:
        self.cursor.index += 1
        target = self.target(node.target, DELETE)
        return ast.Delete(target.elts if isinstance(target, ast.Tuple) and not node.target.lpar else [target])

    def _keyword(self, lower: Callable[[], ast.stmt]) -> ast.stmt:
        self.cursor.index += 1
        return lower()

    def _plain(self, node: object) -> ast.stmt:
        """A statement of keywords and names alone, such as an import, which the host parses just as well."""
        is_lazy = kind(node).startswith("Lazy")
        self.cursor.index += is_lazy
        first, start = self.cursor.index, self.cursor.matches[self.cursor.index]
        end = _PLAIN_STATEMENT.match(start.string, start.start())
        self.cursor.index = bisect_left(self.cursor.matches, end.end() if end else 0, first, key=re.Match.start)
        lowered: ast.stmt = self._on_host("0; ", first)[1]
        if is_lazy and "is_lazy" in lowered._fields:
            vars(lowered).update(is_lazy=1)
        return lowered

    def _on_host(self, before: str, first: int, after: str = "") -> list[Any]:
        """The text from token `first` to the last one passed, parsed at its own place with other code around it."""
        cursor = self.cursor
        start, end = cursor.matches[first].start(), cursor.matches[cursor.index - 1].end()
        line, column = cursor.position(start)
        code = f"{before}\\\n{' ' * column}{cursor.code[start:end]}{after}"
        return parse_on_host(code, line - before.count("\n") - 1)


_LOWERINGS: dict[str, Callable[[Statements, Any], ast.stmt]] = {
    "If": Statements._if,
    "While": Statements._while,
    "For": Statements._for,
    "With": Statements._with,
    "Try": Statements._try,
    "TryStar": Statements._try,
    "Match": Statements._match,
    "Assign": Statements._assign,
    "AnnAssign": Statements._annotated,
    "AugAssign": Statements._augmented,
    "Del": Statements._delete,
    **dict.fromkeys(("Import", "ImportFrom", "LazyImport", "LazyImportFrom", "Global", "Nonlocal"), Statements._plain),
    "Expr": lambda self, node: ast.Expr(self.expression(node.value)),
    "Assert": lambda self, node: ast.Assert(self.after(1, node.test), self.optional(1, node.msg)),
    "Pass": lambda self, node: self._keyword(ast.Pass),
    "Break": lambda self, node: self._keyword(ast.Break),
    "Continue": lambda self, node: self._keyword(ast.Continue),
    "Return": lambda self, node: self._keyword(lambda: ast.Return(self.optional(0, node.value))),
    "Raise": lambda self, node: self._keyword(
        lambda: ast.Raise(self.optional(0, node.exc), self.optional(1, node.cause and node.cause.item))
    ),
}
