"""Records the bindings, calls and returns of freshly parsed statements in their scopes."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import Any

from trainlint.sites.scopes import END, Binding, Block, Function, Kind, Position, Scope, end_of, leaves, start_of

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_BINDS_NOTHING = (ast.BinOp, ast.Subscript, ast.Tuple, ast.keyword, ast.Compare, ast.UnaryOp, ast.Slice)
"""The commonest such nodes, which are spared the tests."""
_LEAVES = (ast.Name, ast.Constant, ast.expr_context, ast.operator, ast.cmpop)


def collect(statements: Sequence[ast.stmt], scope: Scope) -> None:
    pending: list[tuple[ast.AST, Scope, Block]] = [(node, scope, Block()) for node in reversed(statements)]
    while pending:
        node, inner, block = pending.pop()
        if type(node) is ast.Attribute:
            pending.append((node.value, inner, block))
        elif not isinstance(node, _LEAVES):
            pending += reversed(_Visit(inner, block).children(node))


class _Visit:
    def __init__(self, scope: Scope, block: Block) -> None:
        self.scope = scope
        self.block = block

    def children(self, node: ast.AST) -> list[tuple[ast.AST, Scope, Block]]:
        if isinstance(node, _DEFINITIONS):
            return self._definition(node)
        if isinstance(node, _COMPREHENSIONS):
            own = Block((start_of(node), end_of(node)), ((end_of(node), END),))
            for loop in node.generators:
                _Visit(self.scope, own)._assign(loop.target, "opaque", None, start_of(node))
            return [(child, self.scope, own) for child in ast.iter_child_nodes(node)]
        if type(node) not in _BINDS_NOTHING:
            self._record(node)
        children = []
        for name, value in ast.iter_fields(node):
            if isinstance(value, ast.AST):
                children.append((value, self.scope, self.block))
            elif isinstance(value, list) and value:
                block = self._arm(node, value) if name in ("body", "orelse") else self.block
                children += [(child, self.scope, block) for child in value if isinstance(child, ast.AST)]
        return children

    def _arm(self, node: ast.AST, body: list[ast.stmt]) -> Block:
        if isinstance(node, ast.With | ast.AsyncWith):
            return self.block
        end = end_of(body[-1])
        unreachable = self.block.unreachable
        if leaves(body):
            unreachable += ((end, END),)
        elif isinstance(node, ast.If) and body is node.body:
            unreachable += ((end, end_of(node)),)
        return Block((start_of(body[0]), end), unreachable)

    def _record(self, node: ast.AST) -> None:
        scope = self.scope
        if isinstance(node, ast.Call):
            scope.file.calls.append((node, scope))
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                self._assign(target, "value", node.value, end_of(node))
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
            self._assign(node.target, "value", node.value, end_of(node))
        elif isinstance(node, ast.For | ast.AsyncFor):
            _Visit(scope, self._arm(node, node.body))._assign(node.target, "opaque", None, end_of(node.iter))
        elif isinstance(node, ast.withitem) and node.optional_vars:
            self._assign(node.optional_vars, "opaque", None, end_of(node.optional_vars))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self._import(node)
        elif isinstance(node, ast.Return) and node.value:
            scope.returns.append(node.value)
        elif isinstance(node, ast.If | ast.IfExp | ast.Try):
            scope.file.branches.append(node)
        elif isinstance(node, ast.Global | ast.Nonlocal) and scope.parent:
            outer = scope.file.root if isinstance(node, ast.Global) else scope.parent
            scope.outer_names.update(dict.fromkeys(node.names, outer))

    def _definition(self, node: Function | ast.ClassDef) -> list[tuple[ast.AST, Scope, Block]]:
        inner = self.scope.file.inner[node] = Scope(self.scope.file, self.scope, node)
        outside: list[ast.AST] = [*getattr(node, "decorator_list", ())]
        if isinstance(node, ast.Lambda):
            inner.returns.append(node.body)
        else:
            self._bind(node.name, "definition", node, start_of(node))
        if not isinstance(node, ast.ClassDef):
            for parameter, default in _parameters(node.args):
                _Visit(inner, Block())._bind(parameter.arg, "parameter", parameter, (0, 0), value=default)
                outside += [default] if default else []
        body = node.body if isinstance(node.body, list) else [node.body]
        return [(child, self.scope, self.block) for child in outside] + [(child, inner, Block()) for child in body]

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            imported = alias.name if alias.asname else alias.name.partition(".")[0]
            name = alias.asname or imported
            if isinstance(node, ast.ImportFrom):
                imported = "." * node.level + ".".join(filter(None, (node.module, alias.name)))
            self._bind(name, "import", alias, end_of(node), imported=imported)

    def _assign(self, target: ast.expr, kind: Kind, value: ast.expr | None, since: Position, index: int = 0) -> None:
        if isinstance(target, ast.Name):
            self._bind(target.id, kind, target, since, value=value, index=index)
        elif isinstance(target, ast.Attribute):
            self._bind(target.attr, kind, target, since, value=value, index=index, owner=target.value)
        elif isinstance(target, ast.Starred):
            self._assign(target.value, "opaque", None, since)
        elif isinstance(target, ast.Tuple | ast.List):
            values = value.elts if kind == "value" and isinstance(value, ast.Tuple | ast.List) else []
            for position, part in enumerate(target.elts):
                if len(values) == len(target.elts):
                    self._assign(part, "value", values[position], since)
                else:
                    self._assign(part, "item" if kind == "value" else kind, value, since, position)

    def _bind(self, name: str, kind: Kind, node: ast.AST, since: Position, **details: Any) -> None:
        binding = Binding(name, kind, node, self.scope, self.block, since, **details)
        self.scope.file.bindings.append(binding)
        if binding.owner is None:
            self.scope.outer_names.get(name, self.scope).bindings.setdefault(name, []).append(binding)
        else:
            self.scope.file.assigned.setdefault(name, []).append(binding)


def _parameters(arguments: ast.arguments) -> Iterable[tuple[ast.arg, ast.expr | None]]:
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults, *arguments.kw_defaults]
    yield from zip([*positional, *arguments.kwonlyargs], defaults, strict=True)
    yield from ((parameter, None) for parameter in (arguments.vararg, arguments.kwarg) if parameter)
