"""The project's classes, and instances of them or of a library's."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from trainlint.script.containers import Dict, invalidate_slots
from trainlint.script.functions import ContextFunction, Decorated, Descriptor, Function, Scope, method
from trainlint.script.signatures import Parameters
from trainlint.script.values import (
    MISSING,
    NONE,
    OPEN,
    UNKNOWN,
    Call,
    Const,
    Either,
    External,
    Hidden,
    Items,
    Native,
    Obj,
    Site,
    Unknown,
    Value,
    doubt_of,
    each,
    expose_all,
    join,
    may_be_missing,
    now,
    or_else,
    remembered,
)

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

V = TypeVar("V", bound=Value)

_NAMESPACE_METHODS = ("_get_args", "_get_kwargs")
_NO_FIELD = re.compile("ClassVar|KW_ONLY")
_METHODS = (Function, Decorated, ContextFunction)
_INERT_BASES = frozenset({"builtins.object", "abc.ABC", "typing.Generic", "typing.Protocol"})


@dataclass(slots=True, eq=False)
class Field(Value):
    """A dataclass field."""

    default: Value = MISSING
    factory: Value | None = None
    annotation: ast.expr | None = None
    metadata: Value = NONE
    init: bool = True

    def initial(self, ev: Evaluator) -> Value:
        return ev.call(self.factory, Call()) if self.factory else self.default


@dataclass(slots=True, eq=False)
class Lazy(Value):
    """A definition that is evaluated when its name is first used."""

    build: Callable[[], Value]
    built: list[Value] = field(default_factory=list)

    def expose(self) -> None:
        expose_all(self.built)

    def force(self) -> Value:
        if not self.built:
            self.built.append(UNKNOWN)  # what a definition sees of itself
            self.built[0] = self.build()
        return self.built[0]


def forced(value: Value) -> Value:
    if type(value) is Lazy:
        return value.built[0] if value.built else value.force()
    return each(value, forced) if type(value) is Either and Lazy in map(type, value.options) else value


class Globals(Dict):
    """A module's names as a dict. Only its constants are taken to be overwritten by computed keys."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.store = scope

    def lookup(self, key: object) -> Value:
        return forced(self.store[key])

    def invalidate(self, ev: Evaluator, why: str, deep: bool = True) -> None:
        for name, value in self.entries():
            if isinstance(value, Const) and not str(name).startswith("__"):
                ev.write(self.store, name, join((value, Unknown(why)), why))


class Class(Scope):
    """Also the scope of its own body."""

    __slots__ = ("annotations", "is_dataclass", "mro", "name", "outside_bases", "own_lineage", "site", "wholly_own")

    def __init__(self, name: str, bases: list[Value], parent: Scope, site: Site) -> None:
        super().__init__(parent.code, parent)
        self.name, self.site = name, site
        self.annotations: dict[str, ast.expr] = {}
        self.is_dataclass = False
        lineage = [entry for base in bases for entry in (base.mro if isinstance(base, Class) else [base])]
        lineage = [entry for entry in lineage if not (isinstance(entry, External) and entry.name in _INERT_BASES)]
        # Keeping each class's last place gives Python's order for all but contrived hierarchies.
        self.mro: list[Value] = [self, *reversed(dict.fromkeys(reversed(lineage)))]
        self.own_lineage = [entry for entry in self.mro if isinstance(entry, Class)]
        self.outside_bases = [entry.name for entry in self.mro if isinstance(entry, External)]
        self.wholly_own = len(self.own_lineage) == len(self.mro)
        """Whether the project defines every class in its lineage."""

    @property
    def fully_known(self) -> bool:
        return self.wholly_own and not any(entry.has_gaps for entry in self.own_lineage)

    def expose(self) -> None:
        if not self.exposed:
            super().expose()
            expose_all(self.mro[1:])

    def member(self, name: str) -> Value:
        """What the project's own classes define under this name."""
        for entry in self.own_lineage:
            if name in entry.slots:
                return forced(entry.slots[name])
        return MISSING

    def fields(self) -> dict[str, Field]:
        found: dict[str, Field] = {}
        for cls in reversed(self.own_lineage):
            if cls.is_dataclass:
                for name, annotation in cls.annotations.items():
                    value = cls.member(name)
                    spec = value if isinstance(value, Field) else Field(value)
                    found[name] = Field(spec.default, spec.factory, annotation, spec.metadata, spec.init)
        return found

    def attribute(self, ev: Evaluator, name: str) -> Value | None:
        if name == "__name__":
            return Const(self.name)
        if (value := self.member(name)) is not MISSING:
            return each(value, lambda option: _bind(ev, option, None, self))
        blank = self.allocate(ev)
        return blank.class_attribute(name)

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        ev.write(self, name, value)

    def allocate(self, ev: Evaluator) -> Instance:
        instance = next(filter(None, map(ev.allocate, self.outside_bases)), None) or Instance(ev)
        instance.cls = self
        return instance

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        if "enum.Enum" in self.outside_bases:
            return call.get(0, "value")
        return self.allocate(ev).construct(call)


