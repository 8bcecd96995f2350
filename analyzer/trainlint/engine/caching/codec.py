"""Our dataclasses as bytes. Unlike pickle, decoding can build nothing else and calls no other code."""

from __future__ import annotations

import dataclasses
import marshal
import sys
from enum import Enum, EnumMeta
from functools import cache
from itertools import pairwise
from typing import Any

from trainlint.masking import is_secret, mask
from trainlint.model import Doubt, Fact, Node, RejectedArgument, Word

_SCALARS = (str, int, float, bool, bytes, type(None))
_CONTAINERS: dict[str, Any] = {"list": list, "set": set, "frozenset": frozenset}


def encode(value: object) -> bytes | None:
    """None if the value holds an object of another kind, or a secret, which must not reach the disk."""
    try:
        return marshal.dumps(_flatten(value, {}))
    except (TypeError, ValueError, RecursionError):
        return None


def decode(data: bytes) -> Any:
    return _build(marshal.loads(data), {})


def _flatten(value: Any, seen: dict[int, Any]) -> Any:
    """A tuple becomes a list, which leaves tuples free to carry a tag. Shared objects stay shared."""
    kind: type = type(value)
    if kind in _SCALARS and kind is not str:
        return value
    if id(value) not in seen:
        if _holds_secret(value):
            raise ValueError
        flat: object
        if kind is str:
            flat = value
        elif kind is Doubt:
            flat = (_tag(kind), str(value), _flatten(value.cause, seen))
        elif kind is tuple:
            flat = [_flatten(item, seen) for item in value]
        elif kind is dict:
            flat = ("dict", *(_flatten(item, seen) for pair in value.items() for item in pair))
        elif isinstance(value, Enum):
            flat = (_tag(kind), value.value)
        elif kind in _CONTAINERS.values():
            flat = (kind.__name__, *(_flatten(item, seen) for item in value))
        else:
            tag, names = _layout(kind)
            flat = (tag, *(_flatten(getattr(value, name), seen) for name in names))
        seen[id(value)] = flat
    return seen[id(value)]


def _holds_secret(value: object) -> bool:
    """In a text, under a key, or in the word after a flag."""
    if isinstance(value, dict):
        return any(is_secret(str(name), text) for name, item in value.items() for text in _texts(item))
    if isinstance(value, tuple):
        words = (text for item in value for text in _texts(item))
        return any(flag.startswith("-") and is_secret(flag, text) for flag, text in pairwise(words))
    if isinstance(value, RejectedArgument):
        return _holds_secret({value.name: value.value})
    return isinstance(value, str) and mask(value) != value


def _texts(item: object) -> list[str]:
    found = (item.text if isinstance(item, Word) else item.value if isinstance(item, Node) else item,)
    return [text for text in (item.values if isinstance(item, Fact) else found) if isinstance(text, str)]


def _build(flat: Any, seen: dict[int, Any]) -> Any:
    if type(flat) in _SCALARS:
        return flat
    if id(flat) not in seen:
        items = [_build(item, seen) for item in flat]
        seen[id(flat)] = tuple(items) if type(flat) is list else _tagged(items[0], items[1:])
    return seen[id(flat)]


def _tagged(tag: str, items: list[Any]) -> object:
    if tag == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    return _CONTAINERS[tag](items) if tag in _CONTAINERS else _class(tag)(*items)


@cache
def _layout(kind: type) -> tuple[str, tuple[str, ...]]:
    return _tag(kind), tuple(field.name for field in dataclasses.fields(kind))


def _tag(kind: type) -> str:
    tag = f"{kind.__module__}:{kind.__qualname__}"
    _class(tag)
    return tag


@cache
def _class(tag: str) -> Any:
    module, _, name = tag.partition(":")
    found = getattr(sys.modules.get(module), name, None)
    is_data = dataclasses.is_dataclass(found) or isinstance(found, EnumMeta) or found is Doubt
    if not module.startswith(("trainlint.model.", "trainlint.engine.")) or not is_data:
        raise TypeError(f"{tag} is not one of our dataclasses or enums")
    return found
