"""From libcst's expressions to the standard library's. Each method moves the cursor over its node's tokens."""

from __future__ import annotations

import ast
import codecs
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import libcst as cst

from trainlint.sources.python.tokens import Cursor, FixedCursor

LOAD, STORE, DELETE = ast.Load(), ast.Store(), ast.Del()
_CONSTANTS = {"True": True, "False": False, "None": None}
BINARY: dict[str, ast.operator] = {
    "Add": ast.Add(), "Subtract": ast.Sub(), "Multiply": ast.Mult(), "Divide": ast.Div(), "Modulo": ast.Mod(),
    "FloorDivide": ast.FloorDiv(), "Power": ast.Pow(), "LeftShift": ast.LShift(), "RightShift": ast.RShift(),
    "BitOr": ast.BitOr(), "BitAnd": ast.BitAnd(), "BitXor": ast.BitXor(), "MatrixMultiply": ast.MatMult(),
}  # fmt: skip
_UNARY: dict[str, ast.unaryop] = {"Plus": ast.UAdd(), "Minus": ast.USub(), "BitInvert": ast.Invert(), "Not": ast.Not()}
_COMPARISONS: dict[str, ast.cmpop] = {
    "Equal": ast.Eq(), "NotEqual": ast.NotEq(), "LessThan": ast.Lt(), "LessThanEqual": ast.LtE(), "In": ast.In(),
    "GreaterThan": ast.Gt(), "GreaterThanEqual": ast.GtE(), "NotIn": ast.NotIn(), "Is": ast.Is(), "IsNot": ast.IsNot(),
}  # fmt: skip
_BYTES_ESCAPE = r"""\\(?:[\n\\'"abfnrtv]|[0-7]{1,3}|x..)"""
_TEXT_ESCAPE = rf"{_BYTES_ESCAPE}|\\(?:u.{{4}}|U.{{8}}|N{{[^}}]*}})"


def _literal_value(body: str, prefix: str) -> str | bytes:
    """The value of the text between a literal's quotes. The codec gets only known escapes, since it warns of others."""
    if "\\" in body and "r" not in prefix:
        escape = _BYTES_ESCAPE if "b" in prefix else _TEXT_ESCAPE
        body = re.sub(escape, lambda found: codecs.decode(found[0], "unicode_escape"), body)
    return body.encode("latin-1") if "b" in prefix else body


def identifier(name: cst.Name) -> str:
    return name.value if name.value.isascii() else unicodedata.normalize("NFKC", name.value)


def kind(node: object) -> str:
    return type(node).__name__