class Instance(Obj):
    """An object of the project class `cls`, or of the library class `base`, or of the one deriving from the other.

    A library models its class with a subclass: `call_x(call)` is the method `x`, and `get_x()` the attribute.
    """

    never_has: Mapping[str, str] = {}
    """Attributes that the library's class certainly lacks and that people look for there, with what to do instead."""

    def __init__(self, ev: Evaluator, base: str = "") -> None:
        super().__init__()
        self.ev = ev
        self.base = base
        self.cls: Class | None = None

    @property
    def class_name(self) -> str:
        return self.cls.name if self.cls else self.base.rpartition(".")[2]

    @property
    def has_other_bases(self) -> bool:
        """Whether it derives from more outside classes than the one that is modelled."""
        return self.cls is not None and sum(not isinstance(entry, Class) for entry in self.cls.mro) > 1

    @property
    def fully_known(self) -> bool:
        lineage = self.cls.mro if self.cls else [UNKNOWN]
        return OPEN not in self.slots and not self.has_gaps and all(entry.fully_known for entry in lineage)

    @property
    def is_plain(self) -> bool:
        """Whether no library's class gives it attributes."""
        return self.cls.wholly_own if self.cls else self.base.endswith("Namespace")

    def expose(self) -> None:
        super().expose()
        if self.cls and self.ev.cautious:
            self.cls.expose()

    def store(self, entries: Mapping[Any, Value]) -> None:
        for key, value in entries.items():
            self.ev.write(self, key, value)

    def construct(self, call: Call) -> Value:
        own = self.cls.member("__init__") if self.cls else MISSING
        is_dataclass = self.cls and (self.cls.is_dataclass or self.cls.fields())
        if self.cls and is_dataclass and not (own is not MISSING and "__init__" in self.cls.slots):
            self._check_fields(call, self.cls)
            self.init_fields(call, self.cls.fields())
            if post_init := self.defined("__post_init__"):
                self.ev.call(post_init, Call(site=call.site))
        elif initializer := self.defined("__init__"):
            self.ev.call(initializer, call)
        else:
            self._take_as_record(call)
        return self

    def _check_fields(self, call: Call, cls: Class) -> None:
        fields = {name: spec for name, spec in cls.fields().items() if spec.init} if call.written else {}
        is_special = any(_is_no_field(spec.annotation) for spec in fields.values() if spec.annotation)
        has_own = cls.member("__init__") is not MISSING
        if fields and not is_special and not has_own and cls.wholly_own and self.ev.trusts(cls):
            required = [name for name, spec in fields.items() if spec.default is MISSING and not spec.factory]
            Parameters([*fields], [*fields], required).check(self.ev, call, cls.name, lambda: cls.site.span)

    def _take_as_record(self, call: Call) -> None:
        """An outside base or decorator supplies the constructor, as pydantic, attrs and NamedTuple do."""
        self.ev.outside(call)
        self.has_gaps |= bool(call.args or call.keywords or not self.is_plain) and self.cls is not None
        classes = [entry for entry in (self.cls.mro if self.cls else ()) if isinstance(entry, Class)]
        for name in (name for cls in classes for name in cls.annotations) if call.args or call.more_keywords else ():
            self.store({name: Unknown("it is set by a constructor that is not followed")})
        if classes:
            self.store(call.keywords)

    def init_fields(self, call: Call, fields: dict[str, Field]) -> None:
        positions = {name: index for index, name in enumerate(name for name in fields if fields[name].init)}
        for name, spec in fields.items():
            given = call.get(positions.get(name), name, MISSING)
            default = or_else(spec.initial(self.ev), UNKNOWN) if may_be_missing(given) else UNKNOWN
            self.store({name: or_else(given, default)})

    def defined(self, name: str, after: Value | None = None) -> Value | None:
        """The class's own member of this name, bound; `after` starts the search as `super()` does."""
        if type(after) is External and name == "__init__":  # That class's own bases come next, and are not listed.
            return self.inherited(name, "")
        for entry in self._lineage(after):
            if type(entry) is Class:
                if name in entry.slots:
                    return each(forced(entry.slots[name]), lambda option: _bind(self.ev, option, self, self.cls))
            elif type(entry) is External and (found := self.inherited(name, entry.name)):
                return found
            elif self.ev.cautious and name == "__init__":
                self.has_gaps = True
                return None  # This base has a constructor of its own.
        return self.inherited(name, "") if after else None

    def overrides(self, name: str) -> bool:
        return self.cls is not None and self.cls.member(name) is not MISSING

    def inherited(self, name: str, base: str) -> Value | None:
        """What the library class `base` provides under this name."""
        if handler := getattr(self, f"call_{name}", None):
            return Native(handler)
        getter = getattr(self, f"get_{name}", None)
        return getter() if getter else None

    def class_attribute(self, name: str) -> Value | None:
        """What the library class provides on the class itself, such as `from_pretrained`."""
        return None

    def fallback(self, name: str) -> Value:
        """An attribute that nothing defines: MISSING only where the whole class is known."""
        if OPEN in self.slots:
            return join((Unknown(doubt_of(self[OPEN])), MISSING), doubt_of(self[OPEN]))
        return MISSING if self.cls and self.cls.wholly_own else join((UNKNOWN, MISSING), UNKNOWN.why)

    def attribute(self, ev: Evaluator, name: str) -> Value:
        value = self.slots.get(name, MISSING)
        if not may_be_missing(value):
            return value
        if name == "__class__":
            return self.cls or External(self.base)
        if name == "__dict__":
            return self.as_dict()
        if name in self.never_has:
            return value
        found = self.defined(name)
        if not found and self.overrides("__getattr__") and not name.startswith("__"):
            with ev.muted():
                found = self._special("__getattr__", Const(name))
        return or_else(value, found or self.fallback(name))

    def lacks(self, name: str) -> None:
        """The program reads an attribute that is certainly absent."""

    def copy(self) -> Value:
        twin = copy.copy(self)
        twin.slots, twin.born = dict(self.slots), now()
        return twin

    def as_dict(self) -> Dict:
        view = Dict()
        view.store = self
        return view

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        if self.cls and self.overrides(f"{name}.setter"):
            self._special(f"{name}.setter", value)
        else:
            ev.write(self, name, value)

    def invoke(self, ev: Evaluator, call: Call) -> Value | None:
        function = self.defined("__call__")
        return ev.call(function, call) if function else None

    def item(self, ev: Evaluator, key: Value) -> Value | None:
        return self._special("__getitem__", key)

    def set_item(self, ev: Evaluator, key: Value, value: Value) -> None:
        self._special("__setitem__", key, value)

    def truth(self) -> bool | None:
        return None if self.overrides("__len__") or self.overrides("__bool__") else True

    def is_instance(self, class_name: str) -> bool | None:
        short = class_name.rpartition(".")[2]
        if any(base.rpartition(".")[2] == short for base in (self.cls.outside_bases if self.cls else [self.base])):
            return True
        return False if class_name.startswith("builtins.") or (self.cls and self.cls.wholly_own) else None

    def invalidate(self, ev: Evaluator, why: str) -> None:
        invalidate_slots(ev, self, why)

    def _special(self, name: str, *args: Value) -> Value | None:
        function = self.defined(name)
        return self.ev.call(function, Call(list(args))) if function else None

    def _lineage(self, after: Value | None) -> list[Value]:
        lineage: list[Value] = self.cls.mro if self.cls else [External(self.base)]
        return lineage[lineage.index(after) + 1 :] if after and after in lineage else lineage


