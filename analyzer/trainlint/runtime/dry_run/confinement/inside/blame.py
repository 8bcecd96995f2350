"""Tell the failures that confinement causes from the job's own."""

from __future__ import annotations

import os
import re
import traceback

from . import commands, view
from .notes import REFUSAL, in_project, system

_REFUSED = {
    r"Read-only file system|Permission denied|Operation not permitted|Invalid cross-device link|readonly database"
    r"|^(Database|Operational)Error: (not authorized|authorization denied)|^ReadonlyError": (
        "the system refused an access that trainlint could not redirect"
    ),
    r"No space left on device|Disk quota exceeded": "the scratch folder is full (TMPDIR says where it is made)",
    r"Network is unreachable|name resolution|OfflineModeIsEnabled|LocalEntryNotFoundError|(?i:offline mode)": (
        "it needs the network, which a rehearsal does not use"
    ),
}
_MISSING = re.compile(
    r"(?i)no such file|not exist|not found|FileNotFound|(unable to|failed to|cannot|can't) (open|find)"
)
_LINES_THAT_READ_OUTPUT = 10


def _only_in_scratch(path: str) -> bool:
    return os.path.exists(path) and not system.access(path, os.F_OK)


def _reason(error: BaseException) -> str | None:
    # By its text, since a DataLoader raises a worker's exception again as text.
    text = f"{type(error).__name__}: {error}"
    if refused := re.search(rf"{REFUSAL} .*?(?=: |['\")\n]|$)", text):
        return refused[0]
    for pattern, reason in _REFUSED.items():
        if re.search(pattern, text):
            return reason
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    through_view = bool(frames) and os.path.dirname(frames[-1][0]) == os.path.dirname(view.__file__)
    if _MISSING.search(text) and not through_view:
        for path in re.findall(r"[^\s'\"`:,()\0]*[/.][^\s'\"`:,()\0]*\w", text):
            if view.written(path) or ("o such file" in text and _only_in_scratch(os.path.dirname(path))):
                return f"native code that trainlint does not know looked for {path} outside the scratch folder"
    own = [(os.path.abspath(file), line) for file, line in frames if in_project(file)]
    for command, file, line in reversed(commands.skipped):
        nearby = own and line and own[-1][0] == file and 0 <= own[-1][1] - line <= _LINES_THAT_READ_OUTPUT
        if nearby or (line and _MISSING.search(text)):
            return f"it may need `{command}`, which a rehearsal does not run"
    return None


def caused(error: BaseException | None) -> str | None:
    """Why this failure may be confinement's doing, if it may."""
    seen = set()
    while error is not None and id(error) not in seen:
        if reason := _reason(error):
            return reason
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None
