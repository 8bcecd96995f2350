"""The abstract values that the evaluator computes with."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, final

from trainlint.model import Reason, Span

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator
    from trainlint.sources.python import PythonModule

MAX_ALTERNATIVES = 6
MAX_REASONS = 4
UNEXPLAINED = "it is computed at run time"
"""The doubt of a value of which nothing more can be said. Any other is preferred to it."""

now = itertools.count().__next__
remembered = lru_cache(maxsize=1024)
"""For what follows from a piece of code alone, so that all runs share it."""


class Site(NamedTuple):
    """A piece of code. Its span is worked out only when something cites it."""

    module: PythonModule
    node: ast.AST

    @property
    def span(self) -> Span:
        return self.module.span(self.node)


site_at: Callable[[tuple[PythonModule, ast.AST]], Site] = partial(tuple.__new__, Site)
"""`Site(*pair)` in a third of the time, for the steps that make one each."""


class Value:
    """By default, an object of which nothing is known but that it exists. Subclasses answer what they can."""

    __slots__ = ()

    def truth(self) -> bool | None:
        return True

    def attribute(self, ev: Evaluator, name: str) -> Value | None:
        return None

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        pass

    def invoke(self, ev: Evaluator, call: Call) -> Value | None:
        return None

    def item(self, ev: Evaluator, key: Value) -> Value | None:
        return None

    def set_item(self, ev: Evaluator, key: Value, value: Value) -> None:
        pass

    def elements(self, ev: Evaluator) -> Items | None:
        return None

    def size(self) -> Value | None:
        """Its `len`, where more can be said of it than its elements tell."""
        return None

    def contains(self, key: Value) -> bool | None:
        return None

    def operate(self, ev: Evaluator, operator: str, other: Value) -> Value | None:
        """The result of an arithmetic operator, named as in `ast`, with this value on either side."""
        return None

    def operate_in_place(self, ev: Evaluator, operator: str, other: Value) -> Value | None:
        """The result of `+=` and the like, where it differs from the plain operator's."""
        return None

    def context(self, ev: Evaluator) -> AbstractContextManager[object]:
        return nullcontext()

    def is_instance(self, class_name: str) -> bool | None:
        """Whether it is an instance of the outside class with this dotted name."""
        return None

    def joined(self, other: Value) -> Value | None:
        """One value that stands for both, if there is a better one than their `Either`."""
        return None

    def escape(self, ev: Evaluator) -> None:
        """It was handed to an outside function that is not modelled."""

    def expose(self) -> None:
        """Code that is not followed can reach it, so nothing is certainly absent from it any more."""

    @property
    def fully_known(self) -> bool:
        """Whether a name, attribute or key that it is not seen to have is certainly absent, or only not modelled."""
        return False

    def invalidate(self, ev: Evaluator, why: str) -> None:
        """It was handed to project code that was not followed, and which may have changed it."""


@dataclass(slots=True, eq=False)
class Const(Value):
    """An immutable value, with the lines or defaults that it came from."""

    value: Any
    reasons: tuple[Reason, ...] = ()
    literal: Span | None = None

    def truth(self) -> bool | None:
        return bool(self.value)

    def joined(self, other: Value) -> Value | None:
        same = isinstance(other, Const) and type(other.value) is type(self.value) and other.value == self.value
        return self if same else None


@dataclass(slots=True, eq=False)
class Unknown(Value):
    why: str = UNEXPLAINED
    exists: bool = False
    """It is at least not None."""
    merges: ClassVar[bool] = True
    """False for a kind that may yet become known."""

    def truth(self) -> bool | None:
        return None

    def joined(self, other: Value) -> Value | None:
        if isinstance(other, Unknown) and self.merges and other.merges:
            return other if self.exists else self
        return None


@final
@dataclass(slots=True, eq=False)
class Either(Value):
    """One of several values, depending on a condition that is not known.

    Code that runs at every step tests for it with `type`, since an `isinstance` that fails takes thrice as long.
    """

    options: tuple[Value, ...]
    why: str

    def truth(self) -> bool | None:
        truth = self.options[0].truth()
        for option in self.options[1:]:
            if truth is None or option.truth() is not truth:
                return None
        return truth

    def escape(self, ev: Evaluator) -> None:
        for option in self.options:
            option.escape(ev)

    def expose(self) -> None:
        expose_all(self.options)

    def invalidate(self, ev: Evaluator, why: str) -> None:
        for option in self.options:
            option.invalidate(ev, why)