class Slot(Hidden, Generic[V]):
    """An attribute of a library's model that changes after it is allocated. It is kept in the object's slots."""

    def __init__(self, default: V) -> None:
        super().__init__("an attribute of a library's model")
        self.default = default

    def __get__(self, instance: Instance, owner: type | None = None) -> V:
        return cast(V, or_else(instance[self], self.default))

    def __set__(self, instance: Instance, value: V) -> None:
        instance.ev.write(instance, self, value)


class Record(Instance):
    """A plain bag of attributes, such as an `argparse.Namespace` or a library's config class."""

    complete = True
    """Whether an attribute that was never set is really absent."""
    is_spelt_out = True
    """False where it was made from a library's object, of whose attributes only some are modelled."""

    @property
    def is_plain(self) -> bool:
        return self.is_spelt_out and super().is_plain

    def call___init__(self, call: Call) -> None:
        self.store(call.keywords)
        self.is_spelt_out = call.written
        if call.more_keywords:
            self.store({OPEN: Unknown("some arguments are computed at run time")})

    @property
    def fully_known(self) -> bool:
        # A library's own class has more attributes than it was given.
        is_bag = self.is_plain and not self.cls
        return is_bag and self.complete and OPEN not in self.slots and not self.has_gaps

    def fallback(self, name: str) -> Value:
        is_absent = self.complete and OPEN not in self.slots and name not in _NAMESPACE_METHODS
        return MISSING if is_absent else super().fallback(name)


