"""Rule out most lines by plain text, which is many times faster than trying each regular expression on them."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable
from itertools import groupby
from typing import Any

_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")


class Sieve:
    def __init__(self, patterns: Iterable[str]) -> None:
        self._cues = tuple({cue.lower() for pattern in patterns for cue in _cues(_parser.parse(pattern))})

    def passes(self, text: str) -> bool:
        """False only if none of the patterns can match."""
        return any(map(text.lower().__contains__, self._cues))


def _cues(parsed: Any) -> list[str]:
    """Texts of which every match holds one, as long as can be found. The empty text stands for any."""
    choices = [[""]]
    for operation, items in groupby(parsed, lambda item: item[0].name):
        values = [value for _, value in items]
        if operation == "LITERAL":
            choices.append(["".join(map(chr, values))])
        elif operation == "SUBPATTERN":
            choices += [_cues(group[-1]) for group in values]
        elif operation == "BRANCH":
            choices += [[cue for arm in arms for cue in _cues(arm)] for _, arms in values]
    return max(choices, key=lambda cues: min(map(len, cues)))
