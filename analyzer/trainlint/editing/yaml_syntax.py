"""Changes to YAML."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from trainlint.editing import mappings
from trainlint.editing.draft import Refused, Splice, line_before, line_end, line_start, next_line
from trainlint.editing.mappings import YAML_FLOW
from trainlint.editing.spelling import as_yaml, merged_json, nested
from trainlint.model import Node, Span
from trainlint.sources.documents import parse_document
from trainlint.sources.text import Text

_ALIAS = re.compile(r"\s*:\s*(\*[^\s,}\]]+)")
_INDENTED_KEY = re.compile(r"^\S[^\r\n]*:[ \t]*\r?\n( +)\w", re.MULTILINE)


def set_value(content: str, start: int, end: int, value: object) -> list[Splice]:
    old = content[start:end]
    head = content[:start].rstrip()
    if head.endswith(":") and "#" not in line_before(content, len(head)) and not line_before(content, start).strip():
        return [Splice(len(head), end, " " + as_yaml(value, old))]  # It stood on lines of its own, below its key.
    return [Splice(start, end, (" " if len(head) == start > 0 and not old else "") + as_yaml(value, old))]


def set_key(content: str, start: int, end: int, keys: Sequence[str], value: object) -> list[Splice]:
    document = _Document(content)
    mapping = next((node for node in document.mappings() if document.offsets(node.span)[0] == start), None)
    if mapping is None:
        raise Refused("the place is no YAML mapping")
    return document.set_key(mapping, keys, value)


def remove_key(content: str, start: int, end: int) -> list[Splice]:
    document = _Document(content)
    for mapping in document.mappings():
        for entry in mapping.entries.values():
            places = (document.offsets(entry.key_span), document.offsets(entry.span))
            if document.is_written_in(mapping, entry) and (start, end) in places:
                return document.remove(mapping, entry)
    raise Refused("no entry is there")


class _Document:
    def __init__(self, content: str) -> None:
        self.content = content
        self.text = Text("", content)
        self.root = parse_document("", content, "yaml").root or Node(None)

    def offsets(self, span: Span | None) -> tuple[int, int]:
        return self.text.offsets(span) if span else (0, 0)

    def mappings(self) -> Iterator[Node]:
        pending = [self.root]
        while pending:
            node = pending.pop()
            if isinstance(node.value, dict):
                yield node
            pending += reversed(node.value if isinstance(node.value, tuple) else node.entries.values())

    def is_written_in(self, mapping: Node, entry: Node) -> bool:
        """False for an entry that `<<` brings in from elsewhere."""
        (start, end), key = self.offsets(mapping.span), self.offsets(entry.key_span)[0]
        is_aligned = len(line_before(self.content, key)) == len(line_before(self.content, start))
        return start <= key < end and (is_aligned or self._is_flow(mapping))

    def set_key(self, mapping: Node, keys: Sequence[str], value: object) -> list[Splice]:
        start, end = self.offsets(mapping.span)
        if self._is_flow(mapping):
            return mappings.set_key(YAML_FLOW, self.content, start, keys, value)
        indent = " " * len(line_before(self.content, start))
        entry = mapping.entries.get(keys[0])
        if entry and self.is_written_in(mapping, entry):
            return self._set_entry(entry, keys[1:], value, indent)
        inherited = entry.plain() if entry and keys[1:] else None
        at = line_end(self.content, end)
        return [Splice(at, at, self._block({keys[0]: nested(keys[1:], value, inherited)}, indent))]

    def _set_entry(self, entry: Node, keys: Sequence[str], value: object, indent: str) -> list[Splice]:
        start, end = self.offsets(entry.span)
        if alias := self._alias(entry):  # Others share its anchor, so this entry gets a copy.
            return [Splice(*alias.span(1), as_yaml(nested(keys, value, entry.plain())))]
        if not keys:
            return set_value(self.content, start, end, value)
        if isinstance(entry.value, dict):
            return self.set_key(entry, keys, value)
        if isinstance(entry.value, str):
            return set_value(self.content, start, end, merged_json(entry.value, keys, value))
        if entry.value is not None or not entry.known:
            raise Refused("the value is no mapping")
        at = line_end(self.content, end)
        block = self._block(nested(keys, value), indent + self._indent_step())
        return [Splice(len(self.content[:start].rstrip()), end), Splice(at, at, block)]

    def remove(self, mapping: Node, entry: Node) -> list[Splice]:
        (first, last), key = self.offsets(mapping.span), self.offsets(entry.key_span)[0]
        if self._is_flow(mapping):
            return mappings.remove_key(YAML_FLOW, self.content, first, key)
        alias = self._alias(entry)
        end = alias.end() if alias else self.offsets(entry.span)[1]
        if (key, end) == (first, last):
            return set_value(self.content, key, end, {})  # With no entry left it would read as null.
        after = next_line(self.content, end)
        if line_before(self.content, key).strip():  # It shares the line of a list item's dash.
            return [Splice(key, len(self.content) - len(self.content[after:].lstrip()))]
        return [Splice(line_start(self.content, key), after)]

    def _is_flow(self, mapping: Node) -> bool:
        return self.content.startswith("{", self.offsets(mapping.span)[0])

    def _alias(self, entry: Node) -> re.Match[str] | None:
        return _ALIAS.match(self.content, self.offsets(entry.key_span)[1])

    def _indent_step(self) -> str:
        match = _INDENTED_KEY.search(self.content)
        return match[1] if match else "  "

    def _block(self, value: object, indent: str) -> str:
        """What follows a key's colon: a mapping goes on new lines at `indent`."""
        if not isinstance(value, dict) or not value:
            return " " + as_yaml(value)
        inner = indent + self._indent_step()
        return "".join(f"\n{indent}{as_yaml(key)}:{self._block(item, inner)}" for key, item in value.items())