@dataclass(slots=True, eq=False)
class Super(Value):
    receiver: Value
    after: Value

    def attribute(self, ev: Evaluator, name: str) -> Value | None:
        if isinstance(self.receiver, Instance):
            found = self.receiver.defined(name, self.after)
            return found or (Native(partial(_unmodelled, ev)) if name.startswith("__") else None)
        if isinstance(self.receiver, Class) and self.after in self.receiver.mro:
            for entry in self.receiver.mro[self.receiver.mro.index(self.after) + 1 :]:
                if isinstance(entry, Class) and name in entry.slots:
                    return _bind(ev, forced(entry[name]), None, self.receiver)
            return self.receiver.allocate(ev).class_attribute(name)
        return None


@remembered
def _is_no_field(annotation: ast.expr) -> bool:
    return _NO_FIELD.search(ast.dump(annotation)) is not None


def _unmodelled(ev: Evaluator, call: Call) -> Value:
    return ev.outside(call)


def _bind(ev: Evaluator, member: Value, instance: Instance | None, cls: Class | None) -> Value:
    if isinstance(member, _METHODS) and instance:
        return method(member, instance)
    if isinstance(member, Field):
        return or_else(member.default, UNKNOWN)
    if not isinstance(member, Descriptor):
        return member
    if member.kind == "classmethod":
        return method(member.function, cls or UNKNOWN)
    if member.kind == "property":
        return ev.call(member.function, Call([instance])) if instance else member
    return member.function


def instance_of(value: Value, kind: Value) -> bool | None:
    """`isinstance(value, kind)` for one alternative of `value`."""
    if isinstance(kind, Items):
        answers = [instance_of(value, item) for item in kind.items]
        return True if True in answers else None if None in answers or kind.sampled else False
    if isinstance(kind, External):
        return value.is_instance(kind.name)
    if not isinstance(kind, Class) or isinstance(value, Unknown):
        return None
    return isinstance(value, Instance) and value.cls is not None and kind in value.cls.mro
