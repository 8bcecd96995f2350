"""OmegaConf's containers. Their slots hold what was written, and an interpolation is worked out whenever it is read.

Read from OmegaConf 2.3, and compared with it in the tests.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from typing import TypeAlias

from trainlint.model import Crash, Reason, Span
from trainlint.script.containers import Dict, List
from trainlint.script.convert import from_plain
from trainlint.script.evaluator import Evaluator
from trainlint.script.faults import names_in
from trainlint.script.functions import Function
from trainlint.script.objects import Class
from trainlint.script.operators import arithmetic
from trainlint.script.paths import PathEnded
from trainlint.script.stdlib.methods import update_dict
from trainlint.script.values import (
    MISSING,
    OPEN,
    SOMETHING,
    UNKNOWN,
    Call,
    Const,
    Either,
    External,
    Hidden,
    Items,
    Native,
    Site,
    Unknown,
    Value,
    constant,
    derived,
    doubt_of,
    each,
    join,
    may_be_missing,
    options,
    or_else,
    reasons_of,
)
from trainlint.stacks.configs import grammar

MAX_DEPTH = 24
STRUCT = Hidden("whether a config, and all below it, refuses new keys")
REGISTERED = Hidden("with a name: the project's own resolver")
_RESOLVER = re.compile(r"([\w.-]+)\s*:(.*)", re.DOTALL)
_PATH = re.compile(r"(\.*)((?:[-\w/@]+|\[[-\w/@]+\])(?:\.[-\w/@]+|\[[-\w/@]+\])*)")
_MAPPINGS = ("DictConfig", "Container", "Mapping", "MutableMapping", "object")
_SEQUENCES = ("ListConfig", "Container", "Sequence", "MutableSequence", "object")

RESOLVERS: dict[str, Callable[[Container, Call], Value]] = {}
"""The libraries' own, which their models add. Any other gives an unknown value."""


class Deferred(Unknown):
    """An interpolation, or the `???` of a mandatory value. To code that reads slots directly it is unknown."""

    __slots__ = ("is_being_read", "text")
    merges = False

    def __init__(self, text: Const) -> None:
        super().__init__("OmegaConf interpolates it")
        self.text, self.is_being_read = text, False


class Unresolved(Exception):
    """Reading a value raises. The argument is the `Crash`."""


