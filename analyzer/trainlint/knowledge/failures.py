"""The kinds of failure that end training jobs, known by their messages."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from trainlint.knowledge.bad_versions import bad_sets
from trainlint.knowledge.renames import rename_of
from trainlint.knowledge.tables import load


@dataclass(frozen=True)
class Failure:
    name: str
    cause: str
    remedy: str
    general: bool = False
    """The message has many reasons, so a rule or a more telling message speaks first."""
    instead_of: tuple[str, ...] = ()
    """Rules, by code, that fit the message too but are its rarer reason; and general kinds that it settles."""


def failure_of(message: str, frames: str = "") -> Failure | None:
    """A known bad set of versions, or else the table's first row that fits.

    `frames` has each frame as `path:function`, the innermost last.
    """
    if sets := [bad for bad in bad_sets() if re.search(bad.pattern, message)]:
        ways_out = " or ".join(dict.fromkeys(f"{name} {release}" for bad in sets for name, release in bad.ways_out))
        remedy = ", or ".join(filter(None, [ways_out and f"install {ways_out}", sets[0].advice]))
        cause = f"With some versions, {sets[0].fault}."
        return Failure("incompatible-versions", cause, f"{cause} Depending on the other versions, {remedy}.")
    for pattern, row in _rows():
        if (match := pattern.search(message)) and re.search(row.get("through", ""), frames):
            cause, remedy = (row[part].format_map(match.groupdict()) for part in ("cause", "remedy"))
            remedy = _successor(match.groupdict().get("argument", "")) + remedy
            if (folder := row.get("unless_through")) and (not frames or re.search(folder, frames)):
                return Failure(row["name"], cause, remedy, general=True)
            return Failure(row["name"], cause, remedy, row.get("general", False), tuple(row.get("instead_of", ())))
    return None


@cache
def _rows() -> list[tuple[re.Pattern[str], Any]]:
    return [(re.compile("|".join(row["patterns"])), row) for row in load("failures")]


def _successor(argument: str) -> str:
    rename = rename_of(argument)
    if rename.to:
        return f"Other releases call it {' or '.join(f'`{name}`' for name in rename.to)}. "
    return f"If a release has dropped it, {rename.advice}. " if rename.advice else ""
