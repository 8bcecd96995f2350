"""Cut a log of any size into lines of bounded length."""

from __future__ import annotations

import codecs
import gzip
import io
from collections.abc import Iterator
from typing import IO, Any

MAX_LINE = 1 << 16
"""A longer line is handed on in parts."""
OVERHANG = 1 << 12
"""How far back from a part's end a better place to cut is looked for."""
GZIP_MAGIC = b"\x1f\x8b"


def numbered_lines(stream: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Line numbers are an editor's: each drawing of a progress bar is handed on with the number of its line."""
    for number, line in _bounded_lines(_decoded(stream)):
        for drawing in line.split("\r"):
            yield number, drawing


def _bounded_lines(text: IO[str]) -> Iterator[tuple[int, str]]:
    number, rest = 1, ""
    while part := text.readline(MAX_LINE):
        line, rest = rest + part, ""
        if part[-1] == "\n":
            yield number, line
            number += 1
        else:
            cut = _cutting_place(line) if len(part) == MAX_LINE else len(line)
            line, rest = line[:cut], line[cut:]
            yield number, line
    if rest:
        yield number, rest


def _decoded(stream: IO[bytes]) -> io.TextIOWrapper:
    buffered: Any = io.BufferedReader(stream)
    start = buffered.peek(2)[:2]
    if start == GZIP_MAGIC:
        buffered = gzip.GzipFile(fileobj=buffered)
    encoding = "utf-16" if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    return io.TextIOWrapper(buffered, encoding, errors="replace", newline="\n")


def _cutting_place(line: str) -> int:
    """Before a frame or a redrawn bar, so that a flattened traceback keeps its exception in one part."""
    start = len(line) - OVERHANG
    place = max(line.rfind(mark, start) for mark in ("\r", 'File "'))
    return place if place > 0 else line.rfind(" ", start) + 1 or len(line)