class Config(Dict):
    """A `DictConfig`."""

    __slots__ = ("ev", "parent", "schema")

    def __init__(self, ev: Evaluator, parent: Container | None = None, place: Span | Site | None = None) -> None:
        super().__init__(place=place)
        self.ev, self.parent, self.attribute_access = ev, parent, True
        self.schema: Class | None = None
        """The dataclass of a structured config."""

    def lookup(self, key: object) -> Value:
        return each(super().lookup(key), partial(_or_missing, self, key))

    def entries(self) -> Iterator[tuple[object, Value]]:
        return iter([(key, each(raw, partial(_or_unknown, self, key))) for key, raw in super().entries()])

    def written(self) -> Iterator[tuple[object, Value]]:
        return super().entries()

    def why_absent(self, key: object) -> Crash | None:
        try:
            resolved(self, key, self[key])
        except Unresolved as error:
            return error.args[0]  # type: ignore[no-any-return]
        return None

    def contains(self, key: Value) -> bool | None:
        raw = self[constant(key)]
        return not is_mandatory(raw) if isinstance(raw, Deferred) else super().contains(key)

    def is_instance(self, class_name: str) -> bool | None:
        return _is_instance(class_name, _MAPPINGS)

    def copy(self, ev: Evaluator) -> Config:
        twin = adopted(ev, self, self.parent)
        assert isinstance(twin, Config)
        return twin

    def attribute(self, ev: Evaluator, name: str) -> Value | None:
        if name == "merge_with":
            return Native(lambda call: merge_checked(self, *call.args, *[UNKNOWN] * call.more_args))
        if name in ("merge_with_cli", "merge_with_dotlist"):
            helper = External(f"omegaconf.OmegaConf.from_{name.rpartition('_')[2]}")
            return Native(lambda call: merge_checked(self, ev.call(helper, call)))
        return Native(self._update) if name == "update" and name not in self.slots else None

    def _update(self, call: Call) -> None:
        update_dict(self.ev, more := Dict(), call)
        self.update(self.ev, more)
        for key, value in more.entries():
            self.put(key, or_else(value, self[key]))

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        self.set_item(ev, Const(name), value)

    def set_item(self, ev: Evaluator, key: Value, value: Value) -> None:
        name = constant(key)
        if isinstance(name, str) and value is not MISSING and self.refuses(name) and ev.trusts(self):
            ev.suspect(self.refusal(name, "ConfigAttributeError"), None)
        super().set_item(ev, key, self._typed(name, adopted(ev, value, self)))

    def refuses(self, key: str) -> bool:
        """Whether it certainly lacks the key, and takes no new one."""
        flags = (one[STRUCT] for one in lineage(self) if STRUCT in one.slots)
        is_sure = not self.ev.cautious or not any(one.has_gaps for one in lineage(self))
        return is_sure and Dict.lookup(self, key) is MISSING and bool(next(flags, Const(bool(self.schema))).truth())

    def refusal(self, key: str, error: str, span: Span | None = None) -> Crash:
        message, advice = f"Key '{key}' is not in struct", f"add `{key}` to the config, or set it in `open_dict`"
        if self.schema:
            message, advice = f"Key '{key}' not in '{self.schema.name}'", f"give the dataclass a field `{key}`"
        reasons = (Reason(f"this has no `{key}`", self.span),) if self.span and not self.schema else ()
        return Crash("key", error, message, reasons, key, names_in(self), advice, span=span)

    def refusals_of(self, source: Value) -> Iterator[Crash]:
        """What a merge would stop at. A dataclass may bring new keys."""
        if not isinstance(source, Config) or source.schema or (self.ev.cautious and source.has_gaps):
            return
        for key, raw in source.written():
            if isinstance(key, str) and not may_be_missing(raw) and self.refuses(key):
                yield self.refusal(key, "ConfigKeyError", source.key_span(key))
            elif isinstance(inner := self[key], Config):
                yield from inner.refusals_of(raw)

    def put(self, key: object, value: Value, place: Span | Site | None = None) -> None:
        self.ev.write(self, key, self._typed(key, adopted(self.ev, value, self)))
        self.key_spans.update({key: place} if place else {})

    def _typed(self, key: object, value: Value) -> Value:
        field = self.schema.fields().get(str(key)) if self.schema else None
        return (
            each(value, partial(as_type, names=names_of_types(field.annotation)))
            if field and field.annotation
            else value
        )

    def invalidate(self, ev: Evaluator, why: str, deep: bool = True) -> None:
        ev.write(self, OPEN, Unknown(why))
        for key, raw in self.written():
            if deep and isinstance(raw, Config | List):
                raw.invalidate(ev, why)
            else:
                ev.write(self, key, join((raw, Unknown(why)), why))


class ConfigList(List):
    """A `ListConfig`."""

    __slots__ = ("ev", "parent")

    def __init__(self, ev: Evaluator, parent: Container | None, given: Items, depth: int = 0) -> None:
        self.ev, self.parent = ev, parent
        super().__init__(replace(given, items=tuple(adopted(ev, item, self, depth) for item in given.items)))

    @property
    def contents(self) -> Items:
        items = (each(raw, partial(_or_unknown, self, index)) for index, raw in enumerate(self.raw.items))
        return replace(self.raw, items=tuple(items))

    @property
    def raw(self) -> Items:
        return super().contents

    def is_instance(self, class_name: str) -> bool | None:
        return _is_instance(class_name, _SEQUENCES)


Container: TypeAlias = Config | ConfigList


def _is_instance(class_name: str, own: Sequence[str]) -> bool | None:
    return class_name.rpartition(".")[2] in own or (False if class_name.startswith(("builtins", "omegaconf")) else None)