class _Missing(Value):
    """The value of a name, key or item that is not there."""

    def truth(self) -> bool | None:
        return False


MISSING = _Missing()
UNKNOWN = Unknown()
SOMETHING = Unknown(exists=True)
NONE, TRUE, FALSE = Const(None), Const(True), Const(False)


@dataclass(slots=True, eq=False)
class Items(Value):
    """A tuple, or the contents of another sequence.

    An item that may be absent is an `Either` with MISSING. A `sampled` sequence lists only samples of its items.
    """

    items: tuple[Value, ...] = ()
    sampled: bool = False
    length: int | None = None
    """The real length of a sampled sequence, where it is known."""

    @property
    def exact(self) -> bool:
        return not self.sampled and not any(map(may_be_missing, self.items))

    def truth(self) -> bool | None:
        return bool(self.items) if self.exact else True if self.length else None

    def elements(self, ev: Evaluator) -> Items:
        return self

    def joined(self, other: Value) -> Value | None:
        if not isinstance(other, Items):
            return None
        pairs = itertools.zip_longest(self.items, other.items, fillvalue=MISSING)
        items = tuple([a if a is b else join((a, b), "a sequence is built at run time") for a, b in pairs])
        return Items(items, self.sampled or other.sampled, self.length if self.length == other.length else None)

    def expose(self) -> None:
        expose_all(self.items)

    def invalidate(self, ev: Evaluator, why: str) -> None:
        for item in self.items:
            item.invalidate(ev, why)


@dataclass(slots=True, eq=False)
class Display(Items):
    """A tuple whose length is certain, as where the program spells it out. A library's model may only sketch one."""

    site: Site | None = None


ANY_ITEMS = Items(sampled=True)


@dataclass(slots=True, frozen=True)
class External(Value):
    """A module, class or function from outside the project, by its dotted name."""

    name: str

    def joined(self, other: Value) -> Value | None:
        return self if type(other) is External and other.name == self.name else None


class Obj(Value):
    """A mutable value. Once others can see it, its slots change only through `Evaluator.write`."""

    __slots__ = ("born", "exposed", "has_gaps", "slots")

    def __init__(self) -> None:
        self.slots: dict[Any, Value] = {}
        self.born = now()
        # Neither of these is ever undone, since they only take certainty away.
        self.exposed = False
        self.has_gaps = False
        """It may have entries that were not seen."""

    def expose(self) -> None:
        if not self.exposed:
            self.exposed = self.has_gaps = True
            expose_all(self.slots.values())

    def __getitem__(self, key: object) -> Value:
        return self.slots.get(key, MISSING)


class Hidden:
    """The key of a slot that the evaluated program cannot name."""

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose


OPEN = Hidden("why a dict or object may have more entries than its slots")
SPREAD = "**"
"""Among a call's `keyword_spans`: the mapping in a config file that its keywords come from."""


@dataclass(slots=True)
class Call(Value):
    args: list[Value] = field(default_factory=list)
    keywords: dict[str, Value] = field(default_factory=dict)
    site: Site | None = None
    more_args: bool = False
    more_keywords: bool = False
    """An unknown `**mapping` may hold keywords besides those listed."""
    keyword_spans: dict[str, Span | Site] = field(default_factory=dict)
    written: bool = False
    """The program makes it with just these arguments. A library's model may only sketch them."""
    configured: bool = False
    """A config describes it, so its faults are to be mended there."""

    @property
    def span(self) -> Span | None:
        return self.site.span if self.site else None

    def get(self, position: int | None, name: str | None = None, default: Value = NONE) -> Value:
        if position is not None and position < len(self.args):
            return self.args[position]
        if not self.more_keywords and not self.more_args and name not in self.keywords:
            return default
        unlisted = (self.more_keywords and name is not None) or (self.more_args and position is not None)
        absent = join((default, UNKNOWN), "some arguments are computed at run time") if unlisted else default
        return or_else(self.keywords.get(name or "", MISSING), absent)

    def keyword_span(self, name: str) -> Span | None:
        place = self.keyword_spans.get(name)
        return place.span if isinstance(place, Site) else place

    def expose(self) -> None:
        expose_all((*self.args, *self.keywords.values()))

    def joined(self, other: Value) -> Value | None:
        if not isinstance(other, Call):
            return None
        why, calls = "the arguments differ from one path to another", (self, other)
        args = [join(pair, why) for pair in zip(self.args, other.args, strict=False)]
        keywords = {k: join((c.keywords.get(k, MISSING) for c in calls), why) for k in self.keywords | other.keywords}
        more_args = self.more_args or other.more_args or len(self.args) != len(other.args)
        spans = other.keyword_spans | self.keyword_spans
        return Call(args, keywords, self.site, more_args, self.more_keywords or other.more_keywords, spans)

    def __hash__(self) -> int:
        return hash(self.site)

    def with_args(self, args: list[Value]) -> Call:
        return Call(args, self.keywords, self.site, self.more_args, self.more_keywords, self.keyword_spans)


