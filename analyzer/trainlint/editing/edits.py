"""Text edits, and what they make of a file."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import groupby

from trainlint.masking import mask
from trainlint.model import Replace
from trainlint.sources.notebook import MAX_NOTEBOOK_BYTES
from trainlint.sources.text import Text, decode
from trainlint.sources.workspace import Workspace


def edited_contents(edits: Iterable[Replace], workspace: Workspace) -> dict[str, bytes]:
    """Each edited file, in its own encoding. Raises ValueError if edits overlap."""
    contents = {}
    ordered = sorted(dict.fromkeys(edits), key=lambda edit: edit.span)
    for path, in_file in groupby(ordered, key=lambda edit: edit.span.path):
        text, pieces, done = read_text(workspace, path), [], 0
        for edit in in_file:
            start, end = text.offsets(edit.span)
            if start < done:
                raise ValueError("two edits rewrite the same text")
            pieces.append(text.content[done:start] + edit.text)
            done = end
        contents[path] = text.encode("".join(pieces) + text.content[done:])
    return contents


def unified_diff(name: str, before: bytes, after: bytes, exact: bool = False) -> str:
    """As `diff -u` prints it, with the file's own line ends. With `exact`, `surrogateescape` gives back its bytes."""
    texts = [raw.decode(errors="surrogateescape") if exact else decode(name, raw).content for raw in (before, after)]
    diff = _diff(name, texts, context=3)
    # A patch whose context was masked would not apply, so one near a secret has none.
    return diff if diff == _diff(name, map(mask, texts), context=3) else _diff(name, texts, context=0)


def _diff(name: str, texts: Iterable[str], context: int) -> str:
    import difflib

    old, new = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in texts)
    header = f"{name}\t" if " " in name else name  # Without the tab, `patch` ends the name at its first space.
    lines = difflib.unified_diff(old, new, header, header, n=context)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def read_text(workspace: Workspace, path: str) -> Text:
    return workspace.parsed(path, decode, MAX_NOTEBOOK_BYTES)
