"""A text under edit. Changes are made one after another, so that each sees what the others did."""

from __future__ import annotations

import re
from typing import NamedTuple

from trainlint.model import Span
from trainlint.sources.text import Text

_REST_OF_LINE = re.compile(r"([^\r\n]*)(?:\r\n|\r|\n)?")


class Refused(Exception):
    """A change cannot be written down without guessing, or it clashes with another."""


class Splice(NamedTuple):
    start: int
    end: int
    text: str = ""


class Draft:
    def __init__(self, original: Text) -> None:
        self.original = original
        self.content = original.content
        self.patches: list[Splice] = []
        """In order, with offsets into the original."""

    def locate(self, span: Span, growing: bool = False) -> tuple[int, int]:
        """Where a span of the original is now. A `growing` one takes in what was added at its end."""
        start, end = self.original.offsets(span)
        if span.line > len(self.original.line_starts) or start > end:
            raise Refused("the span lies outside the file")
        now_start, now_end = start, end
        for patch in self.patches:
            if patch.start < start < patch.end or patch.start < end < patch.end:
                raise Refused("another change rewrites this text")
            if patch.end <= start:
                now_start += _growth(patch)
            if patch.end <= start or (patch.end <= end and (patch.start < end or growing)):
                now_end += _growth(patch)
        return now_start, now_end

    def apply(self, splices: list[Splice]) -> None:
        """Offsets are into the present content, and a line feed stands for the file's own line end."""
        for start, end, text in sorted(splices, reverse=True):
            self.splice(start, end, re.sub(r"\r?\n", self.original.newline, text))

    def rewrite(self, content: str) -> None:
        if content != self.content:
            self.content = content
            self.patches = [Splice(0, len(self.original.content), content)]

    def splice(self, start: int, end: int, text: str) -> None:
        """Text that an earlier change added may be edited again; text that it replaced may not."""
        if self.content[start:end] == text:
            return
        before: list[Splice] = []
        after: list[Splice] = []
        low, high, shift, absorbed = start, end, 0, 0
        for patch in self.patches:
            patch_start = patch.start + shift + absorbed
            patch_end = patch_start + len(patch.text)
            if patch_end <= start:
                before.append(patch)
                shift += _growth(patch)
            elif patch_start >= end:
                after.append(patch)
            elif patch.text and patch.start < patch.end:
                raise Refused("another change rewrites this text")
            else:
                low, high = min(low, patch_start), max(high, patch_end)
                absorbed += _growth(patch)
        merged = Splice(low - shift, high - shift - absorbed, self.content[low:start] + text + self.content[end:high])
        self.patches = [*before, merged, *after]
        self.content = self.content[:start] + text + self.content[end:]


def _growth(patch: Splice) -> int:
    return len(patch.text) - (patch.end - patch.start)


def line_start(content: str, offset: int) -> int:
    return max(content.rfind("\n", 0, offset), content.rfind("\r", 0, offset)) + 1


def line_end(content: str, offset: int) -> int:
    match = _REST_OF_LINE.match(content, offset)
    return match.end(1) if match else len(content)


def next_line(content: str, offset: int) -> int:
    match = _REST_OF_LINE.match(content, offset)
    return match.end() if match else len(content)


def line_before(content: str, offset: int) -> str:
    """The part of its line that precedes `offset`."""
    return content[line_start(content, offset) : offset]


def indentation(content: str, offset: int) -> str:
    line = content[line_start(content, offset) : line_end(content, offset)]
    return line[: len(line) - len(line.lstrip(" \t"))]


def erasure(content: str, start: int, end: int) -> Splice:
    before, after = line_before(content, start), content[end : line_end(content, end)]
    if kept := before.rstrip(" \t"):
        return Splice(start - len(before) + len(kept), end)
    if kept := after.lstrip(" \t"):
        return Splice(start, end + len(after) - len(kept))
    return Splice(start - len(before), next_line(content, end))
