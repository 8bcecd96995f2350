"""Objects that a config names by their dotted path, and Hydra's `instantiate`."""

from __future__ import annotations

import ast
from dataclasses import replace
from functools import partial
from typing import cast

from trainlint.model import Span
from trainlint.script import import_faults
from trainlint.script.containers import Dict
from trainlint.script.evaluator import Evaluator
from trainlint.script.expressions import spread_keywords
from trainlint.script.functions import Function, Partial
from trainlint.script.imports import ProjectModule
from trainlint.script.objects import Class, forced
from trainlint.script.values import (
    FALSE,
    MISSING,
    OPEN,
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Either,
    External,
    Items,
    Site,
    Unknown,
    Value,
    constant,
    doubt_of,
    is_none,
    may_be_missing,
    or_else,
    present,
)
from trainlint.stacks.configs import nodes, omegaconf
from trainlint.stacks.configs.nodes import STRUCT, Config, ConfigList, Container

_SPECIAL = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")


def locate(ev: Evaluator, path: Value, site: Site | None) -> Value:
    """What the project certainly lacks is reported where the path is written."""
    if isinstance(path, Either):
        return ev.for_each(path, lambda one: locate(ev, one, site))
    parts = str(constant(path)).split(".")
    if not isinstance(path, Const) or not all(map(str.isidentifier, parts)) or len(parts) < 2:
        return path if isinstance(path, Class | Function | External) else Unknown(doubt_of(path))
    count = next((n for n in range(len(parts) - 1, 0, -1) if ev.importer.locate(".".join(parts[:n]))), 0)
    module = ".".join(parts[: count or 1])
    found = ev.importer.load("") or UNKNOWN if module == "__main__" else ev.importer.resolve(module)[-1]
    if site and isinstance(found, ProjectModule) and count and found.attribute(ev, parts[count]) in (None, MISSING):
        at, outer = _Written.of(site, path.literal), ev.site
        if found.folder and count < len(parts) - 1 and not (found.scope and found.scope.star_imports):
            import_faults.check_absolute(ev, parts[:-1], at)
        else:
            import_faults.check_name(ev, found, ast.ImportFrom(module, [], 0), parts[count], at)
        ev.site = outer
    for name in parts[count or 1 : -1]:
        found = forced(ev.attribute(found, name))
    if site and isinstance(found, External) and (span := path.literal) and span.line == span.end_line:
        is_quoted = span.end_column - span.column == len(path.value) + len('""')
        outer, end = ev.site, span.end_column - is_quoted
        ev.interfaces.reads(found, parts[-1], _Written.of(site, replace(span, end_column=end)))
        ev.site = outer
    return forced(ev.attribute(found, parts[-1]))


class _Written(Site):
    """A place in a config, as the site of the import that it stands for."""

    @staticmethod
    def of(site: Site, span: Span | None) -> Site:
        return _Written(site.module, ast.Constant(span)) if span else site  # type: ignore[arg-type]

    @property
    def span(self) -> Span:
        return cast(Span, getattr(self.node, "value"))  # noqa: B009


def instantiate(ev: Evaluator, config: Value, call: Call) -> Value:
    """The call's keywords are merged into the config, so interpolations see them."""
    if is_none(config):
        return config
    node = config.copy(ev) if isinstance(config, Config) else omegaconf.structured(ev, config)
    if isinstance(config, ConfigList) and isinstance(node, ConfigList):
        node.parent = config.parent
    elif not isinstance(node, Config):
        return ev.not_followed(call, doubt_of(config))
    else:
        node.slots[STRUCT], node.schema = FALSE, None
        for name, value in call.keywords.items():
            ev.for_each(value, partial(nodes.merge_entry, node, name, call.keyword_spans.get(name)))
        if call.more_keywords:
            node.invalidate(ev, "some arguments are computed at run time", deep=False)
    return _Builder(ev, call.site).build(node, TRUE, call.get(None, "_convert_"), call)


class _Builder:
    def __init__(self, ev: Evaluator, site: Site | None) -> None:
        self.ev, self.site, self.depth = ev, site, 0

    def build(self, node: Value, recurses: Value, converts: Value, given: Call) -> Value:
        ev = self.ev
        if isinstance(node, Either):
            return ev.for_each(node, lambda one: self.build(one, recurses, converts, given))
        if not isinstance(node, Config | ConfigList):
            return node
        if self.depth > nodes.MAX_DEPTH or ev.steps_left < 0:
            return SOMETHING
        ev.steps_left -= 1
        target: Value = MISSING
        is_partial: Value = FALSE
        if isinstance(node, Config):
            target, is_partial = _own(node, "_target_", MISSING), _own(node, "_partial_", FALSE)
            recurses, converts = _own(node, "_recursive_", recurses), _own(node, "_convert_", converts)
        to_plain = constant(converts) in ("all", "partial", "object")

        def entry(container: Container, key: object, raw: Value) -> Value:
            if key in _SPECIAL and key != "_args_" and target is not MISSING:
                return MISSING
            if nodes.is_mandatory(raw) and is_partial.truth() is not False:
                return MISSING
            ev.site = self.site
            value = omegaconf.readable(container, key, raw)
            if target is MISSING or recurses.truth():
                return self.build(value, recurses, converts, Call())
            if recurses.truth() is None and isinstance(value, Config | ConfigList):
                return SOMETHING
            return omegaconf.plain(ev, value, resolves=True) if to_plain else value

        self.depth += 1
        made = omegaconf.converted(node, entry)
        self.depth -= 1
        if target is MISSING or not isinstance(made, Dict):
            if isinstance(node, Config) and node.open:  # It may have a target after all.
                return ev.not_followed(given, doubt_of(node[OPEN]))
            return made if to_plain else nodes.adopted(ev, made, node.parent)
        for key in [key for key, value in made.entries() if value is MISSING]:
            del made.slots[key]
        listed = ev.elements(made.slots.pop("_args_", Items()))
        args = given.args or list(listed.items if listed.exact else ())
        is_exact = node.fully_known and not any(map(may_be_missing, made.slots.values()))
        call = Call(args, site=self.site, more_args=given.more_args or not listed.exact, written=is_exact)
        call.configured = True
        spread_keywords(ev, call, made)
        callee, ev.site = locate(ev, present(target), self.site), self.site
        if is_exact:
            ev.for_each(callee, lambda one: ev.interfaces.configures(one, call))
        return ev.when(is_partial, lambda: Partial(callee, call), lambda: ev.call(callee, call))


def _own(node: Config, key: str, default: Value) -> Value:
    """A config that may have more keys is not taken to have these among them."""
    return or_else(node.lookup(key), default) if key in node.slots else default
