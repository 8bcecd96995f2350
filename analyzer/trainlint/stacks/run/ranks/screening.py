"""Whether a run is worth evaluating again. Nearly every script tests its rank, and nearly always to print or write.

This reads the text of what the first evaluation entered, and errs towards yes: all that a yes costs is time.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache, lru_cache, reduce
from typing import NamedTuple

from trainlint.knowledge.tables import load
from trainlint.script.values import constant, options
from trainlint.sources.python import PythonModule
from trainlint.sources.python.mask import without_comments
from trainlint.sources.python.module import read_module
from trainlint.sources.workspace import Unreadable
from trainlint.stacks.core import keys
from trainlint.stacks.core.state import RunState
from trainlint.stacks.torch.layers import Layer
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.step import TRAINED
from trainlint.stacks.torch.tensors import Buffer

RANK, DATA, MODEL = "rank", "data", "model"
ORDERS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")
"""What a callback can tell a Trainer to do, on its own rank."""
GOES_FIRST = ("main_process_first", "local_main_process_first", "rank_zero_first")

_RANK_STEMS = ("rank", "main", "master", "chief", "primary", "leader", "proc", "global_zero", "should_", "gpu")
_RANK_WORDS = (
    r"(?<!lora_)rank|is_?main|main_proc|master|chief|primary|leader|proc\w*(?:id|_index|_zero)\b|global_zero"
    r"|should_(?:save|log)|\bgpu(?:_id)?\b"
)
_DATA_WORDS = (
    r"(?<![a-z])(?:loss(?:es)?|(?:is)?(?:nan|inf|finite)|time|best|acc(?:uracy)?|score|\w*stop\w*|patience|labels?|batch)"
    r"(?![a-z])"
)
_ALIKE = r"(?:args|config|cfg|opts?)\.[\w.]+|\w+_(?:size|idx|index|type|name|fn)\b|[\w.]+ is (?:not )?None|' in \w+"
"""What a test may read, whatever its name, without reading a rank's own data."""
_IS_LAUNCHED = r"[\w.]+ (?:is (?:not )?None|[=!]= -1|>= 0)"
_HOOK = r"on_\w+|validation_step|_save_checkpoint|_save|save_model|log|evaluate|_maybe_log_save_evaluate"
_BRACKETS = reduce(lambda inner, _: rf"[(\[{{](?:[^()\[\]{{}}]|{inner})*[)\]}}]", range(6), "(?!)")
_HEADER = rf"(?:(?:el)?if|while|with)\b(?:[^()\[\]{{}}:\n\\]|\\\n|:=|{_BRACKETS})*:"
_BRANCH = rf"(?m)^([ \t]*){_HEADER}|^[^\n]*? if [^\n]* else [^\n]*"
_INDEXING = r"(?!(?:gather|scatter)\((?:-?\d|dim))(?<!torch\.)"
_ASSIGNED = r"(\w+) *[-+|]?= "
_CHANGED = r"(?m)^\s*(?:self\.)?(?!(?:self|model|torch|args|accelerator|trainer|fabric|dist|os)\b)(\w+)(?:\.\w+)?\("
_FORWARD = r"(?!(?:unwrap|save|load|get|init|build|create)_)(?:\w+_)?(?:model|net|engine|policy)|generate|self"
_WRAPS = r"= *[\w.]*(?:DDP|FSDP|DataParallel|\.prepare|\.initialize)\("
_SHARE = r"::|range\([\w.]*(?:rank|index)|\.shard\(|% *[\w.]*(?:world|num_proc)|islice\(|_split\(|chunk\("
_ANY = "*"


class _Piece(NamedTuple):
    """A function, or all of a file's top level."""

    text: str
    source: str
    """With its strings, since `os.environ["RANK"]` names the rank in one."""
    lines: tuple[str, ...]
    """Those that name the rank."""
    carriers: frozenset[str]
    """The names through which other functions may learn the rank from this one."""
    workers: tuple[str, ...]
    """The functions that it spawns, which are given their rank."""


