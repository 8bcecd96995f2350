"""JSON with positions. It also reads Hjson, as DeepSpeed's loader does, and records each form that `json` refuses."""

from __future__ import annotations

import json
import re
import textwrap

from trainlint.model import Node, Quirk, QuirkKind, Scalar, Span
from trainlint.sources import config_limits as limits
from trainlint.sources.config_limits import Malformed, PastLimit
from trainlint.sources.pasted import pasted_cause
from trainlint.sources.text import Text

_SPACE = re.compile(r"[ \t\r\n]*")
_COMMENT = re.compile(r"(?:#|//)[^\r\n]*|/\*.*?\*/", re.DOTALL)
_STRINGS = {quote: re.compile(rf"{quote}[^{quote}\\\r\n]*(?:\\.[^{quote}\\\r\n]*)*{quote}") for quote in "\"'"}
_REQUOTED = {"\\'": "'", '"': '\\"'}
_BARE_KEY = re.compile(r"""[^\s{}\[\],:"'][^\s{}\[\],:]*""")
_BRACELESS_ROOT = re.compile(rf"""(?:"[^"\r\n]*"|{_BARE_KEY.pattern})\s*:""")
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?P<fraction>(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)"
# Hjson takes a word for a literal only if nothing else follows it on the line.
_LITERAL = re.compile(rf"(?:{_NUMBER}|-?[A-Za-z]+)(?=[ \t]*(?:[,\]}}#\r\n]|//|/\*|\Z))")
_REST_OF_LINE = re.compile(r"[^\r\n]*")
_PLACEHOLDER = re.compile(r"[$%<@]|__")
_PYTHON_WORDS: dict[str, Scalar] = {"True": True, "False": False, "None": None}
_WORDS: dict[str, Scalar] = {
    "true": True,
    "false": False,
    "null": None,
    **{word: float(word) for word in ("NaN", "Infinity", "-Infinity")},
    **_PYTHON_WORDS,
}


def read_json(text: Text) -> tuple[Node, list[Quirk]]:
    """Raises `Malformed`."""
    reader = _Reader(text)
    return reader.document(), reader.quirks


def _end_of(pattern: re.Pattern[str], content: str, offset: int) -> int:
    match = pattern.match(content, offset)
    return match.end() if match else offset


