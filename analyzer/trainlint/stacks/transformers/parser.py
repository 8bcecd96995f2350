"""`HfArgumentParser` and TRL's parser: dataclass fields become flags, or keys of a config file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from trainlint.knowledge.annotations import Demand, demand, kind
from trainlint.knowledge.signatures import Signature
from trainlint.model import Span
from trainlint.script.containers import Dict, List, get_or_none
from trainlint.script.convert import to_fact
from trainlint.script.evaluator import Evaluator
from trainlint.script.objects import Class, Field, Instance
from trainlint.script.process import Rejection
from trainlint.script.stdlib import command_line
from trainlint.script.stdlib.argparse import Declared, Parser
from trainlint.script.stdlib.command_line import BOOLEANS, Option, Parsed
from trainlint.script.stdlib.files import read_settings
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    OPEN,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Display,
    External,
    Items,
    Native,
    Site,
    Unknown,
    Value,
    constant,
    doubt_of,
    is_none,
    may_be_missing,
)
from trainlint.stacks.core.copies import own_copy
from trainlint.stacks.core.keywords import check_names, check_value
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.transformers.args_files import with_args_files
from trainlint.stacks.transformers.arguments import ArgumentsObject

_BUILDERS = ("_parse_dataclass_field", "_add_dataclass_arguments", "parse_known_args")
"""The methods through which a subclass may change what a field takes."""


def typed(kind: str, value: Value) -> Value:
    """A flag's text as a field of this kind holds it."""
    if not isinstance(value, Const) or not isinstance(value.value, str):
        return value
    text = value.value
    if kind == "bool":
        return Const(BOOLEANS[text.lower()], value.reasons, value.literal) if text.lower() in BOOLEANS else UNKNOWN
    number = command_line.literal(value) if kind in ("int", "float") else value
    if not isinstance(found := constant(number), int | float):
        return Const(text, value.reasons, value.literal)
    return Const(float(found) if kind == "float" else found, value.reasons, value.literal)


@dataclass(frozen=True)
class Flag:
    """One field, as the parser sees it."""

    kind: str
    demands: list[Demand | None]
    """One for each release that the run may use."""
    table: Signature | None = None
    """Set where a library declares the field."""
    aliases: tuple[str, ...] = ()

    def options(self, name: str, dashes: bool) -> tuple[Option, ...]:
        flags = (*dict.fromkeys((f"--{name}", f"--{name.replace('_', '-') if dashes else name}")), *self.aliases)
        exact = None not in self.demands
        if self.kind == "bool":
            nargs = None if all(one == "bool" for one in self.demands) else "?"
            negated = Option((f"--no_{name}", f"--no-{name.replace('_', '-')}"), name, 0, FALSE)
            return Option(flags, name, nargs, TRUE), negated
        # A field whose type is not plain may be a switch, a word or a list, as `fsdp` and `report_to` are.
        nargs = None if exact else {"list": "+", "other": "?"}.get(self.kind)
        return (Option(flags, name, nargs, TRUE if nargs == "?" else None, exact),)

    def convert(self, ev: Evaluator, call: Call) -> Value:
        """A refused value becomes unknown, so that it is reported once."""
        word = call.get(0)
        if ev.cautious and self.kind not in ("bool", "int", "float", "str"):
            return UNKNOWN
        return UNKNOWN if all(command_line.complaint(one, word) for one in self.demands) else typed(self.kind, word)


@dataclass
class Shape:
    """The fields of one of the parser's dataclasses."""

    cls: Value
    fields: dict[str, Flag]
    table: str | None
    complete: bool


def _shape(state: RunState, cls: Value) -> Shape:
    blank = (
        cls.allocate(state.ev)
        if isinstance(cls, Class)
        else state.ev.allocate(cls.name)
        if isinstance(cls, External)
        else None
    )
    table = blank.table if isinstance(blank, ArgumentsObject) else None
    fields = {name: Flag(table.kind(name), table.demands(name), table) for name in table.names} if table else {}
    fields |= {name: _own_flag(state, spec) for name, spec in (cls.fields() if isinstance(cls, Class) else {}).items()}
    tabled = isinstance(blank, ArgumentsObject) and table is not None and table.key == blank.key
    one_base = not isinstance(cls, Class) or len([entry for entry in cls.mro if not isinstance(entry, Class)]) <= 1
    complete = (tabled and one_base) or (isinstance(cls, Class) and cls.wholly_own and cls.is_dataclass)
    return Shape(cls, fields, table.key if table and tabled else None, complete)


