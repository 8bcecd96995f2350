"""The keywords of a call, through partials and `**` dictionaries."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from trainlint.model import Fact
from trainlint.sites.resolve import Expression, Resolver
from trainlint.sites.scopes import Scope, start_of, word

MAX_DICT_NESTING = 10


@dataclass
class Keywords:
    given: dict[str, tuple[ast.AST, Expression]] = field(default_factory=dict)
    """Each keyword's name, where it is written, and its value."""
    open: bool = False
    """There may be more."""

    def use_reentrant(self) -> Fact[bool | None]:
        if "use_reentrant" in self.given:
            return mode(self.given["use_reentrant"][1])
        return Fact.unknown("some keywords come from a `**` dictionary") if self.open else Fact.of(None)


def mode(value: Expression) -> Fact[bool | None]:
    node = value.node
    if not isinstance(node, ast.Constant):
        return Fact.unknown("`use_reentrant` is computed", value.scope.reason("`use_reentrant` is set here", node))
    reason = value.scope.reason(f"`use_reentrant` is {node.value!r}", node)
    return Fact.of(None if node.value is None else bool(node.value), reason, literal=reason.span)


def keywords_of(calls: Iterable[tuple[ast.Call, Scope]], resolver: Resolver) -> Keywords:
    """The keywords of several calls, of which later ones override earlier ones."""
    keywords = Keywords()
    for call, scope in calls:
        _add_entries(keywords, Expression(call, scope), resolver, 0)
    return keywords


def entries_of(mapping: Expression, resolver: Resolver) -> Keywords:
    keywords = Keywords()
    _add_mapping(keywords, mapping, resolver, 0)
    return keywords


def _add_entries(keywords: Keywords, literal: Expression, resolver: Resolver, depth: int) -> None:
    node = literal.node
    entries: list[tuple[object, ast.AST, ast.expr]] = []
    if isinstance(node, ast.Call):
        entries = [(keyword.arg, keyword, keyword.value) for keyword in node.keywords]
        keywords.open |= depth > 0 and bool(node.args)
    elif isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        entries = [(key.value if isinstance(key, ast.Constant) else key, key or value, value) for key, value in pairs]
    for name, place, value in entries:
        if isinstance(name, str):
            keywords.given[name] = place, Expression(value, literal.scope)
        elif name is None:
            _add_mapping(keywords, Expression(value, literal.scope), resolver, depth)
        else:
            keywords.open = True


def _add_mapping(keywords: Keywords, mapping: Expression, resolver: Resolver, depth: int) -> None:
    options = resolver.values(mapping.node, mapping.scope) if depth < MAX_DICT_NESTING else []
    if len(options) == 1 and isinstance(options[0], Expression) and _is_never_changed(mapping):
        _add_entries(keywords, options[0], resolver, depth + 1)
    else:
        keywords.open = True
        keywords.given.pop("use_reentrant", None)


def _is_never_changed(mapping: Expression) -> bool:
    """Whether a dictionary is written in place, or has a name that is only ever bound to a literal and passed on."""
    node = mapping.node
    if not isinstance(node, ast.Name):
        return isinstance(node, ast.Dict | ast.Constant) or (
            isinstance(node, ast.Call) and ast.unparse(node.func) == "dict"
        )
    bindings = mapping.scope.reaching(node.id, start_of(node))
    if len(bindings) != 1 or not isinstance(bindings[0].value, ast.Dict | ast.Call | ast.Constant):
        return False
    owner = bindings[0].scope
    masked = owner.file.module.masked
    if owner.node and not owner.is_class:
        text = owner.file.module.text
        masked = masked[text.offset(owner.node.lineno, 1) : text.offset((owner.node.end_lineno or 0) + 1, 1)]
    harmless = rf"(?:\*\*|_checkpointing_(?:kwargs\s*=|enable\())\s*{node.id}\b|\b{node.id}\s*(?:=(?!=)|:)"
    return not re.search(word(node.id), re.sub(harmless, "", masked))
