"""How far this rank has come, and its messages to trainlint."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from .job import Job
from .patching import confinement, in_project

with open(sys.argv[1], encoding="utf-8") as _file:
    job = Job(**json.load(_file))
_EVENTS = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND)


@dataclass
class Progress:
    rank: int = int(sys.argv[3])
    on_cpu: bool = True
    forwards: int = 0
    backwards: int = 0
    steps: int = 0
    trainer_steps: float = 0
    """While a library's trainer runs the loop, how many steps it would really take."""
    epoch_batches: float = float("inf")
    generated: bool = False
    told: set[str] = field(default_factory=set)


now = Progress()


class Inconclusive(BaseException):
    """The rehearsal cannot go on, through no fault of the job. No `except Exception` of the job's may swallow it."""


def tell(kind: str, **fields: Any) -> None:
    os.write(_EVENTS, json.dumps({"kind": kind, "rank": now.rank, **fields}).encode() + b"\n")


def tell_once(kind: str, **fields: Any) -> None:
    if (key := repr((kind, fields))) not in now.told:
        now.told.add(key)
        tell(kind, **fields)


def note(text: str) -> None:
    tell_once("note", text=text)


def reached(stage: str) -> None:
    tell_once("reached", stage=stage)


def shrunk(what: str, real: Iterable[int] = (), names: Iterable[str] = ()) -> None:
    """A failure that names these numbers or settings may be our doing."""
    tell_once("shrunk", what=what, real=sorted(set(real)), names=sorted(set(names)))


def callers() -> Iterator[FrameType]:
    """Innermost first, without the rehearsal's own."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if not is_ours(frame):
            yield frame
        frame = frame.f_back


def is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__package__") in (__package__, confinement.__name__)


def users_line() -> tuple[str, int] | None:
    frame = next((frame for frame in callers() if in_project(frame.f_code.co_filename)), None)
    return (os.path.abspath(frame.f_code.co_filename), frame.f_lineno) if frame else None
