"""`HfArgumentParser` and TRL's parser: dataclass fields become flags, or keys of a config file."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from functools import partial

from trainlint.model import Span
from trainlint.script.containers import Dict, List, get_or_none
from trainlint.script.objects import Class, Instance
from trainlint.script.process import Rejection
from trainlint.script.stdlib import command_line
from trainlint.script.stdlib.argparse import Declared, Parser
from trainlint.script.stdlib.command_line import Option, Parsed
from trainlint.script.stdlib.files import read_settings
from trainlint.script.values import (
    FALSE,
    MISSING,
    OPEN,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    External,
    Items,
    Native,
    Unknown,
    Value,
    constant,
    doubt_of,
    is_none,
    may_be_missing,
)
from trainlint.stacks.core.copies import own_copy
from trainlint.stacks.core.keywords import check_names
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.transformers.arguments import ArgumentsObject

_TRUE_WORDS, _FALSE_WORDS = ("yes", "true", "t", "y", "1"), ("no", "false", "f", "n", "0")
_KINDS = {
    "bool": "bool",
    "int": "int",
    "float": "float",
    "str": "str",
    "list": "list",
    "List": "list",
    "dict": "dict",
    "Dict": "dict",
}


def typed(kind: str, value: Value) -> Value:
    """A flag's text as a field of this kind holds it."""
    if not isinstance(value, Const) or not isinstance(value.value, str):
        return value
    text = value.value
    if kind == "bool":
        known = text.lower() in (*_TRUE_WORDS, *_FALSE_WORDS)
        return Const(text.lower() in _TRUE_WORDS, value.reasons, value.literal) if known else UNKNOWN
    number = command_line.literal(value) if kind in ("int", "float") else value
    return number if isinstance(constant(number), int | float) else Const(text, value.reasons, value.literal)


def _convert(kind: str, call: Call) -> Value:
    return typed(kind, call.get(0))


def flag_options(name: str, kind: str, aliases: tuple[str, ...] = (), dashes: bool = True) -> tuple[Option, ...]:
    flags = (*dict.fromkeys((f"--{name}", f"--{name.replace('_', '-') if dashes else name}")), *aliases)
    if kind == "bool":
        return Option(flags, name, "?", TRUE), Option(
            (f"--no_{name}", f"--no-{name.replace('_', '-')}"), name, 0, FALSE
        )
    # A field whose type is not plain may be a switch, a word or a list, as `fsdp` and `report_to` are.
    return (
        Option(
            flags, name, "+" if kind == "list" else "?" if kind == "other" else None, TRUE, kind in ("int", "float")
        ),
    )


def _kind(annotation: ast.expr | None) -> str:
    names = [
        node.id if isinstance(node, ast.Name) else node.attr
        for node in ast.walk(annotation or ast.Pass())
        if isinstance(node, ast.Name | ast.Attribute)
    ]
    kinds = [_KINDS[name] for name in names if name in _KINDS]
    is_union = "Union" in names or (len(set(kinds)) > 1 and kinds[0] not in ("list", "dict"))
    return kinds[0] if kinds and not is_union else "other"


@dataclass
class Shape:
    """The fields of one of the parser's dataclasses."""

    cls: Value
    kinds: dict[str, str]
    aliases: dict[str, tuple[str, ...]]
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
    kinds: dict[str, str] = {name: table.kind(name) for name in table.names} if table else {}
    aliases = {}
    for name, spec in (cls.fields() if isinstance(cls, Class) else {}).items():
        kinds[name] = _kind(spec.annotation)
        # The parser hands a field's metadata on to argparse.
        if not all(is_none(get_or_none(spec.metadata, key)) for key in ("nargs", "action", "type")):
            kinds[name] = "list" if constant(get_or_none(spec.metadata, "nargs")) in ("+", "*") else "other"
        listed = get_or_none(spec.metadata, "aliases")
        aliases[name] = tuple(
            str(constant(item))
            for item in (state.ev.elements(listed).items if isinstance(listed, List) else (listed,))
            if constant(item)
        )
    tabled = isinstance(blank, ArgumentsObject) and table is not None and table.key == blank.key
    one_base = not isinstance(cls, Class) or len([entry for entry in cls.mro if not isinstance(entry, Class)]) <= 1
    complete = (tabled and one_base) or (isinstance(cls, Class) and cls.fully_known and cls.is_dataclass)
    return Shape(cls, kinds, aliases, table.key if table and tabled else None, complete)