def names_of_types(annotation: ast.expr) -> set[str]:
    """The types that an annotation mentions, with `List` as `list` and `Optional` as `None`."""
    text = re.sub(r"Literal\[[^]]*\]", "Literal", ast.unparse(annotation))
    spellings = {"Optional": "None", "Union": "", "List": "list", "Dict": "dict", "Tuple": "tuple"}
    return {spellings.get(name, name) for name in re.findall(r"\b([A-Za-z_]\w*)\b(?!\.)", text)} - {""}


def as_type(value: Value, names: set[str]) -> Value:
    """A typed field or parameter converts what it is given. Little more stays known than what needs no conversion."""
    if "Any" in names or is_mandatory(value) or not isinstance(value, Const | Deferred | Config | ConfigList):
        return value
    if isinstance(value, Const):
        if type(value.value) is int and names - {"None"} == {"float"}:
            return Const(float(value.value), value.reasons, value.literal)
        is_kept = value.value is None or not names.isdisjoint((type(value.value).__name__, "Literal"))
    elif isinstance(value, Config):
        is_kept = value.schema is not None or names <= {"dict", "str", "None"} | _kinds(value)
    else:
        is_kept = isinstance(value, ConfigList) and names <= {"list", "tuple", "None"} | _kinds(value)
    return value if is_kept else Unknown("it is converted to its declared type")


def _kinds(container: Container) -> set[str]:
    """The one type of all its values. An empty one is of any."""
    values = container.raw.items if isinstance(container, ConfigList) else [raw for _, raw in container.written()]
    kinds = {type(constant(value)).__name__ for value in values}
    return kinds if len(kinds) == 1 else set() if kinds else {"str", "int", "float", "bool"}


def is_mandatory(raw: Value) -> bool:
    return isinstance(raw, Deferred) and raw.text.value == "???"


def lineage(container: Container | None) -> Iterator[Container]:
    while container:
        yield container
        container = container.parent


def adopted(ev: Evaluator, value: Value, parent: Container | None, depth: int = 0) -> Value:
    """The copy that OmegaConf keeps of a value that it is given."""
    ev.steps_left -= 1
    if isinstance(value, Const):
        is_deferred = isinstance(value.value, str) and ("${" in value.value or value.value == "???")
        return Deferred(value) if is_deferred else value
    if isinstance(value, Either):
        return each(value, lambda option: adopted(ev, option, parent, depth))
    if value == External("omegaconf.MISSING"):
        return Deferred(Const("???"))
    if not isinstance(value, Dict | List):
        return value
    if depth > MAX_DEPTH or ev.steps_left < 0:
        return SOMETHING
    if isinstance(value, List):
        made: Container = ConfigList(ev, parent, getattr(value, "raw", None) or value.contents, depth + 1)
        made.has_gaps = value.has_gaps
        return made
    made = Config(ev, parent, value.place)
    entries = value.written() if isinstance(value, Config) else value.entries()
    made.slots.update((key, adopted(ev, item, made, depth + 1)) for key, item in entries)
    made.slots.update((key, value.store[key]) for key in (OPEN, STRUCT) if key in value.store.slots)
    made.key_spans, made.schema = dict(value.key_spans), getattr(value, "schema", None)
    made.has_gaps = not value.fully_known and not value.open
    return made


def merge(config: Config, *others: Value) -> None:
    """In place. Mappings are merged key by key, and `???` replaces nothing."""
    ev = config.ev
    for other in others:
        if isinstance(other, Either):
            ev.for_each(other, partial(merge, config))
        elif not isinstance(source := other if isinstance(other, Config) else adopted(ev, other, None), Config):
            config.invalidate(ev, doubt_of(other))
        else:
            if source.open or (ev.cautious and source.has_gaps):
                config.invalidate(ev, doubt_of(source[OPEN]))
            config.has_gaps |= source.has_gaps
            config.schema = source.schema or config.schema
            config.place = config.place or source.place
            for key, raw in source.written():
                ev.for_each(raw, partial(merge_entry, config, key, source.key_spans.get(key)))


