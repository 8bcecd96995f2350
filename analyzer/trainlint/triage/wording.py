"""Ranks and errors, as `triage` and `doctor` show them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby

from trainlint.masking import mask


def shortened(text: str, length: int) -> str:
    """Masked first, since a secret that is cut in two cannot be recognised."""
    return mask(text) if len(text) <= length else mask(text)[:length] + " ..."


def spell_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0-3, 8`."""
    ordered = sorted(ranks)
    stretches = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in stretches)
    return f"rank{'s' * (len(ordered) > 1)} {listed}"
