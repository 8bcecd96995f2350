"""Our dataclasses as bytes. Unlike plain pickle, decoding can build nothing else and calls no other code."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import Enum, EnumMeta
from functools import cache
from itertools import pairwise
from operator import attrgetter
from typing import Any

from trainlint.masking import is_secret, mask
from trainlint.model import Doubt, Fact, Node, RejectedArgument, Word

_MAY_HOLD_SECRETS = (str, tuple, dict, RejectedArgument)


def encode(value: object) -> bytes | None:
    """None if the value holds an object of another kind, or a secret, which must not reach the disk."""
    encoder = _Encoder(data := io.BytesIO())
    try:
        encoder.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
        return None
    # The memo has each text, container and instance once.
    parts = (part for _, part in encoder.memo.copy().values() if isinstance(part, _MAY_HOLD_SECRETS))
    return None if any(map(_holds_secret, parts)) else data.getvalue()


def decode(data: bytes) -> Any:
    return _Decoder(io.BytesIO(data)).load()


class _Encoder(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle shows it all but the built-in containers and scalars, classes and functions included."""
        kind: type = type(value)
        if arguments := _arguments_of(kind):
            return kind, arguments(value)
        if callable(value):
            _our_class(value.__module__, value.__qualname__)
        return NotImplemented


@cache
def _arguments_of(kind: Any) -> Callable[[Any], tuple[object, ...]] | None:
    """What to call a class with. A dataclass with slots would otherwise look its fields up for each instance."""
    if issubclass(kind, Enum):  # Early releases of Python 3.11 would rebuild a member with `getattr`.
        return lambda member: (member.value,)
    names = [field.name for field in fields(kind)] if is_dataclass(kind) and "__slots__" in vars(kind) else []
    return attrgetter(*names) if len(names) > 1 and tuple(names) == kind.__match_args__ else None


class _Decoder(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _our_class(module, name)


def _our_class(module: str, name: str) -> Any:
    found = getattr(sys.modules.get(module), name, None)
    is_data = is_dataclass(found) or isinstance(found, EnumMeta) or found is Doubt
    if not module.startswith(("trainlint.model.", "trainlint.engine.")) or not is_data:
        raise TypeError(f"{module}.{name} is not one of our dataclasses or enums")
    return found


def _holds_secret(value: object) -> bool:
    """In a text, under a key, or in the word after a flag."""
    if isinstance(value, str):
        return mask(value) != value
    if isinstance(value, dict):
        return any(is_secret(str(name), text) for name, item in value.items() for text in _texts(item))
    if isinstance(value, tuple):
        words = (text for item in value for text in _texts(item))
        return any(flag.startswith("-") and is_secret(flag, text) for flag, text in pairwise(words))
    return isinstance(value, RejectedArgument) and _holds_secret({value.name: value.value})


def _texts(item: object) -> list[str]:
    found = (item.text if isinstance(item, Word) else item.value if isinstance(item, Node) else item,)
    return [text for text in (item.values if isinstance(item, Fact) else found) if isinstance(text, str)]
