"""Which interpreter trains."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys

from trainlint.settings import UsageError


def find_interpreter(named: str | None) -> str:
    """`named` is an interpreter or an environment's folder. Links stay as they are, since a venv's point out of it."""
    if named is None:
        return _default_interpreter()
    candidates = [os.path.join(named, "bin", name) for name in ("python", "python3")] if os.path.isdir(named) else []
    found = next(filter(None, map(shutil.which, [*candidates, named, os.path.abspath(named)])), None)
    if found is None:
        raise UsageError(f"--python: {named} is neither a Python interpreter nor an environment that has one")
    return os.path.abspath(found)


def _default_interpreter() -> str:
    """trainlint's own if it has torch. Otherwise it was installed apart, as pipx does, and the job's is on PATH."""
    if importlib.util.find_spec("torch"):
        return sys.executable
    return os.path.abspath(shutil.which("python") or shutil.which("python3") or sys.executable)
