"""A child of the training interpreter, and the requests that go to it."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from trainlint.runtime.doctor.probes.outcome import describe_death
from trainlint.triage.wording import shortened

Status: TypeAlias = Literal["passed", "failed", "skipped"]

START_SCRIPT = Path(__file__).parent / "probes" / "start.py"
MAX_ERROR_LENGTH = 600
GRACE_SECONDS = 5
"""The child enforces each time limit itself. This much later, it is killed from here."""
LAST_WORDS_BYTES = 1 << 16


@dataclass(frozen=True)
class Answer:
    status: Status
    value: Any
    """What the function returned, or else why it did not."""

    def __post_init__(self) -> None:
        if not self.passed:
            object.__setattr__(self, "value", shortened(self.value, MAX_ERROR_LENGTH))

    @property
    def passed(self) -> bool:
        return self.status == "passed"


class Worker:
    """Calls functions of the `probes` package. A child that dies gives a failed answer, and is replaced."""

    def __init__(self, interpreter: str, environment: Mapping[str, str], limit: int) -> None:
        self.interpreter = interpreter
        self.limit = limit
        self.forks = False
        """Whether `probe` runs in a fork of the child. Without one, probes share the child."""
        self.shared = False
        """Whether an earlier probe has run in the child itself, and may have left something behind."""
        self.environment = environment
        self._preparations: list[tuple[str, dict[str, Any]]] = []
        self._child: _Child | None = None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def prepare(self, function: str, **arguments: Any) -> Answer:
        """A call whose effect later ones rely on. If it passes, it is repeated in any later child."""
        answer = self.call(function, arguments)
        if answer.passed:
            self._preparations.append((function, arguments))
        return answer

    def probe(self, function: str, **arguments: Any) -> Answer:
        answer = self.call(function, arguments, fork=self.forks)
        self.shared = not self.forks
        if not self.forks and answer.status == "failed" and "CUDA error" in answer.value:
            self.stop()  # Such an error sticks to the process, and would fail every later probe.
        return answer

    def call(self, function: str, arguments: Mapping[str, Any], *, fork: bool = False, limit: int = 0) -> Answer:
        if self._child is None or not self._child.alive:
            self.stop()
            self._child = _Child(self.interpreter, self.environment)
            for preparation in self._preparations:
                self._child.ask(*preparation, fork=False, limit=self.limit)
        return self._child.ask(function, arguments, fork=fork, limit=limit or self.limit)

    def stop(self) -> None:
        if self._child:
            self._child.close()
        self._child, self.shared = None, False


class _Child:
    def __init__(self, interpreter: str, environment: Mapping[str, str]) -> None:
        self.alive = True
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._process = subprocess.Popen(
            [interpreter, str(START_SCRIPT)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            bufsize=0,
            start_new_session=True,
        )

    def ask(self, function: str, arguments: Mapping[str, Any], *, fork: bool, limit: int) -> Answer:
        assert self._process.stdin
        request = {"function": function, "arguments": arguments, "fork": fork, "limit": limit}
        logged = os.fstat(self._log.fileno()).st_size
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        try:
            return self._read_answer(limit + GRACE_SECONDS)
        except TimeoutError:
            self._kill()
            return Answer("failed", describe_death(-signal.SIGALRM, limit))
        except EOFError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS)
            self._kill()
            return Answer("failed", describe_death(self._process.wait(), limit) + self._last_words(logged))

    def _read_answer(self, seconds: int) -> Answer:
        assert self._process.stdout
        pending = b""
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            while selector.select(seconds):
                chunk = self._process.stdout.read(1 << 16)
                if not chunk:
                    raise EOFError
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    # A wrapper script or a `sitecustomize` can print before the child takes the pipe over.
                    if (start := line.find(b'{"status": ')) >= 0:
                        return Answer(**json.loads(line[start:]))
        raise TimeoutError

    def _last_words(self, since: int) -> str:
        start = max(since, os.fstat(self._log.fileno()).st_size - LAST_WORDS_BYTES)
        lines = os.pread(self._log.fileno(), LAST_WORDS_BYTES, start).decode(errors="replace").strip().splitlines()
        return f" after printing: {lines[-1].strip()}" if lines else ""

    def _kill(self) -> None:
        """End the child and its forks, which share its process group."""
        if self.alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self.alive = False

    def close(self) -> None:
        self._kill()
        # A process that is stuck in a GPU driver outlasts SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_SECONDS)
        for stream in (self._process.stdin, self._process.stdout, self._log):
            assert stream
            stream.close()
