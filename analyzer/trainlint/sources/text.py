"""Decoding that can be undone byte for byte, and conversion between offsets and positions."""

from __future__ import annotations

import codecs
import io
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from trainlint.model import Span

_BOMS = ((codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be"))
_ODD_BYTE = re.compile("[\udc80-\udcff]")
_LINE_END = re.compile(r"\r\n|\r|\n")


@dataclass(frozen=True)
class Text:
    """A file's text, without its byte order mark and with its own line ends. Odd bytes are lone surrogates."""

    path: str
    content: str
    encoding: str = "utf-8"
    bom: bytes = b""

    def encode(self, content: str) -> bytes:
        """`content` as this file would be saved."""
        return self.bom + content.encode(self.encoding, "surrogateescape")

    @cached_property
    def readable(self) -> str:
        return readable(self.content)

    def odd_bytes(self) -> Iterator[int]:
        """The offset of each byte that did not decode."""
        return (match.start() for match in _ODD_BYTE.finditer("" if self.content.isascii() else self.content))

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

    def offsets(self, span: Span) -> tuple[int, int]:
        return self.offset(span.line, span.column), self.offset(span.end_line, span.end_column)


def decode(path: str, data: bytes) -> Text:
    """As UTF-8, unless a byte order mark or Python's `# coding:` line says otherwise. No byte is lost."""
    bom, marked = next(((bom, name) for bom, name in _BOMS if data.startswith(bom)), (b"", None))
    body = data[len(bom) :]
    with suppress(ValueError, LookupError, SyntaxError):
        encoding = marked or (python_encoding(data) if path.endswith(".py") else "utf-8")
        if (content := body.decode(encoding)).encode(encoding) == body:
            return Text(path, content, encoding, bom)
    return Text(path, body.decode(errors="surrogateescape"), bom=bom)


def readable(text: str) -> str:
    """For parsers, people and strict readers of JSON: U+FFFD stands for each byte that did not decode."""
    return text if text.isascii() else _ODD_BYTE.sub("\ufffd", text)


def python_encoding(data: bytes) -> str:
    """Raises SyntaxError where Python refuses the `# coding:` line."""
    import tokenize

    # Unlike the interpreter, `tokenize` gives up on a line that is not UTF-8.
    head = data[:4096].decode(errors="replace").encode()
    return tokenize.detect_encoding(io.BytesIO(head).readline)[0]


def shared_ends(old: Sequence[str], new: Sequence[str]) -> tuple[int, int]:
    """How many characters or lines an edit left alone at the start, and how many more at the end."""
    start = _shared_start(old, new)
    return start, _shared_start(old[start:][::-1], new[start:][::-1])


def _shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))
