"""Keys of a bracketed mapping: a Python call or dict, a JSON object, or a YAML mapping in flow style."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from keyword import iskeyword

from trainlint.editing import brackets
from trainlint.editing.brackets import Group, Item, Token
from trainlint.editing.draft import Refused, Splice
from trainlint.editing.spelling import as_json, as_python, as_yaml, nested

_DOUBLE_QUOTED = r'"(?:[^"\\\r\n]|\\\r\n|\\.)*"'
_SINGLE_QUOTED = r"'(?:[^'\\\r\n]|\\\r\n|\\.)*'"
_TRIPLE_QUOTED = r'''"""(?:[^\\]|\\.)*?"""|\'\'\'(?:[^\\]|\\.)*?\'\'\''''


@dataclass(frozen=True)
class Dialect:
    lexicon: re.Pattern[str]
    spell: Callable[[object, str], str]


PYTHON = Dialect(
    re.compile(
        rf"(?P<comment>#[^\r\n]*|\\(?:\r\n|\r|\n))|{_TRIPLE_QUOTED}|{_DOUBLE_QUOTED}|{_SINGLE_QUOTED}"
        r"|(?P<lambda>lambda\b)|\w+|\*\*|[=!<>:]=|\S",
        re.DOTALL,
    ),
    as_python,
)
JSON = Dialect(
    re.compile(
        rf"(?P<comment>(?:#|//)[^\r\n]*|/\*.*?\*/)|{_DOUBLE_QUOTED}|{_SINGLE_QUOTED}|\$\{{[^}}]*\}}|[\w.+$-]+|\S",
        re.DOTALL,
    ),
    lambda value, _: as_json(value),
)
YAML_FLOW = Dialect(
    re.compile(
        r"""(?P<comment>#[^\r\n]*)|"(?:[^"\\]|\\.)*"|'(?:[^']|'')*'|[][{},:]"""
        r"|(?:[^][{},:\s]|:(?![][{},\s]))(?:[^][{},:\s]|:(?![][{},\s])|(?<![&*!])[ \t]+(?=[^][{},:#\s]))*",
        re.DOTALL,
    ),
    as_yaml,
)


def set_key(dialect: Dialect, content: str, opening: int, keys: Sequence[str], value: object) -> list[Splice]:
    """`opening` is the `{` of a mapping or the `(` of a call."""
    group = _mapping_at(dialect, content, opening)
    is_call = content[opening] == "("
    for item in reversed(group.items):
        name, written = _entry(item, is_call)
        if name == keys[0]:
            return _set_entry(dialect, content, written, keys[1:], value)
        if item.words[0] == "**" and _unpacks(dialect, content, item, keys[0]):
            return _set_entry(dialect, content, item.tokens[1:], keys, value)
        if item.words[0] == "**" and not is_call and _literal_opener(item.tokens[1:]) is None:
            if len(keys) > 1:
                raise Refused("the unpacked mapping may hold other keys under this one")
            break  # It may override what stands before it, so the key goes last.
    _check_room(group, is_call, keys[0])
    style = content[opening : group.closing] if dialect is PYTHON else ""
    spelt = dialect.spell(nested(keys[1:], value), style)
    entry = f"{keys[0]}={spelt}" if is_call else f"{dialect.spell(keys[0], style)}: {spelt}"
    return brackets.append_item(content, group, entry)


def remove_key(dialect: Dialect, content: str, opening: int, offset: int) -> list[Splice]:
    """Removes the entry whose key or value starts at `offset`."""
    group = _mapping_at(dialect, content, opening)
    for item in group.items:
        name, _ = _entry(item, content[opening] == "(")
        if name is not None and item.start <= offset <= item.end:
            return brackets.remove_item(content, group, item)
    raise Refused("no keyword or entry is there")


def repeats(dialect: Dialect, content: str, offset: int) -> int:
    """How many keys are given again in the brackets around `offset`."""
    try:
        names = [*_names(dialect, content, brackets.enclosing_opener(dialect.lexicon, content, 0, offset))]
    except Refused:
        return 0
    return len(names) - len(set(names))


def _names(dialect: Dialect, content: str, opening: int) -> Iterator[str]:
    """The keys that are spelt out, also those of a literal that is unpacked there."""
    for item in _mapping_at(dialect, content, opening).items:
        if name := _entry(item, content[opening] == "(")[0]:
            yield name
        elif item.words[0] == "**" and (inner := _literal_opener(item.tokens[1:])) is not None:
            yield from _names(dialect, content, inner)


def _mapping_at(dialect: Dialect, content: str, opening: int) -> Group:
    group = brackets.group_at(dialect.lexicon, content, opening)
    for item in group.items:
        if dialect is JSON and item.words.count(":") != 1:
            raise Refused("the entries are not parted by commas")
        if dialect is PYTHON and "for" in item.words:
            raise Refused("the brackets hold a comprehension")
    return group


def _entry(item: Item, is_call: bool) -> tuple[str | None, list[Token]]:
    """The key, where it is spelt out, and the tokens of its value; of a YAML key with no value, the colon."""
    words = item.words
    if len(words) < 2 or words[1] != ("=" if is_call else ":"):
        return None, []
    is_quoted = words[0][0] in "\"'"
    if not is_quoted and not is_call and item.tokens[0].re is PYTHON.lexicon:
        return None, []
    return _unquoted(words[0]) if is_quoted else words[0], item.tokens[2:] or item.tokens[1:]


def _unquoted(key: str) -> str:
    try:
        return str(json.loads(key)) if "\\" in key else key[1:-1]
    except ValueError:
        raise Refused("a key is spelt with escapes") from None


def _set_entry(
    dialect: Dialect, content: str, written: list[Token], keys: Sequence[str], value: object
) -> list[Splice]:
    start, end = written[0].start(), written[-1].end()
    old = content[start:end]
    if keys and (opening := _literal_opener(written)) is not None:
        return set_key(dialect, content, opening, keys, value)
    if keys and old not in (":", "None", "null", "~"):
        raise Refused("the value is no literal mapping")
    spelt = dialect.spell(nested(keys, value), old)
    return [Splice(end, end, f" {spelt}") if old == ":" else Splice(start, end, spelt)]


def _literal_opener(written: list[Token]) -> int | None:
    is_literal = [token[0] for token in written] in (["{", "}"], ["dict", "(", ")"])
    return written[-2].start() if is_literal else None


def _unpacks(dialect: Dialect, content: str, item: Item, key: str) -> bool:
    opening = _literal_opener(item.tokens[1:])
    return opening is not None and key in _names(dialect, content, opening)


def _check_room(group: Group, is_call: bool, key: str) -> None:
    if not is_call:
        return
    if not key.isidentifier() or iskeyword(key):
        raise Refused("the key is no keyword")
    if any(item.words[0] == "**" and _literal_opener(item.tokens[1:]) is None for item in group.items):
        raise Refused("the unpacked arguments may hold the keyword, and the call would pass it twice")
