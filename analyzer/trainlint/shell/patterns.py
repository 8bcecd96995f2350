"""Glob patterns, as used by `case`, `[[ == ]]` and `${name#pattern}`."""

from __future__ import annotations

import re
from collections.abc import Iterable

from trainlint.shell.chars import HOLE, UNKNOWN, Chars
from trainlint.sources.shell.limits import MAX_PATTERN_STARS, MAX_PATTERN_SUBJECT

_ELEMENT = re.compile(r"\*+|\[[!^]?(?:\[:\w+:\]|[^]\\[])+\]|\\?.", re.DOTALL)
_CLASSES = {"[:space:]": r"\s", "[:digit:]": "0-9", "[:alpha:]": "A-Za-z", "[:alnum:]": "0-9A-Za-z"}


def glob_of(stretches: Iterable[tuple[str, bool]]) -> str:
    """One pattern from stretches of text, of which the quoted ones match only themselves."""
    return "".join(re.sub(r"([][*?\\])", r"\\\1", text) if quoted else text for text, quoted in stretches)


def _compile(glob: str, subject: str) -> re.Pattern[str] | None:
    """None where the answer is unknown, or could take too long to find."""
    elements = _ELEMENT.findall(glob)
    stars = sum(element[0] == "*" for element in elements)
    too_slow = stars > MAX_PATTERN_STARS or len(subject) ** (stars + 1) > MAX_PATTERN_SUBJECT**2 * 100
    if HOLE in glob or too_slow or (stars and len(subject) > MAX_PATTERN_SUBJECT):
        return None
    try:
        return re.compile("".join(map(_translate, elements)), re.DOTALL)
    except re.error:
        return None


def _unmatched(subject: Chars, glob: str) -> Chars:
    return Chars.past("the limit on matching a pattern") if subject.known and HOLE not in glob else UNKNOWN


def _translate(element: str) -> str:
    if element[0] == "[" and len(element) > 1:
        negated = element[1] in "!^"
        members = re.findall(r"\[:\w+:\]|.-.|.", element[1 + negated : -1], re.DOTALL)
        inside = "".join(_CLASSES.get(member) or "-".join(map(re.escape, member[::2])) for member in members)
        return f"[{'^' * negated}{inside}]"
    return {"*": ".*", "?": "."}.get(element[0]) or re.escape(element[-1])


def matches(subject: Chars, glob: str) -> bool | None:
    if glob == "*":
        return True
    pattern = _compile(glob, subject.text) if subject.known else None
    return pattern.fullmatch(subject.text) is not None if pattern else None


def trim(subject: Chars, operator: str, glob: str) -> Chars:
    """`${subject#glob}`, and likewise `##`, `%` and `%%`."""
    text = subject.text
    pattern = _compile(glob, text)
    if pattern is None or not subject.known:
        return _unmatched(subject, glob)
    cuts = range(len(text) + 1)
    for cut in reversed(cuts) if operator in ("##", "%") else cuts:
        if operator[0] == "#" and pattern.fullmatch(text, 0, cut):
            return subject.slice(cut)
        if operator[0] == "%" and pattern.fullmatch(text, cut):
            return subject.slice(0, cut)
    return subject


def substitute(subject: Chars, operator: str, glob: str, replacement: Chars) -> Chars:
    """`${subject/glob/replacement}`, and likewise `//`, `/#` and `/%`."""
    pattern = _compile(glob, subject.text)
    if pattern is None or not subject.known:
        return _unmatched(subject, glob)
    if "&" in replacement.text:  # Since bash 5.2, `&` is the matched text.
        return UNKNOWN
    if not glob and operator in ("/", "//"):
        return subject
    anchored = {"/#": r"\A{}", "/%": r"{}\Z"}.get(operator, r"(?:\A|(?!\Z)){}").format(pattern.pattern)
    return subject.replace("(?s)" + anchored, replacement, count=0 if operator == "//" else 1)
