"""Python's built-in functions."""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING

from trainlint.model import Cause, Doubt
from trainlint.script import faults
from trainlint.script.containers import MAX_ITEMS, Dict, List, perhaps, sample
from trainlint.script.convert import NotPlain, to_plain
from trainlint.script.functions import Descriptor, Function, Partial
from trainlint.script.library import Table
from trainlint.script.objects import Class, Instance, instance_of
from trainlint.script.operators import arithmetic
from trainlint.script.stdlib.methods import pure, update_dict
from trainlint.script.values import (
    ANY_ITEMS,
    MISSING,
    NONE,
    SOMETHING,
    UNKNOWN,
    Call,
    Const,
    External,
    Items,
    Native,
    Unknown,
    Value,
    constant,
    derived,
    doubt_of,
    each,
    is_none,
    join,
    may_be_missing,
    or_else,
    present,
)

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

MAX_UNROLLED = 160
SAMPLED_LAYERS = 3

table: Table[Evaluator] = Table()
function = table.function


def _short(name: str) -> str:
    return name.rpartition(".")[2]


@function("builtins.int", "builtins.float", "builtins.str", "builtins.abs")
def _convert(ev: Evaluator, call: Call, name: str) -> Value:
    def convert(value: Value) -> Value:
        result = pure(getattr(builtins, _short(name)), call.with_args([value, *call.args[1:]]))
        if isinstance(value, Const) and isinstance(result, Const):
            return Const(result.value, result.reasons, value.literal)
        return result

    if call.written and len(call.args) == 1 and not call.keywords:
        faults.attempt(ev, getattr(builtins, _short(name)), call.args, call.site)
    return each(call.args[0], convert) if call.args else SOMETHING


@function("builtins.sum")
def _sum(ev: Evaluator, call: Call, name: str) -> Value:
    sequence, total = ev.elements(call.get(0)), call.get(1, "start", Const(0))
    for item in sequence.items:
        total = arithmetic(ev, "Add", total, present(item))
    # Samples give the kind of a sum, such as a loss's history, but not its number.
    return total if sequence.exact else each(total, lambda found: SOMETHING if isinstance(found, Const) else found)


@function("builtins.min", "builtins.max", "builtins.divmod")
def _reduce(ev: Evaluator, call: Call, name: str) -> Value:
    return pure(getattr(builtins, _short(name)), call)


@function("builtins.bool")
def _bool(ev: Evaluator, call: Call, name: str) -> Value:
    return each(call.get(0), lambda value: derived(value.truth(), value))


@function("builtins.print")
def _print(ev: Evaluator, call: Call, name: str) -> None:
    pass


@function("builtins.len")
def _len(ev: Evaluator, call: Call, name: str) -> Value:
    def length(value: Value) -> Value:
        if isinstance(constant(value), str):
            return derived(len(constant(value)), value)
        sequence = ev.elements(value)
        count = len(sequence.items) if sequence.exact else sequence.length
        return (value.size() or Unknown(doubt_of(value), exists=True)) if count is None else Const(count)

    faults.used_none(ev, call.get(0), "object has no len()", call.site)
    return each(call.get(0), length)


@function("builtins.range")
def _range(ev: Evaluator, call: Call, name: str) -> Value:
    try:
        numbers = range(*map(to_plain, call.args))
        count = len(numbers)
    except (NotPlain, TypeError, ValueError, OverflowError):
        if not call.more_args:
            faults.attempt(ev, range, call.args, call.site)
        return Items((SOMETHING,), sampled=True)
    if count <= (SAMPLED_LAYERS if ev.sampling_layers else MAX_UNROLLED):
        return Items(tuple(map(Const, numbers)))
    samples = (*numbers[: SAMPLED_LAYERS - 1], numbers[-1]) if ev.sampling_layers and not ev.cautious else ()
    return Items(tuple(map(Const, samples)) or (SOMETHING,), sampled=True, length=count)


@function("builtins.list", "builtins.set", "builtins.frozenset", "builtins.tuple")
def _collect(ev: Evaluator, call: Call, name: str) -> Value:
    contents = ev.elements(call.args[0]) if call.args else Items()
    return contents if name.endswith("tuple") else List(contents, name.endswith("set"))


@function("builtins.iter", "tqdm:tqdm", "rich:track")
def _iterate(ev: Evaluator, call: Call, name: str) -> Value:
    return call.get(0, "iterable", SOMETHING)