@dataclass(slots=True, eq=False)
class Native(Value):
    """A callable that the evaluator or a library models."""

    function: Callable[[Call], Value | None]

    def invoke(self, ev: Evaluator, call: Call) -> Value | None:
        return self.function(call) or NONE


def expose_all(values: Iterable[Value]) -> None:
    for value in values:
        value.expose()


def options(value: Value) -> tuple[Value, ...]:
    return value.options if type(value) is Either else (value,)


def may_be_missing(value: Value) -> bool:
    return value is MISSING or (type(value) is Either and MISSING in value.options)


def join(values: Iterable[Value], why: str) -> Value:
    """What is known of a value that is one of `values`."""
    kept: list[Value] = []
    whole = previous = None
    for value in values:
        if value is previous:
            continue
        whole, previous = None if previous else value, value
        if type(value) is Either:
            why = value.why
        if whole:
            kept += value.options if type(value) is Either else (value,)
            continue
        for option in value.options if type(value) is Either else (value,):
            if len(kept) > MAX_ALTERNATIVES:
                # The result is unknown by now, and comparing each value with all before it would be quadratic.
                kept += [option] if option is MISSING and MISSING not in kept else []
                option.expose()
                continue
            index = 0
            for seen in kept:
                if seen is option:
                    break
                if merged := seen.joined(option):
                    kept[index] = merged
                    break
                index += 1  # noqa: SIM113
            else:
                kept.append(option)
    if whole:
        return whole
    if len(kept) > MAX_ALTERNATIVES:
        expose_all(kept)
        kept = [Unknown(why), *(option for option in kept if option is MISSING)]
    return Either(tuple(kept), why) if len(kept) > 1 else kept[0] if kept else UNKNOWN


def or_else(value: Value, default: Value) -> Value:
    """`value`, with `default` wherever it is missing."""
    if type(value) is Either and MISSING in value.options:
        return join([default if option is MISSING else option for option in value.options], value.why)
    return default if value is MISSING else value


def present(value: Value) -> Value:
    """`value` on the paths where it is there."""
    if type(value) is Either and MISSING in value.options:
        kept = tuple([option for option in value.options if option is not MISSING])
        return Either(kept, value.why) if len(kept) > 1 else kept[0]
    return value


def each(value: Value, function: Callable[[Value], Value]) -> Value:
    """Apply a function without side effects to each alternative."""
    return join(map(function, value.options), value.why) if type(value) is Either else function(value)


def reasons_of(*values: Value) -> tuple[Reason, ...]:
    merged: tuple[Reason, ...] = ()
    for value in values:
        for option in value.options if type(value) is Either else (value,):
            if isinstance(option, Const) and (more := option.reasons) and more is not merged:
                # Hashing reasons is slow, and one value's are distinct already.
                merged = tuple(dict.fromkeys(merged + more)) if merged else more
    return merged[:MAX_REASONS]


def doubt_of(*values: Value) -> str:
    """Why these values are not known."""
    for value in values:
        if type(value) is Either:
            if (why := doubt_of(*value.options)) is not UNEXPLAINED or (why := value.why) is not UNEXPLAINED:
                return why
        elif isinstance(value, Unknown) and value.why is not UNEXPLAINED:
            return value.why
    return UNEXPLAINED


def derived(result: object, *sources: Value) -> Value:
    """A constant that follows from `sources`; unknown where `result` is None."""
    return Unknown(doubt_of(*sources)) if result is None else Const(result, reasons_of(*sources))


def constant(value: Value) -> Any:
    """The Python value of a constant, else None."""
    return value.value if isinstance(value, Const) else None


def is_none(value: Value) -> bool:
    return isinstance(value, Const) and value.value is None
