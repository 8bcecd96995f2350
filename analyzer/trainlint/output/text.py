"""Paths, places and users' text, made safe to print."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from trainlint.masking import mask
from trainlint.model import Problem, Span
from trainlint.sources.text import readable

T = TypeVar("T")

TAB_WIDTH = 4
# Control characters, line separators, the marks that reorder text, and undecodable bytes of file names.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {
    "error": "1;31",
    "warning": "1;33",
    "note": "1;36",
    "frame": "1;34",
    "help": "1;32",
    "bold": "1",
    "dim": "2",
}


@dataclass(frozen=True)
class Style:
    colour: bool = False

    def __call__(self, text: str, role: str) -> str:
        return f"\x1b[{_COLOURS[role]}m{text}\x1b[0m" if self.colour and text else text


def printable(text: str) -> str:
    """One line that holds no secret, and can neither drive a terminal nor be taken for a command by a CI runner."""
    text = mask(text).replace("\t", " " * TAB_WIDTH)
    visible = _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    return visible.replace("##[", "#\\#[")


def width(text: str) -> int:
    """In terminal cells."""
    if text.isascii():
        return len(text)
    visible = (character for character in text if unicodedata.category(character) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in visible)


def pad(text: str, cells: int) -> str:
    return text + " " * (cells - width(text))


def relative(path: str, base: str | None = None) -> str:
    """Relative to `base`, by default the working directory, where it lies under that."""
    base = base or os.getcwd()
    return "." if path == base else path.removeprefix(os.path.join(base, "")).replace(os.sep, "/")


def without_cwd(text: str) -> str:
    """A message as it is shown, with the paths in it shortened."""
    # Most texts hold no path, and asking for the working directory is a system call.
    folder = os.path.join(os.getcwd(), "") if os.sep in text else os.sep
    return readable(text if folder == os.sep else re.sub(rf"(?<![\w./-]){re.escape(folder)}", "", text))


def place(span: Span | None, base: str | None = None, column: bool = True) -> str:
    """`train.py:3:5` or `train.ipynb:cell 2:3:5`. A whole file or the command line is just named."""
    if span is None:
        return ""
    path = relative(span.path, base)
    # At the start of a line, `::` would begin a GitHub workflow command.
    path = f"./{path}" if path.lstrip().startswith("::") else path
    if span == Span(span.path):
        return path
    return path + (f":cell {span.cell}" if span.cell else "") + f":{span.line}" + (f":{span.column}" if column else "")


def problem_line(problem: Problem) -> str:
    return printable(f"{place(problem.span)}: {without_cwd(problem.reason)}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """In order of each group's first item."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
