"""What took the place of an argument or a definition that a library removed."""

from __future__ import annotations

from dataclasses import dataclass

from trainlint.knowledge.tables import load


@dataclass(frozen=True)
class Rename:
    to: tuple[str, ...] = ()
    """Names that take the same value. Which one applies depends on the receiver and its version."""
    advice: str = ""
    """What to do where no name takes the same value."""


def rename_of(name: str) -> Rename:
    """Of an argument; of a module, by its dotted name; or of `package:name`, wherever in the package it was."""
    row = load("renames")["definitions" if "." in name or ":" in name else "names"].get(name, {})
    return Rename(tuple(row.get("to", ())), row.get("advice", ""))
