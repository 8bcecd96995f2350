"""Hands each change to the syntax of its file, and collects the edits."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import Protocol

from trainlint.editing import json_syntax, mappings, python_syntax, shell_syntax, yaml_syntax
from trainlint.editing.draft import Draft, Refused, Splice, erasure, indentation, line_before
from trainlint.editing.edits import read_text
from trainlint.editing.files import in_model_cache
from trainlint.model import (
    Change,
    Erase,
    InsertLine,
    RemoveKey,
    Replace,
    SetKey,
    SetValue,
    SetVersion,
    Span,
    UseLfLineEnds,
)
from trainlint.sources.discovery import kind_of
from trainlint.sources.documents import parse_document
from trainlint.sources.notebook import Notebook, read_notebook
from trainlint.sources.workspace import Unreadable, Workspace

TextChange = SetValue | SetKey | RemoveKey | InsertLine | Replace | Erase | UseLfLineEnds

# Keys are added before others are removed, so that a mapping is never empty in between.
_ORDER = (SetValue, Replace, Erase, SetKey, RemoveKey, InsertLine, UseLfLineEnds)
_SHELL_CELL = re.compile(r"\s*%%(?:bash|sh|script)\b")
_SHELL_LINE = re.compile(r"(?:\A|[^\\]\n|\A\n)[ \t]*[!%](?:[^\n]*\\\n)*[^\n]*\Z")
_REST_OF_COMMAND = re.compile(r"(?:[^\n]*\\\n)*[^\n]*")
_INTERPOLATION = re.compile(r"[{$][A-Za-z_]")


class Syntax(Protocol):
    """What each of the syntax modules offers. Offsets are into `content`; they raise `Refused`."""

    def set_value(self, content: str, start: int, end: int, value: object) -> list[Splice]: ...

    def set_key(self, content: str, start: int, end: int, keys: Sequence[str], value: object) -> list[Splice]: ...

    def remove_key(self, content: str, start: int, end: int) -> list[Splice]: ...


def text_edits(changes: Iterable[Change], workspace: Workspace, trial: bool = False) -> list[Replace] | None:
    """None if a change cannot be written down, clashes with another, or lies in a model cache.

    A notebook's edits are those of its JSON. A `trial` is never saved, so it may reach into a cache to learn whether
    editing a copy would help.
    """
    by_text: dict[tuple[str, int], list[TextChange]] = {}
    for change in changes:
        if not isinstance(change, SetVersion):
            span = _span_of(change)
            in_text = by_text.setdefault((span.path, span.cell), [])
            if change not in in_text:
                in_text.append(change)
    if not trial and any(in_model_cache(path) for path, _ in by_text):
        return None
    try:
        return [edit for (path, cell), in_text in by_text.items() for edit in _edits(path, cell, in_text, workspace)]
    except (Refused, Unreadable, UnicodeEncodeError):
        return None


def _span_of(change: TextChange) -> Span:
    if isinstance(change, UseLfLineEnds):
        return Span(change.path)
    if isinstance(change, InsertLine):
        return change.anchor
    return change.place if isinstance(change, SetKey) else change.span


def _edits(path: str, cell: int, changes: list[TextChange], workspace: Workspace) -> Iterator[Replace]:
    if any(_contradict(first, second) for first, second in combinations(changes, 2)):
        raise Refused("two changes set the same key")
    notebook = read_notebook(workspace, path) if cell else None
    if notebook and cell > len(notebook.cells):
        raise Refused("the notebook has no such cell")
    draft = Draft(notebook.cell(cell).text if notebook else read_text(workspace, path))
    for change in sorted(changes, key=lambda change: _ORDER.index(type(change))):
        _make(change, draft)
    if notebook:
        _check_interpolation(draft)
        yield from (_notebook_edit(notebook, cell, patch) for patch in _joined(draft.patches))
    else:
        _check_result(draft)
        yield from (Replace(draft.original.span(start, end), text) for start, end, text in _joined(draft.patches))


def _contradict(first: Change, second: Change) -> bool:
    if isinstance(first, SetKey) and isinstance(second, SetKey) and first.place == second.place:
        return all(one == other for one, other in zip(first.keys, second.keys, strict=False))
    if isinstance(first, SetValue | Replace) and isinstance(second, SetValue | Replace):
        return first.span == second.span
    return False


def _make(change: TextChange, draft: Draft) -> None:
    content = draft.content
    if isinstance(change, UseLfLineEnds):
        draft.rewrite(re.sub(r"\r+\n?", "\n", content))
        return
    span = _span_of(change)
    start, end = draft.locate(span, growing=isinstance(change, SetKey))
    if isinstance(change, Replace):
        draft.splice(start, end, change.text)
        if _repeated_keys(span, draft.content, start) > _repeated_keys(span, content, start):
            raise Refused("the new name is already given")
        return
    syntax = _syntax(span, content, start)
    if isinstance(change, Erase):
        draft.apply([erasure(content, start, end)])
    elif isinstance(change, SetValue):
        draft.apply(syntax.set_value(content, start, end, change.value))
    elif isinstance(change, SetKey) and change.keys and start < end:
        draft.apply(syntax.set_key(content, start, end, change.keys, change.value))
    elif isinstance(change, RemoveKey):
        draft.apply(syntax.remove_key(content, start, end))
    elif isinstance(change, InsertLine) and syntax is python_syntax:
        draft.apply(python_syntax.insert_line(content, start, change.text, change.where == "before"))
    else:
        raise Refused("the change has no form in this file")


def _syntax(span: Span, content: str, offset: int) -> Syntax:
    kind = kind_of(span.path)
    if span.cell:
        is_shell = _SHELL_CELL.match(content) or _SHELL_LINE.search(content, 0, offset)
        return shell_syntax if is_shell else python_syntax
    if kind == "python":
        return python_syntax
    if span.path.lower().endswith((".yaml", ".yml")):
        return yaml_syntax
    if kind == "config" or (kind is None and content.lstrip().startswith("{")):
        return json_syntax
    if kind == "notebook" or span.path.endswith((".toml", ".lock")):
        raise Refused("this kind of file is not edited")
    return shell_syntax


def _repeated_keys(span: Span, content: str, offset: int) -> int:
    """Flags are counted in the launch instead, since variables may bring them together from anywhere."""
    try:
        syntax = _syntax(span, content, offset)
    except Refused:
        return 0
    if syntax is python_syntax:
        return mappings.repeats(mappings.PYTHON, content, offset)
    if syntax is shell_syntax:
        content = shell_syntax.config_around(content, offset)
    document = parse_document(span.path, content, "json" if content.lstrip().startswith("{") else "yaml")
    return sum(quirk.kind == "duplicate-key" for quirk in document.quirks)


def _check_result(draft: Draft) -> None:
    """The file must still encode, and a config must still parse: a removed entry may have held a YAML anchor."""
    original = draft.original
    original.encode(draft.content)
    if kind_of(original.path) == "config":
        is_yaml = _syntax(Span(original.path), original.content, 0) is yaml_syntax
        if parse_document(original.path, draft.content, "yaml" if is_yaml else "json").problem:
            raise Refused("the config would not parse")


def _check_interpolation(draft: Draft) -> None:
    """IPython fills in a `!` command's `{name}` and `$name`, but none of them once it holds JSON's braces."""
    cell = draft.original.content
    for patch in draft.patches:
        start = _SHELL_LINE.search(cell, 0, patch.start) if "{" in patch.text else None
        if start and not _SHELL_CELL.match(cell):
            rest = _REST_OF_COMMAND.match(cell, patch.start)
            if rest and _INTERPOLATION.search(cell, start.start(), rest.end()):
                raise Refused("braces would stop the command's variables being filled in")


def _joined(patches: list[Splice]) -> list[Splice]:
    """Patches that touch become one, so that the order of the edits does not matter."""
    joined: list[Splice] = []
    for patch in patches:
        if joined and joined[-1].end == patch.start:
            joined[-1] = Splice(joined[-1].start, patch.end, joined[-1].text + patch.text)
        else:
            joined.append(patch)
    return joined


def _notebook_edit(notebook: Notebook, cell: int, patch: Splice) -> Replace:
    source, raw = notebook.cell(cell).text, notebook.text
    start, end = (notebook.offset(cell, *source.position(offset)) for offset in (patch.start, patch.end))
    # Jupyter saves each line of a cell as a string on a line of its own.
    is_listed = re.fullmatch(r'\s*"(?:[^"\\]|\\.)*', line_before(raw.content, start))
    line_break = f'\\n",{raw.newline}{indentation(raw.content, start)}"' if is_listed else "\\n"
    lines = (json.dumps(line, ensure_ascii=raw.content.isascii())[1:-1] for line in patch.text.split("\n"))
    return Replace(raw.span(start, end), line_break.join(lines))
