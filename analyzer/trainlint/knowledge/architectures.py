"""The classes that each of transformers' architectures is built from, as a union over its releases."""

from __future__ import annotations

from functools import cache

from trainlint.knowledge.tables import load


def model_type_of_class(class_name: str) -> str | None:
    """`LlamaForCausalLM` and `LlamaDecoderLayer` both give "llama"."""
    folder = _folders_by("classes").get(class_name)
    return str(load("layers")[folder]["types"][0]) if folder else None


def layer_classes(model_type: str) -> frozenset[str] | None:
    """None for an unknown architecture, and for one that embeds whichever model its config names."""
    folder = _folders_by("types").get(model_type)
    if folder is None:
        return None
    table, reached = load("layers"), [folder]
    for name in reached:
        reached.extend(used for used in table[name]["uses"] if used not in reached)
    if any(table[name]["open"] for name in reached):
        return None
    return frozenset(cls for name in reached for cls in table[name]["classes"])


@cache
def _folders_by(column: str) -> dict[str, str]:
    # Where two folders define one name, the shorter is the original: `llama` beside `open_llama`.
    longest_first = sorted(load("layers").items(), key=lambda item: -len(item[0]))
    return {value: folder for folder, row in longest_first for value in row[column]}
