"""Commands that change the shell itself. Each returns its status, or None where that is unknown."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, TypeAlias

from trainlint.shell.arithmetic import calculate
from trainlint.shell.chars import EMPTY, HOLE, UNKNOWN, Chars
from trainlint.shell.expansion import find_separators
from trainlint.shell.flags import Grammar, split_flags
from trainlint.shell.state import Variable

if TYPE_CHECKING:
    from trainlint.shell.interpreter import Interpreter

Builtin: TypeAlias = Callable[["Interpreter", list[Chars]], bool | None]


def change_folder(shell: Interpreter, arguments: list[Chars]) -> bool:
    state = shell.state
    target = next((a for a in arguments if a.text not in ("--", "-P", "-L")), UNKNOWN)
    target = state.get("OLDPWD") if target.text == "-" else target
    state.set("OLDPWD", state.get("PWD"))
    path = state.path(target)
    if path and shell.workspace.is_dir(path) and (shell.in_project(path) or shell.in_project(state.cwd)):
        state.cwd, state.cwd_known = path, state.cwd_known or os.path.isabs(target.text)
    else:
        state.cwd, state.cwd_known = shell.start, False
    if path and not os.path.isabs(target.text):
        shell.paths_found.append(state.cwd == path and shell.in_project(path))
    return True


def _pushd(shell: Interpreter, arguments: list[Chars]) -> bool:
    shell.state.folders += (shell.state.get("PWD"),)
    return change_folder(shell, arguments)


def _popd(shell: Interpreter, _: list[Chars]) -> bool:
    folders = shell.state.folders
    shell.state.folders = folders[:-1]
    return change_folder(shell, list(folders[-1:]))


def _set(shell: Interpreter, arguments: list[Chars]) -> bool:
    texts = [argument.text for argument in arguments]
    if "--" in texts:
        shell.state.arguments = tuple(arguments[texts.index("--") + 1 :])
    elif texts and not texts[0].startswith(("-", "+")):
        shell.state.arguments = tuple(arguments)
    elif switch := re.search(r"(?:^| )([-+])(?:[a-zA-Z]*a|o allexport)", " ".join(texts)):
        shell.state.export_all = switch[1] == "-"
    return True


def _shift(shell: Interpreter, arguments: list[Chars]) -> bool:
    state = shell.state
    count = calculate(arguments[0].text, state) if arguments else 1
    open_ended = (UNKNOWN,) if state.arguments and state.arguments[-1] is UNKNOWN else ()
    state.arguments = (UNKNOWN,) if count is None else state.arguments[count:] or open_ended
    return True


def _unset(shell: Interpreter, arguments: list[Chars]) -> bool:
    variables = shell.state.variables
    for argument in arguments:
        name, _, key = argument.text.removesuffix("]").partition("[")
        if key and name in variables:
            items = {index: value for index, value in variables[name].items.items() if index != key}
            variables[name] = replace(variables[name], items=items)
        elif name == "IFS":
            variables.pop(name, None)
        elif name.isidentifier():
            variables[name] = Variable()
    return True


def _read(shell: Interpreter, arguments: list[Chars]) -> bool | None:
    state = shell.state
    # In a cluster such as `-ra`, only the last letter takes a value.
    raw = any(re.match(r"-[es]*r", argument.text) for argument in arguments)
    words = [argument.replace(r"(?<=^-)[res]+(?=[adnNptu])", EMPTY).word() for argument in arguments]
    flags = split_flags(words, Grammar(switches="r e s"))
    delimiter = flags.options["d"].text if "d" in flags.options else "\n"
    source = UNKNOWN if flags.options.keys() & {"n", "N", "u"} or delimiter is None else state.stdin
    end = source.text.find(delimiter[0]) if delimiter else -1
    line, state.stdin = (
        (source, EMPTY if source.known else UNKNOWN) if end < 0 else (source.slice(0, end), source.slice(end + 1))
    )
    line = line if raw else line.replace(r"\\\n|\\(?=.)", EMPTY)
    array = flags.options["a"].text if "a" in flags.options else None
    names = [argument.text for argument in arguments[flags.end :]] or ["REPLY"]
    fields = _read_fields(line, state.get("IFS").value, 0 if array else len(names))
    if array:
        state.set_array(array, fields)
    for index, name in enumerate([] if array else names):
        state.set(name, fields[index] if index < len(fields) else EMPTY if line.known else UNKNOWN)
    return end >= 0 if source.known else None


def _read_fields(line: Chars, separators: str | None, count: int) -> list[Chars]:
    """Split into at most `count` fields, or any number if it is 0."""
    line = line.strip("".join(c for c in " \t\n" if separators is None or c in separators))
    fields: list[Chars] = []
    position = 0
    for gap in find_separators(line.text, separators):
        if len(fields) + 1 == count:
            break
        fields.append(line.slice(position, gap.start()))
        position = gap.end()
    return [*fields, line.slice(position)] if position < len(line.text) else fields


def _mapfile(shell: Interpreter, arguments: list[Chars]) -> bool:
    plain = len(arguments) == 2 and arguments[0].text == "-t"
    lines = shell.state.stdin.find_all(r"[^\n]+") if plain else [UNKNOWN]
    shell.state.set_array(arguments[-1].text if arguments else "MAPFILE", lines)
    return True


def _getopts(shell: Interpreter, arguments: list[Chars]) -> bool | None:
    state = shell.state
    if len(arguments) != 2:
        return None
    letters, name = arguments[0].text, arguments[1].text
    index = 1 if state.get("OPTIND").absent else calculate("OPTIND", state)
    rest = state.arguments[index - 1 :] if index else (UNKNOWN,)
    if not rest or not rest[0].text.startswith(("-", HOLE)):
        state.set("OPTIND", Chars.of(index))
        return False
    flag = rest[0].text[1:]
    if index is None or len(flag) != 1 or flag not in letters:
        for variable in (name, "OPTARG", "OPTIND"):
            state.set(variable, UNKNOWN)
        return None
    takes_value = f"{flag}:" in letters
    state.set(name, Chars.of(flag))
    state.set("OPTARG", Chars.join(rest[1:2]) if takes_value else EMPTY)
    state.set("OPTIND", Chars.of(index + 1 + takes_value))
    return True


def _let(shell: Interpreter, arguments: list[Chars]) -> bool | None:
    value = calculate(Chars.join(arguments, ",").text, shell.state)
    return None if value is None else value != 0


def _source(shell: Interpreter, arguments: list[Chars]) -> bool:
    if arguments:
        shell.source(arguments[0], arguments[1:])
    return True


def _eval(shell: Interpreter, arguments: list[Chars]) -> bool | None:
    shell.run_code(Chars.join(arguments, " ").as_code())
    return shell.state.status


def _leave(flow: Literal["break", "continue", "return", "exit"]) -> Builtin:
    def run(shell: Interpreter, arguments: list[Chars]) -> bool | None:
        shell.state.flow = flow
        if flow in ("break", "continue") or not arguments:
            return shell.state.status
        return arguments[0].text == "0" if arguments[0].known else None

    return run


BUILTINS: dict[str, Builtin] = {
    ".": _source,
    ":": lambda *_: True,
    "break": _leave("break"),
    "cd": change_folder,
    "continue": _leave("continue"),
    "eval": _eval,
    "exit": _leave("exit"),
    "false": lambda *_: False,
    "getopts": _getopts,
    "let": _let,
    "mapfile": _mapfile,
    "popd": _popd,
    "pushd": _pushd,
    "read": _read,
    "readarray": _mapfile,
    "return": _leave("return"),
    "set": _set,
    "shift": _shift,
    "source": _source,
    "true": lambda *_: True,
    "unset": _unset,
}
