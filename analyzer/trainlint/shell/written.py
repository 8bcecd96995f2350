"""Configs that a script writes, parsed with positions in the script."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from trainlint.model import Node, Span
from trainlint.shell.chars import HOLE, Chars
from trainlint.sources.documents import parse_document
from trainlint.sources.text import Text

# Digits are valid both inside a string and as a whole value, in JSON and in YAML.
_STAND_IN = "7310458269"


@lru_cache(maxsize=64)
def parse_written(path: str, content: Chars) -> Node | None:
    """None if it is no config, or too much of it is unknown."""
    if not path.endswith((".json", ".yaml", ".yml")) or not content.text.strip(HOLE + " \n"):
        return None
    filled = Chars(
        piece._replace(text=piece.text.replace(HOLE, _STAND_IN), source=None) if HOLE in piece.text else piece
        for piece in content.pieces
    )
    root = parse_document(path, filled.text, "json" if path.endswith(".json") else "yaml").root
    text = Text(path, filled.text)

    def locate(span: Span | None) -> Span | None:
        written = filled.slice(*text.offsets(span)) if span else Chars()
        place = written.literal or written.place
        return place.span if place else None

    return _relocated(root, locate) if root and isinstance(root.value, dict) else None


def _relocated(node: Node, locate: Callable[[Span | None], Span | None]) -> Node:
    moved = replace(node, span=locate(node.span), key_span=locate(node.key_span))
    if isinstance(node.value, dict):
        entries = {key: _relocated(entry, locate) for key, entry in node.value.items() if _STAND_IN not in key}
        return replace(moved, value=entries, open=len(entries) < len(node.value))
    if isinstance(node.value, tuple):
        return replace(moved, value=tuple(_relocated(item, locate) for item in node.value))
    return replace(moved, value=None, known=False) if _STAND_IN in str(node.value) else moved
