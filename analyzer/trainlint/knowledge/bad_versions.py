"""Sets of library versions that are known to fail together."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from trainlint.knowledge.tables import load
from trainlint.model.fact import Truth
from trainlint.model.versions import Version


@dataclass(frozen=True)
class Bound:
    library: str
    first: str | None
    below: str | None

    def holds(self, version: Version) -> Truth:
        """MAYBE for a declared range whose newest release, which an installer picks, is in the set."""
        reached = version.at_least(self.first) if self.first else Truth.YES
        under = version.below(self.below) if self.below else Truth.YES
        if reached is Truth.UNKNOWN and under is Truth.YES and (version.low or version.high):
            return Truth.MAYBE
        return min(reached, under)


@dataclass(frozen=True)
class BadSet:
    bounds: tuple[Bound, ...]
    triggers: tuple[str, ...]
    """Named conditions on the run, all of which the fault needs."""
    fault: str
    symptom: str
    pattern: str
    """How it shows in a log."""
    ways_out: tuple[tuple[str, str], ...]
    """Libraries, each with a release that leaves the set."""
    source: str
    advice: str = ""
    unconfirmed: str = ""
    """What has not been established about the set, which caps its finding at a warning."""


@cache
def bad_sets() -> tuple[BadSet, ...]:
    """A fault may have several variants, each with its own versions and triggers."""
    return tuple(
        BadSet(
            tuple(Bound(library, first, below) for library, (first, below) in variant["versions"].items()),
            tuple(variant["triggers"]),
            row["fault"],
            row["symptom"],
            row["pattern"],
            tuple(variant["ways_out"].items()),
            row["source"],
            row.get("advice", ""),
            variant.get("unconfirmed", ""),
        )
        for row in load("bad_versions")["sets"]
        for variant in row["variants"]
    )
