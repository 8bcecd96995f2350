"""Compare the collectives that the ranks announce, each with the others' of the same number."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Mismatch:
    call: dict[str, Any]
    other_rank: int
    other: dict[str, Any] | None
    """None if that rank has reached the end of the script."""


class Lockstep:
    def __init__(self) -> None:
        self._first: dict[str, list[dict[str, Any]]] = defaultdict(list)
        """For each process group, each call as the first rank to reach it made it."""
        self._made: Counter[tuple[str, int]] = Counter()
        self._ended: list[int] = []

    def add(self, event: dict[str, Any]) -> Mismatch | None:
        if event["kind"] == "ended":
            self._ended.append(event["rank"])
        elif event["kind"] == "collective":
            calls, number = self._first[event["group"]], self._made[event["group"], event["rank"]]
            self._made[event["group"], event["rank"]] += 1
            if number == len(calls):
                calls.append(event)
            elif _differ(calls[number], event):
                return Mismatch(calls[number], event["rank"], event)
        for rank in self._ended:
            for group, calls in self._first.items():
                if (made := self._made[group, rank]) < len(calls) and rank in calls[made]["ranks"]:
                    return Mismatch(calls[made], rank, None)
        return None


def _differ(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Calls from different lines may well belong together, as in the two arms of a test of the rank."""
    return one["name"] != other["name"] or len({one["size"], other["size"]} - {None}) > 1
