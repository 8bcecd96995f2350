"""From libcst's `match` patterns to the standard library's."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

import libcst as cst

from trainlint.sources.python.expressions import CONSTANTS, Expressions


class Patterns(Expressions):
    def pattern(self, node: Any) -> ast.pattern:
        if isinstance(node, cst.MatchValue | cst.MatchSingleton):
            value = self.expression(node.value)
            if isinstance(node, cst.MatchSingleton):
                return ast.copy_location(ast.MatchSingleton(CONSTANTS[node.value.value]), value)
            return ast.copy_location(ast.MatchValue(value), value)
        parentheses = len(getattr(node, "lpar", ())) - isinstance(node, cst.MatchTuple)
        self.cursor.index += parentheses
        first = self.cursor.index
        lowered = self.cursor.place(self._bare_pattern(node), first)
        self.cursor.index += parentheses
        return lowered

    def _bare_pattern(self, node: Any) -> ast.pattern:
        if isinstance(node, cst.MatchOr):
            options = []
            for option in node.patterns:
                self.cursor.skip("|")
                options.append(self.pattern(option.pattern))
            return ast.MatchOr(options)
        if isinstance(node, cst.MatchAs):
            inner = self.pattern(node.pattern) if node.pattern else None
            return ast.MatchAs(inner, self._capture(node.name, after=inner is not None))
        if isinstance(node, cst.MatchStar):
            return ast.MatchStar(self._capture(node.name, after=1))
        if isinstance(node, cst.MatchMapping):
            return self._mapping_pattern(node)
        if isinstance(node, cst.MatchClass):
            return self._class_pattern(node)
        bracketed = isinstance(node, cst.MatchTuple) or node.lbracket is not None
        self.cursor.index += bracketed
        patterns = self._patterns(node.patterns)
        self.cursor.index += bracketed
        return ast.MatchSequence(patterns)

    def _capture(self, name: cst.Name | None, after: int) -> str | None:
        self.cursor.index += after + 1
        return name.value if name and name.value != "_" else None

    def _patterns(self, nodes: Sequence[object]) -> list[ast.pattern]:
        return [self.pattern(node if isinstance(node, cst.MatchStar) else node.value) for node in self.separated(nodes)]

    def _mapping_pattern(self, node: cst.MatchMapping) -> ast.pattern:
        lowered = ast.MatchMapping([], [], None)
        self.cursor.index += 1
        for element in self.separated(node.elements):
            lowered.keys.append(self.expression(element.key))
            self.cursor.index += 1
            lowered.patterns.append(self.pattern(element.pattern))
        if node.rest:
            lowered.rest = self.name(node.rest, after=1)
            self.cursor.skip(",")
        self.cursor.index += 1
        return lowered

    def _class_pattern(self, node: cst.MatchClass) -> ast.pattern:
        name = self.expression(node.cls)
        self.cursor.index += 1
        lowered = ast.MatchClass(name, self._patterns(node.patterns), [], [])
        for keyword in self.separated(node.kwds):
            lowered.kwd_attrs.append(self.name(keyword.key))
            self.cursor.index += 1
            lowered.kwd_patterns.append(self.pattern(keyword.pattern))
        self.cursor.index += 1
        return lowered
