"""Compares the ranks' collectives, each with the others' of the same number, whether they are evaluated or observed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from trainlint.model.span import Span


class Collective(NamedTuple):
    rank: int
    operation: str
    """Calls from different lines may well belong together, as in the two arms of a test of the rank."""
    span: Span | None
    ranks: Collection[int] = (0, 1)
    group: str = ""
    size: int | None = None
    """In bytes, where it must be the same on every rank."""
    name: str = ""
    """As the program calls it, where that is not the operation's name."""


class Disagreement(NamedTuple):
    call: Collective
    other_rank: int
    other: Collective | None
    """None if that rank has reached the end of the script."""
    number: int
    """How many collectives of the group came before."""

    def __str__(self) -> str:
        def does(call: Collective) -> str:
            size = f" on {call.size:,} bytes" if self.other and self.other.operation == self.call.operation else ""
            return f"rank {call.rank} calls {call.name or call.operation}{size}"

        meanwhile = does(self.other) if self.other else f"rank {self.other_rank} has reached the end of the script"
        return f"{does(self.call)} while {meanwhile}"


class Lockstep:
    def __init__(self) -> None:
        self._first: dict[str, list[Collective]] = defaultdict(list)
        """For each process group, each call as the first rank to reach it made it."""
        self._made: Counter[tuple[str, int]] = Counter()
        self._ended: list[int] = []

    def add(self, call: Collective) -> Disagreement | None:
        calls, number = self._first[call.group], self._made[call.group, call.rank]
        self._made[call.group, call.rank] += 1
        if number == len(calls):
            calls.append(call)
        elif calls[number].operation != call.operation or len({calls[number].size, call.size} - {None}) > 1:
            return Disagreement(calls[number], call.rank, call, number)
        return self._left_waiting()

    def end(self, rank: int) -> Disagreement | None:
        self._ended.append(rank)
        return self._left_waiting()

    def _left_waiting(self) -> Disagreement | None:
        for rank in self._ended:
            for group, calls in self._first.items():
                if (made := self._made[group, rank]) < len(calls) and rank in calls[made].ranks:
                    return Disagreement(calls[made], rank, None, made)
        return None