class _Reader:
    def __init__(self, text: Text) -> None:
        self.text = text
        self.content = text.content
        self.at = 0
        self.values = 0
        self.quirks: list[Quirk] = []

    def document(self) -> Node:
        if not self._peek():
            raise Malformed(0, "invalid JSON: the file holds no value")
        start = self.at
        if _BRACELESS_ROOT.match(self.content, start):
            self._note("hjson", start, start + 1, "no braces around the file")
            entries = self._entries("", 1)
            return Node(entries, self.text.span(start, len(self.content.rstrip())))
        if self.content[start] not in '{["' and not self._literal():
            raise self._expected("a value")
        root = self._value(0, None)
        if self._peek():
            raise self._expected("the end of the file")
        return root

    def _peek(self) -> str:
        """Moves past white space and comments, and gives the next character."""
        while True:
            self.at = _end_of(_SPACE, self.content, self.at)
            character = self.content[self.at : self.at + 1]
            if character not in ("#", "/"):
                return character
            comment = _COMMENT.match(self.content, self.at)
            if not comment:
                if self.content.startswith("/*", self.at):
                    raise Malformed(self.at, "invalid JSON: this comment is never closed")
                return character
            self._note("comment", *comment.span())
            self.at = comment.end()

    def _value(self, depth: int, key_span: Span | None) -> Node:
        character, start = self._peek(), self.at
        self.values += 1
        if self.values > limits.MAX_VALUES:
            raise PastLimit(start, limits.TOO_MANY_VALUES)
        value: Scalar | tuple[Node, ...] | dict[str, Node]
        if character in ("{", "["):
            if depth >= limits.MAX_DEPTH:
                raise PastLimit(start, limits.TOO_DEEP)
            self.at += 1
            value = self._entries("}", depth + 1) if character == "{" else self._items(depth + 1)
            self.at += 1
        elif self.content.startswith("'''", start):
            value = self._multiline_string()
        elif character in _STRINGS:
            value = self._string()
        elif literal := self._literal():
            value = self._literal_value(literal)
        else:
            return self._bare_string(key_span)
        return Node(value, self.text.span(start, self.at), key_span)

    def _entries(self, closer: str, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        while self._peek() != closer:
            start = self.at
            key = self._key()
            key_span = self.text.span(start, self.at)
            if key in entries:
                self._note("duplicate-key", start, self.at, key)
            if self._peek() != ":":
                raise self._expected("`:` after the key")
            self.at += 1
            entries[key] = self._value(depth, key_span)
            self._separator(closer)
        return entries

    def _items(self, depth: int) -> tuple[Node, ...]:
        items = []
        while self._peek() != "]":
            items.append(self._value(depth, None))
            self._separator("]")
        return tuple(items)

    def _separator(self, closer: str) -> None:
        value_end = self.at
        character, comma = self._peek(), self.at
        if character == ",":
            self.at += 1
            if self._peek() == closer:
                self._note("trailing-comma", comma, comma + 1)
        elif character != closer:
            if character in ("", "}", "]", ":"):
                raise self._expected(f"`,` or `{closer}`" if closer else "a key")
            self._note("hjson", value_end - 1, value_end, "a missing comma")

    def _key(self) -> str:
        if self.content[self.at : self.at + 1] in _STRINGS:
            return self._string()
        bare = _BARE_KEY.match(self.content, self.at)
        if not bare:
            raise self._expected("a key")
        self._note("hjson", *bare.span(), "a key without quotes")
        self.at = bare.end()
        return bare[0]

    def _string(self) -> str:
        start, quote = self.at, self.content[self.at]
        match = _STRINGS[quote].match(self.content, start)
        if not match:
            raise Malformed(start, "invalid JSON: this string is not closed on its line")
        self.at, body = match.end(), match[0][1:-1]
        if quote == '"' and "\\" not in body and body.isprintable():
            return body
        standard = re.sub(r'\\.|"', lambda escape: _REQUOTED.get(escape[0], escape[0]), body)
        if quote == "'":
            self._note("hjson", start, self.at, "single quotes")
        elif standard != body:
            self._note("hjson", start, self.at, "an escaped single quote")
        try:
            return str(json.loads(f'"{standard}"'))
        except json.JSONDecodeError as error:
            cause = "a raw control character" if "control" in error.msg else "an unknown escape"
            raise Malformed(min(start + error.pos, self.at), f"invalid JSON: this string holds {cause}") from None

    def _multiline_string(self) -> str:
        start = self.at
        end = self.content.find("'''", start + 3)
        if end < 0:
            raise Malformed(start, "invalid JSON: this string is never closed")
        self.at = end + 3
        self._note("hjson", start, self.at, "a triple-quoted string")
        return textwrap.dedent(self.content[start + 3 : end].replace("\r", "")).strip("\n")

    def _literal(self) -> re.Match[str] | None:
        match = _LITERAL.match(self.content, self.at)
        return match if match and (match["fraction"] is not None or match[0] in _WORDS) else None

    def _literal_value(self, literal: re.Match[str]) -> Scalar:
        word, self.at = literal[0], literal.end()
        if word in _PYTHON_WORDS:
            self._note("python-literal", *literal.span(), word)
        if word in _WORDS:
            return _WORDS[word]
        if len(word) > limits.MAX_NUMBER_LENGTH:
            raise PastLimit(literal.start(), limits.NUMBER_TOO_LONG)
        return float(word) if literal["fraction"] else int(word)

    def _bare_string(self, key_span: Span | None) -> Node:
        """Hjson reads to the end of the line. A template's placeholder stands for a value that we cannot know."""
        start = self.at
        word = self.content[start : _end_of(_REST_OF_LINE, self.content, start)].rstrip(" \t")
        if not word or word[0] in "}],:":
            raise self._expected("a value")
        self.at += len(word)
        self._note("hjson", start, self.at, "a value without quotes")
        known = not _PLACEHOLDER.search(word)
        return Node(word if known else None, self.text.span(start, self.at), key_span, known)

    def _note(self, kind: QuirkKind, start: int, end: int, detail: str = "") -> None:
        if len(self.quirks) < limits.MAX_VALUES:
            self.quirks.append(Quirk(kind, self.text.span(start, end), detail))

    def _expected(self, what: str) -> Malformed:
        if cause := pasted_cause(self.text, self.at):
            return Malformed(self.at, f"invalid JSON: {cause}")
        character = self.content[self.at : self.at + 1]
        if character:
            found = f"`{character}`" if character.isprintable() else f"U+{ord(character):04X}"
            return Malformed(self.at, f"invalid JSON: expected {what}, found {found}")
        # A bare value swallows the brackets on its line, so it is the likelier cause.
        swallowing = next((quirk for quirk in reversed(self.quirks) if quirk.detail == "a value without quotes"), None)
        if swallowing and self.text.line(swallowing.span.line).rstrip(" \t,").endswith(("}", "]")):
            return Malformed(self.text.offsets(swallowing.span)[0], "invalid JSON: expected a value, then `,`")
        return Malformed(len(self.content.rstrip()), f"invalid JSON: expected {what}, found the end of the file")