def names_rank(text: str) -> bool:
    text = text.lower()
    return any(stem in text for stem in _RANK_STEMS) and re.search(_RANK_WORDS, text) is not None


def may_part(state: RunState) -> set[str]:
    """Which of `RANK` and `DATA` may decide whether a collective is made."""
    codes, driver = list(modules_of(state)), constant(state[keys.DRIVER])
    pieces = [code.ask(_top_level) for code in codes]
    pieces += (_piece(*scope.code.code_of(node)) for node, scope in state.ev.entered.items())
    if driver in ("trainer", "lightning"):
        pieces += (hook for code in codes for hook in code.ask(_hooks))
    carriers = {name for piece in pieces for name in piece.carriers}
    workers = {worker for piece in pieces for worker in piece.workers}
    ranks = (name for worker in workers for code in codes for name in code.ask(_first_parameters, worker))
    carriers.update(name for name in ranks if not names_rank(name))
    guarded = {
        pair
        for piece in pieces
        for pair in _guarded(piece, frozenset(filter(piece.text.__contains__, carriers)), driver != "trainer")
    }
    if not guarded:
        return set()
    shardings = frozenset(map(constant, options(state[keys.SHARDING])))
    names = _collective_names(shardings, driver)
    # A function of the project's own may bear the name of a library's method.
    own = {cut.name for code in codes for cut in code.cuts if cut.kind != "class"}
    names -= {name for name in names & own if not any(f".{name}(" in piece.text for piece in pieces)}
    names |= {alias for code in codes for name, alias in code.ask(_aliases) if name in names}
    forwards = shardings & {"zero3", "fsdp1", "fsdp2"} or any(map(has_buffers, _trained(state)))
    if forwards:
        names |= {name for cause, name in guarded if cause == MODEL}

    definers = [(code, code.ask(_defined)) for code in codes]

    def reaches(name: str, seen: set[str]) -> bool:
        if name in names or (forwards and re.fullmatch(_FORWARD, name)):
            return True
        seen.add(name)
        inner = (called for code, defined in definers if name in defined for called in code.ask(_calls, name))
        return any(called not in seen and reaches(called, seen) for called in inner)

    visited: dict[str, set[str]] = {RANK: set(), DATA: set()}
    return {
        cause
        for cause, name in guarded
        if cause != MODEL and name not in visited[cause] and reaches(name, visited[cause])
    }


def has_idle_layer(state: RunState) -> bool:
    if constant(state[keys.SHARDING]) != "ddp" or state[keys.DDP_FIND_UNUSED].truth() is not False:
        return False
    own = (module for root in _trained(state) for module in root.modules() if module.cls)
    return any(is_idle(child) for module in own for _, child in module.children() if isinstance(child, Module))


def is_idle(module: Module) -> bool:
    """Whether one of the layers in it should learn, and none has run."""
    layers = [part for part in module.modules() if isinstance(part, Layer)]
    return not any(layer.has_run for layer in layers) and any(map(learns, layers))


def learns(layer: Layer) -> bool:
    """Our model gives a weight to every layer of torch that it does not know, so only the usual ones count."""
    has_weight = re.search(r"\.(Linear|Embedding|Conv\w+|LSTM|GRU|MultiheadAttention|\w*Norm(\dd)?)$", layer.base)
    return bool(has_weight) and "Instance" not in layer.base and any(p.grad.truth() for p in layer.parameters())


def has_buffers(model: Module) -> bool:
    return any(
        "BatchNorm" in part.base
        or part.base.startswith("transformers.")
        or any(isinstance(value, Buffer) for value in part.slots.values())
        for part in model.each_module()
    )


def modules_of(state: RunState) -> Iterator[PythonModule]:
    for path in state.ev.importer.files:
        try:
            yield read_module(state.ev.process.workspace, path)
        except Unreadable:
            continue


def _trained(state: RunState) -> list[Module]:
    return [model for model in options(state[TRAINED]) if isinstance(model, Module)]


