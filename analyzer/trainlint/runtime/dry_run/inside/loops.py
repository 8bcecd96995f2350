"""Cut the project's own training loops short, and bring forward what they do every so many steps.

The project's files are changed only in memory, as they are compiled, and keep their line numbers.
"""

from __future__ import annotations

import ast
import builtins
import importlib.machinery
import itertools
import math
import operator
import re
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from .loaders import MOST_BACKWARDS
from .patching import for_the_job, in_project, replace
from .progress import job, now, shrunk

SELF = "__trainlint__"
SHORT_LOOP = 3
"""A loop over this many things, such as phases or optimizers, is never cut."""
MOST_EPOCHS = 200
NEVER = 1_000_000
_COUNTER = re.compile(r"(?i)step|iter|epoch|batch|update|idx|\b(i|it|ep?)\b")
_ACCUMULATION = re.compile(r"(?i)acc|\bgas\b|update_freq")

turn: object = None
forever = itertools.repeat(None)
_running: dict[object, float] = {}
"""The real length of each loop that is under way."""
_counters: dict[str, tuple[int, int] | None] = {}
_brought_forward: set[tuple[int, int]] = set()


def turns(iterable: Any) -> Iterator[Any]:
    """A loop is a training loop if backward passes happen while it runs."""
    steps, backwards, key = now.steps, now.backwards, object()
    length = len(iterable) if isinstance(iterable, (range, list, tuple, dict)) else None
    _running[key] = math.inf if iterable is forever else length or 0
    try:
        for count, item in enumerate(iterable, 1):
            yield item
            if now.backwards == backwards or now.trainer_steps or count < 2 or count == length:
                continue
            is_outer = now.steps - steps > count
            if (length and length <= SHORT_LOOP) or (is_outer and job.whole and count < MOST_EPOCHS):
                continue
            if (now.steps > steps and now.steps >= job.steps) or now.backwards - backwards >= MOST_BACKWARDS:
                shrunk("epochs" if is_outer else "steps", [length] if length else [])
                return
    finally:
        del _running[key]


def remainder(site: str, counter: Any, interval: Any) -> Any:
    """`step % 500` is 0 once, early, if it counts steps or epochs and the real job would get that far."""
    real, before = for_the_job(operator.mod, counter, interval), _counters.get(site, (counter, now.steps))
    if before is None or type(counter) is not int or type(interval) is not int or not 2 < interval < NEVER:
        return real
    _counters[site] = counter, now.steps
    counts = (counter > before[0] and now.steps > before[1]) or (counter, now.steps) in _brought_forward
    horizon = now.trainer_steps or math.prod(length or now.epoch_batches for length in _running.values())
    if not counts or interval > horizon:
        return real
    _counters[site] = None
    _brought_forward.add((counter, now.steps))
    shrunk("schedule", [interval])
    return 0


def _ours(name: str, *arguments: ast.expr) -> ast.expr:
    member = ast.Attribute(ast.Name(SELF, ast.Load()), name, ast.Load())
    return ast.Call(member, list(arguments), []) if arguments else member


def _yields(node: ast.AST) -> bool:
    return any(isinstance(inner, (ast.Yield, ast.YieldFrom)) for inner in ast.walk(node))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, path: str) -> None:
        self._path = path

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_compiled = any(re.search("jit|compile|vectorize|kernel", ast.unparse(line)) for line in node.decorator_list)
        return node if is_compiled else self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if not _yields(node):
            node.iter = ast.copy_location(_ours("turns", node.iter), node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        if node.orelse or _yields(node):
            return node
        leave = ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], []), node.test)
        target = ast.Attribute(ast.Name(SELF, ast.Load()), "turn", ast.Store())
        return ast.copy_location(ast.For(target, _ours("turns", _ours("forever")), [leave, *node.body], []), node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ops[0], (ast.Eq, ast.NotEq)) and getattr(node.comparators[0], "value", None) == 0:
            node.left = self._periodic(node.left)
        # The project has been told of GPUs, so `device.type == "cuda"` must agree.
        if (
            now.on_cpu
            and getattr(node.left, "attr", None) == "type"
            and getattr(node.comparators[0], "value", 0) == "cuda"
        ):
            node.comparators[0] = ast.Constant("cpu")
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not):
            node.operand = self._periodic(node.operand)
        return node

    def _periodic(self, node: ast.expr) -> ast.expr:
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)):
            return node
        if not _COUNTER.search(ast.unparse(node.left)) or _ACCUMULATION.search(ast.unparse(node.right)):
            return node
        site = ast.Constant(f"{self._path}:{node.lineno}:{node.col_offset}")
        return ast.copy_location(_ours("remainder", site, node.left, node.right), node)


def compile_project_file(path: str) -> CodeType:
    with for_the_job(open, path, "rb") as file:
        tree = for_the_job(compile, file.read(), path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    tree = ast.fix_missing_locations(_Rewriter(path).visit(tree))
    code: CodeType = for_the_job(compile, tree, path, "exec", dont_inherit=True)
    return code


def _get_code(original: Any, loader: Any, name: str) -> Any:
    return compile_project_file(loader.path) if in_project(loader.path) else original(loader, name)


setattr(builtins, SELF, sys.modules[__name__])
replace(importlib.machinery.SourceFileLoader, "get_code", _get_code)
