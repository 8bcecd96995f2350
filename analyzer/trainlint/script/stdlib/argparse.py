"""`argparse.ArgumentParser`."""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trainlint.knowledge.annotations import Demand
from trainlint.model import Crash, Reason, Span
from trainlint.script.containers import List
from trainlint.script.library import Table
from trainlint.script.objects import Class, Instance, Record
from trainlint.script.paths import Raised
from trainlint.script.process import Rejection
from trainlint.script.stdlib import command_line
from trainlint.script.stdlib.command_line import Option, Parsed
from trainlint.script.values import (
    ANY_ITEMS,
    FALSE,
    MISSING,
    NONE,
    OPEN,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    External,
    Hidden,
    Items,
    Site,
    Unknown,
    Value,
    constant,
    doubt_of,
    is_none,
    join,
    may_be_missing,
    present,
)

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

table: Table[Evaluator] = Table()

_SWITCHES = {"store_true": (TRUE, FALSE), "store_false": (FALSE, TRUE)}
_RESHAPES = frozenset({"fromfile_prefix_chars", "prefix_chars", "argument_default", "exit_on_error"})
_HOOKS = ("error", "exit", "parse_known_args", "_parse_known_args", "_parse_optional", "_get_option_tuples")
"""The methods through which a subclass may change what is refused."""
_DEMANDS: dict[Value, Demand] = {External("builtins.int"): "int", External("builtins.float"): "float"}


@dataclass(eq=False)
class Declared(Value):
    """One `add_argument`."""

    options: tuple[Option, ...]
    default: Value = NONE
    convert: Value = NONE
    required: bool = False
    choices: Value = NONE
    site: Site | None = None


