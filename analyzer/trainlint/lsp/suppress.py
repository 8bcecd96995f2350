"""Finds a place for a comment that silences a finding and changes nothing else."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from trainlint.engine.lines import text_at
from trainlint.engine.reporting.suppressions import Suppressions
from trainlint.lsp.buffers import syntax_problem
from trainlint.model import Finding, Replace, Span
from trainlint.sources.discovery import kind_of
from trainlint.sources.shell.lexer import Lexer, Token
from trainlint.sources.shell.limits import ScriptError
from trainlint.sources.text import Text
from trainlint.sources.workspace import Workspace

MAX_LINES_TRIED = 8
_OPEN_BRACKETS = re.compile(r"#\s*trainlint:\s*ignore\[[^\]]+(?=\])")


def suppression(finding: Finding, span: Span, workspace: Workspace) -> Replace | None:
    """An edit at `span`, one of the lines that the finding cites. None where no comment can go, as in JSON."""
    text = text_at(workspace, span)
    if kind_of(span.path) not in ("python", "shell") and not span.path.endswith((".yaml", ".yml", ".txt", ".toml")):
        return None
    for edit in _candidates(text, span, finding.code):
        offset, _ = text.offsets(edit.span)
        after = replace(text, content=text.content[:offset] + edit.text + text.content[offset:])
        trial = workspace.with_overlay({span.path: text.encode(after.content)})
        harmless = syntax_problem(span.path, trial) is None and _words(after) == _words(text)
        if harmless and Suppressions(trial).silence(finding):
            return edit
    return None


def _candidates(text: Text, span: Span, code: str) -> Iterator[Replace]:
    """The ends of the span's lines. A continued command takes its comment after its last line."""
    number = span.line
    for _ in range(MAX_LINES_TRIED):
        while text.line(number).rstrip().endswith("\\"):
            number += 1
        line = text.line(number)
        existing = _OPEN_BRACKETS.search(line)
        column = existing.end() + 1 if existing else len(line) + 1
        added = f", {code}" if existing else f"  # trainlint: ignore[{code}]"
        yield Replace(Span(span.path, number, column, number, column), added)
        number += 1
        if number > span.end_line:
            return


def _words(text: Text) -> object:
    """What a YAML file or a script says. A `#` inside a block of text, a string or a here-document changes it."""
    if text.path.endswith((".yaml", ".yml")):
        import yaml

        try:
            return [getattr(token, "value", type(token)) for token in yaml.scan(text.content, yaml.SafeLoader)]
        except yaml.YAMLError:
            return text.content
    if kind_of(text.path) != "shell":
        return None
    tokens: list[Token] = []
    try:
        Lexer(text.content).read_tokens(tokens)
    except ScriptError:
        return text.content
    return [(token.text, token.parts[-1].end - token.parts[0].start if token.parts else 0) for token in tokens]
