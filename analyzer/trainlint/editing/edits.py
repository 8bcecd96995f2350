"""Text edits, and what they make of a file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

from trainlint.masking import mask
from trainlint.sources.notebook import MAX_NOTEBOOK_BYTES
from trainlint.sources.text import Text, decode
from trainlint.sources.workspace import Workspace


@dataclass(frozen=True, slots=True)
class TextEdit:
    """`text` goes between two offsets into the decoded file; for a notebook, that is its JSON."""

    path: str
    start: int
    end: int
    text: str


def overlap(edits: Iterable[TextEdit]) -> bool:
    """Whether two different edits rewrite the same text."""
    return any(first.path == second.path and first.end > second.start for first, second in pairwise(_in_order(edits)))


def edited_contents(edits: Iterable[TextEdit], workspace: Workspace) -> dict[str, bytes]:
    """Each edited file, in its own encoding. Raises ValueError if edits overlap."""
    ordered = _in_order(edits)
    if overlap(ordered):
        raise ValueError("two edits rewrite the same text")
    contents = {}
    for path, in_file in groupby(ordered, key=lambda edit: edit.path):
        text = read_text(workspace, path)
        contents[path] = text.encode("".join(_pieces(text.content, in_file)))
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
    return decode(path, workspace.read_bytes(path, MAX_NOTEBOOK_BYTES))


def _in_order(edits: Iterable[TextEdit]) -> list[TextEdit]:
    return sorted(dict.fromkeys(edits), key=lambda edit: (edit.path, edit.start, edit.end))


def _pieces(content: str, edits: Iterable[TextEdit]) -> Iterator[str]:
    done = 0
    for edit in edits:
        yield content[done : edit.start] + edit.text
        done = edit.end
    yield content[done:]
