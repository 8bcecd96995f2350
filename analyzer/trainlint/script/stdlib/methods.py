"""Methods of strings, paths, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from trainlint.script.containers import Dict, List, Slice
from trainlint.script.convert import NotPlain, from_plain, to_plain
from trainlint.script.operators import MAX_TEXT, WIDE_FORMAT, bounded
from trainlint.script.stdlib import files
from trainlint.script.values import (
    MISSING,
    NONE,
    SOMETHING,
    UNKNOWN,
    Call,
    Const,
    Items,
    Native,
    Unknown,
    Value,
    constant,
    derived,
    doubt_of,
    or_else,
    reasons_of,
)

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

_TEXT_METHODS = frozenset(
    {"lower", "upper", "capitalize", "title", "casefold", "strip", "lstrip", "rstrip", "removeprefix", "removesuffix"}
    | {"split", "rsplit", "splitlines", "partition", "rpartition", "replace", "join", "format"}
    | {"startswith", "endswith", "find", "rfind", "index", "count", "isdigit", "isnumeric"}
)
_PATH_ATTRIBUTES = frozenset({"parent", "name", "stem", "suffix", "parts"})
_PATH_METHODS = frozenset({"joinpath", "with_suffix", "with_name", "as_posix", "is_absolute"})


def attribute(ev: Evaluator, owner: Const | Items | List | Dict, name: str) -> Value:
    if isinstance(owner, Dict):
        if owner.attribute_access and (own := owner.attribute(ev, name)):
            return own
        if owner.attribute_access and (name in owner.store.slots or name not in _DICT_METHODS):
            return owner.lookup(name)
        return Native(partial(_DICT_METHODS[name], ev, owner)) if name in _DICT_METHODS else MISSING
    if isinstance(owner, List):
        return (
            Native(partial(_list_method, ev, owner, name)) if hasattr(set if owner.is_set else list, name) else MISSING
        )
    if isinstance(owner, Items):
        return UNKNOWN
    if isinstance(owner.value, PurePosixPath):
        return _path_attribute(ev, owner, name)
    if isinstance(owner.value, str) and name in _TEXT_METHODS:
        return Native(partial(_text_method, owner, name))
    if isinstance(owner.value, str) and name in ("name", "value"):  # a library's string enumeration
        return owner
    return SOMETHING if hasattr(owner.value, name) else MISSING


def pure(function: Callable[..., Any], call: Call, *sources: Value) -> Value:
    """Really call a harmless function, if all of its arguments are known."""
    inputs = (*sources, *call.args, *call.keywords.values())
    try:
        if call.more_args or call.more_keywords:
            raise NotPlain
        result = function(*map(to_plain, call.args), **{key: to_plain(value) for key, value in call.keywords.items()})
        if bounded(result):
            return from_plain(result, reasons_of(*inputs))
    except (NotPlain, TypeError, ValueError, LookupError, ArithmeticError, AttributeError):
        pass
    return Unknown(doubt_of(*inputs), exists=True)


def _text_method(text: Const, name: str, call: Call) -> Value:
    longest = max((len(str(constant(arg))) for arg in (*call.args, *call.keywords.values())), default=0)
    if len(text.value) * longest > 100 * MAX_TEXT or (name == "format" and _risky_template(text.value)):
        return SOMETHING
    return pure(getattr(text.value, name), call, text)


def _risky_template(template: str) -> bool:
    fields = [part.partition("}")[0] for part in template.split("{")[1:]]
    return any(WIDE_FORMAT.search(field) or "." in field.partition(":")[0] or field.endswith(":") for field in fields)


def index_text(owner: Const, key: Value) -> Value:
    index = key.known if isinstance(key, Slice) else constant(key)
    try:
        return derived(owner.value[index], owner)
    except (TypeError, IndexError):
        return SOMETHING


def _path_attribute(ev: Evaluator, path: Const, name: str) -> Value:
    if name in _PATH_ATTRIBUTES:
        return from_plain(getattr(path.value, name), path.reasons)
    if name == "parents":
        return from_plain(tuple(path.value.parents), path.reasons)
    if name in _PATH_METHODS:
        return Native(lambda call: pure(getattr(path.value, name), call, path))
    return Native(partial(files.path_method, ev, path, name))


def _list_method(ev: Evaluator, owner: List, name: str, call: Call) -> Value:
    contents = owner.contents
    if name in ("append", "add"):
        owner.extend(ev, Items((call.get(0),)))
    elif name in ("extend", "update"):
        owner.extend(ev, ev.elements(call.get(0)))
    elif name == "copy":
        return List(contents, owner.is_set)
    elif name == "insert" and isinstance(index := constant(call.get(0)), int):
        owner.replace(ev, Items((*contents.items[:index], call.get(1), *contents.items[index:]), contents.sampled))
    elif name in ("pop", "remove", "discard") and (index := _position(contents, name, call)) is not None:
        owner.replace(ev, Items(contents.items[:index] + contents.items[index + 1 :]))
        return contents.items[index] if name == "pop" else NONE
    elif name in ("index", "count"):
        return pure(lambda items, item: getattr(items, name)(item), call.with_args([contents, *call.args]))
    else:
        if name in ("pop", "remove", "discard", "clear", "sort", "reverse", "insert"):
            owner.invalidate(ev, "a list is changed at run time")
        return UNKNOWN
    return NONE


def _position(contents: Items, name: str, call: Call) -> int | None:
    if not contents.exact or not contents.items:
        return None
    if name == "pop":
        index = constant(call.get(0, default=Const(-1)))
        return index % len(contents.items) if isinstance(index, int) else None
    wanted = call.get(0)
    return next((index for index, item in enumerate(contents.items) if item.joined(wanted)), None)


def _dict_pop(ev: Evaluator, owner: Dict, call: Call) -> Value:
    found = or_else(owner.find(call.get(0)), call.get(1, default=UNKNOWN))
    owner.set_item(ev, call.get(0), MISSING)
    return found


def _dict_setdefault(ev: Evaluator, owner: Dict, call: Call) -> Value:
    found = or_else(owner.find(call.get(0)), call.get(1))
    owner.set_item(ev, call.get(0), found)
    return found


def update_dict(ev: Evaluator, owner: Dict, call: Call) -> Value:
    for source in call.args:
        owner.update(ev, source)
    if call.more_keywords:
        owner.invalidate(ev, "some entries are computed at run time", deep=False)
    for key, value in call.keywords.items():
        ev.write(owner.store, key, or_else(value, owner.store[key]))
    owner.key_spans.update(call.keyword_spans.items())
    return NONE


def _dict_clear(ev: Evaluator, owner: Dict, call: Call) -> Value:
    for key, _ in owner.entries():
        ev.write(owner.store, key, MISSING)
    return NONE


_DICT_METHODS: dict[str, Callable[[Evaluator, Dict, Call], Value]] = {
    "get": lambda ev, owner, call: or_else(owner.find(call.get(0)), call.get(1, "default")),
    "items": lambda ev, owner, call: owner.view(Items),
    "keys": lambda ev, owner, call: owner.view(),
    "values": lambda ev, owner, call: owner.view(keys=False),
    "copy": lambda ev, owner, call: owner.copy(ev),
    "to_dict": lambda ev, owner, call: owner.copy(ev),
    "pop": _dict_pop,
    "setdefault": _dict_setdefault,
    "update": update_dict,
    "clear": _dict_clear,
}
