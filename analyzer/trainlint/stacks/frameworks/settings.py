"""A framework's settings: its config file, with the command's flags or `key=value` words on top."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from trainlint.knowledge.signatures import signature
from trainlint.knowledge.tables import load
from trainlint.model import Problem, Reason, Span, Truth
from trainlint.script.containers import Dict, List, get_or_none
from trainlint.script.process import Rejection
from trainlint.script.stdlib import command_line
from trainlint.script.stdlib.files import read_settings
from trainlint.script.values import (
    FALSE,
    OPEN,
    Call,
    Const,
    Items,
    Unknown,
    Value,
    constant,
    doubt_of,
    is_none,
    may_be_missing,
    or_else,
    reasons_of,
)
from trainlint.sources.documents import CONFIG_SUFFIXES
from trainlint.sources.refusals import UNBUILDABLE, Reader
from trainlint.stacks.core import keys
from trainlint.stacks.core.keywords import check_names
from trainlint.stacks.core.logic import by_default, doubted, test, truthy
from trainlint.stacks.core.state import RunState
from trainlint.stacks.frameworks import releases
from trainlint.stacks.transformers.arguments import ArgumentsObject
from trainlint.stacks.transformers.parser import typed

TITLES = {"llamafactory": "LLaMA-Factory", "axolotl": "Axolotl", "ms-swift": "ms-swift", "trl": "TRL"}
_OMEGACONF_SWITCH = {"llamafactory": ("0.9.4", True), "ms-swift": ("4.1", False)}
"""The release that took OmegaConf up or dropped it for `safe_load`: in hparams/parser.py, and in cli/main.py."""
_NESTING = re.compile(r"\.|__")
_PLACEHOLDER = re.compile(r"\$\{|\{\{|^\$\w+$")
_TEMPLATED = Unknown("the config is a template that is filled in later")
_OFF = ("false", "no", "0", "none", "")


class FrameworkSettings:
    """`tables` are the keys of the argument tables that list its names. `given` replaces the command line."""

    def __init__(self, state: RunState, library: str, tables: Sequence[str] = (), given: Value | None = None) -> None:
        self.state, self.library, self.title, self.tables = state, library, TITLES[library], tables
        state.use_framework(library.removeprefix("ms-"), library)
        found = (signature(key, state.ev.process.versions) for key in tables)
        self.names = {name for table in found if table for name in table.names}
        self.values = Dict()
        self.flags: dict[str, Const] = {}
        """The word that spelt each setting that came from the command."""
        self.overrides: list[Const] = []
        """The settings' words that follow a config file."""
        self.leading_config: Value = FALSE
        """The config file, where no `--config` comes before it."""
        self.place: Span | None = state.plan.launch.span if state.plan.launch else None
        self.doubt = ""
        """Why there may be more settings than these."""
        if given is not None:
            self._adopt(given)
        elif not state.plan.launch and str(state.plan.file).endswith(CONFIG_SUFFIXES):
            self._adopt(self._read(Const(state.plan.file)))
        else:
            self._take(command_line.words(state.ev))
        state.note(keys.FRAMEWORK_SETTINGS, Const(self))

    def _read(self, path: Value) -> Value:
        """The config file, as the run's release reads it."""
        ev, is_json = self.state.ev, str(constant(path)).endswith(".json")
        reader: Reader = "json" if is_json else "yaml"
        if self.library in _OMEGACONF_SWITCH:
            release, takes_it_up = _OMEGACONF_SWITCH[self.library]
            is_newer = self.state.since(self.library, release).truth()
            reader = "any-yaml" if is_newer is None else "omegaconf" if is_newer == takes_it_up else reader
        version = ev.process.versions[self.library]
        if (
            is_json
            and self.library == "llamafactory"
            and version.at_least("0.9.5") is version.at_most("0.9.5") is Truth.YES
        ):
            # Its `read_args` gives `json.load` a path in place of a file.
            reason = "LLaMA-Factory 0.9.5 raises AttributeError on every JSON config; write it as YAML"
            ev.unreadable(Problem(command_line.span_of(path) or Span(str(constant(path))), reason))
        # A config that no command launches may be a template, or be read by another program.
        return read_settings(ev, path, reader, accepted=frozenset() if self.state.plan.launch else UNBUILDABLE)

    def _adopt(self, loaded: Value) -> None:
        if isinstance(loaded, Dict):
            self.values, self.place = loaded.copy(self.state.ev), loaded.span
            self.values.key_spans = loaded.key_spans
            self.values.slots.update((key, _TEMPLATED) for key, value in loaded.entries() if _is_placeholder(value))
            self.doubt = doubt_of(loaded.store[OPEN]) if loaded.open else self.doubt
        else:
            self.doubt = "it holds no mapping" if isinstance(loaded, Const | List) else doubt_of(loaded)
            self.state.uncheck(f"the {self.title} config was not checked: {self.doubt}")

    def _take(self, given: Items) -> None:
        self.doubt = command_line.NO_LAUNCH if given.sampled else ""
        words = list(given.items)
        config = _config_position(words, anywhere=self.library == "axolotl")
        if config is not None:
            path = words.pop(config)
            self.leading_config = FALSE if config or command_line.is_flag(path) else path
            path = command_line.split_assignment(path)[1] or path
            is_remote = "://" in constant(path)
            self._adopt(Unknown("it is fetched from a URL") if is_remote else self._read(path))
        following = words[config:] if config is not None else []
        final = self.library == "ms-swift" and self.does("the config beats the flags").truth()
        fixed = dict(self.values.slots) if final else {}
        while words:
            word = words.pop(0)
            flag, assigned = command_line.split_assignment(word)
            if not isinstance(word, Const):
                self.doubt = doubt_of(word)
            elif command_line.is_flag(word) or assigned:
                taken = [assigned] if assigned else []
                while not assigned and words and not command_line.is_flag(words[0]):
                    taken.append(words.pop(0))
                if flag.strip("-") not in ("", "config"):
                    self._set(word, flag, [command_line.literal(item) for item in taken])
                    self.overrides += [word] if word in following else []
        self.values.slots.update(fixed)

    def _set(self, word: Const, flag: str, taken: list[Value]) -> None:
        name = flag.lstrip("-").replace("-", "_")
        value = List(Items(tuple(taken))) if len(taken) > 1 else taken[0] if taken else Const(True, word.reasons)
        if len(taken) > 1 and isinstance(taken[-1], Unknown):
            value, self.doubt = taken[0], doubt_of(taken[-1])
        if name.startswith("no_") and not taken and name not in self.names:
            name, value = name.removeprefix("no_"), Const(False, word.reasons)
        *parents, last = _NESTING.split(self._in_full(name) if flag.startswith("-") else name)
        holder = self.values
        for parent in parents:
            inner = holder[parent]
            inner = holder.slots[parent] = inner if isinstance(inner, Dict) else Dict()
            holder = inner
        holder.slots[last] = value
        self.flags[parents[0] if parents else last] = word

    def _in_full(self, name: str) -> str:
        """argparse takes a prefix of one flag for that flag."""
        longer = [full for full in self.names if full.startswith(name)]
        return longer[0] if len(longer) == 1 else name

    def __contains__(self, name: str) -> bool:
        return name in self.values.slots and not is_none(self.values[name])

    def get(self, name: str, default: object = None) -> Value:
        """A setting, or one inside another by a dotted name. An empty one counts as unset."""
        outer, _, inner = name.partition(".")
        if inner:
            found = get_or_none(self.get(outer), inner)
            return get_or_none(self.get(outer), f"fsdp_{inner}") if outer == "fsdp_config" and is_none(found) else found
        default = load("frameworks")[self.library].get("defaults", {}).get(name, default)
        fallback = default if isinstance(default, Value) else by_default(default, f"{self.title}'s default")
        fallback = doubted(fallback, self.doubt) if self.doubt else fallback
        return or_else(self.values[name], fallback) if name in self else fallback

    def first(self, *names: str, default: object = None) -> Value:
        return self.get(next((name for name in names if name in self), names[0]), default)

    def on(self, name: str) -> Value:
        value = self.get(name)
        return test(value, lambda text: text.lower() not in _OFF) if isinstance(constant(value), str) else truthy(value)

    def cited(self, name: str) -> Value:
        """`on`, with a line to cite even where the value is a list or a mapping."""
        value = self.on(name)
        if not value.truth() or reasons_of(value):
            return value
        span = command_line.span_of(self.flags[name]) if name in self.flags else self.values.key_span(name)
        return Const(True, (Reason(f"`{name}` is set here", span),))

    def does(self, change: str, variant: str = "") -> Value:
        return releases.does(self.state, self.library, change, variant)

    def check_refusals(self, conditions: Mapping[str, Value]) -> None:
        """The table's rows name settings, and the run's `conditions`."""

        def lookup(name: str) -> Value:
            if name in conditions:
                return conditions[name]
            value = self.get(name)
            if isinstance(value, Dict | List):
                return self.cited(name)
            return self.on(name) if str(constant(value)).lower() in _OFF and not is_none(value) else value

        releases.check_refusals(self.state, self.library, self.title, lookup)

    def reject_unknown(self, allowed: Collection[str] = (), config_keys: bool = True) -> None:
        for key, value in self.values.entries():
            name, word = str(key), self.flags.get(str(key))
            if name in allowed or may_be_missing(value) or not (word or config_keys):
                continue
            spelt = command_line.split_assignment(word)[0] if word else name
            span = command_line.span_of(word) if word else self.values.key_span(key)
            check_names(self.state, self.tables, name, Rejection(spelt, span, self.title, None, (), True, value))

    def fill(self, args: ArgumentsObject, inherit: bool = True, **given: Value) -> None:
        """Build a library's arguments. With `inherit`, the settings that they also have pass straight through."""
        table = args.table
        passed = {name: self.values[name] for name in table.names if name in self} if table and inherit else {}
        # YAML reads `1e-4` as text.
        fields = {name: typed(table.kind(name), value) if table else value for name, value in (passed | given).items()}
        args.construct(Call([], fields, None, False, bool(self.doubt)))
        args.place = self.place


def _is_placeholder(value: Value) -> bool:
    return isinstance(text := constant(value), str) and _PLACEHOLDER.search(text) is not None


def _takes_a_value(word: Value) -> bool:
    return command_line.is_flag(word) and not re.match("--no-|[^=]*=", constant(word))


def _config_position(words: list[Value], anywhere: bool) -> int | None:
    """After `--config`, or first. Elsewhere it could be one of a flag's several values, such as a second data set."""
    for index, word in enumerate(words):
        flag, assigned = command_line.split_assignment(word)
        before = words[index - 1] if index else None
        placed = before is None or constant(before) == "--config" or (anywhere and not _takes_a_value(before))
        if str(constant(word)).endswith(CONFIG_SUFFIXES) and (flag == "--config" if assigned else placed):
            return index
    return None
