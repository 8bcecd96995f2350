"""Changes to JSON."""

from __future__ import annotations

from collections.abc import Sequence

from trainlint.editing import brackets, mappings
from trainlint.editing.draft import Refused, Splice
from trainlint.editing.mappings import JSON
from trainlint.editing.spelling import as_json


def set_value(content: str, start: int, end: int, value: object) -> list[Splice]:
    return [Splice(start, end, as_json(value))]


def set_key(content: str, start: int, end: int, keys: Sequence[str], value: object) -> list[Splice]:
    if not content.startswith("{", start):
        raise Refused("the place is no JSON object")
    return mappings.set_key(JSON, content, start, keys, value)


def remove_key(content: str, start: int, end: int) -> list[Splice]:
    return mappings.remove_key(JSON, content, brackets.enclosing_opener(JSON.lexicon, content, 0, start), start)
