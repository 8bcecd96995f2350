"""Pins in `pip install` commands: a notebook's own, or a Dockerfile's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from trainlint.sources.notebook import read_notebook
from trainlint.sources.pins.manifests import MAX_PINS, Manifest
from trainlint.sources.pins.requirement import Pin, pip_pin, placed
from trainlint.sources.text import Text, decode
from trainlint.sources.workspace import Unreadable, Workspace

_INSTALL = re.compile(r"^[^#\r\n]{0,200}?\bpip3?[ \t]+install\b((?:[^\r\n\\#]|\\\r?\n?)*)", re.MULTILINE)
_WORD = re.compile(r""""([^"\r\n]*)"|'([^'\r\n]*)'|([^\s"'\\;&|]+)""")


def parse_dockerfile(path: str, content: bytes) -> Manifest:
    return Manifest(tuple(_pins(decode(path, content)))[:MAX_PINS])


def notebook_pins(workspace: Workspace, path: str) -> dict[str, Pin]:
    """By library. The last command that names one stands."""
    try:
        cells = [cell for cell in read_notebook(workspace, path).cells if cell.kind == "code"]
    except Unreadable:
        return {}
    pins = (_in_cell(pin, cell.number) for cell in cells for pin in _pins(cell.text))
    return {pin.version.library: pin for pin in pins}


def _pins(text: Text) -> Iterator[Pin]:
    for command in _INSTALL.finditer(text.content) if "pip" in text.content else ():
        for word in _WORD.finditer(text.content, *command.span(1)):
            group = word.lastindex or 0
            # The shell takes an unquoted `>=1.0` for a redirection.
            pin = pip_pin(re.split("[<>]", word[group])[0] if group == 3 else word[group])
            yield from placed(pin, text, *word.span(group))


def _in_cell(pin: Pin, cell: int) -> Pin:
    source = pin.version.source
    if source is None or source.span is None:
        return pin
    source = replace(source, span=replace(source.span, cell=cell))
    return replace(pin, version=replace(pin.version, source=source, literal=None))
