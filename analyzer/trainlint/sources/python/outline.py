"""Where the statements of a block start and end, found from indentation and brackets in masked source."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

_HEADER = re.compile(r"[ \t\f]*(?:async[ \t\\\n]+)?(def|class)[ \t\\\n]+([^\x00-/:-@\[-^`{-\x7f]+)")
_INNER_DEFINITION = re.compile(r"\n[ \t]+(?:def|class) ")
_NEVER_IN_BRACKETS = re.compile(r"(?:async +def|def|class|import|from +[\w.]+ +import)[ \t]")
_CLAUSE = re.compile(r"(?:else|elif|except|finally)\b")
_DECORATOR = re.compile(r"@[ \t]*([\w.]*)")
_FIRST_LINE = re.compile(r"^(?:[ \t]*\f)*([ \t]*)[^ \t\f\n]", re.MULTILINE)


class Cut(NamedTuple):
    """One logical line with its block, clauses and decorators, as offsets. It starts at the start of a line."""

    start: int
    end: int
    indent: str
    kind: Literal["def", "class", "other"]
    header: int
    """Where the line after the decorators starts."""
    name: str = ""
    decorators: tuple[str, ...] = ()


def split_block(masked: str, start: int, end: int) -> list[Cut]:
    """The statements between two offsets, at the indentation of the first."""
    first = _FIRST_LINE.search(masked, start, end)
    if not first:
        return []
    indent = first[1]
    heads = [(first.start(), first.end() - 1), *_logical_lines(masked, first.start(), end, indent)]
    heads = [head for head in heads if head is heads[0] or not _CLAUSE.match(masked, head[1])]
    cuts: list[Cut] = []
    decorators: list[str] = []
    begin = first.start()
    for (line, word), (following, _) in zip(heads, [*heads[1:], (end, end)], strict=True):
        decorator = _DECORATOR.match(masked, word)
        if decorator and following < end:
            decorators.append(decorator[1])
            continue
        if header := _HEADER.match(masked, word, following):
            kind: Literal["def", "class"] = "def" if header[1] == "def" else "class"
            cuts.append(Cut(begin, following, indent, kind, line, header[2], tuple(decorators)))
        else:
            cuts.append(Cut(begin, following, indent, "other", line))
        begin, decorators = following, []
    return cuts


def members_of(masked: str, cut: Cut) -> list[Cut]:
    """The statements in a definition's body; none where that is on the header's line."""
    by, own = cut.start, _members_in(masked[cut.start : cut.end], cut.header - cut.start)
    return [Cut(m.start + by, m.end + by, m.indent, m.kind, m.header + by, m.name, m.decorators) for m in own]


@lru_cache(maxsize=256)
def _members_in(masked: str, header: int) -> list[Cut]:
    """Remembered, since an edit leaves all of a file's classes but one as they were."""
    start = next((line for line, _ in _logical_lines(masked, header, len(masked), None)), None)
    return split_block(masked, start, len(masked)) if start and masked[header:start].rstrip().endswith(":") else []


def open_brackets(masked: str, start: int, end: int) -> int:
    count = masked[start:end].count
    return count("(") + count("[") + count("{") - count(")") - count("]") - count("}")


def _logical_lines(masked: str, start: int, end: int, indent: str | None) -> Iterator[tuple[int, int]]:
    """The line start and first word of each logical line after the first, at this indentation or at any."""
    depth = 0
    for line in _line_pattern(indent).finditer(masked, start, end):
        depth += open_brackets(masked, start, line.start())
        if depth and (inner := [*_INNER_DEFINITION.finditer(masked, start, line.start())]):
            # A bracket left open in one method must not swallow what follows the class.
            depth = open_brackets(masked, inner[-1].start(), line.start())
        start = line.start()
        if (depth <= 0 and masked[start - 1] != "\\") or (depth > 0 and _NEVER_IN_BRACKETS.match(masked, line.end())):
            depth = 0
            yield start + 1, line.end()


@lru_cache(maxsize=32)
def _line_pattern(indent: str | None) -> re.Pattern[str]:
    margin = r"[ \t\f]*" if indent is None else rf"(?:[ \t\f]*\f)?{indent}"
    return re.compile(rf"\n{margin}(?=[^ \t\f\n])")
