"""Makefiles: variables and conditionals are worked out, and each recipe line becomes shell code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from trainlint.shell.chars import ABSENT, EMPTY, HOLE, UNKNOWN, Chars
from trainlint.shell.interpreter import Interpreter
from trainlint.sources.shell.limits import check_nesting

_LINE = r"(?:[^\n\\]+|\\.?)+"
_ASSIGNMENT = re.compile(r"\s*((?:(?:export|override)\s+)*)([\w.-]+)\s*(:{0,3}=|[?+!]=)[ \t]*")
_DIRECTIVE = re.compile(r"\s*(else\s+)?(ifn?eq|ifn?def|else|endif|[-s]?include|export|define)\b\s*(?![\s:?+]*=)")
_RULE = re.compile(r"([^:=]+)::?(?!=)")


@dataclass(frozen=True)
class _Definition:
    value: Chars
    deferred: bool


@dataclass
class _Target:
    name: Chars
    prerequisites: Chars
    recipe: list[Chars] = field(default_factory=list)


class Makefile:
    def __init__(self, shell: Interpreter) -> None:
        self._shell = shell
        self._variables = {"CURDIR": _Definition(shell.state.get("PWD"), False)}
        self._variables["PWD"] = self._variables["CURDIR"]
        self._exported: set[str] = set()
        self._export_all = False
        self._targets: list[_Target] = []
        self._target_settings: list[tuple[str, Chars]] = []
        self._conditions: list[tuple[bool | None, bool | None]] = []
        """For each open conditional: whether this arm is taken, and whether an earlier one was."""
        self._depth = 0

    def run(self, code: Chars) -> None:
        """Follow the recipe of every target."""
        self._read(code)
        state = self._shell.state
        names = [name for target in self._targets for name in target.name.find_all(r"\S+")]
        state.written.update({path: UNKNOWN for name in names if "." in name.text[1:] and (path := state.path(name))})
        one_shell = any(name.text == ".ONESHELL" for name in names)
        for target in self._targets:
            self._run_recipe(target, one_shell)

    def _run_recipe(self, target: _Target, one_shell: bool) -> None:
        variables, exported = dict(self._variables), set(self._exported)
        first = Chars.join(target.prerequisites.find_all(r"\S+")[:1])
        name = UNKNOWN if re.search(r"[%\s]", target.name.text) else target.name
        self._variables |= {"@": _Definition(name, False), "<": _Definition(first.replace("%", UNKNOWN), False)}
        for owner, setting in self._target_settings:
            if target.name.text in owner.split():
                self._assign(setting)
        lines = [self._expand(line.replace(r"(?<=\n)\t", EMPTY)).replace(r"^[\s@+-]+", EMPTY) for line in target.recipe]
        for line in [Chars.join(lines, "\n")] if one_shell else lines:
            with self._shell.subshell():
                for variable in filter(str.isidentifier, self._variables if self._export_all else self._exported):
                    self._shell.state.set(variable, self._value(variable), export=True)
                self._shell.run_code(line)
        self._variables, self._exported = variables, exported

    @property
    def _active(self) -> bool | None:
        taken = [outcome for outcome, _ in self._conditions]
        return False if False in taken else None if None in taken else True

    def _read(self, code: Chars) -> None:
        lines = iter(code.find_all("(?s)" + _LINE))
        target = None
        for line in lines:
            self._shell.step()
            if target and line.text.startswith("\t"):
                target.recipe += [] if self._active is False else [line.slice(1)]
                continue
            line = line.replace(r"[ \t]*\\\n[ \t]*", Chars.of(" ")).replace(r"(?<!\\)#.*", EMPTY)
            if directive := _DIRECTIVE.match(line.text):
                self._directive(directive[2], bool(directive[1]), line.slice(directive.end()), lines)
            elif self._active is False or self._assign(line):
                continue
            elif rule := _RULE.match(line.text):
                target = self._add_rule(self._expand(line.slice(*rule.span(1))).strip(), line.slice(rule.end()))

    def _add_rule(self, name: Chars, rest: Chars) -> _Target | None:
        if _ASSIGNMENT.match(rest.text):
            self._target_settings.append((name.text, rest))
            return None
        end = (rest.text + ";").index(";")
        self._targets.append(_Target(name, self._expand(rest.slice(0, end)), [rest.slice(end + 1)]))
        return self._targets[-1]

    def _directive(self, name: str, after_else: bool, rest: Chars, lines: Iterator[Chars]) -> None:
        if name == "endif":
            del self._conditions[-1:]
        elif name == "else" or name.startswith("if"):
            outcome = True if name == "else" else self._condition(name, rest)
            taken, earlier = (
                self._conditions.pop() if self._conditions and (after_else or name == "else") else (False, False)
            )
            earlier = True if taken or earlier else None if None in (taken, earlier) else False
            self._conditions.append((False if earlier else None if earlier is None and outcome else outcome, earlier))
        elif name == "define":
            body = Chars.join(takewhile(lambda line: line.text.strip() != "endef", lines), "\n")
            if self._active is not False:
                self._define(rest.text.strip(" =:?"), body, deferred=True)
        elif self._active is False:
            return
        elif name == "export":
            match = _ASSIGNMENT.match(rest.text)
            self._exported.update([match[2]] if match else rest.text.split())
            self._export_all = self._export_all or not rest.text.strip()
            self._assign(rest)
        else:
            for included in self._expand(rest).find_all(r"\S+"):
                with self._shell.opened(included) as code:
                    self._read(code or EMPTY)

    def _condition(self, name: str, rest: Chars) -> bool | None:
        if name.endswith("def"):
            same = self._value(rest.text.strip()).empty
        elif match := re.fullmatch(r"""\((.*),\s*(.*)\)\s*|["'](.*)["']\s+["'](.*)["']\s*""", rest.text[:1000]):
            left, right = (
                self._expand(rest.slice(*match.span(n))) for n in ((1, 2) if match[1] is not None else (3, 4))
            )
            texts = ["" if value.absent else value.text for value in (left, right)]
            same = None if HOLE in "".join(texts) else texts[0] == texts[1]
        else:
            same = None
        return None if same is None else same == (name in ("ifeq", "ifndef"))

    def _assign(self, line: Chars) -> bool:
        match = _ASSIGNMENT.match(line.text)
        if not match:
            return False
        name, operator, old = match[2], match[3], self._variables.get(match[2])
        value = line.slice(match.end()).assigned(name, line.strip().place)
        self._exported.update([name] if "export" in match[1] else [])
        if operator == "+=" and old:
            self._define(
                name, Chars.join([old.value, value if old.deferred else self._expand(value)], " "), old.deferred
            )
        elif operator == "!=":
            self._define(name, self._shell.capture(self._expand(value)), deferred=False)
        elif operator != "?=" or not old:
            immediate = operator.startswith(":")
            self._define(name, self._expand(value) if immediate else value, deferred=not immediate)
        return True

    def _define(self, name: str, value: Chars, deferred: bool) -> None:
        self._variables[name] = _Definition(value if self._active else UNKNOWN, deferred)

    def _value(self, name: str) -> Chars:
        definition = self._variables.get(name)
        if definition is None:
            return ABSENT if re.fullmatch(r"[\w.-]+", name) else UNKNOWN
        if not definition.deferred:
            return definition.value
        self._variables[name] = _Definition(UNKNOWN, False)  # make refuses a variable that refers to itself.
        value = self._expand(definition.value)
        self._variables[name] = definition
        return value

    def _expand(self, value: Chars) -> Chars:
        self._depth += 1
        check_nesting(self._depth)
        parts, position = [], 0
        while (start := value.text.find("$", position)) >= 0:
            self._shell.step()
            end = _reference_end(value.text, start)
            reference = value.slice(start, end)
            parts += [value.slice(position, start), self._resolve(reference)]
            position = end
        self._depth -= 1
        return Chars.join([*parts, value.slice(position)])

    def _resolve(self, reference: Chars) -> Chars:
        if reference.text in ("$$", "$"):
            return reference.slice(0, 1)
        inside = reference.slice(2, len(reference.text) - 1) if reference.text[1] in "({" else reference.slice(1)
        inside = self._expand(inside)
        if inside.text.startswith("shell "):
            value = self._shell.capture(inside.slice(len("shell "))).replace("\n", Chars.of(" "))
        elif inside.text.startswith("strip "):
            value = inside.slice(len("strip ")).strip()
        else:
            value = self._value(inside.text)
        return value.seen_at(reference.place)


def _reference_end(text: str, start: int) -> int:
    opener = text[start + 1 : start + 2]
    if opener not in ("(", "{"):
        return start + 2
    depth = 0
    for match in re.compile(r"[()]" if opener == "(" else r"[{}]").finditer(text, start):
        depth += 1 if match.group() == opener else -1
        if depth == 0:
            return match.end()
    return len(text)