@function("tqdm:trange")
def _progress_range(ev: Evaluator, call: Call, name: str) -> Value:
    return _range(ev, call, name)


@function("builtins.next")
def _next(ev: Evaluator, call: Call, name: str) -> Value:
    sequence = ev.elements(call.get(0))
    if sequence.items and not may_be_missing(sequence.items[0]):
        return sequence.items[0]
    default = call.get(1, default=UNKNOWN)
    return default if sequence.exact else join((sample(sequence), default), "a sequence is built at run time")


@function("builtins.sorted")
def _sorted(ev: Evaluator, call: Call, name: str) -> Value:
    result = pure(sorted, call)
    return result if isinstance(result, List) else List(Items((sample(ev.elements(call.get(0))),), sampled=True))


@function("builtins.reversed")
def _reversed(ev: Evaluator, call: Call, name: str) -> Value:
    sequence = ev.elements(call.get(0))
    return Items(sequence.items[::-1], sequence.sampled, sequence.length)


@function("builtins.enumerate")
def _enumerate(ev: Evaluator, call: Call, name: str) -> Value:
    sequence, start = ev.elements(call.get(0, "iterable")), constant(call.get(1, "start", Const(0)))
    numbers: list[Value] = [SOMETHING] * max(1, len(sequence.items))
    if isinstance(start, int) and (sequence.exact or (sequence.length and len(sequence.items) == SAMPLED_LAYERS)):
        positions = [*range(len(sequence.items) - 1), (sequence.length or len(sequence.items)) - 1]
        numbers = [Const(start + position) for position in positions]
    return _rows([Items(tuple(numbers), sequence.sampled, sequence.length), sequence])


@function("builtins.zip")
def _zip(ev: Evaluator, call: Call, name: str) -> Value:
    return ANY_ITEMS if call.more_args else _rows([ev.elements(argument) for argument in call.args])


def _rows(columns: list[Items]) -> Items:
    sampled = any(column.sampled for column in columns)
    listed = [len(column.items) for column in columns if not column.sampled or column.length]
    count = min(listed) if listed else max([1, *(len(column.items) for column in columns)])
    rows: list[Value] = []
    for index in range(count):
        cells = [column.items[index] if index < len(column.items) else sample(column) for column in columns]
        row = Items(tuple(map(present, cells)))
        rows.append(perhaps(row, doubt_of(*cells)) if any(map(may_be_missing, cells)) else row)
    return Items(tuple(rows), sampled, min((column.length for column in columns if column.length), default=None))


@function("builtins.any", "builtins.all")
def _quantify(ev: Evaluator, call: Call, name: str) -> Value:
    decisive, sequence = name.endswith("any"), ev.elements(call.get(0))
    for item in sequence.items:
        if not may_be_missing(item) and item.truth() is decisive:
            return derived(decisive, item)
    settled = not sequence.sampled and all(present(item).truth() is (not decisive) for item in sequence.items)
    return derived(not decisive if settled else None, *sequence.items)


@function("builtins.map")
def _map(ev: Evaluator, call: Call, name: str) -> Value:
    rows = _rows([ev.elements(argument) for argument in call.args[1:]])
    if not all(isinstance(row, Items) for row in rows.items):
        return ANY_ITEMS
    results = tuple(ev.call(call.get(0), Call(list(ev.elements(row).items), site=call.site)) for row in rows.items)
    return Items(results, rows.sampled, rows.length)


@function("builtins.filter")
def _filter(ev: Evaluator, call: Call, name: str) -> Value:
    sequence, kept = ev.elements(call.get(1)), []
    for item in sequence.items:
        test = item if is_none(call.get(0)) else ev.call(call.get(0), Call([present(item)], site=call.site))
        if test.truth() is not False:
            kept.append(item if test.truth() else perhaps(item, doubt_of(test)))
    return Items(tuple(kept), sequence.sampled)


@function("itertools.chain")
def _chain(ev: Evaluator, call: Call, name: str) -> Value:
    parts = [ev.elements(argument) for argument in call.args]
    items = tuple(item for part in parts for item in part.items)
    return Items(items[:MAX_ITEMS], call.more_args or len(items) > MAX_ITEMS or any(part.sampled for part in parts))


@function("builtins.dict", "collections.OrderedDict")
def _dict(ev: Evaluator, call: Call, name: str) -> Value:
    mapping = Dict(place=call.site)
    update_dict(ev, mapping, call)
    return mapping


