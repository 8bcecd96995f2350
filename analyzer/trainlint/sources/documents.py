"""The way to read a JSON or YAML config. Nothing here raises: a fault becomes the document's `problem`."""

from __future__ import annotations

import codecs
from typing import Literal, TypeAlias

from trainlint.model import Document, Problem, Quirk
from trainlint.sources.config_limits import MAX_CONFIG_BYTES, Malformed
from trainlint.sources.json_reader import read_json
from trainlint.sources.text import Text, decode
from trainlint.sources.workspace import Unreadable, Workspace

Syntax: TypeAlias = Literal["json", "yaml"]


def read_document(workspace: Workspace, path: str, syntax: Syntax | None = None) -> Document:
    """With no `syntax`, a .yaml or .yml file is YAML and any other is JSON."""
    is_yaml = syntax == "yaml" or (syntax is None and path.lower().endswith((".yaml", ".yml")))
    try:
        return workspace.parsed(path, _parse_yaml_file if is_yaml else _parse_json_file, MAX_CONFIG_BYTES)
    except Unreadable as error:
        return Document(path, None, problem=error.problem)


def parse_document(path: str, text: str, syntax: Syntax) -> Document:
    """Positions count from the start of `text`."""
    bom = codecs.BOM_UTF8 if text.startswith("\ufeff") else b""
    return _parse(Text(path, text.removeprefix("\ufeff"), bom=bom), syntax)


def _parse_json_file(path: str, content: bytes) -> Document:
    return _parse(decode(path, content), "json")


def _parse_yaml_file(path: str, content: bytes) -> Document:
    return _parse(decode(path, content), "yaml")


def _parse(text: Text, syntax: Syntax) -> Document:
    quirks = _encoding_quirks(text)
    try:
        if len(text.content) > MAX_CONFIG_BYTES:
            raise Malformed(0, f"larger than the limit of {MAX_CONFIG_BYTES:,} bytes")
        if syntax == "json":
            root, found = read_json(text)
        else:
            from trainlint.sources.yaml_reader import read_yaml

            root, found = read_yaml(text)
    except Malformed as error:
        span = text.span(error.offset, min(error.offset + 1, len(text.content)))
        return Document(text.path, None, quirks, Problem(span, error.reason))
    return Document(text.path, root, (*quirks, *sorted(found, key=lambda quirk: quirk.span)))


def _encoding_quirks(text: Text) -> tuple[Quirk, ...]:
    if text.encoding != "utf-8":
        first = next((offset for offset, character in enumerate(text.content) if not character.isascii()), 0)
        return (Quirk("not-utf8", text.span(first, first + 1), text.encoding),)
    return (Quirk("bom", text.span(0, 0)),) if text.bom else ()
