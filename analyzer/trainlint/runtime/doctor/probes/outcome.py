"""The ways in which a probe ends without passing."""

from __future__ import annotations

import contextlib
import signal


class Skip(Exception):
    """The probe cannot run here."""


class Wrong(Exception):
    """The probe ran to its end, and the result is wrong."""


def describe_error(error: BaseException) -> str:
    text = str(error) if isinstance(error, (Skip, Wrong)) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())


def describe_death(code: int, limit: int) -> str:
    """Why a process gave no answer, from its exit code; a negative one is a signal."""
    if code == -signal.SIGALRM:
        return f"hung: no result after {limit} s"
    with contextlib.suppress(ValueError):
        return f"crashed with {signal.Signals(-code).name}"
    return f"exited with status {code}"
