"""Packages that turn a function or a dataclass into a command: typer, click, tyro and jsonargparse."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from trainlint.script.functions import Function
from trainlint.script.library import Table
from trainlint.script.objects import Class, Instance
from trainlint.script.process import Rejection
from trainlint.script.stdlib import command_line
from trainlint.script.stdlib.command_line import Option
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Hidden,
    Items,
    Native,
    Unknown,
    Value,
    constant,
    each,
    join,
)
from trainlint.sources.python import last_name

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

_DECLARED = Hidden("the parameters that click's decorators have declared")

table: Table[Evaluator] = Table()


@dataclass(eq=False)
class CommandParameter(Value):
    """One parameter of a command. Its default is MISSING where it has to be given."""

    options: tuple[Option, ...]
    default: Value = MISSING
    is_text: bool = False


def _spellings(name: str, prefix: str = "") -> tuple[str, ...]:
    return f"--{prefix}{name}", f"--{prefix}{name}".replace("_", "-")


def _named(name: str, is_switch: bool, flags: Sequence[str] = ()) -> tuple[Option, ...]:
    """`flags` are click's declarations, in which `--on/--off` names both sides of a switch."""
    on = tuple(flag.partition("/")[0].strip() for flag in flags) or _spellings(name)
    off = tuple(flag.partition("/")[2].strip() for flag in flags if "/" in flag) or _spellings(name, "no_")
    return (Option(on, name, 0, TRUE), Option(off, name, 0, FALSE)) if is_switch else (Option(on, name),)


def refuse_rank(ev: Evaluator, words: Sequence[Value], parser: str, call: Call) -> None:
    """Of all words, only a launcher's is certain to be refused: a command may have options that are not followed."""
    for flag in (command_line.split_assignment(word)[0] for word in words if not command_line.span_of(word)):
        if flag in ("--local_rank", "--local-rank"):
            ev.trace.record(Rejection(flag, None, parser, call.span, (), not ev.handlers), flag)


def _run(
    ev: Evaluator, target: Value, parameters: Sequence[CommandParameter], words: Items, call: Call, strict: str = ""
) -> Value:
    """`strict` names a parser that stops at unknown flags before it calls the command."""
    parsed = command_line.parse([option for one in parameters for option in one.options], words, abbreviations=False)
    refuse_rank(ev, parsed.rest if strict else (), strict, call)
    needs_flags = ev.process.flags_expected or any(one.default is MISSING for one in parameters)
    doubt = parsed.doubt if ev.process.argv is not None or needs_flags else ""
    doubt = doubt or ("the command has words that are not understood" if parsed.rest else "")
    keywords = {}
    for one in parameters:
        name = one.options[0].dest
        if name in parsed.values:
            keywords[name] = parsed.values[name] if one.is_text else each(parsed.values[name], command_line.literal)
            is_typed = one.is_text or type(constant(keywords[name])) is type(constant(one.default)) is not type(None)
            keywords[name] = keywords[name] if is_typed or not ev.cautious else UNKNOWN
        elif one.default is MISSING:
            keywords[name] = Unknown(doubt or f"{name} is not passed", exists=True)
        else:
            keywords[name] = join((one.default, Unknown(doubt)), doubt) if doubt else one.default
    return ev.call(target, Call([], keywords, call.site))


def defaults_of(ev: Evaluator, target: Function | Class) -> dict[str, Value]:
    if isinstance(target, Class):
        return {name: spec.initial(ev) for name, spec in target.fields().items()}
    return {name: target.default(ev, name, node) if node else MISSING for name, node in target.parameters().items()}


@table.function("jsonargparse:CLI", "jsonargparse:auto_cli", "tyro.cli", "simple_parsing.parse")
def _from_signature(ev: Evaluator, call: Call, name: str) -> Value:
    target = call.get(0)
    if not isinstance(target, Function) and not (isinstance(target, Class) and target.is_dataclass):
        return UNKNOWN
    parameters = [
        CommandParameter(
            (Option(_spellings(key), key, "?", TRUE), Option(_spellings(key, "no_"), key, 0, FALSE)), default
        )
        for key, default in defaults_of(ev, target).items()
    ]
    return _run(ev, target, parameters, command_line.words(ev), call)


@dataclass(eq=False)
class _TyperInfo(Value):
    default: Value
    flags: tuple[str, ...]
    positional: bool


