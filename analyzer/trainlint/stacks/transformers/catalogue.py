"""What a model's name tells, for models that are not on disk. The rows are in knowledge/data/."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from trainlint.knowledge.tables import load


@dataclass(frozen=True)
class Entry:
    row: dict[str, Any]
    certain: bool
    """The name is a hub id under one of the model's publishers, and not merely one like it."""
    hidden_size: int | None = None


def layout(model_type: str | None) -> dict[str, Any] | None:
    """The names of an architecture's modules."""
    return next((row for row in load("layouts")["layouts"] if model_type in row["types"]), None)


def find(kind: str, model_name: str) -> Entry | None:
    """The first "stock", "custom" or "saved" row that the name matches."""
    owner, _, name = model_name.lower().rstrip("/").rpartition("/")
    for row in load("models")[kind]:
        if re.search(row["name"], name) and not re.search(row.get("except", "$^"), name):
            certain = owner in row.get("owners", ())
            size = re.search(r"-(\d+(?:\.\d+)?)b\b", name)
            sized = certain and size is not None and row.get("only", "") in name
            return Entry(row, certain, row.get("hidden", {}).get(size[1]) if sized and size else None)
    return None


def suggested_quantization(model_name: str) -> str | None:
    found = re.search(r"gptq|awq|int[48]\b|bnb-[48]bit", model_name.lower().rpartition("/")[2])
    return None if found is None else "gptq" if found[0].startswith("int") else found[0].removeprefix("bnb-")
