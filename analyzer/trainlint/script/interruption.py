"""Lets a caller stop an evaluation that is no longer wanted."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_unwanted: ContextVar[Callable[[], bool] | None] = ContextVar("is_unwanted", default=None)


class Interrupted(BaseException):
    """No Exception, which the engine would take for a failure of the analysis, and remember."""


@contextmanager
def interrupted_once(is_unwanted: Callable[[], bool] | None) -> Iterator[None]:
    token = _is_unwanted.set(is_unwanted)
    try:
        yield
    finally:
        _is_unwanted.reset(token)


def stop_if_unwanted() -> None:
    if (is_unwanted := _is_unwanted.get()) and is_unwanted():
        raise Interrupted