@table.function("typer.Option", "typer.Argument")
def _typer_info(ev: Evaluator, call: Call, name: str) -> Value:
    default = call.get(0, "default", MISSING)
    flags = tuple(str(constant(flag)) for flag in call.args[1:])
    return _TyperInfo(MISSING if constant(default) is Ellipsis else default, flags, name.endswith("Argument"))


def _typer_parameter(name: str, default: Value, annotation: ast.expr | None) -> CommandParameter:
    nodes = list(ast.walk(annotation or ast.Pass()))
    names = set(map(last_name, nodes))
    texts = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    positional = "Argument" in names or (default is MISSING and "Option" not in names)
    info = default if isinstance(default, _TyperInfo) else None
    info = info or _TyperInfo(default, tuple(text for text in texts if text.startswith("-")), positional)
    is_switch = "bool" in names or isinstance(constant(info.default), bool)
    options = (Option((), name),) if info.positional else _named(name, is_switch, info.flags)
    return CommandParameter(options, info.default, "str" in names)


def _run_typer(ev: Evaluator, target: Value, words: Items, call: Call) -> Value:
    if not isinstance(target, Function) or not (defaults := defaults_of(ev, target)):
        return ev.call(target, Call(site=call.site))
    spec = target.node.args
    annotations = {argument.arg: argument.annotation for argument in (*spec.posonlyargs, *spec.args, *spec.kwonlyargs)}
    parameters = [_typer_parameter(name, default, annotations[name]) for name, default in defaults.items()]
    return _run(ev, target, parameters, words, call)


@table.function("typer.run")
def _typer_run(ev: Evaluator, call: Call, name: str) -> Value:
    return _run_typer(ev, call.get(0), command_line.words(ev), call)


class _TyperApp(Instance):
    def call_command(self, call: Call) -> Value:
        def register(decorating: Call) -> Value:
            function = decorating.get(0)
            name = constant(call.get(0, "name")) or getattr(function, "name", "").replace("_", "-")
            self.ev.write(self, ("command", name), function)
            return function

        return Native(register)

    def call___call__(self, call: Call) -> Value:
        words, commands = command_line.words(self.ev), [key for key in self.slots if isinstance(key, tuple)]
        if len(commands) == 1:
            return _run_typer(self.ev, self[commands[0]], words, call)
        chosen = self["command", constant(words.items[0])] if words.items else MISSING
        return UNKNOWN if chosen is MISSING else _run_typer(self.ev, chosen, Items(words.items[1:]), call)


@table.class_("typer.Typer")
def _typer_app(ev: Evaluator, name: str) -> Instance:
    return _TyperApp(ev, name)


@table.function("click.option", "click.argument")
def _click_parameter(ev: Evaluator, call: Call, name: str) -> Value:
    declared = [str(constant(text)) for text in call.args]
    flags = [text for text in declared if text.startswith("-")]
    spelt = next((text for text in declared if text not in flags), None) or max(flags, key=len, default="")
    dest = spelt.partition("/")[0].strip(" -").replace("-", "_").lower()
    is_switch = bool(call.get(None, "is_flag").truth()) or any("/" in flag for flag in flags)
    required = call.get(None, "required", Const(not flags)).truth()
    default = call.get(None, "default", MISSING if required else FALSE if is_switch else NONE)
    parameter = CommandParameter(_named(dest, is_switch, flags) if flags else (Option((), dest),), default)

    def declare(decorating: Call) -> Value:
        if isinstance(function := decorating.get(0), Function):
            function.slots[_DECLARED] = Items((parameter, *ev.elements(function[_DECLARED]).items))
        return function

    return Native(declare)


@table.function("click.command")
def _click_command(ev: Evaluator, call: Call, name: str) -> Value:
    strict = "" if "context_settings" in call.keywords else "click"

    def start(function: Value, started: Call) -> Value:
        declared = ev.elements(function[_DECLARED]).items if isinstance(function, Function) else ()
        parameters = [parameter for parameter in declared if isinstance(parameter, CommandParameter)]
        return _run(ev, function, parameters, command_line.words(ev), started, strict)

    if isinstance(call.get(0), Function):
        return Native(partial(start, call.get(0)))
    return Native(lambda decorating: Native(partial(start, decorating.get(0))))
