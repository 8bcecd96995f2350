"""Stores a value that changes between releases as the releases in which it changed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path


def timeline(by_release: Mapping[str, object]) -> dict[str, object]:
    """None means absent, and is what holds before the first entry."""
    changes: dict[str, object] = {}
    previous = None
    for release, value in by_release.items():
        if json.dumps(value) != json.dumps(previous):  # unlike ==, this tells 0 from False
            changes[release] = previous = value
    return changes


def timelines(by_release: Mapping[str, Mapping[str, object]]) -> dict[str, dict[str, object]]:
    """One timeline for each name that any release has."""
    names = sorted({name for values in by_release.values() for name in values})
    return {name: timeline({release: values.get(name) for release, values in by_release.items()}) for name in names}


def write_table(path: Path, table: object, depth: int) -> None:
    """Writes one line for each entry at `depth`, so that a new release makes a small diff."""
    path.write_text(_render(table, depth) + "\n", encoding="utf-8")


def _render(value: object, depth: int) -> str:
    if not depth or not isinstance(value, dict) or not value:
        return json.dumps(value, separators=(",", ":"))
    return "{\n" + ",\n".join(f"{json.dumps(key)}:{_render(item, depth - 1)}" for key, item in value.items()) + "\n}"
