"""The values of Hydra's overrides and of a resolver's arguments, and the `${...}` in a text.

Read from the grammars of hydra-core 1.3 and OmegaConf 2.3. Escapes are left out. What is not understood raises
ValueError, and may well be valid.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

MAX_NESTING = 16

_DIGITS = r"\d(?:_?\d)*"
_WHOLE = r"(?:0|[1-9](?:_?\d)*)"
_POINT = rf"(?:{_WHOLE}?\.{_DIGITS}|{_WHOLE}\.)"
_INT = re.compile(rf"[+-]?{_WHOLE}", re.ASCII)
_FLOAT = re.compile(rf"[+-]?(?:(?:{_POINT}|{_WHOLE})e[+-]?{_DIGITS}|{_POINT}|inf|nan)", re.ASCII | re.IGNORECASE)
_WORDS = {"true": True, "false": False, "null": None}
_QUOTED = r"""'[^'\\]*'|"[^"\\]*\""""
_MARK = re.compile(rf"{_QUOTED}|[][{{}}(),]")
_PLAIN = re.compile(r"[-\w/+.$%*@?|: \t]*", re.ASCII)


def element(text: str) -> object:
    """A scalar, list or dict. Interpolations stay in its strings."""
    text = text.strip(" \t")
    if re.fullmatch(_QUOTED, text):
        return text[1:-1]
    if text[:1] + text[-1:] == "[]":
        return [element(item) for item in split(text[1:-1])]
    if text[:1] + text[-1:] == "{}":
        pairs = (item.split(":", 1) for item in split(text[1:-1]))
        return {str(element(key)): element(item) for key, item in pairs}
    if _INT.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    if not all(_PLAIN.fullmatch(between) for between in pieces(text)[::2]):
        raise ValueError(text)
    return _WORDS.get(text.lower(), text)


def split(text: str) -> list[str]:
    """At the commas outside brackets and quotes."""
    cuts = [-1, *(mark.start() for mark, depth in _marks(text) if mark[0] == "," and not depth), len(text)]
    return [text[start + 1 : end] for start, end in pairwise(cuts)] if text.strip() else []


def pieces(text: str) -> list[str]:
    """Plain text and the bodies of interpolations, in turn. The first and the last are plain."""
    found = []
    while "${" in text:
        plain, _, text = text.partition("${")
        end = next((mark.start() for mark, depth in _marks(text) if depth < 0), None)
        if end is None or text[end] != "}" or plain.endswith("\\"):
            raise ValueError(text)
        found += [plain, text[:end]]
        text = text[end + 1 :]
    return [*found, text]


def _marks(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each bracket, comma and quoted string, with how many brackets are open after it."""
    depth = 0
    for mark in _MARK.finditer(text):
        depth += (mark[0] in "[{(") - (mark[0] in "]})")
        if depth > MAX_NESTING:
            raise ValueError(text)
        yield mark, depth
