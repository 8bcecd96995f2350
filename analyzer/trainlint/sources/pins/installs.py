"""Pins in `pip install` commands: a notebook's, a Dockerfile's or a job's own. And a script's inline ones."""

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
_METADATA = re.compile(r"^# /// script\r?\n(?:#(?: [^\r\n]*)?\r?\n)*?# ///\r?$", re.MULTILINE)
_DEPENDENCIES = re.compile(r"""^# *dependencies *= *\[((?:"[^"\n]*"|'[^'\n]*'|[^\]])*)""", re.MULTILINE)
_LISTED = re.compile(r"""(?<=[^\n])#[^\n]*|(["'])(.*?)\1""")


def parse_dockerfile(path: str, content: bytes) -> Manifest:
    return Manifest(tuple(_pins(decode(path, content)))[:MAX_PINS])


def installed_in(workspace: Workspace, path: str) -> tuple[Pin, ...]:
    """By any command in a file."""
    try:
        return workspace.parsed(path, parse_dockerfile).pins
    except Unreadable:
        return ()


def inline_pins(workspace: Workspace, script: str) -> tuple[Pin, ...] | None:
    """From a script's inline metadata (PEP 723); None if it has none."""
    try:
        text = decode(script, workspace.read_bytes(script))
    except Unreadable:
        return None
    if not (block := _METADATA.search(text.content)):
        return None
    listed = _DEPENDENCIES.search(text.content, *block.span())
    words = _LISTED.finditer(text.content, *listed.span(1)) if listed else ()
    pins = [pin for at in words if at[2] for pin in placed(pip_pin(at[2]), text, *at.span(2))][:MAX_PINS]
    # uv takes a library that has a source of its own from there.
    sourced = re.findall(r"^# *([\w-]+) *= *\{", block[0], re.MULTILINE)
    return tuple(pin for pin in pins if pin.version.library not in sourced)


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
