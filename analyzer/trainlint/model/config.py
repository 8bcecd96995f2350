"""Configuration data with positions, whether it came from JSON, YAML or a Python dict."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from trainlint.model.fact import Fact
from trainlint.model.span import Problem, Reason, Span

Scalar: TypeAlias = bool | int | float | str | None


@dataclass(frozen=True, slots=True)
class Node:
    """One value of a config. YAML aliases make this a graph without cycles, so a node may be shared."""

    value: Scalar | tuple[Node, ...] | dict[str, Node]
    span: Span | None = None
    key_span: Span | None = None
    known: bool = True
    """False where the value cannot be told from the files; `value` is then None."""
    open: bool = False
    """A mapping that may hold more keys than those listed."""

    @property
    def entries(self) -> dict[str, Node]:
        return self.value if isinstance(self.value, dict) else {}

    def get(self, *keys: str) -> Node | None:
        node: Node | None = self
        for key in keys:
            node = node.entries.get(key) if node else None
        return node

    def plain(self) -> object:
        """The value as `json.load` would give it, with None for what is unknown."""
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return [node.plain() for node in self.value] if isinstance(self.value, tuple) else self.value

    def fact(self, *keys: str, default: object = None) -> Fact[object]:
        """The plain value under `keys`; `default`, with no reasons, where it is certainly absent."""
        name, node = ".".join(keys), self
        for key in keys:
            if key not in node.entries:
                return Fact.unknown(f"{name} is set at run time") if node.open or not node.known else Fact.of(default)
            node = node.entries[key]
        if not node.known:
            return Fact.unknown(f"{name} is computed at run time")
        return Fact.of(node.plain(), Reason(f"{name} is set here", node.span), literal=node.span)


QuirkKind: TypeAlias = Literal[
    "comment", "trailing-comma", "duplicate-key", "bom", "python-literal", "hjson", "not-utf8", "several-documents",
    "libyaml-only", "pyyaml-only", "tag", "python-tag", "bad-date", "bad-value", "collection-key",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Quirk:
    """A form that we can read, and that some loaders refuse. "hjson" is any other Hjson-only syntax."""

    kind: QuirkKind
    span: Span
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Document:
    """A JSON or YAML file. It has a `root`, or else a `problem`."""

    path: str
    root: Node | None
    quirks: tuple[Quirk, ...] = ()
    problem: Problem | None = None
