"""Whether a run is worth evaluating again. Nearly every script tests its rank, and nearly always to print or write.

This reads text, and errs towards yes: all that a yes costs is time.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cache, lru_cache

from trainlint.knowledge.tables import load
from trainlint.script.values import constant, options
from trainlint.sources.python import PythonModule
from trainlint.sources.python.module import read_module
from trainlint.sources.workspace import Unreadable
from trainlint.stacks.core import keys
from trainlint.stacks.core.state import RunState
from trainlint.stacks.torch.layers import Layer
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.step import TRAINED
from trainlint.stacks.torch.tensors import Buffer

RANK, DATA = "rank", "data"
RANK_WORDS = re.compile(
    r"(?<!lora_)rank|is_?main|main_proc|master|chief|primary|leader|proc\w*_(?:id|index|zero)|global_zero"
    r"|should_(?:save|log)|\bgpu(?:_id)?\b",
    re.IGNORECASE,
)
HOOK = re.compile(r"on_\w+|validation_step|_save_checkpoint|_save|save_model|log|evaluate|_maybe_log_save_evaluate")
"""The methods that a trainer calls, and the first evaluation does not."""
ORDERS = "should_training_stop should_epoch_stop should_save should_evaluate should_log"
"""What a callback can tell a Trainer to do, on its own rank."""

_DATA_WORDS = re.compile(
    r"(?<![a-z])(?:loss|(?:is)?(?:nan|inf|finite)|time|best|acc(?:uracy)?|score|\w*stop|patience|labels?|batch)(?![a-z])"
)
_BRANCH = re.compile(r"^([ \t]*)(?:(?:el)?if|with)\b[^\0]*?:(?![^\n]*[\])}],?\n)|^.*\bif\b.*\belse\b.*", re.MULTILINE)
_CALLED = re.compile(r"(\w+)(?:\(|(?= = True))")
_ASSIGNED = re.compile(r"(\w+) *[-+|]?= ")
_CHANGED = re.compile(r"^\s*(?:self\.)?(?!self\b|model\b|torch\b|args\b)(\w+)(?:\.\w+)?\(", re.MULTILINE)
_JUMP = re.compile(r"\b(?:return|break|continue)\b")
_EXIT = re.compile(r"\b(?:_?exit|quit|SystemExit)\( *0? *\)")
_FORWARD = re.compile(r"(?:^|_)(?:model|net|engine|policy|generate|self)$")
_SHARD = re.compile(r"::|range\(|\.shard\(|% *\w*\.?world")
_ANY = "*"


def may_part(state: RunState) -> set[str]:
    """Which of `RANK` and `DATA` may decide whether a collective is made."""
    codes = list(modules_of(state))
    pieces: list[tuple[PythonModule, tuple[int, int] | None]]
    pieces = [(scope.code, _extent(scope.code, node)) for node, scope in state.ev.entered.items() if _may_guard(node)]
    pieces += ((code, None) for code in codes)
    if (driver := constant(state[keys.DRIVER])) in ("trainer", "lightning"):
        pieces += ((code, extent) for code in codes for extent in _hooks(code))
    guarded = {pair for piece in pieces for pair in _guarded(*piece) if pair[0] == RANK or driver != "trainer"}
    shardings = frozenset(map(constant, options(state[keys.SHARDING])))
    names = _collective_names(shardings)
    forwards = guarded and (shardings & {"zero3", "fsdp1", "fsdp2"} or any(map(has_buffers, _trained(state))))

    def reaches(name: str, seen: set[str]) -> bool:
        if name in names or (forwards and _FORWARD.search(name)):
            return True
        seen.add(name)
        inner = (
            called for code in codes for extent in _definitions(code).get(name, ()) for called in _calls(code, extent)
        )
        return any(called not in seen and reaches(called, seen) for called in inner)

    visited: dict[str, set[str]] = {RANK: set(), DATA: set()}
    return {cause for cause, name in guarded if name not in visited[cause] and reaches(name, visited[cause])}


def has_idle_layer(state: RunState) -> bool:
    if constant(state[keys.SHARDING]) != "ddp" or state[keys.DDP_FIND_UNUSED].truth() is not False:
        return False
    own = (module for root in _trained(state) for module in root.modules() if module.cls)
    return any(is_idle(child) for module in own for _, child in module.children() if isinstance(child, Module))


def is_idle(module: Module) -> bool:
    """Whether it is made of torch's own layers, of which one should learn and none has run."""
    parts = module.modules()
    layers = [part for part in parts if isinstance(part, Layer)]
    has_run = any(layer.has_run for layer in layers)
    return not has_run and any(p.grad.truth() for layer in layers for p in layer.parameters())


def has_buffers(model: Module) -> bool:
    return any(
        "BatchNorm" in part.base
        or part.base.startswith("transformers.")
        or any(isinstance(value, Buffer) for value in part.slots.values())
        for part in model.each_module()
    )


