"""Describes calls of flash-attn. What dtype they get is left to the evaluator."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from trainlint.knowledge.flash_kernels import UNPAD, inputs_of, short_name
from trainlint.model import FlashSite, UnpadSite
from trainlint.sites.keywords import keywords_of
from trainlint.sites.resolve import External, Resolver, Value, is_nothing
from trainlint.sites.scopes import Scope, end_of, last_names_in, start_of
from trainlint.sites.targets import is_kernel

# The public functions and the cores, without the in-place cache. Version 4 and some builds of 3 return a tuple.
_CAN_BE_CAST_FOR = re.compile(r"\w+_func|Flash(?:Self|Cross)Attention")
_RETURNS_A_TENSOR = re.compile(r"(?:ring_)?flash_attn\.(?!cute\.).*")
_NOT_PLAIN = re.compile(r"^return_|_descale$|^qv$")
_MODULE_BASE = re.compile(r"torch\.nn\..*|transformers\.(?:.*\.modeling_.*|.*PreTrainedModel)")
_SIMPLE_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.Return, ast.Expr)
_ALWAYS_EVALUATES_ITS_PARTS = (ast.Call, ast.keyword, ast.Attribute, ast.Subscript, ast.BinOp, ast.Tuple, ast.List)


class _Statement(NamedTuple):
    node: ast.stmt
    names: frozenset[str]
    saves_tensors: bool
    always_made: frozenset[ast.Call]
    """The calls that a simple statement in it makes whenever it runs."""
    caught: frozenset[ast.AST]
    """What a `try` in it covers. The handler may be the fallback that serves float32."""


def flash_site(
    call: ast.Call, scope: Scope, kernel: External, candidates: Sequence[Value], resolver: Resolver
) -> FlashSite:
    """`candidates` are all that it could call."""
    module, function = scope.file.module, short_name(kernel.name)
    tensors = [*_tensors(call, scope, function, resolver)]
    body = _body(scope)
    written = [*call.args, *(keyword.value for keyword in call.keywords)]
    callees = [value for value in candidates if value and not is_nothing(value)]
    is_tensor = all(isinstance(value, External) and _RETURNS_A_TENSOR.fullmatch(value.name) for value in callees)
    output = call if is_tensor else next(_outputs(body, call), None)
    replaceable = (
        output is not None
        and sum(node in written for node in tensors) == len(inputs_of(function))
        and all(_is_plain_call(value, call, scope, resolver) for value in callees)
        and None not in resolver.values(call.func, scope)
        and not any(part.saves_tensors for part in body)
        and any(call in part.always_made for part in body)
        and not any(call in part.caught for part in body)
    )
    return FlashSite(
        module.span(call),
        module.span(call.func),
        function,
        None,
        tuple(scope.reason(module.source(tensor), tensor) for tensor in tensors),
        replaceable,
        replaceable and _self_is_module(scope, resolver),
        frozenset(scope.parameters).union(*(part.names for part in body)) if replaceable else frozenset(),
        module.span(scope.node) if scope.node else None,
        scope.reason(getattr(output, "id", ""), output) if output else None,
    )


def unpad_sites(call: ast.Call, scope: Scope, wary: Resolver) -> Iterator[UnpadSite]:
    """The call, if it is unpacked into a fixed number of names and nothing catches a mismatch."""
    module, body = scope.file.module, _body(scope)
    callees = [value for value in wary.values(call.func, scope) if not is_nothing(value)]
    if any(call in part.caught for part in body) or any(getattr(v, "name", "") != UNPAD for v in callees):
        return
    blocks = [[part.node for part in body]]
    blocks += (block for node in _around(body, call) for _, block in ast.iter_fields(node) if isinstance(block, list))
    for block, node in [(each, node) for each in blocks for node in each]:
        if isinstance(node, ast.Assign) and node.value is call and isinstance(row := node.targets[0], ast.Tuple):
            end = module.span(block[-1])
            onward = replace(module.span(node), end_line=end.end_line, end_column=end.end_column)
            if ast.Starred not in map(type, row.elts):
                yield UnpadSite(module.span(call), tuple(map(module.span, row.elts)), onward)


def _body(scope: Scope) -> list[_Statement]:
    return [*map(_statement, getattr(scope.node, "body", ()) if scope.name else scope.file.top_level)]


@lru_cache(maxsize=512)
def _statement(node: ast.stmt) -> _Statement:
    """Remembered, since a function may hold several calls, and an edit changes one of its statements."""
    parts = [*ast.walk(node)]
    values = [part.value for part in parts if isinstance(part, _SIMPLE_STATEMENTS) and part.value]
    tried = (inner for part in parts if isinstance(part, ast.Try) and part.handlers for inner in part.body)
    return _Statement(
        node,
        frozenset(part.id for part in parts if type(part) is ast.Name),
        any({"save_for_backward", "saved_tensors"} & last_names_in(value) for value in values),
        frozenset(call for value in values for call in _always_made(value)),
        frozenset(part for inner in tried for part in ast.walk(inner)),
    )


def _around(body: Sequence[_Statement], call: ast.Call) -> Iterator[ast.AST]:
    """All the nodes of the statement that holds the call."""
    holders = (part.node for part in body if start_of(part.node) <= start_of(call) <= end_of(part.node))
    return (node for holder in holders for node in ast.walk(holder))


def _tensors(call: ast.Call, scope: Scope, function: str, resolver: Resolver) -> Iterator[ast.expr]:
    names = inputs_of(function)
    for argument in call.args[: len(names)]:
        yield argument
        if isinstance(argument, ast.Starred):
            break
    for name, (_, value) in keywords_of([(call, scope)], resolver).given.items():
        if name in names and value.scope is scope:
            yield value.node


def _outputs(body: Sequence[_Statement], call: ast.Call) -> Iterator[ast.expr]:
    """Where the result of a call that may return a tuple can be got at: its item 0, or the name that takes it."""
    for node in _around(body, call):
        if isinstance(node, ast.Subscript) and node.value is call and getattr(node.slice, "value", None) == 0:
            yield node
        elif isinstance(node, ast.Assign) and node.value is call and len(node.targets) == 1:
            first = getattr(node.targets[0], "elts", node.targets)[:1]
            yield from (target for target in first if isinstance(target, ast.Name))


def _is_plain_call(callee: Value, call: ast.Call, scope: Scope, resolver: Resolver) -> bool:
    """It asks for no more than the attention's output, and passes no float8 scale or further query."""
    if not (isinstance(callee, External) and is_kernel(callee.name)):
        return False
    if not _CAN_BE_CAST_FOR.fullmatch(function := short_name(callee.name)):
        return False
    # Dropout, scale and `causal` follow the tensors and any lengths. Then may come `return_attn_probs`.
    lengths = (2 if "qkvpacked" in function else 4) if re.search("varlen|unpadded", function) else 0
    if len(call.args) > len(inputs_of(function)) + lengths + 3 or ast.Starred in map(type, call.args):
        return False
    keywords = keywords_of([*callee.partials, (call, scope)], resolver)
    asked = (value.node for name, (_, value) in keywords.given.items() if _NOT_PLAIN.search(name))
    return not keywords.open and all(isinstance(node, ast.Constant) and not node.value for node in asked)


def _always_made(node: ast.AST) -> Iterator[ast.Call]:
    if isinstance(node, ast.Call):
        yield node
    for part in ast.iter_child_nodes(node) if isinstance(node, _ALWAYS_EVALUATES_ITS_PARTS) else ():
        yield from _always_made(part)


def _self_is_module(function: Scope, resolver: Resolver) -> bool:
    if function.parameters[:1] != ["self"] or function.parent is None:
        return False
    if not function.parent.is_class:
        return True  # It is patched onto a library's layer.
    bases = resolver.lineage(function.parent)
    return any(isinstance(base, External) and _MODULE_BASE.fullmatch(base.name) for base in bases)
