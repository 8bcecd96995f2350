"""From a primary config and a command's overrides to the config that a Hydra app gets.

Read from `config_loader_impl.py` of hydra-core 1.3, and compared with it in the tests.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from trainlint.model import Span
from trainlint.script.containers import Dict, List
from trainlint.script.convert import from_plain
from trainlint.script.faults import names_in
from trainlint.script.stdlib import command_line
from trainlint.script.values import (
    MISSING,
    NONE,
    TRUE,
    Const,
    Items,
    Unknown,
    Value,
    constant,
    doubt_of,
    is_none,
    join,
    options,
)
from trainlint.stacks.configs import grammar, nodes, omegaconf
from trainlint.stacks.configs.defaults import Defaults, Entry, Sources
from trainlint.stacks.configs.nodes import STRUCT, Config

_KEY = re.compile(r"(~|\+{0,2})([\w$][-\w$./]*)(?:@([-\w$.]*))?", re.ASCII)
_STRAY_EQUALS = re.compile(r"[-\w/.]+=[-\w/.=]*")


class Override(NamedTuple):
    prefix: str
    key: str
    package: str | None
    value: Value
    """With several alternatives, for a sweep."""
    word: Value
    is_sweep: bool = False

    @property
    def span(self) -> Span | None:
        return command_line.span_of(self.word)


def parse(word: Value) -> Override | None:
    """None where not even its key is known."""
    spelt, assigned = command_line.split_assignment(word)
    key = _KEY.fullmatch(spelt)
    if not key or not (assigned or key[1] == "~"):
        return None
    values, is_sweep = [assigned or NONE], False
    if isinstance(assigned, Const):
        try:
            plain = [grammar.element(one) for one in grammar.split(assigned.value)] or [""]
            values, is_sweep = [from_plain(one, assigned.reasons) for one in plain], len(plain) > 1
            if isinstance(values[0], Const) and not is_sweep:
                values[0].literal = assigned.literal
        except ValueError:
            values = [Unknown(f"the override of {key[2]} is not understood")]
    return Override(key[1], key[2], key[3], join(values, f"{key[2]} is swept"), word, is_sweep)


class Composition:
    def __init__(self, sources: Sources, primary: Value, span: Span | None, words: Items, sweeps: bool) -> None:
        self.ev, self.defaults = sources.ev, Defaults(sources)
        self.config = Config(self.ev)
        self.overrides = list(filter(None, map(parse, words.items)))
        self._check_words(words)
        values = [one for one in self.overrides if not self._choose(one)]
        for package, content in self.defaults.layers(primary, span):
            for key in reversed(package.split(".") if package else ()):
                content = Dict([(key, self._opened(content) if isinstance(content, Unknown) else content)])
            self._check_schemas(nodes.adopted(self.ev, content, None) if sources.stored else NONE)
            nodes.merge(self.config, content)
        if self.defaults.doubt:
            self.config.invalidate(self.ev, self.defaults.doubt)
        # Hydra has many settings of its own, which are not listed here.
        self.hydra = Config(self.ev, self.config)
        nodes.merge(self.hydra, self.config.slots.pop("hydra", Dict()))
        self.config.slots[STRUCT] = TRUE
        for override in values:
            self._apply(override)
        sweeps = sweeps or self._names_mode()
        for one in (one for one in self.overrides if one.is_sweep and not sweeps):
            advice = "write a list in brackets, put a text in quotes, or pass `--multirun`"
            self.defaults.refuse(f"Ambiguous value for argument '{constant(one.word)}'", one.span, advice)
        if self.defaults.refusal or self._unread_word:
            self.config.invalidate(self.ev, self.defaults.doubt)

    def _check_schemas(self, layer: Value) -> None:
        for one in (one for one in self.config.refusals_of(layer) if one.name != "hydra"):
            self.defaults.refuse(one.message, one.span, one.advice, one.name, one.candidates)

    def _opened(self, content: Unknown) -> Config:
        anything = Config(self.ev)
        anything.invalidate(self.ev, content.why)
        return anything

    def _names_mode(self) -> bool:
        return any(constant(one) != "RUN" for one in options(self.hydra["mode"]) if one is not MISSING)

    def _check_words(self, words: Items) -> None:
        unread = [word for word in words.items if not parse(word)]
        self._unread_word = bool(unread) or words.sampled
        for word in words.items:
            text, assigned = constant(word), command_line.split_assignment(word)[1]
            if not assigned and isinstance(text, str) and re.fullmatch(r"\w[-\w./]*", text):
                message, advice = f"missing EQUAL in '{text}'", "write it as `key=value`, with no blank"
            elif assigned and _STRAY_EQUALS.fullmatch(str(constant(assigned))):
                message, advice = f"mismatched input '=' in '{text}'", "put the value in quotes that reach Hydra"
            else:
                continue
            if all(isinstance(one, Const) for one in words.items):
                self.defaults.refuse(message, command_line.span_of(word), advice)
        if self._unread_word and not self.defaults.doubt:
            self.defaults.doubt = doubt_of(*unread, Unknown("the command has words that are not understood"))

    def _choose(self, override: Override) -> bool:
        """Whether it is about a group, and not a value."""
        defaults, (prefix, group, package, value, *_) = self.defaults, override
        if isinstance(value, Dict) or not (defaults.sources.is_group(group) or group.startswith("hydra/")):
            if prefix == "+" and "." not in group and not defaults.sources.is_complete:
                defaults.doubt = defaults.doubt or f"{group} may be a group that is not in the project"
            return False
        key = group if package is None else f"{group}@{package}"
        entry = Entry(group, value, package, override.span)
        if prefix == "++" or (prefix != "~" and isinstance(value, Const) and not isinstance(value.value, str)):
            message = f"'{constant(override.word)}' is no choice of an option of the group {group}"
            defaults.refuse(message, override.span, f"write `{key}=OPTION`, `+{key}=OPTION` or `~{key}`")
        elif prefix == "+":
            defaults.appended.append(entry)
        else:
            (defaults.deleted if prefix else defaults.overrides)[key] = entry
        return True

    def _apply(self, override: Override) -> None:
        prefix, path, _, value, word, _ = override
        keys, refuse = nodes.keys_of(path), self.defaults.refuse
        if keys[0] == "hydra" and keys[1:]:
            return nodes.update(self.hydra, keys[1:], value)
        there = nodes.select(self.config, path)
        if override.package is not None:
            refuse(f"The config group '{path}' does not exist", override.span, "correct the group's name")
        elif prefix == "~":
            if there is MISSING or is_none(there):
                refuse(f"Could not delete from config. '{path}' does not exist", override.span, "leave it out")
            owner = nodes.select(self.config, ".".join(keys[:-1]))
            self.ev.for_each(owner, lambda one: one.set_item(self.ev, Const(keys[-1]), MISSING))
            return None
        elif prefix == "+" and isinstance(there, Const | Dict | List) and not is_none(there):
            if isinstance(value, Const):
                message = f"Could not append to config. An item is already at '{path}'"
                refuse(message, override.span, "leave out the `+`, or write `++`")
        elif not prefix:
            self._require(keys, override)
        return nodes.update(self.config, keys, value, omegaconf.last_key_span(word))

    def _require(self, keys: Sequence[str], override: Override) -> None:
        owner: Value = self.config
        for key in keys:
            if (isinstance(owner, Config) and owner.refuses(key)) or is_none(owner):
                there = names_in(owner) if isinstance(owner, Config) else ()
                advice = f"write `+{override.key}=` to add the key"
                self.defaults.refuse(f"Could not override '{override.key}'", override.span, advice, key, there)
            owner = nodes.select(owner, key)
