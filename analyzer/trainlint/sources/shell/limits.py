"""Bounds on the work that one script can cause."""

from trainlint.model import Cause

MAX_SCRIPT_BYTES = 1024 * 1024
MAX_STEPS = 100_000
MAX_NESTING = 40
MAX_VALUE_LENGTH = 100_000
MAX_VALUE_PIECES = 5_000
MAX_WORDS = 5_000
MAX_ITERATIONS = 64
MAX_LAUNCHER_CHOICES = 4
MAX_PATTERN_SUBJECT = 1_000
MAX_PATTERN_STARS = 3


class ScriptError(Exception):
    """The script cannot be followed past this point. It is `certain` where bash would refuse it too."""

    cause = Cause.NOT_FOLLOWED

    def __init__(self, reason: str, offset: int = 0, *, certain: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.offset = offset
        self.certain = certain


class PastLimit(ScriptError):
    cause = Cause.LIMIT


def check_nesting(depth: int, offset: int = 0) -> None:
    if depth > MAX_NESTING:
        raise PastLimit(f"nested deeper than the limit of {MAX_NESTING}", offset)
