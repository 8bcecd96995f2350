"""functools, dataclasses, copy and other small helpers."""

from __future__ import annotations

import math
import re
import shlex
from typing import TYPE_CHECKING

from trainlint.script.containers import Dict, List
from trainlint.script.functions import ContextFunction, Partial, method
from trainlint.script.library import Table
from trainlint.script.objects import Class, Field, Instance, Record
from trainlint.script.stdlib.files import allow_attributes, deep_copy
from trainlint.script.stdlib.methods import pure, update_dict
from trainlint.script.values import (
    MISSING,
    NONE,
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Items,
    Native,
    Unknown,
    Value,
    constant,
    each,
)

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

MAX_PATTERN_REPEATS = 3
MAX_SEARCHED_TEXT = 120

table: Table[Evaluator] = Table()


@table.function("functools.partial")
def _partial(ev: Evaluator, call: Call, name: str) -> Value:
    return Partial(call.get(0), call.with_args(call.args[1:]))


@table.function("types.MethodType")
def _method_type(ev: Evaluator, call: Call, name: str) -> Value:
    return method(call.get(0), call.get(1))


@table.function("typing.cast")
def _cast(ev: Evaluator, call: Call, name: str) -> Value:
    return call.get(1)


@table.function("contextlib.contextmanager")
def _context_manager(ev: Evaluator, call: Call, name: str) -> Value:
    return ContextFunction(call.get(0))


@table.function("contextlib.nullcontext", "contextlib.suppress")
def _empty_context(ev: Evaluator, call: Call, name: str) -> Value:
    return Value()


@table.function("dataclasses.dataclass", "pydantic.dataclasses.dataclass")
def _dataclass(ev: Evaluator, call: Call, name: str) -> Value:
    if not call.args:
        return Native(lambda inner: _dataclass(ev, inner, name))
    if isinstance(cls := call.args[0], Class):
        cls.is_dataclass = True
    return cls


@table.function("dataclasses.field")
def _field(ev: Evaluator, call: Call, name: str) -> Value:
    init = call.get(None, "init", TRUE).truth() is not False
    default = call.keywords.get("default", UNKNOWN if call.more_keywords else MISSING)
    return Field(default, call.keywords.get("default_factory"), None, call.get(None, "metadata"), init)


@table.function("dataclasses.asdict")
def _asdict(ev: Evaluator, call: Call, name: str) -> Value:
    value = call.get(0)
    plain = isinstance(value, Instance) and value.cls is not None and value.cls.wholly_own
    return deep_copy(ev, value.as_dict()) if plain and isinstance(value, Instance) else SOMETHING


@table.function("copy.copy", "copy.deepcopy", "dataclasses.replace")
def _copy(ev: Evaluator, call: Call, name: str) -> Value:
    def copy(value: Value) -> Value:
        if isinstance(value, Dict | List):
            return value.copy(ev) if name == "copy.copy" and isinstance(value, Dict) else deep_copy(ev, value)
        if not isinstance(value, Instance):
            return value if isinstance(value, Const | Items | Unknown) else SOMETHING
        twin = value.copy()
        if isinstance(twin, Instance):
            twin.slots.update(call.keywords)
        return twin

    return each(call.get(0), copy)


@table.class_("argparse.Namespace", "types.SimpleNamespace")
def _namespace(ev: Evaluator, name: str) -> Instance:
    return Record(ev, name)


@table.function("easydict.EasyDict", "addict.Dict", "munch.Munch", "munch.munchify", "box.Box")
def _attribute_dict(ev: Evaluator, call: Call, name: str) -> Value:
    mapping = Dict(place=call.site)
    update_dict(ev, mapping, call)
    return allow_attributes(mapping)


@table.function("math.ceil", "math.floor", "math.sqrt", "shlex.split", "shlex.join", "shlex.quote")
def _compute(ev: Evaluator, call: Call, name: str) -> Value:
    module, _, function = name.partition(".")
    return pure(getattr(math if module == "math" else shlex, function), call)


@table.function("re.search", "re.match", "re.fullmatch")
def _search(ev: Evaluator, call: Call, name: str) -> Value:
    pattern, text = constant(call.get(0)), constant(call.get(1))
    if len(call.args) != 2 or call.keywords or not isinstance(pattern, str) or not isinstance(text, str):
        return UNKNOWN
    # The pattern is the user's, so only those that cannot backtrack for long are tried.
    repeats = len(re.findall(r"[*+{?]", pattern))
    if repeats > MAX_PATTERN_REPEATS or re.search(r"\)[*+{]|\[\[|--|&&", pattern) or len(text) > MAX_SEARCHED_TEXT:
        return UNKNOWN
    try:
        found = getattr(re, name.rpartition(".")[2])(pattern, text)
    except (re.error, OverflowError):
        return UNKNOWN
    return _Match(found) if found else NONE


class _Match(Value):
    def __init__(self, found: re.Match[str]) -> None:
        self.found = found

    def attribute(self, ev: Evaluator, name: str) -> Value | None:
        return Native(lambda call: pure(getattr(self.found, name), call)) if name in ("group", "groups") else None
