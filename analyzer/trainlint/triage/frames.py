"""The frames of a traceback, and which of them are the user's."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

FORMS = (
    re.compile(r'\s*File "(?P<path>[^"]+)", line (?P<line>\d{1,9})(?:, in(?: (?P<function><\w+>|\w+(?![\w(.])))?)?'),
    re.compile(r"\s*│ (?P<path>[^\s│]+\.py):(?P<line>\d{1,9}) in (?P<function>[\w<>]+)?"),  # rich
    re.compile(r"\s*File (?P<path>\S+\.py):(?P<line>\d{1,9})(?:, in (?P<function>[\w.<>]+))?"),  # IPython
    re.compile(r"\s*(?P<path>Cell In ?\[\d+\]), line (?P<line>\d{1,9})(?:, in (?P<function>[\w.<>]+))?"),
)
# Hub model code, which transformers copies to a modules cache, matches none of these: the user can change it.
_LIBRARY = re.compile(
    r"/(?:site|dist)-packages/|/lib(?:64)?/python\d[\d.]*/|/Python\d+/Lib/|^<(?!ipython)|/bin/[\w-]+$"
    r"|/src/(?:transformers|peft|accelerate|diffusers)/|/trl/trainer/"
    r"|/deepspeed/(?:runtime|utils|comm|ops|accelerator|launcher|__init__\.py)"
    r"|/torch/(?:nn|autograd|utils|distributed|optim|amp|cuda|_\w+)\b"
)


@dataclass(frozen=True)
class Frame:
    path: str
    line: int
    function: str

    @property
    def is_users(self) -> bool:
        return not _LIBRARY.search(self.path.replace("\\", "/"))

    @property
    def is_top_level(self) -> bool:
        return self.function == "<module>" or self.path.startswith("Cell In")


def users_last(frames: Sequence[Frame]) -> Frame | None:
    return next((frame for frame in reversed(frames) if frame.is_users), None)


def frame_in(text: str) -> Frame | None:
    match = next(filter(None, (form.match(text) for form in FORMS)), None)
    return Frame(match["path"], int(match["line"]), match["function"] or "") if match else None
