"""Lists and dicts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from trainlint.model import Crash, Span
from trainlint.script.values import (
    MISSING,
    NONE,
    OPEN,
    UNKNOWN,
    Const,
    Either,
    External,
    Hidden,
    Items,
    Obj,
    Site,
    Unknown,
    Value,
    constant,
    doubt_of,
    join,
    may_be_missing,
    or_else,
    present,
)

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

MAX_ITEMS = 4096
_ITEMS = Hidden("a list's contents")
_NO_KEY = object()


class Slice(Value):
    def __init__(self, *bounds: Value) -> None:
        self.bounds = bounds

    @property
    def known(self) -> slice | None:
        numbers = [constant(bound) for bound in self.bounds]
        plain = all(isinstance(b, Const) and isinstance(b.value, int | None) for b in self.bounds)
        return slice(*numbers) if plain and numbers[2] != 0 else None


def perhaps(value: Value, why: str) -> Value:
    return join((value, MISSING), why)


def sample(sequence: Items) -> Value:
    """Any one of the items."""
    return present(join(sequence.items, "an index is computed at run time")) if sequence.items else UNKNOWN


def index_items(ev: Evaluator, sequence: Items, key: Value) -> Value:
    items, index = sequence.items, constant(key)
    if isinstance(key, Slice):
        if key.known and sequence.exact:
            return Items(items[key.known])
        return Items(tuple(perhaps(item, "a slice is computed at run time") for item in items), sampled=True)
    if not isinstance(index, int) or not items:
        return sample(sequence)
    if sequence.exact:
        return items[index] if -len(items) <= index < len(items) else ev.fail("IndexError")
    if sequence.length and (ev.sampling_layers or index in (0, -1, sequence.length - 1)):
        return present(items[max(-len(items), min(index, len(items) - 1))])
    return join((sample(sequence), UNKNOWN), "a sequence is built at run time")


class List(Obj):
    """A list or a set."""

    __slots__ = ("is_set",)

    def __init__(self, contents: Items, is_set: bool = False) -> None:
        super().__init__()
        self.slots[_ITEMS] = contents
        self.is_set = is_set

    @property
    def contents(self) -> Items:
        contents = self[_ITEMS]
        assert isinstance(contents, Items)
        return contents

    def replace(self, ev: Evaluator, contents: Items) -> None:
        ev.write(self, _ITEMS, contents if len(contents.items) <= MAX_ITEMS else Items(contents.items[:2], True))

    def extend(self, ev: Evaluator, more: Items) -> None:
        old, added = self.contents, more.items
        if self.is_set:
            seen = {item.value for item in old.items if isinstance(item, Const)}
            added = tuple(item for item in added if not (isinstance(item, Const) and item.value in seen))
        # A loop that was only sampled would have added more.
        sampled = old.sampled or more.sampled or self.born < ev.sampling_since
        self.replace(ev, Items(old.items + added, sampled))

    def truth(self) -> bool | None:
        return self.contents.truth()

    def elements(self, ev: Evaluator) -> Items:
        return self.contents

    def item(self, ev: Evaluator, key: Value) -> Value:
        found = index_items(ev, self.contents, key)
        return List(found) if isinstance(key, Slice) and isinstance(found, Items) else found

    def set_item(self, ev: Evaluator, key: Value, value: Value) -> None:
        items, index = list(self.contents.items), constant(key)
        if isinstance(index, int) and self.contents.exact and -len(items) <= index < len(items):
            items[index] = value
            self.replace(ev, Items(tuple(item for item in items if item is not MISSING)))
        else:
            self.invalidate(ev, "a list is changed at run time")

    def invalidate(self, ev: Evaluator, why: str) -> None:
        self.replace(ev, Items(tuple(perhaps(item, why) for item in self.contents.items), sampled=True))


class Dict(Obj):
    """A dict, or a view of the attributes of the object `store`."""

    __slots__ = ("attribute_access", "key_spans", "place", "store")

    def __init__(self, entries: Iterable[tuple[object, Value]] = (), place: Span | Site | None = None) -> None:
        super().__init__()
        self.slots.update(entries)
        self.store: Obj = self
        self.place = place
        self.key_spans: dict[object, Span | Site] = {}
        self.attribute_access = False

    @property
    def span(self) -> Span | None:
        return self.place.span if isinstance(self.place, Site) else self.place

    @property
    def open(self) -> bool:
        return OPEN in self.store.slots

    @property
    def fully_known(self) -> bool:
        return not (self.open or self.has_gaps) and (self.store is self or self.store.fully_known)

    def expose(self) -> None:
        super().expose()
        if self.store is not self:
            self.store.expose()

    def key_span(self, key: object) -> Span | None:
        place = self.key_spans.get(key)
        return place.span if isinstance(place, Site) else place

    def entries(self) -> Iterator[tuple[object, Value]]:
        return iter([(key, value) for key, value in self.store.slots.items() if not self._hides(key)])

    def _hides(self, key: object) -> bool:
        """A library keeps its own notes on an object under tuples, which no attribute's name can be."""
        return isinstance(key, Hidden) or (self.store is not self and isinstance(key, tuple))

    def lookup(self, key: object) -> Value:
        """The value under a Python key: MISSING, or an `Either` with it, where it may be absent."""
        value = self.store[key]
        if self.open and may_be_missing(value):
            why = doubt_of(self.store[OPEN])
            return join((value, Unknown(why)), why)
        return value

    def why_absent(self, key: object) -> Crash | None:
        """What reading it raises, for a key that is listed and has no value all the same."""
        return None

    def find(self, key: Value) -> Value:
        if isinstance(key, Either):
            return join(map(self.find, key.options), key.why)
        if (plain := key_of(key)) is not _NO_KEY:
            return self.lookup(plain)
        why = doubt_of(key)
        return join((*(value for _, value in self.entries()), MISSING, *([UNKNOWN] if self.open else [])), why)

    def update(self, ev: Evaluator, other: Value) -> None:
        if isinstance(other, Either):
            ev.for_each(other, lambda option: self.update(ev, option))
        elif isinstance(other, Dict):
            if other.open:
                self.invalidate(ev, doubt_of(other.store[OPEN]), deep=False)
            for key, value in other.entries():
                ev.write(self.store, key, or_else(value, self.store[key]))
            self.key_spans.update(other.key_spans)
            self.has_gaps |= not other.fully_known
        elif not isinstance(other, Const):
            pairs = ev.elements(other)
            if pairs.sampled:
                self.invalidate(ev, doubt_of(other), deep=False)
            for pair in pairs.items:
                key, value = ev.unpack(present(pair), 2)
                self.set_item(ev, key, perhaps(value, doubt_of(pair)) if may_be_missing(pair) else value)

    def copy(self, ev: Evaluator) -> Dict:
        twin = Dict(self.entries(), self.place)
        twin.key_spans, twin.attribute_access = dict(self.key_spans), self.attribute_access
        twin.has_gaps = not self.fully_known
        if self.open:
            twin.slots[OPEN] = self.store[OPEN]
        return twin

    def view(self, make: type[Items] | None = None, keys: bool = True) -> Items:
        """The keys, the values, or with `make` the pairs."""
        items = []
        for key, value in self.entries():
            name = key if isinstance(key, Value) else Const(key)
            item = make((name, present(value))) if make else name if keys else present(value)
            items.append(perhaps(item, doubt_of(value)) if may_be_missing(value) else item)
        return Items(tuple(items), self.open)

    def truth(self) -> bool | None:
        keys = self.view()
        return True if any(not may_be_missing(key) for key in keys.items) else keys.truth()

    def elements(self, ev: Evaluator) -> Items:
        return self.view()

    def contains(self, key: Value) -> bool | None:
        found = self.find(key)
        return False if found is MISSING else None if may_be_missing(found) else True

    def item(self, ev: Evaluator, key: Value) -> Value:
        value = self.find(key)
        return ev.fail("KeyError") if value is MISSING else present(value)

    def set_item(self, ev: Evaluator, key: Value, value: Value) -> None:
        if (plain := key_of(key)) is not _NO_KEY:
            ev.write(self.store, plain, value)
            self.key_spans.setdefault(plain, (isinstance(key, Const) and key.literal) or ev.site or Span(""))
        elif isinstance(key, Either):
            ev.for_each(key, lambda option: self.set_item(ev, option, value))
        else:
            self.invalidate(ev, "a key is computed at run time", deep=False)

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        ev.write(self.store, name, value)

    def invalidate(self, ev: Evaluator, why: str, deep: bool = True) -> None:
        invalidate_slots(ev, self.store, why, deep)


