"""Names what a web page or a chat leaves in copied text, for which a parser's own message is no help."""

from __future__ import annotations

from trainlint.sources.text import Text

_CAUSES = {
    "```": "delete this line, which is a Markdown code fence",
    "\xa0": "replace the no-break space U+00A0 with a plain space",
    "\u3000": "replace the full-width space U+3000 with a plain space",
    "\u201c": "replace the curly quotes with straight ones",
}


def pasted_cause(text: Text, offset: int) -> str | None:
    """`offset` is where a parser stopped."""
    return next((cause for start, cause in _CAUSES.items() if text.content.startswith(start, offset)), None)
