"""The limits that the JSON and YAML readers share, set well above any real training config."""

from __future__ import annotations

from trainlint.model import Cause

MAX_CONFIG_BYTES = 2 * 1024 * 1024
MAX_DEPTH = 100
MAX_VALUES = 100_000
"""Counted with every YAML alias expanded, which keeps `Node.plain()` cheap."""
MAX_NUMBER_LENGTH = 1_000

TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
TOO_MANY_VALUES = f"holds more than the limit of {MAX_VALUES:,} values"
NUMBER_TOO_LONG = f"a number is longer than the limit of {MAX_NUMBER_LENGTH:,} characters"


class Malformed(Exception):
    """A config cannot be read past `offset`."""

    cause = Cause.NOT_FOLLOWED

    def __init__(self, offset: int, reason: str) -> None:
        super().__init__(reason)
        self.offset = offset
        self.reason = reason


class PastLimit(Malformed):
    cause = Cause.LIMIT
