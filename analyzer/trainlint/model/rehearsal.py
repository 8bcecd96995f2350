"""What came of running a job small."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from trainlint.model.span import Reason, Span

Outcome: TypeAlias = Literal["finished", "failed", "inconclusive"]


@dataclass(frozen=True)
class Rehearsal:
    entry: Span
    outcome: Outcome
    error: str | None = None
    """The exception, or the fault that was seen."""
    reason: str | None = None
    """Why it is inconclusive."""
    stage: str | None = None
    """Where it stopped, if that was before its end."""
    device: str | None = None
    ranks: int = 0
    steps: int = 0
    reached: tuple[str, ...] = ()
    """Such as "an evaluation"."""
    rows_seen: int = 0
    rows: int | None = None
    """How many the data sets hold, if they all say."""
    seconds: float = 0
    notes: tuple[Reason, ...] = ()
    """What was left out or stood in for."""
    confinement: str = ""
