"""Recognises cards by the names that people, drivers and SLURM clusters give them."""

from __future__ import annotations

import re
from functools import cache

from trainlint.knowledge.tables import load
from trainlint.model.fact import Fact
from trainlint.model.launch import Gpu, Slurm
from trainlint.model.span import Reason

SLURM_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "constraint")
CAPABILITY = re.compile(r"(?:sm|cc|compute)[ _]?(\d{1,2})\.?(\d)a?|(\d{1,2})\.(\d)")
MAKER = r"(?:nvidia|tesla|geforce|quadro|amd|instinct|gpu)"
MEMORY_OR_FORM = r"(?:[ x]?\d+gb?|sxm\d?|pcie|nvl|ti|super)"


def find_gpu(text: str) -> Gpu | None:
    """The card that `v100`, `Tesla T4`, `a100-80gb` or `sm_75` names."""
    lowered = text.strip().lower()
    if match := CAPABILITY.fullmatch(lowered):
        major, minor = (int(part) for part in match.groups() if part)
        return Gpu(f"sm_{major}{minor}", (major, minor))
    words = re.sub(r"[^a-z0-9]+", " ", lowered)
    return next((gpu for pattern, gpu in _cards() if pattern.search(words)), None)


def gpu_of(slurm: Slurm) -> Fact[Gpu]:
    """The card that an allocation asks for; several where a constraint lists alternatives."""
    for option in SLURM_OPTIONS:
        word = slurm.options.get(option)
        if word is None or word.text is None:
            continue
        alternatives = [find_gpu(part) for part in word.text.split("|")]
        cards = tuple(dict.fromkeys(card for card in alternatives if card))
        if cards:
            reason = Reason(f"the job asks for {' or '.join(card.name for card in cards)}", word.span)
            why = "the constraint allows other cards" if len(alternatives) > 1 else ""
            return Fact(cards, None in alternatives, (reason, *word.via), why, word.literal)
    return Fact.unknown("the allocation names no card")


@cache
def _cards() -> list[tuple[re.Pattern[str], Gpu]]:
    return [
        (
            re.compile(rf"\b{MAKER}?(?:{pattern}){MEMORY_OR_FORM}*\b"),
            Gpu(name, (capability[0], capability[1]) if capability else None),
        )
        for name, (pattern, capability) in load("gpus")["cards"].items()
    ]
