"""Rule out most lines by plain text, which is many times faster than trying each regular expression on them.

Each pattern gives cues: texts of which every match holds one. Lines and cues are compared in a folded form, without
white space or what is not ASCII, and with 0 for every digit.
"""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")

_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_DROPPED = bytes(code for code in range(256) if code > 127 or chr(code).isspace()).replace(b"\n", b"")
_COMMONEST_FIRST = b"etaoinsrhldcumfpgwyb,.vk"
_RARITY = bytes(8 + _COMMONEST_FIRST.find(code) % (len(_COMMONEST_FIRST) + 1) for code in range(256))
_CLASSES = {"CATEGORY_DIGIT": b"0", "CATEGORY_SPACE": b""}
MAX_SPELLINGS = 64
MAX_REPEATS = 3
CUE_LENGTH = 16
"""A longer cue rules out no more."""


class Sieve:
    def __init__(self, patterns: Iterable[str]) -> None:
        cues = {cue for pattern in patterns for cue in _cues_of(pattern)}
        # These have no character that is rare enough to search from.
        self._plain = {cue for cue in cues if not cue[0].translate(None, _COMMONEST_FIRST)}
        self._search = re.compile(_any_of(cues - self._plain)).search

    def passes(self, text: str) -> bool:
        """False only if none of the patterns can match any part of it, however that is spaced."""
        return any(self.sift(text))

    def sift(self, text: str) -> Iterator[bool]:
        """Whether each of its lines passes."""
        folded = _folded(text)
        lowered, lines = folded.lower(), folded.split(b"\n")
        distinct = set(lines)
        passed = set(filter(self._search, distinct))
        for cue, any_case in self._plain:
            if cue in (lowered if any_case else folded):
                passed.update(line for line in distinct if cue in (line.lower() if any_case else line))
        return map(passed.__contains__, lines)


def _folded(text: str) -> bytes:
    return text.encode(errors="replace").translate(_ZEROS, _DROPPED)


@cache
def _cues_of(pattern: str) -> set[tuple[bytes, bool]]:
    parsed = _parser.parse(pattern)
    return _cues(parsed.data, bool(parsed.state.flags & re.IGNORECASE))


def _cues(items: Any, any_case: bool) -> set[tuple[bytes, bool]]:
    """The rarest that can be found, each with whether it is in any case. The empty text stands for any."""
    choices, at = [{(b"", False)}], 0
    while at < len(items):
        texts, count = _starts(items[at:])
        caseless = any_case or _ignores_case(items[at : at + count + 1])
        choices.append({(text.lower() if caseless else text, caseless) for text in texts})
        at += max(count, 1)
    for operation, value in items:
        if operation is _parser.SUBPATTERN:
            choices.append(_cues(value[-1].data, any_case or bool(value[1] & re.IGNORECASE)))
        elif operation is _parser.BRANCH:
            choices.append({cue for arm in value[1] for cue in _cues(arm.data, any_case)})
    return max(
        choices, key=lambda cues: (min(sum(text[:CUE_LENGTH].translate(_RARITY)) for text, _ in cues), -len(cues))
    )


def _starts(items: Any) -> tuple[set[bytes], int]:
    """Texts of which every match starts with one, and how many of the items they spell out in full."""
    found = {b""}
    for count, (operation, value) in enumerate(items):
        parts, is_whole = _spellings(operation.name, value)
        if len(found) * len(parts) > MAX_SPELLINGS:
            return found, count
        found = {start + part for start in found for part in parts}
        if not is_whole:
            return found, count
    return found, len(items)


def _spellings(operation: str, value: Any) -> tuple[set[bytes], bool]:
    """How one item of a pattern starts, and whether that is all of it."""
    is_whole = True
    match operation:
        case "LITERAL":
            return {_folded(chr(value)).strip()}, True
        case "AT" | "ASSERT" | "ASSERT_NOT":
            return {b""}, True
        case "CATEGORY" if value.name in _CLASSES:
            return {_CLASSES[value.name]}, True
        case "RANGE" if value[1] - value[0] < MAX_SPELLINGS:
            return {_folded(chr(code)).strip() for code in range(value[0], value[1] + 1)}, True
        case "IN":
            arms = [[item] for item in value]
        case "BRANCH":
            arms = [arm.data for arm in value[1]]
        case "SUBPATTERN":
            arms = [value[-1].data]
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, item = value
            is_whole = most <= MAX_REPEATS or _starts(item.data) == ({b""}, len(item))
            arms = [item.data * count for count in (range(least, most + 1) if most <= MAX_REPEATS else [bool(least)])]
        case _:
            return {b""}, False
    starts = [(*_starts(arm), len(arm)) for arm in arms]
    return {text for texts, _, _ in starts for text in texts}, is_whole and all(n == all_ for _, n, all_ in starts)


def _ignores_case(items: Any) -> bool:
    for operation, value in items:
        arms = value[1] if operation is _parser.BRANCH else value[-1:] if isinstance(value, tuple) else ()
        inner = (arm for arm in arms if isinstance(arm, _parser.SubPattern))
        if (operation is _parser.SUBPATTERN and value[1] & re.IGNORECASE) or any(map(_ignores_case, inner)):
            return True
    return False


def _any_of(cues: Iterable[tuple[bytes, bool]]) -> bytes:
    """A search stops wherever a cue may start, so each is sought from its rarest character, and then looks back."""
    arms: dict[bytes, set[bytes]] = {}
    for cue, any_case in cues:
        rarities = cue.translate(_RARITY)
        at = rarities.index(max(rarities))
        first, rest, whole = cue[at : at + 1], cue[at + 1 : at + CUE_LENGTH], cue[: at + CUE_LENGTH][-CUE_LENGTH:]
        arm = re.escape(rest) + (b"" if whole == first + rest else b"(?<=%s)" % re.escape(whole))
        for spelling in {first, first.upper() if any_case else first}:
            arms.setdefault(re.escape(spelling), set()).add(b"(?i:%s)" % arm if any_case else arm)
    return b"|".join(b"%s(?:%s)" % (first, b"|".join(sorted(rests))) for first, rests in arms.items()) or b"(?!)"
