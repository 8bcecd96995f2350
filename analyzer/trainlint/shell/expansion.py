"""Turns the words of a command into its arguments: braces, parameters, substitutions, splitting and quotes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from trainlint.model.launch import RANK_VARIABLES
from trainlint.shell.arithmetic import calculate
from trainlint.shell.chars import ABSENT, EMPTY, HOLE, UNKNOWN, Chars
from trainlint.shell.mounts import HOME
from trainlint.shell.patterns import glob_of, substitute, trim
from trainlint.shell.programs import count_through, unescape
from trainlint.sources.shell.lexer import Part, Parts, Token
from trainlint.sources.shell.limits import MAX_WORDS, PastLimit

if TYPE_CHECKING:
    from trainlint.shell.interpreter import Interpreter

_BRACES = re.compile(r"\{(?:(-?[1-9]?[0-9]{1,8})\.\.(-?[0-9]{1,9})(?:\.\.-?([0-9]{1,9}))?|([^{},]*,[^{}]*))\}")
_PAST_WORDS = Chars.past(f"the limit of {MAX_WORDS:,} words")
_BLANKS = " \t\n"
_PLAIN = re.compile(r"[-\w./:=,+]+")
_LIST = re.compile(r"\[@\]|\$\{?@")


class _Stretch(NamedTuple):
    value: Chars
    quoted: bool
    splits: bool = False
    starts_word: bool = False
    """It is a later element of `"$@"` or `"${array[@]}"`."""


@dataclass(frozen=True)
class Expander:
    shell: Interpreter
    code: Chars

    def fields(self, tokens: Sequence[Token]) -> list[Chars]:
        result: list[Chars] = []
        for token in tokens:
            self.shell.step()
            is_plain = _PLAIN.fullmatch(token.text)
            fields = [_plain_field(self.code, token.start, token.end)] if is_plain else self._expanded(token)
            if result and "$" in token.text and not any(field.text for field in fields) and (last := result[-1].place):
                self.shell.before_blanks.add(last.span)
            result += fields
            if len(result) > MAX_WORDS:
                raise PastLimit(f"a command has more words than the limit of {MAX_WORDS:,}")
        return result

    def _expanded(self, token: Token) -> list[Chars]:
        variants = _expand_braces(list(self._stretches(token.parts)))
        fields = [field for variant in variants for field in self._split(variant)]
        if len(fields) == 1 and not _LIST.search(token.text):
            return [fields[0].seen_at(self.raw(token).place)]
        self.shell.step(len(fields) // 10)
        return fields

    def string(self, parts: Parts) -> Chars:
        """The parts as one value, as in an assignment."""
        return Chars.join(Chars.of(" ") + s.value if s.starts_word else s.value for s in self._stretches(parts))

    def glob(self, parts: Parts) -> str:
        return glob_of((stretch.value.text, stretch.quoted) for stretch in self._stretches(parts))

    def raw(self, extent: Token | Part) -> Chars:
        return self.code.slice(extent.start, extent.end)

    def number(self, parts: Parts) -> int | None:
        return calculate(self.string(parts).text, self.shell.state)

    def _split(self, stretches: list[_Stretch]) -> list[Chars]:
        separators = self.shell.state.get("IFS").value
        fields: list[Chars] = []
        current: list[Chars] = []
        for value, quoted, splits, starts_word in stretches:
            if starts_word and current:
                fields.append(Chars.join(current))
                current = []
            position = 0
            for gap in find_separators(value.text, separators) if splits else ():
                if gap.start() > position:
                    current.append(value.slice(position, gap.start()))
                if current or gap.group().strip(_BLANKS):
                    fields.append(Chars.join(current))
                current, position = [], gap.end()
            if quoted or position < len(value.text):
                current.append(value.slice(position) if position else value)
        return [*fields, Chars.join(current)] if current else fields

    def _stretches(self, parts: Parts, *, splits: bool = False) -> Iterator[_Stretch]:
        for part in parts:
            self.shell.step()
            if part.kind == "parameter":
                yield from self._parameter(part)
            elif part.kind != "text":
                yield _Stretch(self._computed(part), part.quoted, not part.quoted)
            elif part is parts[0] and not part.quoted and re.match(r"~(/|$)", self.raw(part).text):
                yield _Stretch((HOME if self.shell.mounts else UNKNOWN) + self.raw(part).slice(1), True)
            else:
                yield _Stretch(self.raw(part), part.quoted, splits and not part.quoted)

    def _computed(self, part: Part) -> Chars:
        raw = self.raw(part)
        if part.kind == "escapes":
            return unescape(raw)
        if part.kind == "arithmetic":
            return Chars.of(self.number(part.operand)).seen_at(raw.place)
        if part.kind == "unknown":
            return UNKNOWN.seen_at(raw.place)
        code = raw.replace(r"\\(?=[$`\\])", EMPTY) if part.kind == "backticks" else raw
        whole = self.code.slice(part.start - (1 if part.kind == "backticks" else 2), part.end + 1)
        return self.shell.capture(code).seen_at(whole.place)

    def _parameter(self, part: Part) -> Iterator[_Stretch]:
        selector = part.name if part.index is None else self.string(part.index).text
        is_list = selector in ("@", "*") or part.name in ("#@", "#*")
        values = self._lookup(part.name, None if part.index is None else selector)
        # Long values are charged for, or a few lines could copy a huge one thousands of times.
        self.shell.step(sum(len(value.pieces) + len(value.text) // 20 for value in values) // 10)
        if all(value.empty for value in values) or part.name == "#":
            self.shell.presumed.append(part.name)
        if part.operator.endswith(("-", "=", "+")):
            missing = _is_missing(values, or_empty=part.operator[0] == ":")
            if missing is None:
                values = [UNKNOWN]
            elif missing != part.operator.endswith("+"):
                yield from self._alternative(part)
                return
            elif missing:
                values = []
        elif part.operator:
            values = self._modified(part, values or ([] if is_list else [EMPTY]), is_list)
        if is_list and selector == "*" and part.quoted:
            separators = self.shell.state.get("IFS").value
            values = [Chars.join(values, " " if separators is None else separators[:1])]
        elif not is_list:
            values = [(values[0] if values else EMPTY).seen_at(self.raw(part).place)]
        for index, value in enumerate(values):
            placed = value if value.place else value.seen_at(self.raw(part).place)
            yield _Stretch(placed, part.quoted, not part.quoted, index > 0)

    def _alternative(self, part: Part) -> Iterator[_Stretch]:
        place = self.raw(part).place
        if part.operator.endswith("="):
            value = self.string(part.operand).assigned(part.name, place)
            self.shell.state.set(part.name, value)
            yield _Stretch(value.seen_at(place), part.quoted, not part.quoted)
            return
        if part.quoted:
            yield _Stretch(EMPTY, True)
        for stretch in self._stretches(part.operand, splits=True):
            yield stretch._replace(value=stretch.value.seen_at(place))

    def _lookup(self, name: str, index: str | None) -> list[Chars]:
        """The values that a reference selects; none if the script itself left it unset."""
        state = self.shell.state
        if name[0] == "#" and name != "#":
            values = self._lookup(name[1:], index)
            length = len(values) if (index or name[1:]) in ("@", "*") else sum(len(value.text) for value in values)
            return [Chars.of(length if all(value.known for value in values) else None)]
        if name[0] == "!" and name != "!":
            return self._indirect(name[1:], index)
        if name in ("@", "*"):
            self.shell.forwards_arguments |= not state.arguments
            return list(state.arguments)
        if name.isdigit():
            return [state.program, *state.arguments][int(name) : int(name) + 1] or self._missing_argument()
        if name == "#":
            return [Chars.of(None if any(a.text == HOLE for a in state.arguments) else len(state.arguments))]
        if name == "?":
            return [Chars.of(0 if state.status else None)]
        if name not in state.variables or name == "PWD":
            self.shell.may_inherit_ranks |= name in RANK_VARIABLES
            return [state.get(name) if name.isidentifier() else UNKNOWN]
        return self._items(name, index or "0")

    def _missing_argument(self) -> list[Chars]:
        """A function's callers are all in view, so what they do not pass is empty."""
        return [ABSENT] if self.shell.state.shadowed is None else []

    def _indirect(self, name: str, index: str | None) -> list[Chars]:
        variable = self.shell.state.variables.get(name)
        if variable is None or not variable.known:
            return [UNKNOWN]
        if index in ("@", "*"):
            return [Chars.of(key) for key in variable.items]
        target = self.shell.state.get(name).text
        return self._lookup(target, None) if re.fullmatch(r"[A-Za-z_]\w*|[0-9]{1,4}", target) else [UNKNOWN]

    def _items(self, name: str, index: str) -> list[Chars]:
        variable = self.shell.state.variables[name]
        if index in ("@", "*"):
            return list(variable.items.values())
        if not variable.associative:
            number = calculate(index, self.shell.state)
            index = HOLE if number is None else str(number + len(variable.items) if number < 0 else number)
        if index in variable.items:
            return [variable.items[index]]
        return [] if variable.known and HOLE not in index else [UNKNOWN]

    def _modified(self, part: Part, values: list[Chars], is_list: bool) -> list[Chars]:
        operator = part.operator
        if operator.endswith("?"):
            return [UNKNOWN if value.empty else value for value in values]
        if operator == ":":
            return self._sliced(part, values, is_list)
        if operator[0] in "#%":
            return [trim(value, operator, self.glob(part.operand)) for value in values]
        if operator[0] == "/":
            glob, replacement = self.glob(part.operand), self.string(part.replacement)
            return [substitute(value, operator, glob, replacement) for value in values]
        if operator in ("^^", ",,") and not part.operand:
            return [Chars.of(value.text.upper() if operator == "^^" else value.text.lower()) for value in values]
        return [UNKNOWN]

    def _sliced(self, part: Part, values: list[Chars], is_list: bool) -> list[Chars]:
        start, *rest = (calculate(text, self.shell.state) for text in self.string(part.operand).text.split(":", 1))
        if part.name in ("@", "*"):
            values = [self.shell.state.program, *values]
        size = len(values) if is_list else len(values[0].text)
        length = rest[0] if rest else size
        if start is None or length is None or not (is_list or values[0].known):
            return [UNKNOWN]
        start = start if start >= 0 else start + size if start + size >= 0 else size
        end = start + length if length >= 0 else max(size + length, 0)
        if is_list:
            return values[start:end] or ([UNKNOWN] if values and values[-1].text == HOLE else [])
        return [values[0].slice(start, end)]