def _own_flag(state: RunState, spec: Field) -> Flag:
    """The parser hands a field's metadata on to argparse."""
    listed = get_or_none(spec.metadata, "aliases")
    items = state.ev.elements(listed).items if isinstance(listed, List) else (listed,)
    aliases = tuple(str(constant(item)) for item in items if constant(item))
    if not all(is_none(get_or_none(spec.metadata, key)) for key in ("nargs", "action", "type")):
        is_list = constant(get_or_none(spec.metadata, "nargs")) in ("+", "*")
        return Flag("list" if is_list else "other", [None], None, aliases)
    if isinstance(spec.default, Unknown):  # A helper that is not followed may have made the field.
        return Flag(kind(spec.annotation), [None], None, aliases)
    has_default = spec.default is not MISSING and not is_none(spec.default)
    choices = to_fact(get_or_none(spec.metadata, "choices")).value
    return Flag(kind(spec.annotation), [demand(spec.annotation, has_default, choices)], None, aliases)


class HfArgumentParser(Parser):
    name = "HfArgumentParser"

    def __init__(self, state: RunState, base: str) -> None:
        super().__init__(state.ev, base)
        self.state = state
        self.shapes: list[Shape] = []
        self.fields: dict[str, Flag] = {}

    def call___init__(self, call: Call) -> None:
        super().call___init__(call)
        given = call.get(0, "dataclass_types")
        classes = (
            self.ev.elements(given).items if isinstance(given, Items | List) else () if is_none(given) else (given,)
        )
        self.shapes = [_shape(self.state, cls) for cls in classes]
        dashes = self._takes_dashes.truth() is not False
        self.slots["dataclass_types"] = List(Items(tuple(classes)))
        self.fields = {name: flag for shape in self.shapes for name, flag in shape.fields.items()}
        for name, flag in self.fields.items():
            self.slots[name, "field"] = Declared(
                flag.options(name, dashes), MISSING, Native(partial(flag.convert, self.ev))
            )
        if not all(shape.complete for shape in self.shapes):
            self.escape(self.ev)

    @property
    def _takes_dashes(self) -> Value:
        return UNKNOWN if own_copy(self.ev.process, "transformers") else self.state.since("transformers", "4.46")

    def needs_flags(self) -> bool:
        return True

    def call_parse_args_into_dataclasses(self, call: Call) -> Value:
        launch = self.state.plan.launch
        words = with_args_files(self.ev, call, launch.script if launch else None)
        return self._from_command_line(words, call.get(1, "return_remaining_strings", FALSE), Dict())

    def parse(self, given: Value = NONE, into: Value = NONE) -> tuple[Instance, Parsed]:
        namespace, parsed = super().parse(given, into)
        self.ev.write(namespace, OPEN, Unknown("it is a dataclass's default"))
        return namespace, parsed

    def call_parse_args_and_config(self, call: Call) -> Value:
        words = command_line.words(self.ev) if is_none(call.get(0, "args")) else self.ev.elements(call.get(0, "args"))
        found = command_line.parse([Option(("--config",), "config")], words, abbreviations=False)
        settings = read_settings(self.ev, found.values["config"], "yaml") if "config" in found.values else Dict()
        return self.with_config(settings, List(Items(tuple(found.rest), bool(found.doubt))), call)

    def with_config(self, settings: Value, words: Value, call: Call) -> Value:
        """TRL's way: the config gives defaults, and flags win."""
        lenient = call.get(1, "return_remaining_strings", FALSE)
        if isinstance(settings, Dict):
            self.ev.call_method(self.ev.environment, "update", Call([get_or_none(settings, "env")]))
            if (
                call.get(2, "fail_with_unknown_args", TRUE).truth()
                and lenient.truth() is False
                and self.state.since("trl", "0.19").truth()
            ):
                self._reject_keys(settings, allowed=("env",))
        return self._from_command_line(words, lenient, settings)

    def _from_command_line(self, words: Value, lenient: Value, settings: Value) -> Value:
        namespace, parsed = self.parse(words)
        if lenient.truth() is False:
            self.reject(parsed)
        values = settings.copy(self.ev) if isinstance(settings, Dict) else Dict([(OPEN, settings)])
        for name, value in values.entries():  # argparse converts a default that is text.
            if name in self.fields and self.fields[str(name)].kind in ("int", "float"):
                values.slots[name] = typed(self.fields[str(name)].kind, value)
        values.slots.update(
            (name, value)
            for name, value in namespace.as_dict().entries()
            if name in parsed.values or name in self.defaults.slots
        )
        doubt, launch = parsed.doubt, self.state.plan.launch
        place = values.span or (launch.span if launch else None)
        if not doubt and not values.open and self.is_strict and not any(map(self.overrides, _BUILDERS)):
            self.lack(parsed, {f"--{name}": site for name, site in self._required() if name not in values.slots})
        outputs = self._build(values, place, doubt)
        if any(name not in self.fields for name, _ in namespace.as_dict().entries()):
            outputs.append(namespace)
        outputs += [List(Items(tuple(parsed.rest), bool(doubt)))] if lenient.truth() else []
        is_counted = self.is_strict and lenient.truth() is not None and not self.defaults.slots
        return Display(tuple(outputs)) if is_counted else Items(tuple(outputs))

    def _required(self) -> Iterator[tuple[str, Site]]:
        """The project's own fields that have no default. A switch is off without one."""
        for cls in (shape.cls for shape in self.shapes if isinstance(shape.cls, Class)):
            for name, spec in cls.fields().items():
                is_inherited = not cls.wholly_own or self.fields[name].kind in ("bool", "other")
                if spec.init and spec.default is MISSING and not spec.factory and spec.annotation and not is_inherited:
                    yield name, cls.site

    def call_parse_yaml_file(self, call: Call) -> Value:
        return self._from_mapping(read_settings(self.ev, call.get(0, "yaml_file"), "yaml"), call)

    def call_parse_json_file(self, call: Call) -> Value:
        return self._from_mapping(read_settings(self.ev, call.get(0, "json_file"), "json"), call)

    def call_parse_dict(self, call: Call) -> Value:
        return self.ev.for_each(call.get(0, "args"), lambda settings: self._from_mapping(settings, call))

    def _from_mapping(self, settings: Value, call: Call) -> Value:
        if not isinstance(settings, Dict):
            return Items(tuple(self._build(Dict(), None, doubt_of(settings))))
        if call.get(1, "allow_extra_keys", FALSE).truth() is False:
            self._reject_keys(settings)
        return Items(tuple(self._build(settings, settings.span, "")))

    def _build(self, values: Dict, place: Span | None, doubt: str) -> list[Value]:
        doubt = doubt or (doubt_of(values.store[OPEN]) if values.open else "")
        outputs, site = [], self.ev.site
        for shape in self.shapes:
            keywords = {str(name): value for name, value in values.entries() if name in shape.fields}
            self.ev.site = site
            built = self.ev.call(shape.cls, Call([], keywords, None, False, bool(doubt)))
            if isinstance(built, ArgumentsObject):
                built.place = place
            outputs.append(built)
        return outputs

    def check_value(self, declared: Declared, flag: Value, word: Value) -> None:
        name = declared.options[0].dest
        if declared is not self[name, "field"]:
            return super().check_value(declared, flag, word)
        field, is_customised = self.fields[name], any(map(self.overrides, _BUILDERS))
        errors = [command_line.complaint(one, word) for one in field.demands]
        if any(errors) and not is_customised:
            choices = tuple(map(str, field.demands[-1])) if isinstance(field.demands[-1], list) else ()
            rejection = self.value_rejection(flag, word, max(errors), choices)
            check_value(self.state, field.table, name, rejection, errors)
        return None

    def _reject_keys(self, settings: Dict, allowed: tuple[str, ...] = ()) -> None:
        for key, value in settings.entries():
            if key not in allowed and not may_be_missing(value):
                self._check(str(key), str(key), settings.key_span(key), value)

    def reject(self, parsed: Parsed) -> None:
        for option, flag, value in parsed.given:
            if option.dest in self.fields:
                self._check(option.dest, command_line.split_assignment(flag)[0], command_line.span_of(flag), value)
        for spelt, span, value in command_line.refused(parsed):
            name = spelt.lstrip("-").replace("-", "_")
            if name not in self.fields:
                self._check(name, spelt, span, value)
            elif self.is_strict and len(name) > 1:  # The tables keep an alias without its dashes.
                is_dashed = spelt.startswith("--") and "-" in spelt[3:] and self._takes_dashes.truth() is False
                release = self.ev.process.versions["transformers"].cited("takes no dashes within a flag's name")
                check_names(self.state, (), name, self._unused(spelt, span, value), *[release] * is_dashed)

    def _check(self, name: str, spelt: str, span: Span | None, value: Value) -> None:
        """A library's field may be there in only some of the releases that the run may use."""
        field = self.fields.get(name)
        if self.is_strict and name not in ("h", "help", "") and (field is None or field.table):
            tables = tuple(shape.table for shape in self.shapes if shape.table)
            check_names(self.state, tables, name, self._unused(spelt, span, value))

    def _unused(self, spelt: str, span: Span | None, value: Value) -> Rejection:
        return Rejection(spelt, span, self.name, self.span, tuple(self.fields), not self.ev.handlers, value)


@library.class_("transformers:HfArgumentParser", "trl:TrlParser")
def _parser(state: RunState, name: str) -> Instance:
    return HfArgumentParser(state, name)


@library.function("transformers:HfArg")
def _field(state: RunState, call: Call, name: str) -> Value:
    metadata = Dict([("aliases", call.get(None, "aliases"))])
    if not is_none(given := call.get(None, "metadata")):
        metadata.update(state.ev, given)
    return state.ev.call(External("dataclasses.field"), replace(call, keywords=call.keywords | {"metadata": metadata}))
