"""Comma-separated items between brackets, as Python, JSON and YAML's flow style all write them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainlint.editing.draft import Refused, Splice, indentation, line_before, line_end, line_start, next_line

Token = re.Match[str]

OPENERS = ("(", "[", "{")
CLOSERS = (")", "]", "}")
_END_OF_LINE = re.compile(r"[ \t]*(?:(?:#|//)[^\r\n]*)?(?=[\r\n]|\Z)")


@dataclass
class Item:
    tokens: list[Token] = field(default_factory=list)
    """Its outermost tokens: of a nested group, only the two brackets."""
    comma: int | None = None

    @property
    def start(self) -> int:
        return self.tokens[0].start()

    @property
    def end(self) -> int:
        return self.tokens[-1].end()

    @property
    def words(self) -> list[str]:
        return [token[0] for token in self.tokens]


@dataclass(frozen=True)
class Group:
    opening: int
    closing: int
    items: list[Item]


def tokens(lexicon: re.Pattern[str], content: str, start: int = 0, end: int | None = None) -> Iterator[Token]:
    found = lexicon.finditer(content, start, len(content) if end is None else end)
    return (token for token in found if token.lastgroup != "comment")


def group_at(lexicon: re.Pattern[str], content: str, opening: int) -> Group:
    items, depth, in_lambda = [Item()], 0, False
    for token in tokens(lexicon, content, opening + 1):
        word = token[0]
        depth -= word in CLOSERS
        if depth < 0:
            return Group(opening, token.start(), [item for item in items if item.tokens])
        if depth == 0 and word == "," and not in_lambda:
            items[-1].comma = token.start()
            items.append(Item())
        elif depth == 0:
            items[-1].tokens.append(token)
            in_lambda = token.lastgroup == "lambda" or (in_lambda and word != ":")
        depth += word in OPENERS
    raise Refused("the bracket is never closed")


def enclosing_opener(lexicon: re.Pattern[str], content: str, start: int, offset: int) -> int:
    """The innermost bracket, from `start` on, that is still open at `offset`."""
    openers = []
    for token in tokens(lexicon, content, start):
        if token.start() >= offset:
            break
        if token[0] in OPENERS:
            openers.append(token.start())
        elif token[0] in CLOSERS and openers:
            openers.pop()
    if not openers:
        raise Refused("no brackets hold the key")
    return openers[-1]


def append_item(content: str, group: Group, text: str) -> list[Splice]:
    """On a line of its own if the last item has one, and with a trailing comma if that item has one."""
    if not group.items:
        return [Splice(group.opening + 1, group.opening + 1, text)]
    last = group.items[-1]
    after = last.end if last.comma is None else last.comma + 1
    leading, trailing = (",", "") if last.comma is None else ("", ",")
    # Items that share one indented line, as Black first tries to lay them out, stay on it.
    sole_line = len(group.items) == 1 and last.comma is None and content[group.opening] == "("
    if line_before(content, last.start).strip() or sole_line:
        return [Splice(after, after, f"{leading} {text}{trailing}")]
    indent = indentation(content, last.start)
    line = "\n" + indent + text + trailing
    comment_end = line_end(content, after) if _END_OF_LINE.match(content, after) else after
    if comment_end == after:
        return [Splice(after, after, leading + line)]
    return [Splice(after, after, leading), Splice(comment_end, comment_end, line)]


def remove_item(content: str, group: Group, item: Item) -> list[Splice]:
    """An item with lines of its own takes them along, and the comment at their end."""
    index = group.items.index(item)
    previous = group.items[index - 1].comma if index else None
    is_last = item is group.items[-1]
    after = item.end if item.comma is None else item.comma + 1
    dangling = [Splice(previous, previous + 1)] if previous is not None and item.comma is None else []
    starts_line, ends_line = not line_before(content, item.start).strip(), _END_OF_LINE.match(content, after)
    if starts_line and ends_line:
        return [*dangling, Splice(line_start(content, item.start), next_line(content, after))]
    if not is_last and not ends_line:
        return [Splice(item.start, group.items[index + 1].start)]
    if previous is not None and not content[previous + 1 : item.start].strip():
        return [Splice(previous, item.end)]
    return [*dangling, Splice(item.start, after)]
