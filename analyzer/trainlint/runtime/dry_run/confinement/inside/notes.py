"""Tell trainlint what the job asked for and did not get."""

from __future__ import annotations

import errno
import json
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

SCRATCH = os.environ.get("TRAINLINT_SCRATCH", "")
PROJECT = os.environ.get("TRAINLINT_PROJECT", "")
REFUSAL = "a rehearsal does not allow"
_INSTALLED = (
    *(f"{prefix}/{name}/" for prefix in (sys.prefix, sys.base_prefix) for name in ("bin", "lib", "lib64")),
    __file__.rpartition("confinement/")[0],  # the rest of the rehearsal
)
system: Any = types.SimpleNamespace(**vars(os))  # the functions as they were before any was replaced


def within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def in_project(file: str) -> bool:
    installed = "-packages/" in file or file.startswith(_INSTALLED)
    return not installed and not file.startswith("<") and within(os.path.realpath(file), PROJECT)


def callers() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back


def append(name: str, line: str) -> None:
    handle = system.open(f"{SCRATCH}/{name}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.write(handle, f"{line}\n".encode())
    os.close(handle)


def note(kind: str, what: str) -> tuple[str | None, int | None]:
    """Returns the project's file and line that asked."""
    places = ((frame.f_code.co_filename, frame.f_lineno) for frame in callers())
    place = next(((os.path.abspath(file), line) for file, line in places if in_project(file)), (None, None))
    append("notes", json.dumps([kind, what, *place]))
    return place


def refusal(what: str, number: int = errno.EPERM) -> OSError:
    note("blocked", what)
    return OSError(number, f"{REFUSAL} {what}")
