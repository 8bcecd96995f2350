"""OmegaConf's functions and resolvers."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from trainlint.model import Span, Truth
from trainlint.script.containers import Dict, List
from trainlint.script.convert import from_node, from_plain
from trainlint.script.evaluator import Evaluator
from trainlint.script.expressions import spread_keywords
from trainlint.script.functions import Function
from trainlint.script.library import Table
from trainlint.script.objects import Class, Instance
from trainlint.script.process import WRITTEN
from trainlint.script.stdlib import command_line
from trainlint.script.stdlib.files import File, absolute, read_settings, with_exponents
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    OPEN,
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Either,
    External,
    Unknown,
    Value,
    constant,
    derived,
    doubt_of,
    each,
    is_none,
    join,
    options,
    or_else,
    reasons_of,
)
from trainlint.sources.documents import parse_document
from trainlint.stacks.configs import grammar, nodes
from trainlint.stacks.configs.nodes import STRUCT, Config, ConfigList, Container, Deferred, Unresolved

_PURE = frozenset({"abs", "bool", "float", "int", "len", "max", "min", "round", "str", "sum"})

table: Table[Evaluator] = Table()


def load(ev: Evaluator, path: Value, role: str = "config") -> Value:
    content = with_exponents(read_settings(ev, path, "omegaconf", role))
    return Config(ev) if is_none(content) else nodes.adopted(ev, content, None)


def structured(ev: Evaluator, value: Value, depth: int = 0) -> Value:
    """A new config, from a dict, a list, a dataclass or its instance."""
    cls = value.cls if isinstance(value, Instance) else value
    if not isinstance(cls, Class) or not cls.is_dataclass:
        return nodes.adopted(ev, value, None)
    if not cls.wholly_own or depth > nodes.MAX_DEPTH:
        return SOMETHING
    config = Config(ev)
    config.schema, config.has_gaps = cls, not value.fully_known
    for name, field in cls.fields().items():
        given = value[name] if isinstance(value, Instance) else field.initial(ev)
        given = or_else(given, Const("???"))
        config.put(name, each(given, lambda one: structured(ev, one, depth + 1)))
    return config


def guessed(word: Value) -> Value:
    """A word of the command, read as YAML."""
    if not isinstance(word, Const) or not isinstance(word.value, str):
        return word if isinstance(word, Const) else Unknown(doubt_of(word))
    root = parse_document("", word.value, "yaml").root
    if root is None or not root.known:
        return UNKNOWN
    if isinstance(root.value, dict | tuple):
        return with_exponents(from_plain(root.plain(), word.reasons))
    return Const(constant(with_exponents(from_node(root))), word.reasons, word.literal)


def last_key_span(word: Value) -> Span | None:
    """Of `c` in a word `a.b.c=1` or `--a.b.c`, unless a variable shifts it."""
    span, (name, assigned) = command_line.span_of(word), command_line.split_assignment(word)
    value = command_line.span_of(assigned) if assigned else None
    if isinstance(word, Const) and word.literal:
        span = word.literal
    elif not span or not value or (value.line, value.column) != (span.line, span.column + len(name) + 1):
        return span
    end = span.column + len(name)
    return replace(span, column=end - len(name.lstrip("+-").rpartition(".")[2]), end_line=span.line, end_column=end)


def readable(container: Container, key: object, raw: Value) -> Value:
    """A value that the library itself reads, and stops at if it cannot."""
    try:
        return nodes.resolved(container, key, raw) if not isinstance(raw, Either) else nodes.child(container, str(key))
    except Unresolved as error:
        if container.ev.trusts(container) or (isinstance(container, ConfigList) and not container.has_gaps):
            container.ev.suspect(error.args[0], None)
        return UNKNOWN


def converted(value: Value, entry: Callable[[Container, object, Value], Value]) -> Value:
    """A plain dict or list, of what `entry` makes of each value as it is written."""
    if isinstance(value, ConfigList):
        items = tuple(entry(value, index, raw) for index, raw in enumerate(value.raw.items))
        made: Dict | List = List(replace(value.raw, items=items))
    elif isinstance(value, Config):
        made = Dict(((key, entry(value, key, raw)) for key, raw in value.written()), value.place)
        made.key_spans = dict(value.key_spans)
        made.slots.update({OPEN: value[OPEN]} if value.open else {})
    else:
        return each(value, partial(converted, entry=entry)) if isinstance(value, Either) else value
    made.has_gaps = value.has_gaps
    return made


def plain(ev: Evaluator, value: Value, resolves: bool, strict: bool = False, depth: int = 0) -> Value:
    """`strict` stops at `???`, and makes dataclasses of structured configs."""

    def entry(container: Container, key: object, raw: Value) -> Value:
        if isinstance(raw, Either):
            with ev.muted():
                return each(raw, partial(entry, container, key))
        if isinstance(raw, Deferred) and (not resolves or (nodes.is_mandatory(raw) and not strict)):
            return raw.text
        return plain(ev, readable(container, key, raw), resolves, strict, depth + 1)

    ev.steps_left -= 1
    if depth > nodes.MAX_DEPTH or ev.steps_left < 0:
        return SOMETHING
    made = converted(value, entry)
    if strict and isinstance(value, Config) and value.schema:
        spread_keywords(ev, call := Call(site=ev.site), made)
        return ev.call(value.schema, call)
    return made


def _unless_old(ev: Evaluator, config: Value) -> Value:
    is_old = ev.process.versions["omegaconf"].below("2.1") is Truth.YES
    if is_old and isinstance(config, Config):
        nodes.leave_open(config, "before 2.1, OmegaConf gives None for a key that is absent")
    return config


@table.function("omegaconf:OmegaConf.load")
def _load(ev: Evaluator, call: Call, name: str) -> Value:
    source = call.get(0, "file_")
    return _unless_old(ev, each(source.path if isinstance(source, File) else source, partial(load, ev)))


@table.function("omegaconf:OmegaConf.create", "omegaconf:OmegaConf.structured", "omegaconf:DictConfig")
def _create(ev: Evaluator, call: Call, name: str) -> Value:
    def create(given: Value) -> Value:
        if isinstance(given, Const):
            given = Dict(place=call.site) if given.value == "" else guessed(given)
        made = given.copy(ev) if isinstance(given, Config) else structured(ev, given)
        if isinstance(made, Config) and (isinstance(given, Config) or "flags" in call.keywords):
            made.slots[STRUCT] = FALSE
        return made if isinstance(made, Config | ConfigList) else Unknown(doubt_of(made), exists=True)

    given = call.get(0, "content" if name.endswith("DictConfig") else "obj", Const(""))
    return _unless_old(ev, each(given, create))


@table.function("omegaconf:OmegaConf.from_cli", "omegaconf:OmegaConf.from_dotlist")
def _from_words(ev: Evaluator, call: Call, name: str) -> Value:
    given, config = call.get(0, "args_list" if name.endswith("cli") else "dotlist"), Config(ev)
    words = command_line.words(ev) if is_none(given) else ev.elements(given)
    for word in words.items:
        path, assigned = command_line.split_assignment(word)
        if keys := nodes.keys_of(path):
            nodes.update(config, keys, guessed(assigned or NONE), last_key_span(word))
        elif not isinstance(word, Const):
            config.invalidate(ev, doubt_of(word))
    # With no launch command the files' values are taken to hold, as a parser's defaults are.
    if words.sampled and (ev.process.argv is not None or ev.process.flags_expected or not is_none(given)):
        config.invalidate(ev, command_line.NO_LAUNCH if ev.process.argv is None else doubt_of(given))
    return config


@table.function("omegaconf:OmegaConf.merge", "omegaconf:OmegaConf.unsafe_merge")
def _merge(ev: Evaluator, call: Call, name: str) -> Value:
    first = call.get(0)
    if isinstance(first, List):
        return SOMETHING
    merged = Config(ev, first.parent if isinstance(first, Config) else None)
    others = (one if isinstance(one, Config) else structured(ev, one) for one in call.args)
    with ev.muted():  # The first is only copied.
        nodes.merge_checked(merged, next(others, UNKNOWN))
    nodes.merge_checked(merged, *others, *[UNKNOWN] * (call.more_args or bool(call.keywords)))
    return merged


@table.function("omegaconf:OmegaConf.to_container", "omegaconf:OmegaConf.to_object")
def _to_container(ev: Evaluator, call: Call, name: str) -> Value:
    config = call.get(0, "cfg")
    if name.endswith("to_object"):
        return plain(ev, config, resolves=True, strict=True)
    if "structured_config_mode" in call.keywords:
        return SOMETHING
    return ev.when(call.get(None, "resolve"), lambda: plain(ev, config, True), lambda: plain(ev, config, False))


@table.function("omegaconf:OmegaConf.resolve")
def _resolve(ev: Evaluator, call: Call, name: str) -> None:
    def resolve(config: Value) -> None:
        for key, raw in config.written() if isinstance(config, Config) else ():
            assert isinstance(config, Config)
            if isinstance(raw, Deferred) and (value := config.lookup(key)) is not MISSING:
                config.put(key, value)
            else:
                resolve(raw)

    ev.for_each(call.get(0, "cfg"), resolve)


@table.function("omegaconf:OmegaConf.select")
def _select(ev: Evaluator, call: Call, name: str) -> Value:
    path = constant(call.get(1, "key"))
    if not isinstance(path, str) or path.startswith("."):
        return UNKNOWN
    return or_else(nodes.select(call.get(0, "cfg"), path), call.get(None, "default"))


@table.function("omegaconf:OmegaConf.update")
def _update(ev: Evaluator, call: Call, name: str) -> None:
    keys, merges = nodes.keys_of(constant(call.get(1, "key")) or ""), call.get(None, "merge", TRUE).truth()
    if keys and merges is not None:
        ev.for_each(call.get(0, "cfg"), lambda one: nodes.update(one, keys, call.get(2, "value"), merges=merges))
    else:
        call.get(0, "cfg").invalidate(ev, "a key is computed at run time")


@table.function("omegaconf:OmegaConf.is_missing")
def _is_missing(ev: Evaluator, call: Call, name: str) -> Value:
    config, key = call.get(0, "cfg"), call.get(1, "key")
    raw = Dict.lookup(config, key.value) if isinstance(config, Config) and isinstance(key, Const) else UNKNOWN
    return each(raw, lambda one: derived(None if type(one) is Unknown else nodes.is_mandatory(one), one))


@table.function("omegaconf:OmegaConf.set_struct")
def _set_struct(ev: Evaluator, call: Call, name: str) -> None:
    flag = call.get(1, "value")
    ev.for_each(call.get(0, "conf"), lambda one: ev.write(one, STRUCT, flag) if isinstance(one, Config) else None)


class _Opened(Value):
    def __init__(self, config: Value) -> None:
        self.configs = [one for one in options(config) if isinstance(one, Config)]

    @contextmanager
    def context(self, ev: Evaluator) -> Iterator[None]:
        before = [config[STRUCT] for config in self.configs]
        for config in self.configs:
            ev.write(config, STRUCT, FALSE)
        try:
            yield
        finally:
            for config, flag in zip(self.configs, before, strict=True):
                ev.write(config, STRUCT, flag)

    def attribute(self, ev: Evaluator, name: str) -> Value | None:
        for config in self.configs:  # `with open_dict(cfg) as opened` gives this in place of the config.
            config.expose()
        return None

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        self.set_item(ev, Const(name), value)

    def set_item(self, ev: Evaluator, key: Value, value: Value) -> None:
        ev.for_each(join(self.configs, "the config is one of several"), lambda one: one.set_item(ev, key, value))


@table.function("omegaconf:open_dict", "omegaconf:flag_override")
def _open_dict(ev: Evaluator, call: Call, name: str) -> Value:
    return _Opened(call.get(0, "config"))


@table.function(r"^omegaconf\..*(to_yaml|is_\w+|set_readonly|read_write|missing_keys|\.(register|has|clear)_resolver)$")
def _only_reads(ev: Evaluator, call: Call, name: str) -> Value:
    return UNKNOWN


@table.function("omegaconf:OmegaConf.register_new_resolver")
def _register(ev: Evaluator, call: Call, name: str) -> None:
    resolver = call.get(1, "resolver")
    ev.write(
        ev.process.changes,
        (nodes.REGISTERED, constant(call.get(0, "name"))),
        resolver if _only_computes(resolver) else UNKNOWN,
    )


def _only_computes(resolver: Value) -> bool:
    """Whether it changes nothing and reads only its arguments, so that it makes no difference when it is called."""
    if not isinstance(resolver, Function):
        return resolver in [External(f"builtins.{name}") for name in _PURE]
    spec = resolver.nodes() and resolver.node.args
    if not spec or {"_parent_", "_node_", "_root_"} & resolver.parameters().keys():
        return False
    names = {node.id for node in resolver.nodes() if isinstance(node, ast.Name)}
    own = {node.arg for node in ast.walk(spec) if isinstance(node, ast.arg)}
    return names <= own | _PURE and not any(isinstance(node, ast.Attribute) for node in resolver.nodes())


@table.function("omegaconf:OmegaConf.save")
def _save(ev: Evaluator, call: Call, name: str) -> None:
    target = call.get(1, "f")
    if file := absolute(ev, target.path if isinstance(target, File) else target):
        ev.write(ev.process.changes, (WRITTEN, file), Unknown("a config is written at run time", exists=True))


@table.function("omegaconf:II", "omegaconf:SI")
def _interpolation(ev: Evaluator, call: Call, name: str) -> Value:
    text = constant(call.get(0))
    return derived(text and (f"${{{text}}}" if name.endswith("II") else text), call.get(0))


def _environment(container: Container, call: Call) -> Value:
    default = call.get(1, default=MISSING)
    if isinstance(default, Const) and default.value is not None:
        default = Const(str(default.value), default.reasons)
    found = container.ev.environment.read(call.get(0), default)
    return UNKNOWN if default is MISSING and is_none(found) else found


def _selected(container: Container, call: Call) -> Value:
    path = call.get(0)
    if not isinstance(path, Const):
        return UNKNOWN
    try:
        return nodes.follow(container, path)
    except Unresolved:
        return nodes.adopted(container.ev, call.get(1), None)


def _decoded(container: Container, call: Call) -> Value:
    text = call.get(0)
    if not isinstance(constant(text), str):
        return text if is_none(text) else Unknown(doubt_of(text))
    return nodes.interpolated(container, from_plain(grammar.element(constant(text)), reasons_of(text)))


def _view(keys: bool, container: Container, call: Call) -> Value:
    config = _selected(container, call)
    return ConfigList(container.ev, container, config.view(keys=keys)) if isinstance(config, Config) else UNKNOWN


nodes.RESOLVERS |= {
    "oc.env": _environment,
    "oc.select": _selected,
    "oc.decode": _decoded,
    "oc.create": lambda container, call: _create(container.ev, call, ""),
    "oc.deprecated": _selected,
    "oc.dict.keys": partial(_view, True),
    "oc.dict.values": partial(_view, False),
}
