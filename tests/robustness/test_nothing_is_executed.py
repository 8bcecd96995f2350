"""Each file here would leave a mark if any part of it were run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.command_line import EXAMPLE, MODEL
from support.editor import environment
from support.projects import edited, write

MODULES = ("yaml", "libcst", "typer", "ruff", "packaging", "json", "dataclasses", "typing", "trainlint_rules")


def booby_trapped(root, mark):
    python, shell = f"open({str(mark)!r}, 'a').write(__name__)\n", f"touch {mark}"
    files = edited(EXAMPLE, "train.py", "def main", f"import helper\nos = __import__('os')\n{python}def main")
    files = edited(files, "train.py", "def main", f"os.system({shell!r})\nexec({python!r})\ndef main")
    files = edited(files, "train.sh", "torchrun", f"{shell}\na=$({shell})\nb=`{shell}`\neval '{shell}'\ntorchrun")
    programs = dict.fromkeys(("ruff", "git", ".venv/bin/python", ".venv/bin/ruff"), f"#!/bin/sh\n{shell}\n")
    files |= programs | {f"{name}.py": python for name in (*MODULES, "helper", "setup", "sitecustomize")}
    files |= {
        "m.py": MODEL,
        "Makefile": f"A := $(shell {shell})\nB != {shell}\ntrain:\n\tpython train.py $(A) $(B) --help\n",
        "tags.yaml": f"base_model: !!python/object/apply:os.system [{shell!r}]\ndatasets: []\n",
        ".git/HEAD": "ref: refs/heads/main\n",
        ".git/config": f"[core]\nfsmonitor = {shell}\npager = {shell}\n",
        ".git/objects/.keep": "",
        ".git/refs/.keep": "",
        ".venv/pyvenv.cfg": "home = /usr/bin\n",
        ".venv/lib/python3.11/site-packages/start.pth": f"import os; {python}",
        "plugin-1.0.dist-info/METADATA": "Name: plugin\nVersion: 1.0\n",
        "plugin-1.0.dist-info/entry_points.txt": "[trainlint.rules]\nplugin = helper\n",
    }
    write(root, files)
    for name in programs:
        (root / name).chmod(0o755)


@pytest.mark.parametrize(
    "start", [[Path(sys.executable).with_name("trainlint")], [sys.executable, "-m", "trainlint"]], ids=["script", "-m"]
)
@pytest.mark.parametrize(
    "arguments", [["check", "--fix", "--unsafe-fixes", "--python", ".venv"], ["check", "--output-format", "github"]]
)
def test_nothing_in_the_project_is_run(tmp_path, start, arguments):
    root, mark = tmp_path / "project", tmp_path / "mark"
    booby_trapped(root, mark)
    variables = environment(root, PATH=os.pathsep.join([str(root), os.defpath]))
    result = subprocess.run([*start, *arguments], cwd=root, env=variables, capture_output=True, text=True)
    assert (mark.read_text() if mark.exists() else None) is None
    assert "TL102" in result.stdout or result.stderr.startswith("Fixed ")
    assert "error" not in result.stderr
