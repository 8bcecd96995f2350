"""Runs the `trainlint` command in a project, and holds the small projects that its tests share."""

import contextlib
import gc
import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from support.projects import read
from trainlint.cli import main

REPOSITORY = Path(__file__).parents[2]
EXAMPLE = read(REPOSITORY / "examples" / "zero3-lora")
"""One run, with a TL102 error in train.py."""
MODEL = "from torch.utils.checkpoint import checkpoint\n\n\ndef forward(layer, x):\n    return checkpoint(layer, x)\n"
"""No run, and a TL101 warning on line 5."""


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def codes(self):
        return [finding["code"] for finding in self.json["findings"]]

    @property
    def entries(self):
        return [run["entry"] for run in self.json["runs"]]


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


def run(root, *arguments, **environment):
    """In this process, which is many times faster than starting one."""
    streams = [io.TextIOWrapper(io.BytesIO(), encoding="utf-8") for _ in range(2)]
    thresholds = gc.get_threshold()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(streams[0]),
        contextlib.redirect_stderr(streams[1]),
        pytest.raises(SystemExit) as stopped,
    ):
        patch.chdir(root)
        patch.setattr(os, "environ", _environment(root, environment))
        main(list(map(str, arguments)))
    gc.set_threshold(*thresholds)
    return Result(stopped.value.code, *(stream.detach().getvalue().decode() for stream in streams))


def check(root, *arguments, **environment):
    return run(root, "check", "--output-format", "json", *arguments, **environment)


def start(root, *arguments, python=(), stdout=subprocess.PIPE, **environment):
    """In a process of its own, with the options in `python` for the interpreter."""
    command = [sys.executable, *python, "-m", "trainlint", *arguments]
    env = _environment(root, environment)
    # A test run that was started in the background would hand down an ignored SIGINT.
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        command, cwd=root, env=env, stdout=stdout, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible
    )


def spawn(root, *arguments, **options):
    process = start(root, *arguments, **options)
    out, err = process.communicate(timeout=120)
    return Result(process.returncode, out, err)


def _environment(root, given):
    ours = ("GITHUB_", "NO_COLOR", "FORCE_COLOR", "HF_", "MODELSCOPE_", "VIRTUAL_ENV", "CONDA_PREFIX", "PRE_COMMIT")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    folders = {"TRAINLINT_CACHE_DIR": f"{root}-cache", "HF_HOME": f"{root}-hub"}
    return {**inherited, **folders, **{name: str(value) for name, value in given.items()}}
