"""Small projects with a launch script, and real bash to compare with."""

import os
import shutil
import subprocess

import pytest

from trainlint.launch import find_launches
from trainlint.sources.workspace import Workspace

BASH = shutil.which("bash")
needs_bash = pytest.mark.skipif(BASH is None, reason="bash is not installed")


def find(folder, script, files=None, name="run.sh", arguments=()):
    for path, content in {"train.py": "", **(files or {}), name: script}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return find_launches(str(folder / name), Workspace(), str(folder), arguments)


def launch_of(folder, script, files=None, name="run.sh"):
    found = find(folder, script, files, name)
    assert found.problems == ()
    (launch,) = found.launches
    return launch


def texts(words):
    return [word.text for word in words]


def text_at(span):
    with open(span.path, encoding="utf-8") as file:
        lines = file.read().split("\n")[span.line - 1 : span.end_line]
    lines[-1] = lines[-1][: span.end_column - 1]
    return "\n".join(lines)[span.column - 1 :]


def bash_arguments(folder, name="run.sh"):
    """What each `python train.py` really receives, by way of a stub that prints its arguments."""
    stub = folder / "stubs" / "python"
    stub.parent.mkdir(exist_ok=True)
    stub.write_text(
        """#!/bin/sh\nshift\nfor word; do printf '%s\\0' "$word"; done >>"$SEEN"\nprintf '\\1' >>"$SEEN"\n"""
    )
    stub.chmod(0o755)
    seen = folder / "stubs" / "seen"
    seen.write_text("")
    environment = {"PATH": f"{stub.parent}{os.pathsep}{os.environ['PATH']}", "SEEN": str(seen)}
    subprocess.run(
        [BASH, str(folder / name)],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    return [call.split("\0")[:-1] for call in seen.read_bytes().decode().split("\1")[:-1]]
