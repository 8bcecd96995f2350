"""Commands that another format holds, with each character at its place in that file."""

from __future__ import annotations

import re
from collections.abc import Sequence

from trainlint.model import Node, Span
from trainlint.shell.chars import UNKNOWN, Chars, Piece, Source
from trainlint.shell.interpreter import Interpreter
from trainlint.sources.shell.limits import MAX_SCRIPT_BYTES
from trainlint.sources.text import Text, decode
from trainlint.sources.workspace import Workspace

_TOKEN = re.compile(r"[\w./=:-]+|.", re.DOTALL)
_TEMPLATE_FIELD = r"\$?\{\{[^{}]*\}\}|<[A-Za-z][\w -]*>"


def read_source(workspace: Workspace, path: str) -> Source:
    """As the file's own reader hands it on: line ends and a byte order mark never reach the shell."""
    return workspace.parsed(path, _parse, MAX_SCRIPT_BYTES)


def _parse(path: str, content: bytes) -> Source:
    return Source(Text(path, re.sub(r"\r\n?", "\n", decode(path, content).readable)))


def unquoted(value: str, source: Source, start: int, end: int) -> Chars:
    """`value`, which is what the text between these offsets says once its quotes, escapes and indents are gone."""
    raw, pieces = source.text.content, list[tuple[list[str], int | None]]()
    for token in _TOKEN.findall(value):
        at = raw.find(token, start, start + 1 if token.isspace() else end)
        if at == start and pieces and pieces[-1][1] is not None:
            pieces[-1][0].append(token)
        else:
            pieces.append(([token], None if at < 0 else at))
        start = start if at < 0 else at + len(token)
    return Chars(Piece("".join(tokens), None if at is None else source, at or 0) for tokens, at in pieces)


def scalar(node: Node | None, source: Source) -> Chars:
    """A YAML value as text. What a template engine would fill in is unknown."""
    if node is None or node.span is None or not isinstance(node.value, str | int | float):
        return UNKNOWN
    start, end = source.text.offsets(node.span)
    raw = source.text.content[start:end]
    if not isinstance(node.value, str):
        return unquoted(raw, source, start, end)
    start += raw.find("\n") + 1 if raw.startswith(("|", ">")) else raw.startswith(("'", '"'))
    return unquoted(node.value, source, start, end).replace(_TEMPLATE_FIELD, UNKNOWN)


def items(node: Node | None) -> tuple[Node, ...]:
    return node.value if node and isinstance(node.value, tuple) else ()


def export(shell: Interpreter, name: str, value: Chars) -> None:
    shell.state.set(name, value.assigned(name, value.place), export=True)


def extent(words: Sequence[Chars], default: Span) -> Span:
    """From the first word to the last, of those in the same file as `default`."""
    spans = sorted(place.span for word in words if (place := word.place) and place.span.path == default.path)
    if not spans:
        return default
    return Span(default.path, spans[0].line, spans[0].column, spans[-1].end_line, spans[-1].end_column)


def prepare(shell: Interpreter, code: Chars) -> None:
    """A step that sets the machine up. Only the files that it changes matter."""
    commands, problems, found = len(shell.commands), len(shell.problems), len(shell.paths_found)
    with shell.subshell():
        shell.run_code(code)
    del shell.commands[commands:], shell.problems[problems:], shell.paths_found[found:]