class Expressions:
    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor

    def expression(self, node: Any) -> ast.expr:
        cursor = self.cursor
        parentheses = len(node.lpar)
        cursor.index += parentheses
        first = cursor.index
        lowered = _LOWERINGS[type(node).__name__](self, node)
        # A tuple or generator owns its innermost parentheses. A call's only argument borrows the call's.
        owned = int(type(lowered) is ast.GeneratorExp or (parentheses > 0 and type(lowered) is ast.Tuple))
        cursor.place(lowered, first - owned, owned)
        cursor.index += parentheses
        return lowered

    def after(self, tokens: int, node: object) -> ast.expr:
        self.cursor.index += tokens
        return self.expression(node)

    def optional(self, tokens: int, node: object) -> ast.expr | None:
        return None if node is None else self.after(tokens, node)

    def name(self, node: Any, after: int = 0) -> str:
        self.cursor.index += after + 1
        return identifier(node)

    def target(self, node: object, context: ast.expr_context = STORE) -> ast.expr:
        lowered = self.expression(node)
        pending = [lowered]
        for part in pending:
            if isinstance(part, ast.Name | ast.Attribute | ast.Subscript | ast.Starred | ast.Tuple | ast.List):
                part.ctx = context
            if isinstance(part, ast.Tuple | ast.List):
                pending += part.elts
            elif isinstance(part, ast.Starred):
                pending.append(part.value)
        return lowered

    def separated(self, nodes: Sequence[Any]) -> Iterator[Any]:
        """Yield each node, and step over the comma after it."""
        for node in nodes:
            yield node
            self.cursor.skip(",")

    def arguments(self, nodes: Sequence[cst.Arg]) -> tuple[list[ast.expr], list[ast.keyword]]:
        positional: list[ast.expr] = []
        keywords: list[ast.keyword] = []
        for node in self.separated(nodes):
            first = self.cursor.index
            if node.keyword or node.star == "**":
                name = self.name(node.keyword) if node.keyword else None
                keywords.append(self.cursor.place(ast.keyword(name, self.after(1, node.value)), first))
            else:
                positional.append(self._starred(node.value) if node.star else self.expression(node.value))
        return positional, keywords

    def parameters(self, node: cst.Parameters) -> ast.arguments:
        before_slash = self._parameter_list(node.posonly_params)
        if before_slash:
            self.cursor.index += 1
            self.cursor.skip(",")
        plain = self._parameter_list(node.params)
        self.cursor.index += isinstance(node.star_arg, cst.Param | cst.ParamStar)
        self.cursor.skip(",")
        star = self._parameter_list([node.star_arg] if isinstance(node.star_arg, cst.Param) else [])
        keyword_only = self._parameter_list(node.kwonly_params)
        self.cursor.index += node.star_kwarg is not None
        double_star = self._parameter_list([node.star_kwarg] if node.star_kwarg else [])
        return ast.arguments(
            posonlyargs=[name for name, _ in before_slash],
            args=[name for name, _ in plain],
            vararg=star[0][0] if star else None,
            kwonlyargs=[name for name, _ in keyword_only],
            kw_defaults=[default for _, default in keyword_only],
            kwarg=double_star[0][0] if double_star else None,
            defaults=[default for _, default in before_slash + plain if default],
        )

    def _parameter_list(self, nodes: Sequence[cst.Param]) -> list[tuple[ast.arg, ast.expr | None]]:
        lowered = []
        for node in self.separated(nodes):
            first = self.cursor.index
            name = ast.arg(self.name(node.name), self.optional(1, node.annotation and node.annotation.annotation))
            lowered.append((self.cursor.place(name, first), self.optional(1, node.default)))
        return lowered

    def _starred(self, value: object) -> ast.expr:
        first = self.cursor.index
        return self.cursor.place(ast.Starred(self.after(1, value), LOAD), first)

    def _name(self, node: cst.Name) -> ast.expr:
        name = self.name(node)
        return ast.Constant(_CONSTANTS[name]) if node.value in _CONSTANTS else ast.Name(name, LOAD)

    def _constant(self, value: Any) -> ast.expr:
        self.cursor.index += 1
        return ast.Constant(value)

    def _attribute(self, node: cst.Attribute) -> ast.expr:
        return ast.Attribute(self.expression(node.value), self.name(node.attr, after=1), LOAD)

    def _call(self, node: cst.Call) -> ast.expr:
        function = self.expression(node.func)
        return self._bracketed(lambda: ast.Call(function, *self.arguments(node.args)))

    def _bracketed(self, lower: Callable[[], ast.expr]) -> ast.expr:
        self.cursor.index += 1
        lowered = lower()
        self.cursor.index += 1
        return lowered

    def _subscript(self, node: cst.Subscript) -> ast.expr:
        return ast.Subscript(self.expression(node.value), self._bracketed(lambda: self._indices(node.slice)), LOAD)

    def _indices(self, nodes: Sequence[cst.SubscriptElement]) -> ast.expr:
        first = self.cursor.index
        indices = [self._index(node.slice) for node in self.separated(nodes)]
        if isinstance(nodes[0].comma, cst.Comma) or isinstance(indices[0], ast.Starred):
            return self.cursor.place(ast.Tuple(indices, LOAD), first)
        return indices[0]

    def _index(self, node: cst.Index | cst.Slice) -> ast.expr:
        if isinstance(node, cst.Index):
            return self._starred(node.value) if node.star else self.expression(node.value)
        first = self.cursor.index
        bounds = []
        for bound in (node.lower, node.upper, node.step):
            bounds.append(self.optional(0, bound))
            self.cursor.skip(":")
        return self.cursor.place(ast.Slice(*bounds), first)

    def _elements(self, nodes: Sequence[cst.BaseElement]) -> list[ast.expr]:
        return [self.expression(node.value if type(node) is cst.Element else node) for node in self.separated(nodes)]

    def _dict(self, node: cst.Dict) -> ast.expr:
        lowered = ast.Dict([], [])
        for element in self.separated(node.elements):
            lowered.keys.append(self.expression(element.key) if isinstance(element, cst.DictElement) else None)
            lowered.values.append(self.after(1, element.value))
        return lowered

    def _loops(self, node: cst.CompFor | None) -> list[ast.comprehension]:
        loops = []
        while node:
            is_async = int(node.asynchronous is not None)
            self.cursor.index += 1 + is_async
            target, source = self.target(node.target), self.after(1, node.iter)
            loops.append(ast.comprehension(target, source, [self.after(1, test.test) for test in node.ifs], is_async))
            node = node.inner_for_in
        return loops

    def _comprehension(self, node: Any) -> tuple[ast.expr, list[ast.comprehension]]:
        """Python 3.15's `[*a for a in b]` becomes `[item for a in b for item in a]`."""
        element, loops = self.expression(node.elt), self._loops(node.for_in)
        if not isinstance(element, ast.Starred):
            return element, loops
        item, target = (ast.copy_location(ast.Name(".item", context), element) for context in (LOAD, STORE))
        return item, [*loops, ast.comprehension(target, element.value, [], 0)]

    def _merged_dicts(self, node: cst.StarredDictComp) -> ast.expr:
        """Python 3.15's `{**a for a in b}` becomes `{key: a[key] for a in b for key in a}`."""
        mapping, loops = self.after(1, node.value), self._loops(node.for_in)
        key, target = (ast.copy_location(ast.Name(".key", context), mapping) for context in (LOAD, STORE))
        value = ast.copy_location(ast.Subscript(mapping, key, LOAD), mapping)
        return ast.DictComp(key, value, [*loops, ast.comprehension(target, mapping, [], 0)])

    def _binary(self, node: cst.BinaryOperation) -> ast.expr:
        first = self.cursor.index
        chain = [node]
        while isinstance(left := chain[-1].left, cst.BinaryOperation) and not left.lpar:
            chain.append(left)
        lowered = self.expression(chain[-1].left)
        for link in reversed(chain):
            lowered = ast.BinOp(lowered, BINARY[kind(link.operator)], self.after(1, link.right))
            self.cursor.place(lowered, first)
        return lowered

    def _boolean(self, node: cst.BooleanOperation) -> ast.expr:
        operator = type(node.operator)
        chain = [node]
        while isinstance(left := chain[-1].left, cst.BooleanOperation) and not left.lpar:
            if type(left.operator) is not operator:
                break
            chain.append(left)
        values = [self.expression(chain[-1].left), *(self.after(1, link.right) for link in reversed(chain))]
        return ast.BoolOp(ast.And() if operator is cst.And else ast.Or(), values)

    def _comparison(self, node: cst.Comparison) -> ast.expr:
        lowered = ast.Compare(self.expression(node.left), [], [])
        for link in node.comparisons:
            lowered.ops.append(_COMPARISONS[kind(link.operator)])
            lowered.comparators.append(
                self.after(1 + isinstance(link.operator, cst.NotIn | cst.IsNot), link.comparator)
            )
        return lowered

    def _conditional(self, node: cst.IfExp) -> ast.expr:
        body = self.expression(node.body)
        return ast.IfExp(self.after(1, node.test), body, self.after(1, node.orelse))

    def _lambda(self, node: cst.Lambda) -> ast.expr:
        self.cursor.index += 1
        return ast.Lambda(self.parameters(node.params), self.after(1, node.body))

    def _named(self, node: cst.NamedExpr) -> ast.expr:
        target: Any = self.target(node.target)
        return ast.NamedExpr(target, self.after(1, node.value))

    def _yield(self, node: cst.Yield) -> ast.expr:
        self.cursor.index += 1
        if isinstance(node.value, cst.From):
            return ast.YieldFrom(self.after(1, node.value.item))
        return ast.Yield(self.optional(0, node.value))

    def _string(self, node: Any) -> ast.expr:
        literals: list[Any] = []
        while isinstance(node, cst.ConcatenatedString):
            literals.append(node.left)
            node = node.right
        literals.append(node)
        self.cursor.index += len(literals)
        if all(type(literal) is cst.SimpleString for literal in literals):
            values: list[Any] = [_literal_value(literal.raw_value, literal.prefix) for literal in literals]
            return ast.Constant(values[0][:0].join(values), "u" if literals[0].value[0] == "u" else None)
        whole = self.cursor.place(ast.JoinedStr([]), self.cursor.index - len(literals))
        inside = Expressions(FixedCursor(whole))
        return inside._joined([piece for literal in literals for piece in inside._pieces([literal], literal.prefix)])

    def _pieces(self, parts: Sequence[Any], prefix: str) -> Iterator[str | ast.expr]:
        """The text and fields of an f-string or a t-string."""
        for part in parts:
            if isinstance(part, cst.SimpleString):
                yield str(_literal_value(part.raw_value, prefix))
            elif hasattr(part, "parts"):
                yield from self._pieces(part.parts, prefix)
            elif hasattr(part, "expression"):
                yield from self._field(part, prefix)
            else:
                yield str(_literal_value(part.value.replace("{{", "{").replace("}}", "}"), prefix))

    def _field(self, node: cst.FormattedStringExpression, prefix: str) -> Iterator[str | ast.expr]:
        conversion = node.conversion or ("r" if node.equal and node.format_spec is None else None)
        if node.equal:
            echoed = (node.whitespace_before_expression, node.expression, node.whitespace_after_expression, node.equal)
            yield "".join(map(cst.Module([]).code_for_node, echoed))
        spec = None if node.format_spec is None else self._joined([*self._pieces(node.format_spec, prefix)])
        field = ast.FormattedValue(self.expression(node.expression), ord(conversion) if conversion else -1, spec)
        yield self.cursor.place(field, 0)

    def _joined(self, pieces: Sequence[str | ast.expr]) -> ast.expr:
        merged: list[str | ast.expr] = []
        for piece in filter(None, pieces):
            if isinstance(piece, str) and merged and isinstance(merged[-1], str):
                merged[-1] += piece
            else:
                merged.append(piece)
        values = [self.cursor.place(ast.Constant(piece), 0) if isinstance(piece, str) else piece for piece in merged]
        return self.cursor.place(ast.JoinedStr(values), 0)


