"""What goes wrong between the ranks of a run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from trainlint.model.finding import Change
from trainlint.model.span import Reason


@dataclass(frozen=True)
class RankFault:
    kind: Literal["skipped", "crossed", "parted", "uneven", "unused"]
    """A rank's own number keeps it from a collective; two ranks pair the wrong tensors; what one rank alone sees may
    keep it from one; the ranks' shares of the data may differ; DDP waits for a gradient that never comes."""
    what: str
    """Such as "rank 0 calls barrier while rank 1 has reached the end of the script"."""
    reasons: tuple[Reason, ...]
    """The line to change comes first."""
    doubts: tuple[str, ...] = ()
    """Empty where the fault is certain."""
    changes: tuple[Change, ...] = ()
    """An edit that may cure it."""
