"""Decoding that can be undone byte for byte, and conversion between offsets and positions."""

from __future__ import annotations

import codecs
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from trainlint.model import Span

_BOMS = ((codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be"))
_COOKIE = re.compile(rb"(?:[^\n]*\n)??[ \t\f]*#[^\n]*?coding[:=][ \t]*([-\w.]+)")
_LINE_END = re.compile(r"\r\n|\r|\n")


@dataclass(frozen=True)
class Text:
    """A file's text, without its byte order mark and with its own line ends."""

    path: str
    content: str
    encoding: str = "utf-8"
    bom: bytes = b""

    def encode(self, content: str) -> bytes:
        """`content` as this file would be saved."""
        return self.bom + content.encode(self.encoding)

    @cached_property
    def line_starts(self) -> list[int]:
        if "\r" not in self.content:
            return [0, *accumulate(len(line) + 1 for line in self.content.split("\n")[:-1])]
        return [0, *(match.end() for match in _LINE_END.finditer(self.content))]

    @property
    def newline(self) -> str:
        match = _LINE_END.search(self.content)
        return match.group() if match else "\n"

    def lines(self) -> list[str]:
        return _LINE_END.split(self.content) if "\r" in self.content else self.content.split("\n")

    def line(self, number: int) -> str:
        if not 1 <= number <= len(self.line_starts):
            return ""
        return self.content[self.offset(number, 1) : self.offset(number + 1, 1)].rstrip("\r\n")

    def position(self, offset: int) -> tuple[int, int]:
        line = bisect_right(self.line_starts, offset)
        return line, offset - self.line_starts[line - 1] + 1

    def offset(self, line: int, column: int) -> int:
        if line > len(self.line_starts):
            return len(self.content)
        return min(self.line_starts[line - 1] + column - 1, len(self.content))

    def span(self, start: int, end: int) -> Span:
        return Span(self.path, *self.position(start), *self.position(end))

    def first_non_ascii(self) -> Span:
        first = next((offset for offset, character in enumerate(self.content) if not character.isascii()), 0)
        return self.span(first, first + 1)

    def offsets(self, span: Span) -> tuple[int, int]:
        return self.offset(span.line, span.column), self.offset(span.end_line, span.end_column)


def decode(path: str, data: bytes) -> Text:
    """Never fails: what is not marked, declared or UTF-8 is read as GB18030 (which covers GBK), or else latin-1."""
    bom, marked = next(((bom, name) for bom, name in _BOMS if data.startswith(bom)), (b"", None))
    body = data[len(bom) :]
    for encoding in filter(None, (marked, "utf-8", declared_encoding(data), "gb18030")):
        try:
            content = body.decode(encoding)
            lossless = content.encode(encoding) == body
        except (ValueError, LookupError):
            continue
        if lossless and not (encoding == "gb18030" and _swallows_ascii(content)):
            return Text(path, content, encoding, bom)
    return Text(path, body.decode("latin-1"), "latin-1", bom)


def declared_encoding(data: bytes) -> str | None:
    """That of a `# coding:` comment on one of the first two lines."""
    cookie = _COOKIE.match(data[:4096])
    return cookie[1].decode() if cookie else None


def shared_ends(old: Sequence[str], new: Sequence[str]) -> tuple[int, int]:
    """How many characters or lines an edit left alone at the start, and how many more at the end."""
    start = _shared_start(old, new)
    return start, _shared_start(old[start:][::-1], new[start:][::-1])


def _shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _swallows_ascii(content: str) -> bool:
    """Latin-1 read as GBK pairs an accent with the letter after it. Chinese text seldom needs such pairs."""
    wide = [character.encode("gb18030") for character in content if not character.isascii()]
    return sum(pair[1] < 0x80 for pair in wide) * 2 > len(wide)