def merge_checked(config: Config, *others: Value) -> None:
    """As the program's own merge: the config refuses new keys or takes them, and then has the flag of the other."""
    for other in others:
        source = other if isinstance(other, Config) else adopted(config.ev, other, None)
        if refusal := next(config.refusals_of(source), None):
            config.ev.suspect(refusal, None)
        merge(config, source)
        flag = each(source, lambda one: one[STRUCT] if isinstance(one, Config) else UNKNOWN)
        config.ev.write(config, STRUCT, or_else(flag, config[STRUCT]))


def merge_entry(config: Config, key: object, place: Span | Site | None, new: Value) -> None:
    old = config[key]
    if new is MISSING or (is_mandatory(new) and old is not MISSING):
        return
    if not isinstance(new, Dict):
        return config.put(key, new, place)

    def into(target: Value) -> None:
        if isinstance(target, Deferred):
            target = adopted(config.ev, _or_missing(config, key, target), config)
        if isinstance(target, Config):
            config.ev.write(config, key, target)
            return merge(target, new)
        config.put(key, new, place)
        if isinstance(target, Unknown | Either) or config.open:
            leave_open(config[key], doubt_of(target, config[OPEN]))

    config.ev.for_each(old, into)


def leave_open(value: Value, why: str) -> None:
    """It may have more keys, at any depth. Only for a config that is new."""
    if isinstance(value, Config):
        value.slots.setdefault(OPEN, Unknown(why))
        for _, raw in value.written():
            leave_open(raw, why)


def keys_of(path: str) -> list[str]:
    return re.findall(r"[^][.]+", path)


def child(container: Value, key: str) -> Value:
    """Raises Unresolved."""
    if isinstance(container, Either):
        return Unknown(container.why)
    if not isinstance(container, Config | ConfigList):
        return MISSING if isinstance(container, Const) or container is MISSING else Unknown(doubt_of(container))
    if container.ev.cautious and container.has_gaps:
        return join((UNKNOWN, MISSING), UNKNOWN.why)
    if isinstance(container, Config):
        raw = Dict.lookup(container, key)
    elif key.isdecimal() and len(key) < 9 and container.raw.exact:
        raw = container.raw.items[int(key)] if int(key) < len(container.raw.items) else MISSING
    else:
        raw = UNKNOWN
    return each(raw, partial(_or_missing, container, key)) if isinstance(raw, Either) else resolved(container, key, raw)


def select(container: Value, path: str) -> Value:
    """MISSING where the path leads nowhere, or to a value that cannot be read."""
    try:
        return reduce(child, keys_of(path), container)
    except Unresolved:
        return MISSING


def update(config: Value, keys: Sequence[str], value: Value, place: Span | None = None, merges: bool = True) -> None:
    """`OmegaConf.update`, which adds the mappings on the way."""
    key, *rest = keys
    if isinstance(config, ConfigList) and not rest and select(config, key) not in (MISSING, UNKNOWN):
        config.set_item(config.ev, Const(int(key)), adopted(config.ev, value, config))
    elif not isinstance(config, Config):
        inner = select(config, key) if isinstance(config, ConfigList) and rest else None
        if isinstance(inner, Config | ConfigList):
            update(inner, rest, value, place, merges)
        elif isinstance(config, ConfigList):
            config.invalidate(config.ev, "a list is changed at run time")
    elif rest:
        if not any(isinstance(one, Config | ConfigList) for one in options(select(config, key))):
            merge_entry(config, key, None, Dict())
        config.ev.for_each(select(config, key), lambda inner: update(inner, rest, value, place, merges))
    elif merges and isinstance(value, Dict) and not isinstance(config[key], Deferred):
        merge_entry(config, key, place, value)
    else:
        config.put(key, value, place)


