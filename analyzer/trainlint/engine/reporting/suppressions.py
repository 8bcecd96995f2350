"""Suppression comments: `# trainlint: ignore[name or code] reason` and `# noqa: TL101`."""

from __future__ import annotations

import io
import re
import tokenize
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from trainlint.engine.reporting.selection import specificity, unknown_rule
from trainlint.model import Finding, Reason, Rule, Span
from trainlint.sources.notebook import MAX_NOTEBOOK_BYTES, parse_notebook
from trainlint.sources.text import Text, decode
from trainlint.sources.workspace import Unreadable, Workspace

_OURS = re.compile(r"#\s*trainlint:\s*ignore\[([^\]]*)\]")
_NOQA = re.compile(r"#\s*(?i:noqa):\s*([A-Z]+\d+(?:[,\s]+[A-Z]+\d+)*)")
_BEFORE_COMMENT = re.compile(r"""(?:[^#"'\\]|\\.|"(?:[^"\\]|\\.)*"|'[^']*'|(?<=\S)#|["'])*""")


class UnusedSuppression(Rule):
    """A suppression comment names a rule that reports nothing there.

    The fault was mended, the line has moved, or the rule is misspelt. Such a comment would hide a later fault. It is
    reported only under `--report-unused-suppressions`.

    ## Remedy

    Remove the comment, or correct the rule that it names.
    """

    code = "TL000"
    name = "unused-suppression"


@dataclass(frozen=True)
class Suppression:
    span: Span
    selector: str
    first_line: int
    last_line: int
    noqa: bool

    def covers(self, span: Span) -> bool:
        return span.cell == self.span.cell and span.line <= self.last_line and self.first_line <= span.end_line


class Suppressions:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._by_path: dict[str, list[Suppression]] = {}
        self._used: set[Suppression] = set()

    def silence(self, finding: Finding) -> bool:
        """Whether a comment at one of the lines that the finding cites names its rule."""
        found = [
            suppression
            for span in finding.cited
            for suppression in self._in(span.path)
            if suppression.covers(span) and specificity(suppression.selector, finding.code, finding.rule)
        ]
        self._used.update(found)
        return bool(found)

    def unused(self, paths: Iterable[str], rules: Sequence[Rule], selected: Collection[str]) -> Iterator[Finding]:
        """Passes over the rules that were not selected, and the codes of other linters."""
        for suppression in (found for path in sorted(paths) for found in self._in(path) if found not in self._used):
            selector = suppression.selector
            codes = [rule.code for rule in rules if specificity(selector, rule.code, rule.name)]
            if any(code in selected for code in codes):
                message = f"`{selector}` reports nothing here"
            elif codes or (suppression.noqa and not selector.startswith("TL")):
                continue
            else:
                message = unknown_rule(selector, rules)
            reasons = [Reason("this suppresses nothing", suppression.span)]
            yield UnusedSuppression().finding("warning", message, reasons, help="remove it from the comment")

    def _in(self, path: str) -> list[Suppression]:
        if path not in self._by_path:
            try:
                self._by_path[path] = self._workspace.parsed(path, _read, MAX_NOTEBOOK_BYTES)
            except Unreadable:
                self._by_path[path] = []
        return self._by_path[path]


def _read(path: str, content: bytes) -> list[Suppression]:
    if b"trainlint:" not in content and b"noqa:" not in content.lower():
        return []
    if not path.endswith(".ipynb"):
        return list(_suppressions(decode(path, content), path.endswith(".py")))
    return [
        replace(found, span=replace(found.span, cell=cell.number))
        for cell in parse_notebook(path, content).cells
        if cell.kind == "code"
        for found in _suppressions(cell.text, is_python=True)
    ]


def _suppressions(text: Text, is_python: bool) -> Iterator[Suppression]:
    comments, statements = (_python_layout(text) if is_python else None) or _plain_layout(text)
    for line, column in comments.items():
        source = text.line(line)
        matches = [*_OURS.finditer(source, column), *_NOQA.finditer(source, column)]
        if not matches:
            continue
        first, last = next((lines for lines in statements if lines[1] >= line), (line, line))
        if first <= line and is_python and not source.lstrip().startswith("!"):
            # Within a statement, a comment covers its own line, or the next if it stands alone.
            first = last = line if source[:column].strip() else line + 1
        for match in matches:
            for word in re.finditer(r"[^,\s]+", match[1]):
                start = match.start(1) + word.start() + 1
                span = Span(text.path, line, start, line, start + len(word[0]))
                yield Suppression(span, word[0], first, last, noqa=match.re is _NOQA)


def _python_layout(text: Text) -> tuple[dict[int, int], list[tuple[int, int]]] | None:
    """Each comment's column by line, and each statement's first and last line. None if it does not tokenize."""
    comments: dict[int, int] = {}
    statements: list[tuple[int, int]] = []
    first = 0
    try:
        for token in tokenize.generate_tokens(io.StringIO(text.content, newline=None).readline):
            if token.type == tokenize.COMMENT:
                comments[token.start[0]] = token.start[1]
            elif token.type == tokenize.NEWLINE:
                statements.append((first, token.start[0]))
                first = 0
            elif token.string.strip():
                first = first or token.start[0]
    except (tokenize.TokenError, SyntaxError, ValueError):
        return None
    return comments, statements


def _plain_layout(text: Text) -> tuple[dict[int, int], list[tuple[int, int]]]:
    """The same for shell and YAML, where a backslash continues a line."""
    comments: dict[int, int] = {}
    statements: list[tuple[int, int]] = []
    continued = False
    for number in range(1, len(text.line_starts) + 1):
        line = text.line(number)
        code = match[0] if "#" in line and (match := _BEFORE_COMMENT.match(line)) else line
        if line[len(code) :].startswith("#"):
            comments[number] = len(code)
        if continued:
            statements[-1] = (statements[-1][0], number)
        elif code.strip():
            statements.append((number, number))
        continued = code.rstrip().endswith("\\")
    return comments, statements