@lru_cache(maxsize=1024)
def _plain_field(code: Chars, start: int, end: int) -> Chars:
    """Most words need no expansion, and a loop meets the same ones again."""
    return code.slice(start, end)


def find_separators(text: str, separators: str | None) -> Iterator[re.Match[str]]:
    """The gaps between fields, for this value of `IFS`."""
    characters = _BLANKS if separators is None else separators
    blank, other = ("".join(re.escape(c) for c in characters if (c in _BLANKS) == wanted) for wanted in (True, False))
    padding = f"[{blank}]*" if blank else ""
    gaps = [f"{padding}[{other}]{padding}"] * bool(other) + [f"[{blank}]+"] * bool(blank)
    return re.finditer("|".join(gaps) or "(?!)", text)


def _is_missing(values: list[Chars], *, or_empty: bool) -> bool | None:
    if len(values) != 1:
        return not values
    return values[0].empty if or_empty or not values[0].known else False


def _expand_braces(stretches: list[_Stretch]) -> list[list[_Stretch]]:
    variants: list[list[_Stretch]] = [[]]
    for stretch in stretches:
        choices = [stretch.value] if stretch.quoted or stretch.splits else _brace_choices(stretch.value)
        if len(choices) == 1:
            for variant in variants:
                variant.append(stretch._replace(value=choices[0]))
        elif len(variants) * len(choices) > MAX_WORDS:
            return [[_Stretch(_PAST_WORDS, True)]]
        else:
            variants = [[*variant, stretch._replace(value=choice)] for variant in variants for choice in choices]
    return variants


def _brace_choices(value: Chars) -> list[Chars]:
    if "{" not in value.text:
        return [value]
    choices, position = [EMPTY], 0
    for match in _BRACES.finditer(value.text):
        if match[4] is None:
            first, last, step = int(match[1]), int(match[2]), int(match[3] or 1) or 1
            middles = count_through(first, step if first <= last else -step, last)
        else:
            middles = [Chars.of(text) for text in match[4].split(",")]
        if len(choices) * len(middles) > MAX_WORDS:
            return [_PAST_WORDS]
        choices = [choice + value.slice(position, match.start()) + middle for choice in choices for middle in middles]
        position = match.end()
    return [choice + value.slice(position) for choice in choices]
