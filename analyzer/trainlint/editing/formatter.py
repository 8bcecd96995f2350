"""Keeps a Python file clean under `ruff format`, if it was."""

from __future__ import annotations

import os
import sys

FORMAT_TIMEOUT_SECONDS = 30


def keep_formatted(path: str, before: bytes, after: bytes) -> bytes:
    """`after`, formatted by the project's ruff settings if these leave `before` as it is."""
    if not path.endswith(".py") or before == after or _formatted(path, before) != before:
        return after
    return _formatted(path, after) or after


def _formatted(path: str, content: bytes) -> bytes | None:
    import subprocess

    ruff = _installed_ruff()
    if ruff is None:
        return None
    command = [ruff, "format", "--no-cache", "--force-exclude", "--stdin-filename", path]
    try:
        return subprocess.run(
            command,
            input=content,
            capture_output=True,
            cwd=os.path.dirname(path),
            timeout=FORMAT_TIMEOUT_SECONDS,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _installed_ruff() -> str | None:
    """The one installed with trainlint. PATH and `import ruff` could both lead into the project that is checked."""
    import sysconfig

    folders = (sysconfig.get_path("scripts"), sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user")))
    name = "ruff.exe" if sys.platform == "win32" else "ruff"
    return next(filter(os.path.isfile, (os.path.join(folder, name) for folder in folders)), None)
