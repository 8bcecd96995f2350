"""Recognises cards by the names that people, drivers and SLURM clusters give them."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cache

from trainlint.knowledge.tables import load
from trainlint.model.fact import Fact
from trainlint.model.launch import Gpu, Slurm, Word
from trainlint.model.span import Reason

SLURM_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "constraint")
CAPABILITY = re.compile(r"(?:sm|cc|compute)[ _]?(\d{1,2})\.?(\d)a?|(\d{1,2})\.(\d)")
MAKER = r"(?:nvidia|tesla|geforce|quadro|amd|instinct|gpu)"
MEMORY_OR_FORM = r"(?:[ x]?\d+gb?|sxm\d?|pcie|nvl|ti|super)"
STATED_SIZE = r"\b(?:gpu|vram)?(\d{2,3} ?g|\d{1,3} ?gi?b)\b|\bgpu(\d\d)\b"
"""The `3g` of a MIG slice counts its cores."""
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
    stated = re.findall(STATED_SIZE, re.sub(r"(?<=[a-z]\d00)x?(?=\d\dg)", " ", words))
    # A slice is named after its whole card.
    size = min((int("".join(groups).rstrip(" gib")) for groups in stated), default=0)
    return tuple(int(gib * 2**30) for gib in ([sold.get(str(size), size * USABLE_SHARE)] if size else sold.values()))


def _sized(name: str, constraint: Word | None) -> Gpu | None:
    """Clusters name the card in one option and its size in another, where a size may also be the host's."""
    card, size = find_gpu(name), (constraint and constraint.text) or ""
    sized = card and re.fullmatch(STATED_SIZE, size.lower()) and find_gpu(f"{name} {size}")
    return sized if card and sized and set(sized.memory) <= set(card.memory) else card


def gpu_of(slurm: Slurm) -> Fact[Gpu]:
    """The card that an allocation asks for; several where a constraint lists alternatives."""
    for option in SLURM_OPTIONS:
        word = slurm.options.get(option)
        if word is None or word.text is None:
            continue
        # Other resources, such as scratch space, have sizes of their own.
        text = re.sub(r"(^|,)(?!gpu)\w+:\d+[GMT]B?(?=,|$)", "", word.text, flags=re.IGNORECASE)
        alternatives = [_sized(name, slurm.options.get("constraint")) for name in text.split("|")]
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