class Parser(Instance):
    """Its declarations are slots, so one that is added on only some paths is known as such."""

    name = "argparse"

    def __init__(self, ev: Evaluator, base: str = "") -> None:
        super().__init__(ev, base)
        self.span: Span | None = None
        self.abbreviations = True
        self.defaults = Record(ev)

    def call___init__(self, call: Call) -> None:
        self.span = call.span
        self.abbreviations = call.get(None, "allow_abbrev", TRUE).truth() is not False
        if call.more_keywords or not _RESHAPES.isdisjoint(call.keywords):
            self.escape(self.ev)
        for parent in self.ev.elements(call.get(None, "parents", Items())).items:
            self.slots.update(parent.slots if isinstance(parent, Parser) else {OPEN: UNKNOWN})

    def escape(self, ev: Evaluator) -> None:
        ev.write(self, OPEN, Unknown("the parser is extended by code that is not in the files"))

    def invalidate(self, ev: Evaluator, why: str) -> None:
        self.escape(ev)

    def declare(self, declared: Declared) -> None:
        self.ev.write(self, Hidden(declared.options[0].dest), declared)

    def call_add_argument(self, call: Call) -> Value:
        names = [constant(argument) for argument in call.args]
        if not names or call.more_args or not all(isinstance(name, str) for name in names):
            self.escape(self.ev)
            return UNKNOWN
        flags = tuple(name for name in names if name.startswith("-"))
        spelt = next((name for name in names if name.startswith("--")), names[0])
        dest = constant(call.get(None, "dest")) or (spelt.lstrip("-").replace("-", "_") if flags else spelt)
        required = call.get(None, "required").truth() is True or not (flags or "nargs" in call.keywords)
        if call.more_keywords and self.ev.cautious:
            self.escape(self.ev)
        self.declare(self._declaration(flags, str(dest), call, required))
        return UNKNOWN

    def _declaration(self, flags: tuple[str, ...], dest: str, call: Call, required: bool) -> Declared:
        action, default = call.get(None, "action", Const("store")), call.get(None, "default", MISSING)
        kind = constant(action)
        if kind in _SWITCHES or kind == "store_const":
            const, absent = _SWITCHES.get(kind) or (call.get(None, "const"), NONE)
            if default is MISSING:
                default = Const(
                    constant(absent), self.ev.because(f"{flags[-1] if flags else dest} is not passed", call.span)[:1]
                )
            return Declared((Option(flags, dest, 0, const),), default)
        if default is MISSING:
            is_list = not flags and constant(call.get(None, "nargs")) == "*"
            absent = Const(None, (Reason(f"{flags[-1] if flags else dest} is not passed", call.span),))
            default = List(Items()) if is_list else absent
        if isinstance(action, Class):
            self.ev.write(self.defaults, OPEN, Unknown("an action of the script's own may set it"))
        if isinstance(action, External) and action.name.endswith("BooleanOptionalAction"):
            negated = tuple(f"--no-{flag[2:]}" for flag in flags)
            return Declared((Option(flags, dest, 0, TRUE), Option(negated, dest, 0, FALSE)), default)
        nargs = call.get(None, "nargs")
        count = "..." if isinstance(nargs, External) else constant(nargs) if kind in ("store", "append") else "*"
        convert = call.get(None, "type") if kind == "store" else UNKNOWN
        exact = isinstance(nargs, Const) and kind in ("store", "append")
        option = Option(flags, dest, count, call.get(None, "const"), exact and not call.more_keywords)
        return Declared((option,), default, convert, required, call.get(None, "choices"), call.site)

    def call_add_argument_group(self, call: Call) -> Value:
        if not _RESHAPES.isdisjoint(call.keywords):
            self.escape(self.ev)
        return self

    call_add_mutually_exclusive_group = call_add_argument_group

    def call_add_subparsers(self, call: Call) -> Value:
        self.escape(self.ev)
        return UNKNOWN

    def call_set_defaults(self, call: Call) -> None:
        if call.more_keywords:
            self.defaults.invalidate(self.ev, "the parser's defaults are computed at run time")
        for dest, value in call.keywords.items():
            self.ev.write(self.defaults, dest, value)

    def call_error(self, call: Call) -> None:
        self.ev.refuse(Crash("raise", "SystemExit", f"error: {constant(call.get(0)) or 'bad arguments'}"), call.site)

    def call_parse_args(self, call: Call) -> Value:
        namespace, parsed = self.parse(call.get(0, "args"), call.get(1, "namespace"))
        self.reject(parsed)
        return namespace

    def call_parse_known_args(self, call: Call) -> Value:
        namespace, parsed = self.parse(call.get(0, "args"), call.get(1, "namespace"))
        return Items((namespace, List(Items(tuple(parsed.rest), bool(parsed.doubt)))))

    def declarations(self) -> list[Declared]:
        return [found for value in self.slots.values() if isinstance(found := present(value), Declared)]

    def needs_flags(self) -> bool:
        """Whether the script cannot be meant to run with no arguments."""
        return any(declared.required for declared in self.declarations())

    def parse(self, given: Value = NONE, into: Value = NONE) -> tuple[Instance, Parsed]:
        words = command_line.words(self.ev) if is_none(given) else self.ev.elements(given)
        declarations = self.declarations()
        specs = [option for declared in declarations for option in declared.options]
        parsed = command_line.parse(specs, words, self.abbreviations)
        if self.ev.process.argv is None and not self.needs_flags() and not self.ev.process.flags_expected:
            parsed.doubt = ""
        if self.ev.cautious and (self.has_gaps or _may_hide_flags(parsed, words)):
            parsed.doubt = parsed.doubt or "the arguments or the parser's options may be others"
        if self.is_strict:
            owners = {id(option): declared for declared in declarations for option in declared.options}
            for option, flag, value in parsed.given:
                for word in (
                    (value.contents.items if isinstance(value, List) else (value,)) if option.nargs != 0 else ()
                ):
                    self.check_value(owners[id(option)], flag, word)
        namespace = into if isinstance(into, Instance) else Record(self.ev, "argparse.Namespace")
        namespace.has_gaps |= OPEN in self.defaults.slots
        if self.is_strict and is_none(given) and is_none(into):
            self._require(parsed, words)
        if OPEN in self.slots:
            self.ev.write(namespace, OPEN, self[OPEN])
        found = dict(self.defaults.as_dict().entries())
        for declared in reversed(declarations):
            found[declared.options[0].dest] = self._value(declared, parsed, namespace)
        for dest, value in found.items():
            if value is not MISSING:
                self.ev.write(namespace, dest, value)
        return namespace, parsed

    def _require(self, parsed: Parsed, words: Items) -> None:
        # An unknown word may stand for several.
        is_counted = all(isinstance(word, Const) for word in words.items)
        certain = [one for one in self.slots.values() if isinstance(one, Declared) and one.required]
        lacking = [
            one for one in certain if one.options[0].dest not in parsed.values and (one.options[0].flags or is_counted)
        ]
        self.lack(parsed, {"/".join(one.options[0].flags) or one.options[0].dest: one.site for one in lacking})

    def lack(self, parsed: Parsed, required: dict[str, Site | None]) -> None:
        """These arguments, declared at these lines, are not given. A flag that nothing takes is the likelier fault."""
        if required and self.ev.process.argv is not None and not parsed.doubt and not parsed.rest:
            reasons = tuple(Reason(f"{name} is required", site and site.span) for name, site in required.items())
            message = f"error: the following arguments are required: {', '.join(required)}"
            self.ev.suspect(Crash("flag", "SystemExit", message, reasons, advice=f"pass {', '.join(required)}"), None)

    def _value(self, declared: Declared, parsed: Parsed, namespace: Instance) -> Value:
        dest = declared.options[0].dest
        if dest in parsed.values:
            return self._converted(declared, parsed.values[dest])
        default = namespace.slots.get(dest) or self.defaults.slots.get(dest) or declared.default
        if isinstance(constant(default), str):
            default = self._converted(declared, default)
        why = parsed.doubt or (doubt_of(self.defaults[OPEN]) if OPEN in self.defaults.slots else "")
        if default is MISSING:
            return default
        if declared.required:
            return Unknown(why or f"--{dest} is required and not passed", exists=True)
        return join((default, Unknown(why)), why) if why else default

    def _converted(self, declared: Declared, value: Value) -> Value:
        if is_none(declared.convert) or (declared.options[0].nargs == 0 and isinstance(value, Const)):
            return value
        if isinstance(value, List) and declared.convert is not UNKNOWN:
            contents = value.contents
            return List(Items(tuple(self._converted(declared, item) for item in contents.items), contents.sampled))
        if isinstance(value, Const) and not isinstance(value.value, str):
            return value
        try:
            with self.ev.muted():
                result = self.ev.call(declared.convert, Call([value]))
        except Raised:
            return UNKNOWN
        if isinstance(result, Const) and isinstance(value, Const):
            return Const(result.value, value.reasons, value.literal)
        return Unknown(doubt_of(value), exists=True) if isinstance(result, Unknown) else result

    @property
    def is_strict(self) -> bool:
        """Whether all of its options are known, and it stops at what they do not take."""
        return OPEN not in self.slots and not any(map(self.overrides, _HOOKS))

    def rejection(self, spelt: str, span: Span | None, accepted: tuple[str, ...]) -> Rejection:
        # argparse exits, which `except Exception` does not catch.
        is_caught = self.ev.handlers and not self.ev.expected.isdisjoint({"SystemExit", "BaseException"})
        certain = not is_caught and not any(may_be_missing(value) for value in self.slots.values())
        return Rejection(spelt, span, self.name, self.span, accepted, certain)

    def value_rejection(self, flag: Value, word: Value, error: str, choices: tuple[str, ...] = ()) -> Rejection:
        spelt, span = command_line.split_assignment(flag)[0], command_line.span_of(word) or command_line.span_of(flag)
        return replace(self.rejection(spelt, span, choices), value=word, error=f"error: argument {spelt}: {error}")

    def check_value(self, declared: Declared, flag: Value, word: Value) -> None:
        if not declared.options[0].exact:
            return
        choices = self.ev.elements(declared.choices) if isinstance(declared.choices, Items | List) else ANY_ITEMS
        listed = [item.value for item in choices.items if isinstance(item, Const)]
        error = command_line.complaint(_DEMANDS.get(declared.convert, "str"), word)
        if not error and command_line.is_final(text := constant(word)):
            try:
                with self.ev.muted():
                    value = word if is_none(declared.convert) else self.ev.call(declared.convert, Call([word]))
            except Raised as raised:
                is_meant = raised.site is not None and isinstance(raised.site.node, ast.Raise)
                value, error = UNKNOWN, f"invalid value: {text!r}" if is_meant else ""
            if isinstance(value, Const) and choices.exact and len(listed) == len(choices.items):
                error = "" if value.value in listed else f"invalid choice: {text!r}"
        if error:
            rejection = self.value_rejection(flag, word, error, tuple(map(str, listed)))
            self.ev.trace.record(rejection, (rejection.name, rejection.span))

    def reject(self, parsed: Parsed) -> None:
        """Report the flags that no option took."""
        accepted = tuple(
            flag for declared in self.declarations() for option in declared.options for flag in option.flags
        )
        for spelt, span, _ in command_line.refused(parsed) if self.is_strict else ():
            self.ev.trace.record(self.rejection(spelt, span, accepted), (spelt, span))


def _may_hide_flags(parsed: Parsed, words: Items) -> bool:
    """A word that is not known, such as `"$@"`, may stand for many, unless it is one flag's one value."""
    values = [value for option, _, value in parsed.given if option.nargs is None]
    return any(not isinstance(word, Const) and word not in values for word in words.items)


@table.class_("argparse.ArgumentParser")
def _parser(ev: Evaluator, name: str) -> Instance:
    return Parser(ev, name)
