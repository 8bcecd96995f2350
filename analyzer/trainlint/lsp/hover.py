"""The effective value of the setting under the cursor in each run, and the lines and defaults that decide it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainlint.lsp.auto import filled
from trainlint.lsp.places import Places
from trainlint.masking import masked
from trainlint.model import Fact, Finding, Node, Reason, Remedy, Run, Span
from trainlint.output.runs import effective_settings
from trainlint.output.text import listed, place, printable, without_cwd

MAX_VALUES = 8
MAX_REASONS = 5
MAX_RUNS_NAMED = 3
MAX_KEY_DEPTH = 4
MAX_VALUE_CHARACTERS = 200
MAX_NAME_CHARACTERS = 100

_NAME_BEFORE_VALUE = re.compile(r"""(?:["']?[\w.-]+["']?\s*[:=]|--[\w-]+)\s*["']?$""")
_CODE_OR_MARK = re.compile(r"(`[^`]+`)|[\\`*_\[\]<>&~|#$]")


@dataclass(frozen=True)
class _Setting:
    name: str
    fact: Fact[object]
    span: Span
    """The place of it that the cursor is in."""


class Hover:
    """Writes Markdown. `cursor` is an empty span in the text that the editor shows."""

    def __init__(self, cursor: Span, root: str, places: Places) -> None:
        self._cursor, self._root, self._places = cursor, root, places

    def settings(self, runs: Sequence[Run]) -> list[str]:
        """A section for each value. Runs that agree share one."""
        alike: dict[tuple[str, str], tuple[Fact[object], dict[Span, None]]] = {}
        for run in runs:
            for setting in self._innermost(run):
                _, entries = alike.setdefault((setting.name, _value(setting.name, setting.fact)), (setting.fact, {}))
                entries.update(dict.fromkeys(filter(None, [run.entry])))
        sections = [self._section(*key, fact, list(entries)) for key, (fact, entries) in alike.items()]
        more = len(sections) - MAX_VALUES
        return sections[:MAX_VALUES] + ([f"and {more} more; see `trainlint show`"] if more > 0 else [])

    def advice(self, finding: Finding, remedies: Sequence[Remedy]) -> list[str]:
        """The remedies that hold and that no quick fix can carry out, such as an upgrade."""
        titles = dict.fromkeys(f"- {_markdown(remedy.title)}" for remedy in remedies if not remedy.edits)
        return ["\n".join([f"**{_markdown(finding.code)}** also goes away if you:\n", *titles])] if titles else []

    def _innermost(self, run: Run) -> list[_Setting]:
        found = [*self._deepspeed_settings(run), *self._run_settings(run)]
        narrowest = min((_size(setting.span) for setting in found), default=None)
        return [setting for setting in found if _size(setting.span) == narrowest]

    def _run_settings(self, run: Run) -> Iterator[_Setting]:
        facts = {**run.arguments.values, **{n.replace("_", " "): f for n, f in effective_settings(run).items()}}
        for name, fact in facts.items():
            spans = filter(None, (fact.literal, *(reason.span for reason in fact.reasons)))
            yield from (_Setting(name, fact, span) for span in spans if self._is_in(span))
        for ignored in run.checkpointing.ignored:
            if ignored.setting.span and self._is_in(ignored.setting.span):
                yield _Setting("this setting", Fact.of("ignored", *ignored.overridden_by), ignored.setting.span)

    def _deepspeed_settings(self, run: Run) -> Iterator[_Setting]:
        if config := run.deepspeed.config:
            for keys, node in _leaves(config.root):
                if node.span and self._is_in(node.span):
                    key = ".".join(keys)
                    fact = filled(run, config, key) if node.value == "auto" else config.root.fact(*keys)
                    yield _Setting(key, fact, node.span)

    def _is_in(self, span: Span) -> bool:
        """Whether the cursor is on the span's first line, in it or in the key, keyword or flag before it."""
        cursor = self._cursor
        if span.path != cursor.path or (span := self._places.shown(span)).line != cursor.line:
            return False
        before = self._places.text(span.path).line(span.line)[: span.column - 1]
        name = _NAME_BEFORE_VALUE.search(before, max(len(before) - MAX_NAME_CHARACTERS, 0))
        start = name.start() + 1 if name else span.column
        return start <= cursor.column and (cursor.line, cursor.column) <= (span.end_line, span.end_column)

    def _section(self, name: str, value: str, fact: Fact[object], entries: Sequence[Span]) -> str:
        named = listed(list(map(self._link, entries)), MAX_RUNS_NAMED)
        why = [] if fact.known or not fact.why_unknown else [Reason(fact.why_unknown)]
        reasons = dict.fromkeys(map(self._reason, (*why, *fact.reasons)))
        heading = f"{_code(name)} is {value} in the run{'s' if len(entries) > 1 else ''} at {named}\n"
        return "\n".join([heading, *list(reasons)[:MAX_REASONS]])

    def _reason(self, reason: Reason) -> str:
        parts = (self._link(reason.span) if reason.span else "", _markdown(reason.text))
        return f"- {': '.join(filter(None, parts))}"

    def _link(self, span: Span) -> str:
        name = _code(place(span if span.cell else self._places.shown(span), self._root, column=False))
        if not self._places.text(span.path).content:
            return name
        target = self._places.uri(span.path).replace("(", "%28").replace(")", "%29")
        return f"[{name}]({target}#L{self._places.shown(span).line})"


def _leaves(node: Node, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Node]]:
    if not isinstance(node.value, dict):
        yield keys, node
    elif len(keys) < MAX_KEY_DEPTH:
        for key, child in node.value.items():
            yield from _leaves(child, (*keys, key))


def _size(span: Span) -> tuple[int, int]:
    return span.end_line - span.line, span.end_column - span.column


def _value(name: str, fact: Fact[object]) -> str:
    values = (masked({name: value})[name] for value in fact.values)
    texts = (value if isinstance(value, str) else json.dumps(value, default=str) for value in values)
    shown = " or ".join(f"**{_code(text[:MAX_VALUE_CHARACTERS])}**" for text in texts)
    return shown if shown and not fact.open else "not known"


def as_plain_text(markdown: str) -> str:
    """Undoes the marks that this module makes."""
    return re.sub(r"(`[^`]+`)|\\(.)|\*\*|\[|\]\([^)]*\)", lambda match: match[1] or match[2] or "", markdown)


def _code(text: str) -> str:
    return "`" + (printable(text).replace("`", "'") or '""') + "`"


def _markdown(text: str) -> str:
    """Code spans are kept. Outside them, users' text can form no link, image or HTML."""
    return _CODE_OR_MARK.sub(lambda match: match[1] or f"\\{match[0]}", printable(without_cwd(text)))
