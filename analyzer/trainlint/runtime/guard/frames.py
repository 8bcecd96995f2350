"""Reading the call stack, which shows what a model does however it imported its functions."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from trainlint.model import Span

MAX_NESTING = 4


def callers(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The frames that led to `frame`, or to here, innermost first."""
    caller = (frame or sys._getframe()).f_back
    while caller:
        yield caller
        caller = caller.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def span_of(frame: FrameType, line: int | None = None) -> Span:
    path, line = frame.f_code.co_filename, line or frame.f_lineno
    text = linecache.getline(path, line).rstrip()
    return Span(path, line, len(text) - len(text.lstrip()) + 1, line, len(text) + 1)


def is_a(value: object, *class_names: str) -> bool:
    """`isinstance` by name, so that no library is imported for the question."""
    return any(base.__name__ in class_names for base in type(value).__mro__)


def tensors_in(value: object, depth: int = MAX_NESTING) -> Iterator[Any]:
    """The tensors in nested lists, tuples and mappings."""
    import torch

    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)


def listed(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
