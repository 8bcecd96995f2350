"""A file's scopes. A function or statement is parsed only once something in it is asked for."""

from __future__ import annotations

import ast
import re
from bisect import bisect_right
from collections.abc import Sequence

from trainlint.model import Problem
from trainlint.sites.collect import collect
from trainlint.sites.scopes import Binding, Block, Scope, word
from trainlint.sources.python import PythonModule
from trainlint.sources.python.outline import Cut
from trainlint.sources.workspace import Unreadable


class FileScopes:
    def __init__(self, module: PythonModule) -> None:
        self.module = module
        self.root = Scope(self, cuts=module.cuts)
        self.inner: dict[ast.AST, Scope] = {}
        self.calls: list[tuple[ast.Call, Scope]] = []
        self.bindings: list[Binding] = []
        self.assigned: dict[str, list[Binding]] = {}
        """The bindings that set an attribute, by its name."""
        self.branches: list[ast.If | ast.IfExp | ast.Try] = []
        self.top_level: list[ast.stmt] = []
        self.problems: list[Problem] = []
        self._loaded: dict[Cut, Scope | None] = {}
        self._searched: set[object] = set()

    def load_matches(self, pattern: str) -> None:
        """Load each function or statement in whose code the pattern occurs."""
        if pattern not in self._searched:
            self._searched.add(pattern)
            self.load_pieces(self.module.ask(_pieces_with, pattern))

    def load_pieces(self, indexes: Sequence[int]) -> None:
        """Each with the classes around it."""
        for offset in (self.module.pieces[index].start for index in indexes if index >= 0):
            scope: Scope | None = self.root
            while scope and (index := bisect_right(scope.cuts, offset, key=lambda cut: cut.start)):
                scope = self._load(scope, scope.cuts[index - 1])

    def load_name(self, scope: Scope, name: str) -> None:
        if (scope, name) in self._searched:
            return
        self._searched.add((scope, name))
        mention = re.compile(r"import[\s\\]*\*" if name == "*" else word(name) + r"(?![ \t]*[\[(])")
        for cut in scope.cuts:
            if cut.name == name or (cut.kind == "other" and self._may_bind(cut, mention, name)):
                self._load(scope, cut)
        if scope is self.root:
            self.load_matches(rf"global [\w, ]*\b{re.escape(name)}\b")

    def attributes(self, name: str) -> list[Binding]:
        """The assignments to an attribute of this name, on any object."""
        self.load_matches(rf"\.{re.escape(name)}[ \t]*(?:=(?!=)|:[^\n]*=)")
        return [*self.assigned.get(name, ())]

    def _may_bind(self, cut: Cut, mention: re.Pattern[str], name: str) -> bool:
        code = self.module.masked_statement(cut)
        return name in code and (mention.search(code) is not None or f"def {name}" in code or f"class {name}" in code)

    def _load(self, scope: Scope, cut: Cut) -> Scope | None:
        """Returns the scope of a class."""
        if cut not in self._loaded:
            self._loaded[cut] = None
            try:
                statements: Sequence[ast.stmt] = (
                    [self.module.parse_header(cut)] if cut.kind == "class" else self.module.parse(cut)
                )
            except Unreadable as error:
                self.problems.append(error.problem)
                since = (self.module.text.position(cut.start)[0], 0)
                scope.bindings.setdefault(cut.name, []).append(
                    Binding(cut.name, "opaque", ast.Pass(), scope, Block(), since)
                )
                return None
            collect(statements, scope)
            self.top_level += statements if scope is self.root else ()
            if cut.kind == "class":
                self.inner[statements[0]].cuts = self.module.members(cut)
                self._loaded[cut] = self.inner[statements[0]]
        return self._loaded[cut]


def _pieces_with(module: PythonModule, pattern: str) -> list[int]:
    return module.pieces_at(match.start() for match in re.finditer(pattern, module.masked))
