"""Which of a document's quirks each real reader stops at.

Read from `json` of Python 3.11, PyYAML 6.0.5 and OmegaConf 2.3.0 and 2.4.0. Where releases differ, a quirk is accepted.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, TypeAlias

from trainlint.model import Document, Problem, QuirkKind

Reader: TypeAlias = Literal["json", "yaml", "libyaml", "full-yaml", "omegaconf", "any-yaml"]
"""In order: `json.load`, `safe_load`, `CSafeLoader`, PyYAML's unsafe loaders, OmegaConf, and an unknown loader."""

ENCODING: frozenset[QuirkKind] = frozenset({"not-utf8", "bom"})
"""Accepted where the file is not opened as UTF-8 text."""
UNBUILDABLE: frozenset[QuirkKind] = frozenset({"tag", "python-tag", "bad-date", "bad-value", "collection-key"})
"""YAML that parses, and that a custom constructor may turn into values."""

_PYYAML: frozenset[QuirkKind] = UNBUILDABLE | {"not-utf8", "several-documents"}
_REFUSED: dict[Reader, frozenset[QuirkKind]] = {
    "json": ENCODING | {"comment", "trailing-comma", "python-literal", "hjson"},
    "yaml": _PYYAML | {"libyaml-only"},
    "libyaml": _PYYAML | {"pyyaml-only"},
    "full-yaml": _PYYAML - {"python-tag"} | {"libyaml-only"},
    "omegaconf": _PYYAML - {"python-tag", "bad-date"} | {"duplicate-key"},
    "any-yaml": _PYYAML - UNBUILDABLE,
}
_REASONS: dict[QuirkKind, str] = {
    "not-utf8": "the text is not UTF-8",
    "bom": "strict JSON has no byte order mark",
    "comment": "strict JSON has no comments",
    "trailing-comma": "strict JSON has no comma before a closing bracket",
    "python-literal": "strict JSON has no `{}`; it spells true, false and null",
    "hjson": "strict JSON does not allow {}",
    "several-documents": "the loader takes one YAML document, and this starts a second",
    "duplicate-key": "OmegaConf refuses the repeated key `{}`",
    "tag": "the YAML loader has no constructor for the tag `{}`",
    "python-tag": "a safe YAML loader refuses the tag `{}`",
    "bad-date": "YAML takes `{}` for a date, which does not exist; put it in quotes",
    "collection-key": "a YAML key cannot be a mapping or a list; fill in a `{{{{ placeholder }}}}`, or quote it",
}


def refusal(document: Document, reader: Reader, accepted: Collection[QuirkKind] = ()) -> Problem | None:
    """Where that reader would stop, or else where we did."""
    for quirk in document.quirks:
        if quirk.kind in _REFUSED[reader] and quirk.kind not in accepted:
            return Problem(quirk.span, _REASONS.get(quirk.kind, "{}").format(quirk.detail))
    return document.problem
