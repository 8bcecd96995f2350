"""Reads a run's facts as plain values, and keeps account of what that takes for granted."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

from trainlint.memory.shape import NoEstimate
from trainlint.model import Fact, Run, Truth
from trainlint.model.workload import Workload

T = TypeVar("T")

COUNTLESS = 2**20
"""Stands for an unknown number of GPUs, which leaves next to nothing of a shard."""


class Facts:
    """Of several possible values it takes the cheapest, or with `costliest` the one that needs most memory."""

    def __init__(self, run: Run, workload: Workload, costliest: bool) -> None:
        self.run, self.given, self.arguments = run, workload, run.arguments
        self._pick = max if costliest else min
        self.unknown_ranks = 1 if costliest else COUNTLESS
        self.taken_as_recent: set[str] = set()
        self.assumed: list[str] = []
        self.gaps: list[str] = []
        """What is unknown, and so counts as nothing."""
        self.doubts = list(workload.doubts)
        """Why even the floor is not certain."""
        config = run.deepspeed.config if run.driver.value == "deepspeed" else None
        name = "gradient_accumulation_steps"
        self.accumulation = config.root.fact(name) if config else run.arguments[name]
        self.loads_on_one_rank = self.may_spread = False

    def choose(self, fact: Fact[T], what: str, cost: Callable[[T], Any] = lambda _: 0) -> T | None:
        """Its value, or else one of those that there is evidence for."""
        if fact.known or not fact.values:
            return fact.value
        chosen = self._pick(fact.values, key=cost)
        self.assumed.append(f"{what} is {chosen}, though {fact.why_unknown or 'it may differ'}")
        return chosen

    def needed(self, fact: Fact[T], what: str, cost: Callable[[T], Any] = lambda _: 0) -> T:
        if (chosen := self.choose(fact, what, cost)) is None:
            raise NoEstimate(f"{what} is not known: {fact.why_unknown}".rstrip(": "))
        if not fact.known:
            self.doubts.append(f"{what} is not certain")
        return chosen

    def count(self, fact: Fact[object], what: str) -> int:
        counts = tuple(filter(None, map(whole, fact.values)))
        chosen = self.choose(Fact(counts, fact.open, why_unknown=fact.why_unknown), what, int)
        if not chosen:
            self.gaps.append(f"{what} is not known")
        return chosen or 0

    def first(self, setting: str, *arguments: str) -> Fact[object]:
        """The script's or the framework's own setting, or else the first of the trainer's that is set."""
        facts = [self.given[setting], *(self.arguments[name] for name in arguments)]
        return next((fact for fact in facts if any(value is not None for value in fact.values)), facts[0])

    def on(self, setting: str, *arguments: str) -> bool:
        facts = (self.given[setting], *(self.arguments[name] for name in arguments))
        return any(is_on(value) for fact in facts for value in fact.values)

    def since(self, library: str, release: str | None) -> bool:
        """A release that is not pinned is taken to be a recent one."""
        is_since = self.run.versions[library].at_least(release) if release else Truth.NO
        if is_since not in (Truth.YES, Truth.NO):
            self.taken_as_recent.add(library)
        return is_since is not Truth.NO


def whole(value: object) -> int:
    """0 for anything but a positive number. Flags and YAML give numbers as text."""
    try:
        number = int(float(value)) if isinstance(value, int | float | str) and not isinstance(value, bool) else 0
    except (ValueError, OverflowError):
        return 0
    return number if 0 < number < 2**48 else 0


def is_on(value: object) -> bool:
    return bool(value) and str(value).lower() not in ("false", "no", "none", "0", "0.0")


def names_in(value: object) -> list[str]:
    return (
        [str(name) for name in value] if isinstance(value, tuple | list) else re.findall(r"[^,\s]+", str(value or ""))
    )