class HfArgumentParser(Parser):
    name = "HfArgumentParser"

    def __init__(self, state: RunState, base: str) -> None:
        super().__init__(state.ev, base)
        self.state = state
        self.shapes: list[Shape] = []

    def call___init__(self, call: Call) -> None:
        self.span = call.span
        given = call.get(0, "dataclass_types")
        classes = (
            self.ev.elements(given).items if isinstance(given, Items | List) else () if is_none(given) else (given,)
        )
        self.shapes = [_shape(self.state, cls) for cls in classes]
        dashes = self._takes_dashes.truth() is not False
        self.slots["dataclass_types"] = List(Items(tuple(classes)))
        for shape in self.shapes:
            for name, kind in shape.kinds.items():
                spellings = flag_options(name, kind, shape.aliases.get(name, ()), dashes)
                self.slots[name, "field"] = Declared(spellings, MISSING, Native(partial(_convert, kind)))
        if not all(shape.complete for shape in self.shapes):
            self.escape(self.ev)

    @property
    def _takes_dashes(self) -> Value:
        return UNKNOWN if own_copy(self.ev.process, "transformers") else self.state.since("transformers", "4.46")

    def needs_flags(self) -> bool:
        return True

    def call_parse_args_into_dataclasses(self, call: Call) -> Value:
        return self._from_command_line(call.get(0, "args"), call.get(1, "return_remaining_strings", FALSE), Dict())

    def call_parse_args(self, call: Call) -> Value:
        namespace = super().call_parse_args(call)
        if isinstance(namespace, Instance):
            self.ev.write(namespace, OPEN, Unknown("it is a dataclass's default"))
        return namespace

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
        values.slots.update(
            (name, value)
            for name, value in namespace.as_dict().entries()
            if name in parsed.values or name in self.defaults.slots
        )
        doubt = parsed.doubt or ("more arguments are in the script's .args file" if self._has_args_file() else "")
        launch = self.state.plan.launch
        place = values.span or (launch.span if launch else None)
        outputs = self._build(values, place, doubt)
        fields = {name for shape in self.shapes for name in shape.kinds}
        if any(name not in fields for name, _ in namespace.as_dict().entries()):
            outputs.append(namespace)
        return Items((*outputs, *([List(Items(tuple(parsed.rest), bool(doubt)))] if lenient.truth() else [])))

    def _has_args_file(self) -> bool:
        script = self.state.plan.launch.script if self.state.plan.launch else None
        return script is not None and self.ev.process.workspace.is_file(script.removesuffix(".py") + ".args")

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
        outputs = []
        for shape in self.shapes:
            keywords = {str(name): value for name, value in values.entries() if name in shape.kinds}
            built = self.ev.call(shape.cls, Call([], keywords, None, False, bool(doubt)))
            if isinstance(built, ArgumentsObject):
                built.place = place
            outputs.append(built)
        return outputs

    def _reject_keys(self, settings: Dict, allowed: tuple[str, ...] = ()) -> None:
        for key, value in settings.entries():
            if key not in allowed and not may_be_missing(value):
                self._check(str(key), str(key), settings.key_span(key))

    def reject(self, parsed: Parsed) -> None:
        for spelt, span in command_line.refused(parsed):
            self._check(spelt.lstrip("-").replace("-", "_"), spelt, span)

    def _check(self, name: str, spelt: str, span: Span | None) -> None:
        if OPEN in self.slots or name in ("h", "help", ""):
            return
        tables = tuple(shape.table for shape in self.shapes if shape.table)
        names = tuple(name for shape in self.shapes for name in shape.kinds)
        rejection = Rejection(spelt, span, self.name, self.span, names, not self.ev.handlers)
        if name not in names:
            check_names(self.state, tables, name, rejection)
        elif "-" in spelt.lstrip("-") and spelt.startswith("-") and self._takes_dashes.truth() is False:
            release = self.ev.process.versions["transformers"].cited("takes no dashes within a flag's name")
            check_names(self.state, (), name, rejection, release)


@library.class_("transformers:HfArgumentParser", "trl:TrlParser")
def _parser(state: RunState, name: str) -> Instance:
    return HfArgumentParser(state, name)
