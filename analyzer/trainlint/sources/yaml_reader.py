"""YAML with positions. Nodes are built from PyYAML's events, so no tag is ever run and depth is capped early."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import yaml

from trainlint.model import Node, Quirk, QuirkKind, Scalar
from trainlint.sources import config_limits as limits
from trainlint.sources.config_limits import Malformed, PastLimit
from trainlint.sources.pasted import pasted_cause
from trainlint.sources.text import Text

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SCALARS: Any = yaml.SafeLoader("")
_STANDARD = "tag:yaml.org,2002:"
_LINE_END = re.compile("\r\n|[\r\n\x85\u2028\u2029]")
_PARSERS_MAY_DIFFER = re.compile(r"[\t?!%\ufeff]|[|>][-+\d]*#|:[\[{]")
_COLLECTION_TAGS = (None, "!", _STANDARD + "map", _STANDARD + "seq")
_LOOKALIKE_COLON = re.compile(r"^ *[\w.-]+:?([\xa0\u3000\uff1a])", re.MULTILINE)
_ANCHOR_AND_TAG = re.compile(r"(?:[&!]\S*(?:\s+|#[^\r\n]*)*)*")


@dataclass(frozen=True, slots=True)
class _Built:
    node: Node
    end: int
    """Where its text ends. For an alias that is the alias itself, while the node's span is the anchor's."""
    height: int = 0
    size: int = 1


def read_yaml(text: Text) -> tuple[Node, list[Quirk]]:
    """The first document that holds something. Raises `Malformed`."""
    # The two loaders report a forbidden character in different units, so it is looked for here.
    if forbidden := yaml.reader.Reader.NON_PRINTABLE.search(text.content):
        raise Malformed(forbidden.start(), f"invalid YAML: the character U+{ord(forbidden[0]):04X} is not allowed")
    try:
        root, quirks = _read(text, _LOADER)
    except PastLimit:
        raise
    except Malformed as error:
        root, quirks = _read(text, yaml.SafeLoader)
        return root, [*quirks, Quirk("pyyaml-only", text.span(error.offset, error.offset + 1), error.reason)]
    # `safe_load` uses the parser that is written in Python, which is too slow to run on every file.
    if _PARSERS_MAY_DIFFER.search(text.content):
        try:
            _read(text, yaml.SafeLoader)
        except Malformed as error:
            quirks.append(Quirk("libyaml-only", text.span(error.offset, error.offset + 1), error.reason))
    return root, quirks


def read_all(text: Text) -> list[Node]:
    """Every document, as a Kubernetes manifest may hold several. Raises `Malformed`."""
    builder = _Builder(text, _LOADER)
    with _placing_faults(text, builder):
        return list(builder.documents())


def _read(text: Text, loader: Any) -> tuple[Node, list[Quirk]]:
    builder = _Builder(text, loader)
    with _placing_faults(text, builder):
        return builder.stream(), builder.quirks


@contextmanager
def _placing_faults(text: Text, builder: _Builder) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        offset = builder.offset(error.problem_mark) if error.problem_mark else 0
        if "maximum nesting depth" in str(error.problem):  # Its scanner looks ahead, so it can get there first.
            raise PastLimit(offset, limits.TOO_DEEP) from None
        cause = " ".join(filter(None, (error.problem, error.context)))
        raise _invisible_cause(text, offset) or Malformed(offset, f"invalid YAML: {cause}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise Malformed(0, f"invalid YAML: {error}") from None


def _invisible_cause(text: Text, offset: int) -> Malformed | None:
    """A character that looks right in an editor. PyYAML stumbles over it only on that line or the next."""
    if text.content.startswith("\t", offset):
        indents = not text.line(text.position(offset)[0])[: text.position(offset)[1]].strip()
        cause = "a tab cannot indent a line" if indents else "PyYAML takes no tab here; use a space"
        return Malformed(offset, f"invalid YAML: {cause}")
    if pasted := pasted_cause(text, offset):
        return Malformed(offset, f"invalid YAML: {pasted}")
    line = text.position(offset)[0]
    lookalike = _LOOKALIKE_COLON.search(text.content, text.offset(max(line - 1, 1), 1), text.offset(line + 1, 1))
    if not lookalike:
        return None
    reason = f"invalid YAML: a key needs a plain colon and space, not U+{ord(lookalike[1]):04X}"
    return Malformed(lookalike.start(1), reason)


def _tag(event: Any) -> str:
    """A scalar's tag, written or implied."""
    is_implied = event.tag in (None, "!")
    return str(_SCALARS.resolve(yaml.ScalarNode, event.value, event.implicit) if is_implied else event.tag)


