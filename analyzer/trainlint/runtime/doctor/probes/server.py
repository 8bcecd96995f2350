"""Answer requests, one JSON line each, by calling a function of this package."""

from __future__ import annotations

import importlib
import json
import os
import signal
import sys
from typing import Any, TextIO

from .outcome import Skip, describe_death, describe_error


def serve() -> None:
    # Libraries print and prompt, from C as well, so the two pipes move out of their reach.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for line in requests:
        request = json.loads(line)
        if request["fork"]:
            _answer_from_fork(request, answers)
        else:
            _send(_call(request), answers)
    os._exit(0)  # The libraries' exit handlers are slow, and hang after a failed collective.


def _call(request: dict[str, Any]) -> dict[str, Any]:
    # The alarm's default action ends the process, even inside a C call that never returns.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(request["limit"])
    try:
        module, name = request["function"].split(".")
        function = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        return {"status": "passed", "value": function(**request["arguments"])}
    except BaseException as error:
        return {"status": "skipped" if isinstance(error, Skip) else "failed", "value": describe_error(error)}
    finally:
        signal.alarm(0)


def _answer_from_fork(request: dict[str, Any], answers: TextIO) -> None:
    """A fork has the libraries already imported, and takes whatever the probe breaks away with it."""
    sys.stdout.flush()
    sys.stderr.flush()
    read_end, write_end = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            _send(_call(request), os.fdopen(write_end, "w"))
        finally:
            os._exit(0)
    os.close(write_end)
    with os.fdopen(read_end) as pipe:
        line = pipe.readline()
    status = os.waitpid(pid, 0)[1]
    code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    _send(json.loads(line) if line else {"status": "failed", "value": describe_death(code, request["limit"])}, answers)


def _send(answer: dict[str, Any], stream: TextIO) -> None:
    stream.write(json.dumps(answer) + "\n")
    stream.flush()
