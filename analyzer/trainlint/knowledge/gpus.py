"""Recognises cards by the names that people, drivers and SLURM clusters give them."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cache

from trainlint.knowledge.tables import load
from trainlint.model.fact import Fact
from trainlint.model.launch import Gpu, Slurm
from trainlint.model.span import Reason

SLURM_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "constraint")
CAPABILITY = re.compile(r"(?:sm|cc|compute)[ _]?(\d{1,2})\.?(\d)a?|(\d{1,2})\.(\d)")
MAKER = r"(?:nvidia|tesla|geforce|quadro|amd|instinct|gpu)"
MEMORY_OR_FORM = r"(?:[ x]?\d+gb?|sxm\d?|pcie|nvl|ti|super)"
STATED_SIZE = r"(?<![a-z\d])(?:gpu|vram|mem)?(\d{1,3}) ?(?:gi?b|g)\b(?! \d+gb)|\bgpu(\d\d)\b"
USABLE_SHARE = 0.985
"""Of a size that the table lacks, such as a MIG slice's."""


def find_gpu(text: str) -> Gpu | None:
    """The card that `v100`, `Tesla T4`, `a100-80gb` or `sm_75` names."""
    lowered = text.strip().lower()
    if match := CAPABILITY.fullmatch(lowered):
        major, minor = (int(part) for part in match.groups() if part)
        return Gpu(f"sm_{major}{minor}", (major, minor))
    words = re.sub(r"[^a-z0-9]+", " ", lowered)
    card = next((gpu for pattern, gpu in _cards() if pattern.search(words)), None)
    return card and replace(card, memory=_memory(words))


def _memory(words: str) -> tuple[int, ...]:
    """What the card offers in the size that the words state, or else in each size in which it is sold."""
    rows = load("gpus")["memory"].items()
    sold: dict[str, float] = next(
        (sizes for card, sizes in rows if re.search(rf"\b{MAKER}?(?:{card}){MEMORY_OR_FORM}*\b", words)), {}
    )
    stated = re.search(STATED_SIZE, re.sub(r"(?<=[a-z]\d00)x?(?=\d\dg)", " ", words))
    size = stated and (stated[1] or stated[2])
    return tuple(int(gib * 2**30) for gib in ([sold.get(size, int(size) * USABLE_SHARE)] if size else sold.values()))


def gpu_of(slurm: Slurm) -> Fact[Gpu]:
    """The card that an allocation asks for; several where a constraint lists alternatives."""
    for option in SLURM_OPTIONS:
        word = slurm.options.get(option)
        if word is None or word.text is None:
            continue
        # Clusters name the card in one option and its size in another.
        constraint = slurm.options.get("constraint")
        size = re.fullmatch(STATED_SIZE, constraint.text.lower()) if constraint and constraint.text else None
        alternatives = [find_gpu(f"{part} {size[0]}" if size else part) for part in word.text.split("|")]
        cards = tuple(dict.fromkeys(filter(None, alternatives)))
        if cards:
            reason = Reason(f"the job asks for {' or '.join(dict.fromkeys(card.name for card in cards))}", word.span)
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