def _trained(state: RunState) -> list[Module]:
    return [model for model in options(state[TRAINED]) if isinstance(model, Module)]


@cache
def _collective_names(shardings: frozenset[str]) -> set[str]:
    rows = (row for row in load("collectives") if not shardings.isdisjoint(row.get("under", shardings)))
    # These names are too common, and so are found by their keyword or not at all.
    return {name for row in rows for name in row["calls"]} - {"log", "log_dict", "save", "load"} | {
        _ANY,
        *ORDERS.split(),
    }


def modules_of(state: RunState) -> Iterator[PythonModule]:
    for path in state.ev.importer.files:
        try:
            yield read_module(state.ev.process.workspace, path)
        except Unreadable:
            continue


def _may_guard(node: ast.AST) -> bool:
    return getattr(node, "name", "forward") != "forward"


def _extent(code: PythonModule, node: ast.AST) -> tuple[int, int]:
    assert isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    first = node.decorator_list[0] if node.decorator_list else node
    return code.text.offset(first.lineno, 1), code.text.offset(node.end_lineno or 1, (node.end_col_offset or 0) + 1)


@lru_cache(maxsize=512)
def _definitions(code: PythonModule) -> dict[str, list[tuple[int, int]]]:
    found: dict[str, list[tuple[int, int]]] = {}
    for outer in code.cuts:
        for cut in code.members(outer) if outer.kind == "class" else [outer]:
            if cut.kind != "other":
                found.setdefault(cut.name, []).append((cut.start, cut.end))
    return found


@lru_cache(maxsize=512)
def _hooks(code: PythonModule) -> list[tuple[int, int]]:
    return [extent for name, extents in _definitions(code).items() if HOOK.fullmatch(name) for extent in extents]


@lru_cache(maxsize=4096)
def _calls(code: PythonModule, extent: tuple[int, int]) -> frozenset[str]:
    return _called_in(code.masked[slice(*extent)].partition("(")[2])


def _called_in(text: str) -> frozenset[str]:
    is_collective = re.search(r"sync_dist|(?:fabric|dcp|cp|checkpoint)\.(?:save|load)\(", text)
    return frozenset([*_CALLED.findall(text), *([_ANY] if is_collective else [])])


@lru_cache(maxsize=4096)
def _guarded(code: PythonModule, extent: tuple[int, int] | None) -> frozenset[tuple[str, str]]:
    """The names that a function, or else the top level, calls on some ranks only, each with what may decide that."""
    spans = [extent] if extent else [(cut.start, cut.end) for cut in code.cuts if cut.kind == "other"]
    text = "".join(code.masked[start:end] for start, end in spans) + "\n"
    source = "".join(code.text.content[start:end] for start, end in spans) + "\n"  # `os.environ["RANK"]` is a string.
    found: set[tuple[str, str]] = set()
    header = text.partition("def ")[0] if extent else ""
    if RANK_WORDS.search(header) or "def _save(" in text:
        found.update((RANK, name) for name in _called_in(text.partition("def ")[2].partition("(")[2]))
    derived: dict[str, set[str]] = {RANK: set(), DATA: set()}
    for line in filter(RANK_WORDS.search, source.splitlines()) if RANK_WORDS.search(source) else ():
        if _SHARD.search(line):
            found.add((DATA, _ANY))
        if re.search(r"==|!=| in |get_rank|environ|getenv|_(process|index|zero)\b|rank$", line):
            derived[RANK].update(_ASSIGNED.findall(line)[:1])
    for branch in _BRANCH.finditer(text):
        test = source[branch.start() : branch.end()]
        for cause, words in ((RANK, RANK_WORDS), (DATA, _DATA_WORDS)):
            is_tested = words.search(test) or not derived[cause].isdisjoint(re.findall(r"\w+", test))
            if is_tested and (not test.lstrip().startswith("with") or "_first" in test):
                block = _block(text, branch)
                derived[cause].update(_ASSIGNED.findall(block), _CHANGED.findall(block))
                found.update((cause, name) for name in _skippable(text, branch.start(), block))
    return frozenset(found)


def _block(text: str, branch: re.Match[str]) -> str:
    """The whole statement, with its `elif` and `else`."""
    if branch[1] is None:
        return branch[0]
    end = re.compile(rf"\n[ \t]{{0,{len(branch[1])}}}(?!el(?:se|if)\b)[\w@]").search(text, branch.end())
    return text[branch.start() : end.start() if end else None]


def _skippable(text: str, start: int, block: str) -> frozenset[str]:
    if _EXIT.search(block):
        return frozenset([_ANY])
    if not (jumps := _JUMP.findall(block)):
        return _called_in(block)
    is_in_loop = jumps != ["return"] or re.search(r"^\s+(?:for|while) ", text[:start], re.MULTILINE)
    return _called_in(text.partition("(")[2] if is_in_loop else text[start:])
