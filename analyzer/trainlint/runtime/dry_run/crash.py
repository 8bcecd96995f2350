"""The exception that ended an attempt."""

from __future__ import annotations

import re
from typing import NamedTuple

from trainlint.runtime.dry_run.attempt import Attempt
from trainlint.triage.frames import frame_in
from trainlint.triage.wording import shortened

MOST_ERROR_LENGTH = 600
_OURS = "/dry_run/"
_WORKERS_TRACEBACK = r"(?s)^.*Original Traceback.*?\n(?=\w)"
# NCCL refuses mixed dtypes too.
_BESIDE_THE_POINT = r"device(\(type)?='?cpu'?|ProcessGroupGloo(?=::\w+: invalid tensor type)"
_STAGES = {
    r"fetch": "while loading data",
    r"_?save\w*": "while saving",
    r"_?(run_)?(evaluat|validat|predict)\w*|eval|val": "in evaluation",
    r"_?backward|_engine_run_backward": "in a backward pass",
    r"from_pretrained": "while loading the model",
    r"forward": "in a forward pass",
    r"step": "in the optimizer's step",
}


class Call(NamedTuple):
    path: str
    line: int
    function: str
    source: str
    in_project: bool


class Crash:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.event = attempt, attempt.failure or {}
        whole: str = self.event["error"]
        # A DataLoader's worker passes its frames on as text.
        quoted = filter(None, map(frame_in, whole.splitlines() if "Original Traceback" in whole else ()))
        self.calls = [Call(*frame) for frame in self.event["frames"]]
        self.calls += (Call(at.path, at.line, at.function, "", at.is_users) for at in quoted if _OURS not in at.path)
        self.last = self.calls[-1] if self.calls else Call("", 0, "", "", False)
        self.error = shortened(" ".join(re.sub(_WORKERS_TRACEBACK, "", whole).split()), MOST_ERROR_LENGTH)
        self.message = re.sub(_BESIDE_THE_POINT, "", " ".join(re.sub(_WORKERS_TRACEBACK, "", whole).split()))
        self.users_source = next((call.source for call in reversed(self.calls) if call.in_project), "")
        self.test = self.last.source if re.search(r"(?m)^\s*(assert|raise)\b|exit\(", self.last.source) else ""
        """The test that failed, where the code raised on purpose."""
        self.numbers = set(map(int, re.findall(r"(?<![\d_a-wyzA-Z.])\d{1,12}(?!\.?\d)", f"{self.message} {self.test}")))
        self.in_data = self.passes_through(r"_utils/fetch\.py$")

    def says(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.message))

    def passes_through(self, path: str, function: str = ".*") -> bool:
        return any(re.search(path, call.path) and re.fullmatch(function, call.function) for call in self.calls)

    @property
    def stage(self) -> str:
        doing = next((name for function, name in _STAGES.items() if self.passes_through("", function)), "")
        when = f"after step {self.event['steps']}" if self.event["steps"] else ""
        return ", ".join(filter(None, (doing, when))) or ("in the first step" if self.event["began"] else "at start-up")
