"""`name=value` in all its forms, and the builtins that declare variables."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from trainlint.shell.arithmetic import calculate
from trainlint.shell.chars import EMPTY, HOLE, UNKNOWN, Chars
from trainlint.shell.expansion import Expander
from trainlint.shell.state import State, Variable
from trainlint.sources.shell.lexer import ASSIGNMENT, Parts, Token

DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")


def assign(token: Token, expander: Expander) -> str:
    """Carry out an assignment word, and return the variable's name."""
    match = ASSIGNMENT.match(token.text)
    assert match
    name, index, appends = match.groups()
    place = expander.raw(token).place
    if token.elements is not None:
        _assign_array(name, token.elements, expander, appends=bool(appends))
        return name
    value_start = token.start + match.end()
    value = expander.string(_between(token.parts, value_start, token.end))
    value = value.seen_at(expander.code.slice(value_start, token.end).place).assigned(name, place)
    key = (
        "0"
        if index is None
        else expander.string(_between(token.parts, token.start + len(name) + 1, token.start + match.end(2))).text
    )
    state = expander.shell.state
    old = state.variables.get(name, Variable())
    if not old.associative:
        key = Chars.of(calculate(key, state)).text
    items = {**old.items, key: old.items.get(key, EMPTY) + value if appends else value}
    items = dict.fromkeys(items, UNKNOWN) if HOLE in key else items
    state.variables[name] = replace(old, items=items, exported=old.exported or state.export_all, choices=())
    return name


def _between(parts: Parts, start: int, end: int) -> Parts:
    return tuple(
        replace(part, start=max(part.start, start), end=min(part.end, end)) if part.kind == "text" else part
        for part in parts
        if part.end > start and part.start < end
    )


def _assign_array(name: str, elements: Sequence[Token], expander: Expander, *, appends: bool) -> None:
    old = expander.shell.state.variables.get(name, Variable())
    items = dict(old.items) if appends else {}
    for element in elements:
        place = expander.raw(element).place
        if keyed := re.match(r"\[([^]]*)\]=", element.text):
            key = expander.string(_between(element.parts, element.start + 1, element.start + keyed.end(1))).text
            value = expander.string(_between(element.parts, element.start + keyed.end(), element.end))
            items[key] = value.assigned(name, place)
        else:
            for field in expander.fields([element]):
                items[str(len(items))] = field.assigned(name, place)
    expander.shell.state.variables[name] = replace(old, items=items, choices=())


def set_from_field(state: State, field: Chars) -> None:
    """Export an already expanded `name=value`, as `env` does."""
    name = field.text.partition("=")[0]
    state.set(name, field.slice(len(name) + 1).assigned(name, field.place), export=True)


def declare(builtin: str, tokens: Sequence[Token], expander: Expander) -> None:
    flags = "".join(token.text for token in tokens if token.text.startswith("-"))
    if "f" in flags or "p" in flags:
        return
    for token in tokens:
        if match := ASSIGNMENT.match(token.text):
            _prepare(builtin, flags, match[1], expander.shell.state, keep=True)
            _set_attributes(builtin, flags, assign(token, expander), expander.shell.state)
            continue
        for field in expander.fields([token]):
            name, has_value, _ = field.text.partition("=")
            state = expander.shell.state
            if name.isidentifier():
                _prepare(builtin, flags, name, state, keep=False)
                if has_value:
                    state.set(name, field.slice(len(name) + 1).assigned(name, field.place))
                _set_attributes(builtin, flags, name, state)


def _prepare(builtin: str, flags: str, name: str, state: State, *, keep: bool) -> None:
    """Make the variable local. With `keep`, its outer value stays readable for `local x=$x`."""
    if state.shadowed is not None and builtin in ("local", "declare", "typeset") and "g" not in flags:
        state.shadowed.setdefault(name, state.variables.get(name))
        if not keep:
            state.variables[name] = Variable()
    if "A" in flags:
        state.variables[name] = Variable(associative=True)
    elif "a" in flags:
        state.variables.setdefault(name, Variable())


def _set_attributes(builtin: str, flags: str, name: str, state: State) -> None:
    if "i" in flags:
        state.set(name, Chars.of(calculate(state.get(name).text, state)))
    elif "n" in flags and builtin != "export":
        state.set(name, UNKNOWN)
    if builtin == "export" or "x" in flags:
        variable = state.variables.get(name) or Variable({"0": state.get(name)})
        state.variables[name] = replace(variable, exported="n" not in flags)
