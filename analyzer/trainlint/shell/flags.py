"""Separates a program's own flags from the command or script that follows them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from trainlint.model import Fact, Reason, Word


@dataclass(frozen=True)
class Grammar:
    """A program's flags, as space-separated long names with underscores. A flag that is not listed takes a value."""

    switches: str = ""
    valued: str = ""
    aliases: Mapping[str, str] = field(default_factory=dict)
    abbreviates: bool = False
    operands: int = 0
    """For a wrapper, how many words stand between its flags and the command, such as a container image."""

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(f"{self.switches} {self.valued}".split())

    def name_of(self, flag: str) -> str:
        name = flag.lstrip("-").replace("-", "_")
        if self.abbreviates and flag.startswith("--") and name not in self.names:
            longer = [known for known in self.names if known.startswith(name)]
            name = longer[0] if len(longer) == 1 else name
        return self.aliases.get(name, name)

    def name_in(self, word: Word) -> str:
        return self.name_of((word.text or word.prefix).partition("=")[0])

    def read(self, words: Sequence[Word], options: dict[str, Word]) -> int:
        """Store the flag at the start of `words`, and return how many words it took."""
        word, name = words[0], self.name_in(words[0])
        flag = word.text or word.prefix
        if word.assigned:
            options[name] = word.assigned
        elif len(flag) > 2 and name == flag[1:] and name not in self.names:  # As in `-N2`.
            short = self.name_of(flag[:2])
            options[short] = replace(word, text="true" if short in self.switches.split() else flag[2:], literal=None)
        elif name in self.switches.split() or len(words) == 1 or (is_flag(words[1]) and not _is_flag_list(words[1])):
            options[name] = replace(word, text="true", literal=None)
        else:
            options[name] = words[1]
            return 2
        return 1


@dataclass(frozen=True)
class Flags:
    options: dict[str, Word] = field(default_factory=dict)
    end: int = 0
    """The index of the first word that is not a flag or a flag's value."""
    opaque: Word | None = None
    """An unknown word among the flags, which may hold any flag that is not in `options`."""
    spelt: tuple[Word, ...] = ()
    """The flags themselves."""

    def number(self, name: str, default: Fact[int]) -> Fact[int]:
        if name in self.options:
            return number_of(self.options[name], "--" + name)
        if self.opaque:
            return Fact.unknown("some flags are only known at run time", Reason("may set it", self.opaque.span))
        return default


def number_of(word: Word, name: str) -> Fact[int]:
    reasons = (Reason(f"{name} is set here", word.span), *word.via)
    if word.text is None or not re.fullmatch(r"\s*[0-9]{1,9}\s*", word.text):
        return Fact.unknown(f"{name} is only known at run time", *reasons)
    return Fact.of(int(word.text), *reasons, literal=word.literal)


def is_flag(word: Word) -> bool:
    return re.match(r"--?[A-Za-z]", word.text or word.prefix) is not None


def _is_flag_list(word: Word) -> bool:
    """As in `--launcher_args "-a 1 -b 2"`, which argparse takes for a value."""
    return " " in (word.text or word.prefix)


def split_flags(words: Sequence[Word], grammar: Grammar, target: str = "") -> Flags:
    """Read flags from the start of `words`.

    An unknown word counts as flags if a later word matches the pattern `target`, and otherwise as the end of them.
    """
    targets = [index for index, word in enumerate(words) if target and re.search(target, word.text or word.suffix)]
    options: dict[str, Word] = {}
    spelt: list[Word] = []
    index, opaque = 0, None
    while index < len(words):
        word = words[index]
        if word.text == "--":
            return Flags(options, index + 1, opaque, (*spelt, word))
        if is_flag(word) and (word.text or word.assigned):
            spelt.append(word)
            is_last = index + 1 in targets and (words[index + 1].text or "").endswith(".py")
            index += grammar.read(words[index : index + (1 if is_last else 2)], options)
        elif word.text is None and index not in targets and targets and targets[-1] > index:
            opaque = word
            index += 1
        elif opaque is not None and index not in targets and targets[-1] > index:
            index += 1  # The value of a flag that ended the unknown word.
        else:
            break
    return Flags(options, index, opaque, tuple(spelt))
