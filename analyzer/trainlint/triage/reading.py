"""Cut a log of any size into lines of bounded length."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

MAX_LINE = 1 << 16
"""A longer line is handed on in parts."""
OVERHANG = 1 << 12
"""How far back from a part's end a better place to cut is looked for."""

_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}
_OTHER_PACKINGS = (b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")  # zip, zstd, lz4
# Terminals have no use for these. They make up 8% of packed data.
_CONTROLS = re.compile(rb"[\x01-\x06\x10-\x1a\x1c-\x1f]")
MAX_CONTROL_SHARE = 0.02


def numbered_lines(stream: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Line numbers are an editor's: each drawing of a progress bar is handed on with the number of its line."""
    try:
        for number, line in _bounded_lines(_decoded(stream)):
            for drawing in line.split("\r"):
                yield number, drawing
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise OSError(str(error)) from error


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
    for magic, unpacked in _UNPACKERS.items():
        if buffered.peek(1).startswith(magic):
            buffered = io.BufferedReader(unpacked(buffered))
    start = buffered.peek(1)
    wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell's `>` writes it.
    binary = len(_CONTROLS.findall(start)) > 2 + MAX_CONTROL_SHARE * len(start)
    if start.startswith((*_OTHER_PACKINGS, *_UNPACKERS)) or (binary and not wide):
        raise OSError("it is not text, nor text packed with gzip, xz or bzip2; unpack it and pipe it in")
    return io.TextIOWrapper(buffered, "utf-16" if wide else "utf-8-sig", errors="replace", newline="\n")


def _cutting_place(line: str) -> int:
    """Before a frame or a redrawn bar, so that a flattened traceback keeps its exception in one part."""
    start = len(line) - OVERHANG
    place = max(line.rfind(mark, start) for mark in ("\r", 'File "'))
    return place if place > 0 else line.rfind(" ", start) + 1 or len(line)