@cache
def _collective_names(shardings: frozenset[str], driver: str) -> frozenset[str]:
    trainers = {"trainer": "Trainer", "lightning": "LightningTrainer"}
    absent = {kind for name, kind in trainers.items() if name != driver}
    rows = (row for row in load("collectives") if not shardings.isdisjoint(row.get("under", shardings)))
    names = {name for row in rows if row["on"].partition("|")[0] not in absent for name in row["calls"]}
    # These names are too common, and so are found by what stands around them.
    return frozenset(names - {"log", "log_dict", "save", "load"} | {_ANY, *ORDERS, *GOES_FIRST})


def _definitions(code: PythonModule, _: str) -> dict[str, list[slice]]:
    found: dict[str, list[slice]] = {}
    for outer in code.cuts:
        for cut in code.members(outer) if outer.kind == "class" else [outer]:
            if cut.kind != "other":
                name = f".{cut.name}" if "@property" in code.masked[cut.start : cut.end] else cut.name
                found.setdefault(outer.name if name == "__init__" else name, []).append(slice(cut.start, cut.end))
    return found


def _defined(code: PythonModule, _: str) -> dict[str, None]:
    return dict.fromkeys(code.ask(_definitions))


def _hooks(code: PythonModule, _: str) -> list[_Piece]:
    """The methods that a trainer calls, and the first evaluation does not."""
    if "Trainer" not in code.masked and "def on_" not in code.masked and "def validation_step" not in code.masked:
        return []
    hooks = (extents for name, extents in code.ask(_definitions).items() if re.fullmatch(_HOOK, name))
    return [_piece_of(code, [extent]) for extents in hooks for extent in extents]


def _top_level(code: PythonModule, _: str) -> _Piece:
    return _piece_of(code, [slice(cut.start, cut.end) for cut in code.cuts if cut.kind == "other"])


def _aliases(code: PythonModule, _: str) -> list[tuple[str, str]]:
    text = code.ask(_top_level).text
    renamed = re.findall(r"\b(\w+) as (\w+)", text) if " as " in text else []
    return renamed + [(name, alias) for alias, name in re.findall(r"\n(\w+) = [\w.]+\.(\w+)\n", text)]


def _calls(code: PythonModule, name: str) -> list[str]:
    bodies = (code.masked[extent].partition("(")[2] for extent in code.ask(_definitions).get(name, ()))
    return sorted({called for body in bodies for called in _called_in(body)})


def _first_parameters(code: PythonModule, function: str) -> list[str]:
    return re.findall(rf"def {function}\(\s*(\w+)", code.masked)


def _called_in(text: str) -> frozenset[str]:
    """An attribute that is only read, which may be a property, has a dot before it."""
    is_collective = re.search(r"sync_dist|checkpoint_id|storage_writer|(?:fabric|cp|checkpoint)\.(?:save|load)\(", text)
    called = re.findall(rf"\b{_INDEXING}(\w+)(?:\(|(?= = True))", text)
    read = (f".{name}" for name in re.findall(r"\.(\w+)\b(?!\()", text))
    return frozenset([*called, *read, *([_ANY] if is_collective else [])])


def _piece_of(code: PythonModule, extents: list[slice]) -> _Piece:
    text, source = ("".join(whole[extent] for extent in extents) for whole in (code.masked, code.text.content))
    return _piece(*without_comments(text, source))


@lru_cache(maxsize=4096)
def _piece(text: str, source: str) -> _Piece:
    text, source = f"{text}\n", f"{source}\n"
    lines = tuple(filter(names_rank, source.splitlines())) if names_rank(source) else ()
    carriers = set()
    for line in filter(_gives_rank, lines):
        carriers.update(re.findall(r"(?:\.|^)(\w+) = |(\w+)=[^=,]*(?:==| in |_process|_zero)", line))
        if line.lstrip().startswith("return"):
            carriers.update(re.findall(r"def (\w+)()", text)[:1])
    if lines and "def " in text.partition("def ")[2]:  # It may be a decorator.
        carriers.update((f"@{name}", "") for name in re.findall(r"def (\w+)", text)[:1])
    workers = re.findall(r"spawn\(\s*(?:fn=)?(\w+)", text) if "spawn(" in text else ()
    unnamed = frozenset(name for name in map("".join, carriers) if not names_rank(name))
    return _Piece(text, source, lines, unnamed, tuple(workers))


