"""The values of string literals, without `eval` and the warnings that it prints for unknown escapes."""

from __future__ import annotations

import re
import unicodedata

_SIMPLE = {"\n": "", "\\": "\\", "'": "'", '"': '"'} | dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_BYTES_ESCAPE = re.compile(r"\\([0-7]{1,3}|x..|.)", re.DOTALL)
_TEXT_ESCAPE = re.compile(r"\\([0-7]{1,3}|x..|u....|U........|N\{[^}]*\}|.)", re.DOTALL)


def literal_value(body: str, prefix: str) -> str | bytes:
    """The value of the text between a literal's quotes. Raises ValueError or KeyError for a bad escape."""
    if "\\" in body and "r" not in prefix:
        body = (_BYTES_ESCAPE if "b" in prefix else _TEXT_ESCAPE).sub(_unescape, body)
    return body.encode("latin-1") if "b" in prefix else body


def _unescape(match: re.Match[str]) -> str:
    escape = match[1]
    if escape[0] in "01234567":
        return chr(int(escape, 8))
    if len(escape) == 1:
        return _SIMPLE.get(escape, match.group())
    return unicodedata.lookup(escape[2:-1]) if escape[0] == "N" else chr(int(escape[1:], 16))
