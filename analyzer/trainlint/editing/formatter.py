"""Keeps a Python file or a notebook clean under `ruff format`, if it was."""

from __future__ import annotations

import json
import os
import sys

FORMAT_TIMEOUT_SECONDS = 30


def keep_formatted(path: str, before: bytes, after: bytes) -> bytes:
    """`after`, formatted by the project's ruff settings if these leave `before` as it is."""
    is_code = path.endswith(".py") or (path.endswith(".ipynb") and _saved_by_jupyter(before))
    if not is_code or before == after or _formatted(path, before) != before:
        return after
    return _formatted(path, after) or after


def _saved_by_jupyter(notebook: bytes) -> bool:
    """ruff writes all of a notebook in Jupyter's layout, which would change every line of any other."""
    try:
        layout = json.dumps(json.loads(notebook), indent=1, sort_keys=True, ensure_ascii=False)
        return layout.encode() == notebook.removesuffix(b"\n")
    except (ValueError, RecursionError):
        return False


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