class _Builder:
    def __init__(self, text: Text, loader: Any) -> None:
        self.text = text
        self.events: Iterator[Any] = yaml.parse(text.content, Loader=loader)
        self.line_starts = [0, *(match.end() for match in _LINE_END.finditer(text.content))]
        self.anchors: dict[str, _Built | None] = {}
        self.values = 0
        self.quirks: list[Quirk] = []

    def offset(self, mark: Any) -> int:
        """From line and column, because a mark's `index` differs between loaders."""
        if mark.line >= len(self.line_starts):
            return len(self.text.content)
        return min(self.line_starts[mark.line] + int(mark.column), len(self.text.content))

    def stream(self) -> Node:
        root = Node(None, self.text.span(0, 0))
        starts = (event for event in self.events if isinstance(event, yaml.DocumentStartEvent))
        for number, start in enumerate(starts):
            if number == 1:
                self.quirks.append(Quirk("several-documents", self.text.span(*self._extent(start))))
            if root.value is not None:
                break
            self.anchors.clear()
            root = self._build(next(self.events), 0).node
        return root

    def documents(self) -> Iterator[Node]:
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                self.anchors.clear()
                yield self._build(next(self.events), 0).node

    def _extent(self, event: Any) -> tuple[int, int]:
        """Without the anchor and tag, which an edit of the value must keep, and without trailing line ends."""
        start, end = self.offset(event.start_mark), self.offset(event.end_mark)
        if getattr(event, "anchor", None) or getattr(event, "tag", None):
            properties = _ANCHOR_AND_TAG.match(self.text.content, start, end)
            start = properties.end() if properties else start
        return start, start + len(self.text.content[start:end].rstrip(" \t\r\n"))

    def _note(self, kind: QuirkKind, event: Any, detail: str = "") -> None:
        start = self.offset(event.start_mark)
        self.quirks.append(Quirk(kind, self.text.span(start, max(start, self._extent(event)[1])), detail))

    def _check_tag(self, tag: str, event: Any) -> None:
        if tag not in _SCALARS.yaml_constructors:
            self._note(
                "python-tag" if tag.startswith(_STANDARD + "python/") else "tag", event, tag.replace(_STANDARD, "!!")
            )

    def _scalar(self, event: Any, is_key: bool) -> tuple[Scalar, bool]:
        """The value that `safe_load` gives, with a date left as text, and whether it is known."""
        tag = _tag(event)
        kind = tag.removeprefix(_STANDARD) if tag.startswith(_STANDARD) else ""
        if kind in ("merge", "value") and not is_key:
            self._note("bad-value", event, f"`{event.value}` alone is no YAML value; put it in quotes")
        if kind in ("str", "merge", "value"):
            return event.value, True
        self._check_tag(tag, event)
        if kind not in ("null", "bool", "int", "float", "timestamp") or len(event.value) > limits.MAX_NUMBER_LENGTH:
            return None, False
        try:
            value = _SCALARS.yaml_constructors[tag](_SCALARS, yaml.ScalarNode(tag, event.value))
        except (ValueError, LookupError, OverflowError, AttributeError):
            if kind != "timestamp":
                self._note("bad-value", event, f"YAML takes `{event.value}` for a {kind} value, which it is not")
                return None, False
            self._note("bad-date", event, event.value)
        return event.value if kind == "timestamp" else value, True

    def _build(self, event: Any, depth: int, is_key: bool = False) -> _Built:
        start, end = self._extent(event)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), start, end, depth)
        self._count(1, start)
        if event.anchor:
            if event.anchor in self.anchors:
                raise Malformed(self.offset(event.start_mark), f"invalid YAML: a second anchor `{event.anchor}`")
            self.anchors[event.anchor] = None
        if isinstance(event, yaml.ScalarEvent):
            value, known = self._scalar(event, is_key)
            built = _Built(Node(value, self.text.span(start, end), known=known), end)
        else:
            built = self._collection(event, start, depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = built
        return built

    def _alias(self, anchor: str, start: int, end: int, depth: int) -> _Built:
        built = self.anchors.get(anchor)
        if anchor not in self.anchors:
            raise Malformed(start, f"invalid YAML: the alias `*{anchor}` has no anchor")
        if built is None:
            raise PastLimit(start, f"the alias `*{anchor}` refers to the value that holds it, so it nests without end")
        if depth + built.height > limits.MAX_DEPTH:
            raise PastLimit(start, limits.TOO_DEEP)
        self._count(built.size, start)
        return replace(built, end=end)

    def _count(self, values: int, offset: int) -> None:
        self.values += values
        if self.values > limits.MAX_VALUES:
            raise PastLimit(offset, limits.TOO_MANY_VALUES)

    def _collection(self, opening: Any, start: int, depth: int) -> _Built:
        if depth > limits.MAX_DEPTH:
            raise PastLimit(start, limits.TOO_DEEP)
        children: list[tuple[Any, _Built]] = []
        is_mapping = isinstance(opening, yaml.MappingStartEvent)
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            children.append((event, self._build(event, depth, is_mapping and len(children) % 2 == 0)))
        end = self.offset(event.end_mark) if opening.flow_style else children[-1][1].end
        span = self.text.span(start, max(start, end))
        if opening.tag not in _COLLECTION_TAGS:
            self._check_tag(opening.tag, opening)
            node = Node(None, span, known=False)
        elif not is_mapping:
            node = Node(tuple(built.node for _, built in children), span)
        else:
            node = replace(self._mapping(children), span=span)
        height = 1 + max((built.height for _, built in children), default=0)
        return _Built(node, end, height, 1 + sum(built.size for _, built in children))

    def _mapping(self, children: list[tuple[Any, _Built]]) -> Node:
        merged: dict[str, Node] = {}
        entries: dict[str, Node] = {}
        is_open, texts = False, set()
        for (event, key), (_, value) in zip(children[::2], children[1::2], strict=True):
            if isinstance(key.node.value, dict | tuple):
                self._note("collection-key", event)
                return Node(None, known=False)  # Most often a template's `{{ name }}`.
            name = str(event.value if isinstance(event, yaml.ScalarEvent) else key.node.value)
            if name == "<<" and not getattr(event, "style", None):
                sources = value.node.value if isinstance(value.node.value, tuple) else (value.node,)
                is_open = is_open or any(source.open or not isinstance(source.value, dict) for source in sources)
                for source in reversed(sources):
                    if source.known and not isinstance(source.value, dict):
                        self._note("bad-value", event, "`<<` merges only mappings")
                    merged.update(source.entries)
                continue
            key_span = self.text.span(*self._extent(event))
            if isinstance(key.node.value, str):
                if name in texts:
                    self.quirks.append(Quirk("duplicate-key", key_span, name))
                texts.add(name)
            entries[name] = replace(value.node, key_span=key_span)
        return Node(merged | entries, open=is_open)
