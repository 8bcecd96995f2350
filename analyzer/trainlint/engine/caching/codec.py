"""Our dataclasses as bytes. Unlike plain pickle, decoding can build nothing else and calls no other code."""

from __future__ import annotations

import io
import pickle
import sys
from dataclasses import is_dataclass
from enum import Enum, EnumMeta
from itertools import pairwise
from typing import Any

from trainlint.masking import is_secret, mask
from trainlint.model import Doubt, Fact, Node, RejectedArgument, Word


def encode(value: object) -> bytes | None:
    """None if the value holds an object of another kind, or a secret, which must not reach the disk."""
    try:
        _Encoder(data := io.BytesIO()).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
        return None
    return data.getvalue()


def decode(data: bytes) -> Any:
    return _Decoder(io.BytesIO(data)).load()


class _Encoder(pickle.Pickler):
    def persistent_id(self, value: Any) -> None:
        """Pickle shows it every object, classes and functions included."""
        if callable(value):
            _our_class(value.__module__, value.__qualname__)
        elif _holds_secret(value):
            raise pickle.PicklingError

    def reducer_override(self, value: object) -> Any:
        """Early releases of Python 3.11 would rebuild a member with `getattr`."""
        return (type(value), (value.value,)) if isinstance(value, Enum) else NotImplemented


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
