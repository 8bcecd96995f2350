"""Cut a log of any size into blocks of bounded length."""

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


def numbered_blocks(stream: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Whole lines without the last line end, or a part of a long one, each with the number of its first line."""
    number, rest = 1, ""
    try:
        text = _decoded(stream)
        while part := text.read(MAX_LINE - len(rest)):
            rest += part
            if "\n" in part:
                block, _, rest = rest.rpartition("\n")
                yield number, block
                number += block.count("\n") + 1
            elif len(rest) == MAX_LINE:
                cut = _cutting_place(rest)
                yield number, rest[:cut]
                rest = rest[cut:]
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise OSError(str(error)) from error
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
