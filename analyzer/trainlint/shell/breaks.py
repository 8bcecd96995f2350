"""Finds where a command ends before the lines that were meant to continue it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal

from trainlint.model import Break, Replace
from trainlint.shell.chars import Chars, Place
from trainlint.shell.expansion import Expander
from trainlint.sources.shell.lexer import Token
from trainlint.sources.shell.syntax import Simple

_Kind = Literal["space", "comment", "blank-line", "missing-backslash"]
_STRAY_BACKSLASH = re.compile(r"(?<!\\)\\(?:[ \t]#?$|[ \t]?#)")
_REFERENCE = re.compile(r'"?\$\{?[\w@]+(?:\[@\])?\}?"?')
_FILE = re.compile(r"\w[\w./-]*\.(?:py|ya?ml|json)")


def find_breaks(command: Simple, expander: Expander) -> tuple[Break, ...]:
    breaks = _crlf(command.words, expander) + _glued(command.words, expander)
    line, following = sorted((*command.words, *command.redirects), key=lambda token: token.start), command.following
    while line:
        next_line, following = _next_line(command.tokens, following)
        found = _break_between(line, next_line, expander)
        breaks += [found] if found else []
        line = next_line if found and found.lost else []
    return tuple(breaks)


def _crlf(words: Sequence[Token], expander: Expander) -> list[Break]:
    for index in range(1, len(words)):
        for piece in expander.code.slice(words[index - 1].end, words[index].start).pieces:
            end = piece.offset + len(piece.text)
            if piece.source and piece.text.endswith("\\") and piece.source.text.content.startswith("\r\n", end):
                lost = tuple(field.word() for field in expander.fields(words[index:]))
                return [Break("crlf", Place(piece.source, end - 1, end).span, lost)]
    return []


def _glued(words: Sequence[Token], expander: Expander) -> list[Break]:
    """With no space on either side of a continuation, the next line's flag becomes the end of this line's word."""
    breaks = []
    for word in words:
        if (at := word.text.find("\\\n--")) > 0 and not any(word.text[:at].count(quote) % 2 for quote in "\"'"):
            start = word.start + at
            if place := expander.code.slice(start, start + 1).literal:
                flag = expander.code.slice(start + 2, word.end).word()
                breaks.append(Break("glued", place.span, (flag,), Replace(place.span, " \\")))
    return breaks


def _next_line(tokens: list[Token], index: int) -> tuple[list[Token], int]:
    """The words of the command that starts on the next line with any code, and the index after them."""
    start = index
    while start < len(tokens) and tokens[start].text == "\n":
        start += 1
    end = start
    while start > index and end < len(tokens) and tokens[end].kind in ("word", "redirect"):
        end += 1
    return tokens[start:end], end


def _break_between(line: list[Token], next_line: list[Token], expander: Expander) -> Break | None:
    code = expander.code
    stray = _stray_backslash(line, code.text)
    start = line[-1].end if stray is None else stray
    line_end = (code.text + "\n").index("\n", line[-1].end) if stray is not None else start
    gap = code.slice(start, next_line[0].start if next_line else line_end)
    kind, blamed = _classify(gap, stray is not None) if next_line or stray is not None else (None, gap)
    if kind is None:
        return None
    lost = _lost_words(next_line, expander, continued=kind != "missing-backslash")
    place = (expander.raw(line[-1]) if kind == "missing-backslash" else blamed).place
    if place is None or not (lost or kind == "space"):
        return None
    if not lost:
        gap = code.slice(start, line_end)
    repair = Replace(gap.literal.span, _joined(gap.text) if lost else gap.text[1:]) if gap.literal else None
    return Break(kind, place.span, tuple(word.word() for word in lost), repair)


def _stray_backslash(line: list[Token], code: str) -> int | None:
    """The offset of a backslash that escapes a space or a comment where it was meant to escape the line's end."""
    for token in line:
        match = _STRAY_BACKSLASH.search(token.text) if token.kind == "word" else None
        if match and not re.search("[\"'`]", token.text[match.end() :]):
            on_last_line = "\n" not in code[token.end : line[-1].end]
            if token is line[-1] or (match.group().endswith("#") and on_last_line):
                return token.start + match.start()
    return None


def _classify(gap: Chars, stray: bool) -> tuple[_Kind | None, Chars]:
    """The kind of mistake, and the text to blame."""
    if stray:
        return "space", gap.find_all(r"[^\n]+")[0]
    comments = gap.find_all(r"#[^\n]*")
    first_line = gap.text.partition("\n")[0]
    has_blank_line = re.search(r"\n[ \t]*\n", gap.text)
    if first_line.strip() == "\\":
        return ("comment", comments[0]) if comments else ("blank-line", gap.find_all(r"\\")[0])
    if "#" in first_line and first_line.rstrip().endswith("\\"):
        return "comment", comments[0]
    # Flags set apart from a finished command are spare ones, kept for another day.
    return None if has_blank_line else "missing-backslash", gap


def _lost_words(line: list[Token], expander: Expander, *, continued: bool) -> list[Chars]:
    """The line's words, if it cannot be a command of its own."""
    words = [token for token in line if token.kind == "word"]
    if not words:
        return []
    first = words[0].text
    if _REFERENCE.fullmatch(first):
        first = "".join(field.text for field in expander.fields(words[:1]))
    if re.match(r"""["']?--?[A-Za-z]""", first) or (continued and _FILE.fullmatch(first)):
        return [field for field in expander.fields(words) if field.text.strip()]
    return []


def _joined(gap: str) -> str:
    """The gap as a continuation. Comments are kept in backticks, which expand to nothing."""
    *lines, indent = gap.split("\n")
    joined = ""
    for number, line in enumerate(lines):
        comment = line[line.index("#") :].rstrip(" \t\\").replace("`", "'") if "#" in line else ""
        lead = indent if number else "" if line.startswith("\\") and not comment else " "
        if comment or not number:
            joined += f"{lead}`{comment}` \\\n" if comment else f"{lead}\\\n"
    return joined + indent