_LOWERINGS: dict[str, Callable[[Expressions, Any], ast.expr]] = {
    "Name": Expressions._name,
    "Attribute": Expressions._attribute,
    "Call": Expressions._call,
    "Subscript": Expressions._subscript,
    "BinaryOperation": Expressions._binary,
    "BooleanOperation": Expressions._boolean,
    "Comparison": Expressions._comparison,
    "IfExp": Expressions._conditional,
    "Lambda": Expressions._lambda,
    "NamedExpr": Expressions._named,
    "Yield": Expressions._yield,
    "SimpleString": Expressions._string,
    "ConcatenatedString": Expressions._string,
    "FormattedString": Expressions._string,
    "TemplatedString": Expressions._string,
    "Integer": lambda self, node: self._constant(int(node.value, 0)),
    "Float": lambda self, node: self._constant(float(node.value)),
    "Imaginary": lambda self, node: self._constant(complex(node.value)),
    "Ellipsis": lambda self, node: self._constant(...),
    "UnaryOperation": lambda self, node: ast.UnaryOp(_UNARY[kind(node.operator)], self.after(1, node.expression)),
    "Await": lambda self, node: ast.Await(self.after(1, node.expression)),
    "StarredElement": lambda self, node: self._starred(node.value),
    "Tuple": lambda self, node: ast.Tuple(self._elements(node.elements), LOAD),
    "List": lambda self, node: self._bracketed(lambda: ast.List(self._elements(node.elements), LOAD)),
    "Set": lambda self, node: self._bracketed(lambda: ast.Set(self._elements(node.elements))),
    "Dict": lambda self, node: self._bracketed(lambda: self._dict(node)),
    "GeneratorExp": lambda self, node: ast.GeneratorExp(*self._comprehension(node)),
    "ListComp": lambda self, node: self._bracketed(lambda: ast.ListComp(*self._comprehension(node))),
    "SetComp": lambda self, node: self._bracketed(lambda: ast.SetComp(*self._comprehension(node))),
    "StarredDictComp": lambda self, node: self._bracketed(lambda: self._merged_dicts(node)),
    "DictComp": lambda self, node: self._bracketed(
        lambda: ast.DictComp(self.expression(node.key), self.after(1, node.value), self._loops(node.for_in))
    ),
}