def _gives_rank(line: str) -> bool:
    is_computed = re.search(
        r"==|!=| in |get_rank\(\)$|environ|getenv|_(process|index|zero)\b|(= |not )[\w.]*rank$", line
    )
    return bool(is_computed) and not line.lstrip().startswith(("if ", "elif ", "#"))


@lru_cache(maxsize=4096)
def _guarded(piece: _Piece, carriers: frozenset[str], has_own_loop: bool) -> frozenset[tuple[str, str]]:
    """The names that are called on some ranks only, each with what may decide that; and those of wrapped models."""
    text = piece.text
    header, _, definition = text.partition("def ")
    is_decorated = header.lstrip().startswith("@") and (names_rank(header) or any(map(header.__contains__, carriers)))
    found: set[tuple[str, str]] = set()
    if is_decorated or definition.startswith("_save("):
        found.update((RANK, name) for name in _called_in(definition.partition("(")[2]))
    for wrapping in re.finditer(_WRAPS, text):
        targets = text[text.rfind("\n", 0, wrapping.start()) + 1 : wrapping.start()]
        found.update((MODEL, name) for name in re.findall(r"\w+", targets))
    words = {RANK: bool(piece.lines or carriers), DATA: has_own_loop and not definition.startswith("forward(")}
    if not any(words.values()):
        return frozenset(found)
    derived = {RANK: set(carriers), DATA: set[str]()}
    for line in piece.lines:
        if re.search(_SHARE, line):
            found.add((DATA, _ANY))
        if _gives_rank(line):
            derived[RANK].update(re.findall(_ASSIGNED, line)[:1])
            if re.search(r"[(,] *[\w.()]+ == 0[,)]", line):  # A test's result is an argument.
                found.update((RANK, name) for name in _called_in(line))
    # A loop's test also reads what its body has assigned.
    for branch in sorted(re.finditer(_BRANCH, text), key=lambda branch: branch[0].lstrip().startswith("while")):
        test = piece.source[branch.start() : branch.end()]
        if test.lstrip().startswith("with") and "_first" not in test:
            continue
        for cause in filter(words.__getitem__, words):
            read = test if cause == RANK else re.sub(_ALIKE, "", test.replace('"', "'"))
            is_tested = names_rank(re.sub(_IS_LAUNCHED, "", read)) if cause == RANK else re.search(_DATA_WORDS, read)
            if is_tested or not derived[cause].isdisjoint(re.findall(r"\w+", read)):
                block = _block(text, branch)
                derived[cause].update(re.findall(_ASSIGNED, block), re.findall(_CHANGED, block))
                found.update((cause, name) for name in _skippable(text, branch.start(), block))
    return frozenset(found)


def _block(text: str, branch: re.Match[str]) -> str:
    """The whole statement, with its `elif` and `else`."""
    if branch[1] is None:
        return branch[0]
    end = re.compile(rf"\n[ \t]{{0,{len(branch[1])}}}(?!el(?:se|if)\b)[\w@]").search(text, branch.end())
    return text[branch.start() : end.start() if end else None]


def _skippable(text: str, start: int, block: str) -> frozenset[str]:
    if re.search(r"\b(?:_?exit|quit|SystemExit)\( *0? *\)", block):
        return frozenset([_ANY])
    if not (jumps := set(re.findall(r"\b(?:return|break|continue)\b", block))):
        return _called_in(block)
    is_in_loop = jumps != {"return"} or re.search(r"(?m)^\s+(?:for|while) ", text[:start])
    return _called_in(text.partition("(")[2] if is_in_loop else text[start:])
