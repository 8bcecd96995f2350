"""Changes to Python. They work on tokens, so notebook magics and syntax newer than the host's do not matter."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from trainlint.editing import brackets, mappings
from trainlint.editing.brackets import CLOSERS, OPENERS, Token
from trainlint.editing.draft import Refused, Splice, indentation, line_end, line_start
from trainlint.editing.mappings import PYTHON
from trainlint.editing.spelling import as_python

_BLOCK_OPENERS = ("if", "for", "while", "with", "async", "def", "class", "try", "match")
_CONTINUATIONS = ("elif", "else", "except", "finally", "case", "@")
_EXITS = ("return", "raise", "break", "continue")


def set_value(content: str, start: int, end: int, value: object) -> list[Splice]:
    return [Splice(start, end, as_python(value, content[start:end]))]


def set_key(content: str, start: int, end: int, keys: Sequence[str], value: object) -> list[Splice]:
    opening = brackets.enclosing_opener(PYTHON.lexicon, content, start, end - 1)
    is_dict = opening == start and content[opening] + content[end - 1] == "{}"
    is_call = opening > start and content[opening] + content[end - 1] == "()"
    if not is_dict and not is_call:
        raise Refused("the place is no call or dict")
    return mappings.set_key(PYTHON, content, opening, keys, value)


def remove_key(content: str, start: int, end: int) -> list[Splice]:
    opening = brackets.enclosing_opener(PYTHON.lexicon, content, 0, start)
    is_parenthesised = content[opening:start].strip() == "(" and content[end:].lstrip().startswith(")")
    if is_parenthesised and content[:opening].rstrip().endswith(("=", ":")):
        return remove_key(content, opening, content.index(")", end) + 1)
    return mappings.remove_key(PYTHON, content, opening, start)


def insert_line(content: str, anchor: int, text: str, before: bool) -> list[Splice]:
    line = _logical_line(content, anchor)
    words = [token[0] for token in line]
    is_header = words[0] in _BLOCK_OPENERS and ":" in words
    if words[0] in _CONTINUATIONS or ";" in words or (is_header and words[-1] != ":"):
        raise Refused("the statement shares its line, or continues another")
    if not before and (is_header or words[0] in _EXITS):
        raise Refused("the next line does not run after this statement")
    block = textwrap.indent(text.rstrip("\n"), indentation(content, line[0].start()))
    offset = line_start(content, line[0].start()) if before else line_end(content, line[-1].end())
    return [Splice(offset, offset, block + "\n" if before else "\n" + block)]


def _logical_line(content: str, offset: int) -> list[Token]:
    """The tokens outside brackets of the logical line that holds `offset`."""
    line: list[Token] = []
    depth = done = 0
    for token in PYTHON.lexicon.finditer(content):
        if depth == 0 and not {"\n", "\r"}.isdisjoint(content[done : token.start()]):
            if line and done > offset:
                break
            line = []
        done = token.end()
        depth = max(depth - (token[0] in CLOSERS), 0)
        if depth == 0 and token.lastgroup != "comment":
            line.append(token)
        depth += token[0] in OPENERS
    if not line or line[0].start() > offset:
        raise Refused("no statement is there")
    return line
