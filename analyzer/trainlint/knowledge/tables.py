"""Loads the data files, and finds the tabled releases that stand for a version."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from trainlint.model.span import Cause, Doubt
from trainlint.model.versions import Release, Version, just_after, release

T = TypeVar("T")

DATA = os.path.join(os.path.dirname(__file__), "data")

_release = cache(release)


@cache
def load(name: str) -> Any:
    with open(os.path.join(DATA, f"{name}.json"), encoding="utf-8") as file:
        return json.load(file)


@dataclass(frozen=True)
class Coverage:
    """The tabled releases that a version may behave like."""

    version: Version
    releases: tuple[str, ...]
    """Oldest first, and never empty: beyond the table, the nearest release stands in."""
    gap: str
    """Why the table may not hold for this version; empty where it does."""
    newer: bool
    """Whether every release that the version allows is newer than the table."""

    def values(self, timeline: Mapping[str, T | None]) -> list[T | None]:
        """What a timeline, `{first release: value}`, says of each of the releases. None means absent."""
        changes = [(_release(first), value) for first, value in reversed(list(timeline.items()))]
        return [next((value for first, value in changes if first <= _release(one)), None) for one in self.releases]


def coverage(table: str, version: Version) -> Coverage:
    return covering(load(table)["releases"], version)


def covering(tabled: list[str], version: Version) -> Coverage:
    """A version that lies between two tabled releases, as a `.dev0` does, may behave like either."""
    numbers: list[Release] = [_release(one) for one in tabled]
    low, high = version.low, version.high
    in_development = version.exact and ".dev" in version.text
    before = [i for i, one in enumerate(numbers) if low and (one < low if in_development else one <= low)]
    inside = [i for i, one in enumerate(numbers) if high is None or one < high]
    first, last = max(before, default=0), max(inside, default=0)
    if low and low[3] and first < last:  # `>x` rules x out
        first += 1
    if last + 1 < len(numbers) and high and _unsampled_between(numbers[last], numbers[last + 1], low, high):
        last += 1
    newer = low is not None and low > numbers[-1]
    if high is None or high > just_after(numbers[-1]):
        gap = f"trainlint's tables end at {version.library} {tabled[-1]}"
    elif low is None or low < numbers[0]:
        gap = f"trainlint's tables start at {version.library} {tabled[0]}"
    else:
        gap = ""
    return Coverage(version, tuple(tabled[first : last + 1]), Doubt(gap, Cause.RELEASE), newer)


def _unsampled_between(earlier: Release, later: Release, low: Release | None, high: Release) -> bool:
    """Whether the range ends on a release between these two. The last patch of every minor is tabled."""
    starts_between = low is not None and low > just_after(earlier)
    ends_in_later_minor = high > (later[0], later[1], 0, 0)
    skipped_patches = earlier[:2] != later[:2] or later[2] - earlier[2] > 1
    return starts_between or (ends_in_later_minor and skipped_patches and high > just_after(earlier))
