"""What trainlint needs to know of an exception, in order to say whose fault it is."""

from __future__ import annotations

import dis
import itertools
import linecache
import os
import pickle
import re
import traceback
from types import FrameType
from typing import Any

from .patching import confinement, in_project
from .progress import Inconclusive, is_ours, now

_FOR_THE_JOB = ("for_the_job", "turns", "__torch_function__", "refuse_unless")
_LINES_ABOVE_A_RAISE = 3


def describe(error: BaseException) -> dict[str, Any]:
    every = list(traceback.walk_tb(error.__traceback__))
    if isinstance(error, SystemExit) and error.__context__:
        error = error.__context__
        inner = list(traceback.walk_tb(error.__traceback__))
        every = [*itertools.takewhile(lambda step: step[0] is not (inner or every)[0][0], every), *inner]
    kind = type(error)
    name = kind.__qualname__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__name__}"
    frames = [(frame, line) for frame, line in every if not is_ours(frame) and "runpy" not in frame.f_code.co_filename]
    text = f"{name}: {error}".removesuffix(": ")
    if isinstance(error, SystemExit):  # argparse and the like say why just before they exit.
        text += "".join(f": {frame.f_locals['message']}" for frame, _ in frames[-1:] if "message" in frame.f_locals)
    return {
        "error": text,
        "frames": [_frame(frame, line) for frame, line in frames],
        "excuse": _excuse(error, [frame for frame, _ in every]),
        "unset": isinstance(error, NameError) and bool(frames) and _is_assigned_somewhere(error, frames[-1][0]),
        "steps": now.steps,
        "began": bool(now.forwards),
        "generated": now.generated,
    }


def _frame(frame: FrameType, line: int) -> list[Any]:
    path = frame.f_code.co_filename
    source = linecache.getline(path, line)
    if re.match(r"\s*(raise|(sys\.)?exit)\b", source):
        source = "".join(linecache.getlines(path)[max(line - 1 - _LINES_ABOVE_A_RAISE, 0) : line])
    return [
        path if path.startswith("<") else os.path.abspath(path),
        line,
        frame.f_code.co_name,
        source,
        in_project(path),
    ]


def _excuse(error: BaseException, frames: list[FrameType]) -> str | None:
    if isinstance(error, Inconclusive):
        return str(error)
    if re.search("__trainlint__|trainlint_rehearsal", str(error)) and isinstance(
        error, (NameError, ImportError, pickle.PickleError)
    ):
        return "the job's code was sent to a new interpreter, where the rehearsal does not reach"
    if reason := confinement.caused(error):
        return str(reason)
    last = [frame for frame in frames if frame.f_globals.get("__package__") in (__package__, "flash_attn")][-1]
    if last.f_code.co_name not in _FOR_THE_JOB:
        return f"trainlint's `{last.f_code.co_name}` could not handle this job"
    return None


def _is_assigned_somewhere(error: BaseException, frame: FrameType) -> bool:
    """Then a step that was left out might have set it. A misspelt name is assigned nowhere."""
    name = re.search(r"'(\w+)'", str(error))
    stored = {step.argval for step in dis.get_instructions(frame.f_code) if step.opname.startswith("STORE")}
    return not name or name[1] in stored or name[1] in frame.f_code.co_freevars