def invalidate_slots(ev: Evaluator, obj: Obj, why: str, deep: bool = True) -> None:
    """Make each plain entry of `obj` "that, or something else"."""
    if OPEN in obj.slots and not deep and all(isinstance(v, Either | Unknown) for v in obj.slots.values()):
        return
    seen_before = OPEN in obj.slots
    ev.write(obj, OPEN, Unknown(why))
    for key, value in list(obj.slots.items()):
        if isinstance(key, Hidden):
            continue
        if deep and not seen_before and isinstance(value, Obj):
            value.invalidate(ev, why)
        elif not deep or isinstance(value, Const | Either):
            ev.write(obj, key, join((value, Unknown(why)), why))


def key_of(key: Value) -> object:
    """The hashable form of a dict key."""
    if isinstance(key, Const):
        return key.value
    return key if isinstance(key, External | Obj) else _NO_KEY


def get_or_none(mapping: Value, key: str) -> Value:
    """`mapping.get(key)` for anything that may be a dict or None."""
    if isinstance(mapping, Either):
        return join((get_or_none(option, key) for option in mapping.options), mapping.why)
    if isinstance(mapping, Dict):
        return or_else(mapping.lookup(key), NONE)
    return NONE if isinstance(mapping, Const) or mapping is MISSING else Unknown(doubt_of(mapping))