def _or_missing(container: Container, key: object, raw: Value) -> Value:
    try:
        return resolved(container, key, raw)
    except Unresolved:
        return MISSING


def _or_unknown(container: Container, key: object, raw: Value) -> Value:
    return or_else(_or_missing(container, key, raw), UNKNOWN) if isinstance(raw, Deferred) else raw


def resolved(container: Container, key: object, raw: Value) -> Value:
    """Raises Unresolved."""
    if not isinstance(raw, Deferred):
        return raw
    text, ev = raw.text, container.ev
    if is_mandatory(raw):
        reasons = tuple(Reason(f"`{key}` is mandatory", one.span) for one in text.reasons[:1])
        message, advice = f"Missing mandatory value: {key}", f"give `{key}` a value, in the config or the command"
        raise Unresolved(Crash("key", "MissingMandatoryValue", message, reasons, advice=advice))
    ev.steps_left -= 1
    if raw.is_being_read or ev.steps_left < 0:
        return Unknown(raw.why)
    raw.is_being_read = True
    try:
        return interpolated(container, text)
    except ValueError:
        return Unknown(raw.why)
    finally:
        raw.is_being_read = False


def interpolated(container: Container, text: Value) -> Value:
    """A value that is one interpolation alone keeps its type and its place. Raises Unresolved and ValueError."""
    if not isinstance(text, Const) or not isinstance(text.value, str) or "${" not in text.value:
        return text
    parts = grammar.pieces(text.value)
    values = [_body(container, Const(body.strip(), text.reasons)) for body in parts[1::2]]
    if parts[::2] == ["", ""]:
        found = values[0]
        return Const(found.value, reasons_of(found, text), found.literal) if isinstance(found, Const) else found
    whole: Value = Const(parts[0], reasons_of(*values, text))
    for value, plain in zip(values, parts[2::2], strict=True):
        shown = each(value, lambda one: derived(str(one.value) if isinstance(one, Const) else None, one))
        whole = reduce(partial(arithmetic, container.ev, "Add"), (shown, Const(plain)), whole)
    return each(whole, lambda one: one if isinstance(one, Const) else Unknown(doubt_of(one, *values), exists=True))


def _body(container: Container, body: Const) -> Value:
    if called := _RESOLVER.fullmatch(body.value):
        own = container.ev.process.changes[REGISTERED, called[1]]
        if not (resolver := RESOLVERS.get(called[1]) if own is MISSING else partial(_by_the_project, own)):
            return Unknown(f"the resolver `{called[1]}` computes it")
        given = (from_plain(grammar.element(one), body.reasons) for one in grammar.split(called[2]))
        return resolver(container, Call([interpolated(container, one) for one in given]))
    path = interpolated(container, body)
    return follow(container, path) if isinstance(path, Const) else Unknown(doubt_of(path))


def _by_the_project(function: Value, container: Container, call: Call) -> Value:
    """A value may be looked at before the program reads it, or without that, so a failure here says nothing."""
    with container.ev.muted(), suppress(PathEnded):
        found = container.ev.call(function, call) if isinstance(function, Function | External) else UNKNOWN
        return each(found, lambda one: one if isinstance(one, Const) else Unknown(doubt_of(one)))
    return UNKNOWN


def follow(container: Container, path: Const) -> Value:
    """From the root, or with leading dots from the container. Raises Unresolved and ValueError."""
    match, above = _PATH.fullmatch(str(path.value)), list(lineage(container))
    if not match or len(match[1]) > len(above):
        raise ValueError(path.value)
    found: Value = above[len(match[1]) - 1]
    for key in keys_of(match[2]):
        owner, found = found, child(found, key)
        if found is MISSING:
            reasons = tuple(Reason("it is named here", one.span) for one in path.reasons[:1])
            message = f"Interpolation key '{path.value}' not found"
            there = names_in(owner) if isinstance(owner, Config) else ()
            raise Unresolved(Crash("key", "InterpolationKeyError", message, reasons, key, there, f"add `{key}`"))
    return or_else(found, UNKNOWN)
