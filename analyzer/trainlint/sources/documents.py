"""The way to read a JSON or YAML config. Nothing here raises: a fault becomes the document's `problem`."""

from __future__ import annotations

import codecs
from typing import Literal, TypeAlias

from trainlint.model import Document, Problem, Quirk
from trainlint.sources.config_limits import MAX_CONFIG_BYTES, Malformed, PastLimit
from trainlint.sources.json_reader import read_json
from trainlint.sources.text import Text, decode
from trainlint.sources.workspace import Unreadable, Workspace

CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
Syntax: TypeAlias = Literal["json", "yaml"]


def read_document(workspace: Workspace, path: str, syntax: Syntax | None = None) -> Document:
    """With no `syntax`, a .yaml or .yml file is YAML and any other is JSON."""
    is_yaml = syntax == "yaml" or (syntax is None and path.lower().endswith((".yaml", ".yml")))
    parser = _parse_yaml_file if is_yaml else _parse_json_file
    try:
        return workspace.parsed(path, parser, MAX_CONFIG_BYTES)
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
    quirks, text = _encoding_quirks(text), Text(text.path, text.readable)
    try:
        if len(text.content) > MAX_CONFIG_BYTES:
            raise PastLimit(0, f"larger than the limit of {MAX_CONFIG_BYTES:,} bytes")
        if syntax == "json":
            root, found = read_json(text)
        else:
            from trainlint.sources.yaml_reader import read_yaml

            root, found = read_yaml(text)
    except Malformed as error:
        span = text.span(error.offset, min(error.offset + 1, len(text.content)))
        return Document(text.path, None, quirks, Problem(span, error.reason, error.cause))
    return Document(text.path, root, (*quirks, *sorted(found, key=lambda quirk: quirk.span)))


def _encoding_quirks(text: Text) -> tuple[Quirk, ...]:
    odd = next(text.odd_bytes(), None) if text.encoding == "utf-8" else 0
    if odd is not None:
        return (Quirk("not-utf8", text.span(odd, odd + 1), text.encoding),)
    return (Quirk("bom", text.span(0, 0)),) if text.bom else ()
