"""What a shell knows at one point of a script, and what is left of it where two paths meet."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from trainlint.model import Slurm, Word
from trainlint.shell.chars import ABSENT, EMPTY, UNKNOWN, Chars, agreed
from trainlint.shell.flags import Flags
from trainlint.shell.wrappers import STARTER
from trainlint.sources.shell.limits import MAX_LAUNCHER_CHOICES
from trainlint.sources.shell.syntax import Statement


@dataclass(frozen=True, slots=True)
class Variable:
    """A scalar is an array with the key "0". No items at all means that the script has unset it."""

    items: Mapping[str, Chars] = field(default_factory=dict)
    exported: bool = False
    associative: bool = False
    choices: tuple[Variable, ...] = ()
    """What it holds on each of the paths that met, where those are different launch commands."""

    @property
    def known(self) -> bool:
        return all(item.known for item in self.items.values())


@dataclass
class State:
    cwd: str
    cwd_known: bool = True
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, tuple[Chars, Statement]] = field(default_factory=dict)
    program: Chars = UNKNOWN
    arguments: tuple[Chars, ...] = ()
    shadowed: dict[str, Variable | None] | None = None
    """Inside a function, the variables that its locals hide."""
    folders: tuple[Chars, ...] = ()
    """The `pushd` stack."""
    export_all: bool = False
    written: dict[str, Chars] = field(default_factory=dict)
    stdin: Chars = UNKNOWN
    stdout: Chars | None = None
    """What has been printed so far, if anything is listening."""
    flow: Literal["break", "continue", "return", "exit"] | None = None
    status: bool | None = True
    allocation: tuple[Flags, ...] = ()
    """The job's components; only a heterogeneous job has several."""
    slurm: Slurm | None = None
    mpirun: Flags | None = None
    installs: tuple[Word, ...] = ()
    reads_inline_pins: bool = False

    def copy(self) -> State:
        shadowed = None if self.shadowed is None else dict(self.shadowed)
        return replace(
            self,
            variables=dict(self.variables),
            functions=dict(self.functions),
            written=dict(self.written),
            shadowed=shadowed,
        )

    def get(self, name: str) -> Chars:
        if name == "PWD":
            return Chars.of(self.cwd if self.cwd_known else None)
        if variable := self.variables.get(name):
            return variable.items.get("0", EMPTY)
        return UNKNOWN if self.slurm and name.startswith("SLURM") else ABSENT

    def set(self, name: str, value: Chars, *, export: bool = False) -> None:
        old = self.variables.get(name, Variable())
        exported = export or old.exported or self.export_all
        self.variables[name] = Variable({**old.items, "0": value}, exported, old.associative)

    def reopen_blanks(self, names: Iterable[str]) -> None:
        """Those that are empty become like unset ones: empty to a test, and unknown as a word."""
        for name in names:
            variable = self.variables.get(name)
            if variable and list(variable.items) == ["0"] and not variable.items["0"].text:
                self.set(name, ABSENT)

    def set_array(self, name: str, values: Iterable[Chars]) -> None:
        self.variables[name] = Variable({str(index): value for index, value in enumerate(values)})

    def restore(self, saved: Mapping[str, Variable | None]) -> None:
        for name, variable in saved.items():
            if variable is None:
                self.variables.pop(name, None)
            else:
                self.variables[name] = variable

    @property
    def environment(self) -> dict[str, Chars]:
        return {name: v.items["0"] for name, v in self.variables.items() if v.exported and "0" in v.items}

    def path(self, name: Chars) -> str | None:
        return os.path.normpath(os.path.join(self.cwd, name.text)) if name.value else None

    def print(self, text: Chars) -> None:
        if self.stdout is not None:
            self.stdout += text

    def absorb(self, other: State) -> None:
        """Keep only what also holds in `other`."""
        for name in [*self.variables, *(name for name in other.variables if name not in self.variables)]:
            mine, theirs = self.variables.get(name), other.variables.get(name)
            if mine is not theirs:
                self.variables[name] = _agreed_variable(mine or Variable(), theirs or Variable())
        for path, content in other.written.items():
            self.written[path] = content if self.written.get(path, UNKNOWN).text == content.text else UNKNOWN
        self.written.update({path: UNKNOWN for path in self.written if path not in other.written})
        self.functions = {**other.functions, **self.functions}
        self.arguments = _agreed_list(self.arguments, other.arguments)
        self.cwd_known = self.cwd_known and other.cwd_known and self.cwd == other.cwd
        self.stdin = agreed(self.stdin, other.stdin)
        self.status = self.status if self.status == other.status else None
        if self.stdout is not None and other.stdout is not None:
            self.stdout = agreed(self.stdout, other.stdout)


def _agreed_list(first: Sequence[Chars], second: Sequence[Chars]) -> tuple[Chars, ...]:
    if len(first) == len(second):
        return tuple(map(agreed, first, second))
    shared = 0
    while shared < min(len(first), len(second)) and first[shared].text == second[shared].text != UNKNOWN.text:
        shared += 1
    return (*first[:shared], UNKNOWN)


def _agreed_variable(first: Variable, second: Variable) -> Variable:
    if first.associative or second.associative or first.items.keys() == second.items.keys():
        keys = {**first.items, **second.items}
        items = {key: agreed(first.items.get(key, UNKNOWN), second.items.get(key, UNKNOWN)) for key in keys}
    else:
        values = _agreed_list(list(first.items.values()), list(second.items.values()))
        items = {str(index): value for index, value in enumerate(values)}
    if first.exported != second.exported:
        items["0"] = UNKNOWN
    exported, associative = first.exported or second.exported, first.associative or second.associative
    return Variable(items, exported, associative, _launchers(first, second))


def _launchers(first: Variable, second: Variable) -> tuple[Variable, ...]:
    """The different commands among the values, and one unknown value for whatever else there is."""
    commands: dict[str, Variable] = {}
    others: list[Variable] = []
    for choice in (*(first.choices or [first]), *(second.choices or [second])):
        text = " ".join(item.text for item in choice.items.values()).strip()
        if STARTER.match(text):
            commands[text] = choice
        else:
            others.append(Variable({"0": Chars.past(choice.items.get("0", EMPTY).limit)}))
    if len(commands) > MAX_LAUNCHER_CHOICES:
        others = [Variable({"0": Chars.past(f"the limit of {MAX_LAUNCHER_CHOICES} launchers in one variable")})]
    others.sort(key=lambda other: not other.items["0"].limit)
    choices = (*list(commands.values())[:MAX_LAUNCHER_CHOICES], *others[:1])
    return choices if len(choices) > 1 else ()
