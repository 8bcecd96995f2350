"""The kinds of failure that end training jobs, known by their messages."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from trainlint.knowledge.tables import load


@dataclass(frozen=True)
class Failure:
    name: str
    cause: str
    remedy: str
    general: bool = False
    """It says only what any exception of its class means."""
    instead_of: Sequence[str] = ()
    """Codes of rules whose signatures fit the message too, but which are the rarer reason for it."""


def failure_of(message: str, raised_in: str = "") -> Failure | None:
    """The table's first row that fits. `raised_in` is the path of the traceback's innermost frame."""
    for row in load("failures"):
        if (match := re.search(row["pattern"], message)) and re.search(row.get("raised_in", ""), raised_in):
            cause, remedy = (row[part].format_map(match.groupdict()) for part in ("cause", "remedy"))
            return Failure(row["name"], cause, remedy, row.get("general", False), row.get("instead_of", ()))
    return None
