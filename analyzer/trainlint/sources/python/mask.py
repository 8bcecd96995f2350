"""A copy of Python source in which strings and comments are blanked, so that regular expressions see only code."""

from __future__ import annotations

import re
from itertools import accumulate

STRING = '"'
BROKEN_STRING = "`"
"""Starts a string that does not end, or an f-string that is beyond the limits."""
FILLER = "$"

MAX_FIELD_CHARACTERS = 2_000
MAX_FIELD_NESTING = 20
MAX_BROKEN_STRINGS = 100
"""Each may cost a search to the end of the file, so the last one takes all the rest."""

_BODIES = {
    quote * 3: rf"[^{quote}\\]*(?:(?:\\.|{quote}(?!{quote * 2}))[^{quote}\\]*)*{quote * 3}" for quote in "\"'"
} | {quote: rf"[^{quote}\\\n]*(?:\\.[^{quote}\\\n]*)*{quote}" for quote in "\"'"}
_REST_OF_STRING = {quote: re.compile(body, re.DOTALL) for quote, body in _BODIES.items()}
_OPENING = re.compile(r"[#\"']")
_PREFIX = re.compile(r"(?<!\w)(?:[bft]r?|r[bft]?|u)\Z", re.IGNORECASE)
_IN_TEXT = re.compile(r"\\N\{[\w -]*\}|\\[^{}]|[{}\"'\n]")
_IN_FIELD = re.compile(r"[][(){}:\"']|#[^\n]*|\n[ \t]*(?:def|class) ")
_DEFINITION = re.compile(r"\n([ \t]*)(?:async +)?(?:def \w+\(|class \w+[(:])")


def mask(code: str) -> str:
    """`code`, which has LF line ends, with spaces for comments and `"$$$` for strings. Offsets stay the same."""
    masked, unterminated = _mask(code, distrust=False)
    return _mask(code, distrust=True)[0] if unterminated else masked


def without_comments(masked: str, code: str) -> tuple[str, str]:
    """Both, less the comments and spaces that end lines. They stay at the same offsets as each other."""
    if " \n" not in masked:
        return masked, code
    lines = masked.split("\n")
    starts = accumulate((len(line) + 1 for line in lines), initial=0)
    kept = [line.rstrip(" ") for line in lines]
    return "\n".join(kept), "\n".join(code[at : at + len(line)] for at, line in zip(starts, kept, strict=False))


def _mask(code: str, distrust: bool) -> tuple[str, bool]:
    """A half-typed docstring turns the rest of a file inside out; `distrust` ends it at the next definition."""
    pieces: list[str] = []
    done = broken = 0
    unterminated = False
    while opening := _OPENING.search(code, done):
        start = opening.start()
        if opening.group() == "#":
            end = _line_end(code, start)
            pieces += code[done:start], " " * (end - start)
        else:
            quote, prefix = _opening(code, start)
            closed = _string_end(code, start + len(quote), quote, prefix, 0)
            if closed and distrust and len(quote) == 3 and _swallows_definition(code, start, closed):
                closed, distrust = None, False
            unterminated |= closed is None and len(quote) == 3
            broken += closed is None
            end = closed or (_line_end(code, start) if broken < MAX_BROKEN_STRINGS else len(code))
            start -= len(prefix)
            pieces += code[done:start], (STRING if closed else BROKEN_STRING).ljust(end - start, FILLER)
        done = end
    return "".join(pieces) + code[done:], unterminated


def _line_end(code: str, position: int) -> int:
    end = code.find("\n", position)
    return len(code) if end < 0 else end


def _opening(code: str, start: int) -> tuple[str, str]:
    quote = code[start] * 3 if code.startswith(code[start] * 3, start) else code[start]
    prefix = _PREFIX.search(code, max(start - 2, 0), start) if code[start - 1 : start].isalpha() else None
    return quote, prefix.group().lower() if prefix else ""


def _swallows_definition(code: str, start: int, end: int) -> bool:
    line = code[code.rfind("\n", 0, start) + 1 : start]
    indent = len(line) - len(line.lstrip())
    return any(len(match[1]) < indent for match in _DEFINITION.finditer(code, start, end))


def _string_end(code: str, position: int, quote: str, prefix: str, depth: int) -> int | None:
    if "f" in prefix or "t" in prefix:
        return _text_end(code, position, quote, quote, depth)
    rest = _REST_OF_STRING[quote].match(code, position)
    return rest.end() if rest else None


def _text_end(code: str, position: int, quote: str, closer: str, depth: int) -> int | None:
    """The end of an f-string's text, or of a format specification, whose `closer` is a brace."""
    while found := _IN_TEXT.search(code, position):
        position = found.end()
        if code.startswith(closer, found.start()):
            return found.start() + len(closer)
        if code.startswith(quote, found.start()) or (found.group() == "\n" and closer in "\"'"):
            return None
        if closer == quote and code.startswith("{{", found.start()):
            position += 1
        elif found.group() == "{":
            end = _field_end(code, position, quote, depth + 1)
            if end is None:
                return None
            position = end
    return None


def _field_end(code: str, position: int, quote: str, depth: int) -> int | None:
    """The end of a `{field}`. Since Python 3.12 it may hold comments, and strings in the same quotes."""
    limit = position + MAX_FIELD_CHARACTERS
    brackets = 0
    while depth + brackets <= MAX_FIELD_NESTING and (found := _IN_FIELD.search(code, position, limit)):
        token, position = found.group(), found.end()
        if token in "\"'":
            inner, prefix = _opening(code, found.start())
            end = _string_end(code, found.start() + len(inner), inner, prefix, depth + brackets)
            if end is None:
                return None
            position = end
        elif token in "([{":
            brackets += 1
        elif token in ")]}" and brackets:
            brackets -= 1
        elif token == "}":
            return position
        elif token == ":" and not brackets:
            return _text_end(code, position, quote, "}", depth)
        elif token[0] in "\n)]":
            return None
    return None