@function("builtins.isinstance")
def _isinstance(ev: Evaluator, call: Call, name: str) -> Value:
    return each(call.get(0), lambda value: derived(_is_instance(value, call.get(1)), value))


def _is_instance(value: Value, kind: Value) -> bool | None:
    if isinstance(kind, Items) and kind.exact:
        answers = [_is_instance(value, item) for item in kind.items]
        return True if True in answers else None if None in answers else False
    if not isinstance(kind, External) or not isinstance(value, Const | Items | List | Dict):
        return instance_of(value, kind)
    if (answer := value.is_instance(kind.name)) is not None or (isinstance(value, Items) and value.sampled):
        return answer
    plain = value.value if isinstance(value, Const) else {} if isinstance(value, Dict) else ()
    plain = (set() if value.is_set else []) if isinstance(value, List) else plain
    lineage = {base.__name__.lower() for base in type(plain).__mro__}
    aliases = {"mapping": "dict", "path": "purepath", "pathlike": "purepath"}
    wanted = _short(kind.name).lower()
    if aliases.get(wanted, wanted) in lineage:
        return True
    return False if plain is None or not kind.name.startswith(("collections.", "typing.", "numbers.")) else None


def _whether_a_library_has(attribute: object) -> Doubt:
    return Doubt(f"it depends on whether a library has `{attribute}`", Cause.LIBRARY)


@function("builtins.hasattr")
def _hasattr(ev: Evaluator, call: Call, name: str) -> Value:
    attribute = constant(call.get(1))
    with ev.muted():
        found = ev.read(call.get(0), attribute) if isinstance(attribute, str) else UNKNOWN
    if isinstance(attribute, str) and ev.interfaces.lacks(call.get(0), attribute):
        return Const(False)
    if isinstance(found, External) or not isinstance(attribute, str):
        return Unknown(_whether_a_library_has(attribute))
    return derived(False if found is MISSING else None if may_be_missing(found) else True, found)


@function("builtins.getattr")
def _getattr(ev: Evaluator, call: Call, name: str) -> Value:
    def read(key: Value) -> Value:
        attribute = constant(key)
        if not isinstance(attribute, str):
            return Unknown(doubt_of(key))
        with ev.muted():
            found = ev.read(call.get(0), attribute)
        if len(call.args) > 2:
            if isinstance(found, External) and ev.interfaces.may_lack(call.get(0), attribute):
                is_absent = ev.interfaces.lacks(call.get(0), attribute)
                found = MISSING if is_absent else join((found, MISSING), _whether_a_library_has(attribute))
            found = or_else(found, call.args[2])
        found = ev.fail("AttributeError") if found is MISSING else present(found)
        # `getattr(torch, name)` is spelt where the name is.
        named_by_key = isinstance(call.get(0), External) and constant(found) is not None and isinstance(key, Const)
        return derived(constant(found), key) if named_by_key else found

    return each(call.get(1), read)


@function("builtins.setattr", "builtins.delattr", "builtins.object.__setattr__")
def _setattr(ev: Evaluator, call: Call, name: str) -> None:
    if isinstance(attribute := constant(call.get(1)), str):
        ev.assign(call.get(0), attribute, call.get(2, default=MISSING))
    else:
        call.get(0).invalidate(ev, "attributes are set by a computed name")


@function("builtins.vars")
def _vars(ev: Evaluator, call: Call, name: str) -> Value:
    return each(call.get(0), lambda value: value.as_dict() if isinstance(value, Instance) else SOMETHING)


@function("builtins.type")
def _type(ev: Evaluator, call: Call, name: str) -> Value:
    value = call.get(0)
    if isinstance(value, Const) and type(value.value).__module__ == "builtins":
        return External(f"builtins.{type(value.value).__name__}")
    return ev.attribute(value, "__class__") if isinstance(value, Instance) else SOMETHING


@function("builtins.callable")
def _callable(ev: Evaluator, call: Call, name: str) -> Value:
    value = call.get(0)
    return derived(
        True if isinstance(value, Function | Class | Partial | Native) else False if is_none(value) else None
    )


@function("builtins.staticmethod", "builtins.classmethod", "builtins.property", "functools.cached_property")
def _descriptor(ev: Evaluator, call: Call, name: str) -> Value:
    return Descriptor(_short(name).removeprefix("cached_"), call.get(0, default=NONE))
