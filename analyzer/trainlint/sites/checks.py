"""Which tensors are known to be half precision at a place, by the assertions and branches on the way to it."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainlint.model import Reason
from trainlint.sites.calls import arguments_for, helpers
from trainlint.sites.dtypes import dtypes
from trainlint.sites.resolve import Resolver
from trainlint.sites.scopes import END, Position, Scope, end_of, leaves, start_of
from trainlint.sources.python import last_name

MAX_DEPTH = 6


@dataclass(frozen=True)
class Check:
    tensor: ast.Name
    """The name, at the place where its dtype is read."""
    reason: Reason


class Checks:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._passed: dict[tuple[ast.AST, bool], list[Check]] = {}

    def before(self, position: Position, scope: Scope, depth: int = 0) -> Iterator[Check]:
        body = scope.node.body if scope.node else scope.file.top_level
        pending: list[ast.AST] = [*body] if isinstance(body, list) else [body]
        while pending:
            node = pending.pop()
            if not isinstance(node, ast.stmt | ast.expr):
                pending += ast.iter_child_nodes(node)
            elif start_of(node) <= position and node not in scope.file.inner:
                if position < end_of(node):
                    yield from self._entered(node, position, scope, depth, pending)
                elif isinstance(node, ast.stmt):
                    yield from self._survived(node, scope, depth, pending)

    def _entered(self, node: ast.AST, at: Position, scope: Scope, depth: int, pending: list[ast.AST]) -> list[Check]:
        if not isinstance(node, ast.If | ast.IfExp):
            pending += ast.iter_child_nodes(node)
            return []
        for outcome, arm in ((True, node.body), (False, node.orelse)):
            nodes: Sequence[ast.AST] = arm if isinstance(arm, list) else [arm]
            if nodes and start_of(nodes[0]) <= at < end_of(nodes[-1]):
                pending += nodes
                return self._implied(node.test, outcome, scope, depth)
        return []

    def _survived(self, node: ast.stmt, scope: Scope, depth: int, pending: list[ast.AST]) -> list[Check]:
        """What follows from a statement having run to its end."""
        if isinstance(node, ast.Assert):
            return self._implied(node.test, True, scope, depth)
        if isinstance(node, ast.If):
            pending += [statement for arm in (node.body, node.orelse) if not leaves(arm) for statement in arm]
            exits = leaves(node.body) != leaves(node.orelse)
            return self._implied(node.test, leaves(node.orelse), scope, depth) if exits else []
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            return self._implied(node.value, True, scope, depth)
        pending += [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt)]
        return []

    def _implied(self, test: ast.expr, outcome: bool, scope: Scope, depth: int) -> list[Check]:
        """The tensors that are half precision where `test` has this outcome."""
        if (test, outcome) not in self._passed:
            self._passed[test, outcome] = []
            self._passed[test, outcome] = [*self._implications(test, outcome, scope, depth)]
        return self._passed[test, outcome]

    def _implications(self, test: ast.expr, outcome: bool, scope: Scope, depth: int) -> Iterator[Check]:
        if isinstance(test, ast.UnaryOp):
            yield from self._implied(test.operand, not outcome, scope, depth)
        elif isinstance(test, ast.BoolOp):
            for operand in test.values:
                yield from self._implied(operand, outcome, scope, depth)
        elif isinstance(test, ast.Compare):
            yield from self._compared(test, outcome, scope)
        elif isinstance(test, ast.GeneratorExp | ast.ListComp):
            yield from self._implied(test.elt, outcome, scope, depth)
        elif isinstance(test, ast.Name):
            for binding in scope.reaching(test.id, start_of(test)):
                if binding.kind == "value" and binding.value and binding.scope is scope:
                    yield from self._implied(binding.value, outcome, scope, depth)
        elif isinstance(test, ast.Call) and test.args and last_name(test.func) in ("all", "any", "_check", "_assert"):
            yield from self._implied(test.args[0], outcome, scope, depth)
        elif isinstance(test, ast.Call) and depth < MAX_DEPTH:
            yield from self._in_helper(test, outcome, scope, depth + 1)

    def _compared(self, test: ast.Compare, outcome: bool, scope: Scope) -> Iterator[Check]:
        found = dtypes(ast.Tuple([test.left, *test.comparators], ast.Load()), scope, self._resolver)
        equal = outcome != isinstance(test.ops[-1], ast.NotEq | ast.NotIn | ast.IsNot)
        # A list that allows float32 beside the half types proves nothing either way.
        if ((found.half or found.chosen) and not found.wide) if equal else (found.wide and not found.half):
            for tensor, owner in found.tensors:
                for name in _tensors_behind(tensor, scope) if owner is scope else ():
                    yield Check(name, scope.reason("the dtype is checked here", test))

    def _in_helper(self, call: ast.Call, outcome: bool, scope: Scope, depth: int) -> Iterator[Check]:
        """What a validator or a predicate of the project establishes about its arguments."""
        if not any(
            isinstance(node, ast.Name | ast.Starred) for node in (*call.args, *(k.value for k in call.keywords))
        ):
            return
        for helper in helpers(call, scope, self._resolver):
            returned = [check for value in helper.returns for check in self._implied(value, outcome, helper, depth)]
            for check in (*self.before(END, helper, depth), *returned):
                for argument in arguments_for(check.tensor.id, helper, call):
                    yield from (Check(name, check.reason) for name in _names(argument))


def _tensors_behind(tensor: ast.Name, scope: Scope) -> list[ast.Name]:
    """The name itself, and for a loop variable all that it runs over."""
    loops = [b.value for b in scope.reaching(tensor.id, start_of(tensor)) if b.kind == "each" and b.value]
    return [tensor, *(name for source in loops for name in _names(source))]


def _names(node: ast.AST) -> list[ast.Name]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Name)]
