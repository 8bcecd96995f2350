"""What the releases that a run may use have: modules, names and signatures."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Generic, TypeVar

from trainlint.knowledge.namespace import UNKNOWN, Namespace, Source
from trainlint.knowledge.tables import DATA, Coverage, covering
from trainlint.model.fact import Truth
from trainlint.model.versions import Version, release

T = TypeVar("T")

PACKAGES = {
    name: name
    for name in (
        "accelerate",
        "axolotl",
        "datasets",
        "deepspeed",
        "diffusers",
        "lightning",
        "llamafactory",
        "peft",
        "torch",
        "transformers",
        "trl",
    )
} | {"flash_attn": "flash-attn", "pytorch_lightning": "lightning", "swift": "ms-swift"}
"""Each package that has a table, with the library whose version it has."""
FRAMEWORKS = frozenset({"axolotl", "llamafactory", "swift"})
"""No other package imports these, so they touch only a run that does."""
SET_ON_OTHERS = "~"
"""In place of an owner: the attributes that the package gives to objects that are not its own."""


class Table:
    """A sorted line for each module and class. Only the lines that are asked for are parsed."""

    def __init__(self, package: str) -> None:
        with open(os.path.join(DATA, "surfaces", f"{package}.json"), "rb") as file:
            self._text = file.read()
        self.timelines = cache(self._timelines)
        self.at = cache(self._at)
        self.releases: list[str] = self.timelines("")

    def _timelines(self, owner: str) -> Any:
        text, key = self._text, owner.encode()
        low, high = len("{\n"), len(text) - len("}\n")
        while low < high:
            start = text.rfind(b"\n", 0, (low + high) // 2) + 1
            name_end, end = text.index(b'"', start + 1), text.index(b"\n", start)
            if (name := text[start + 1 : name_end]) == key:
                return json.loads(text[name_end + len('":') : end].rstrip(b","))
            low, high = (end + 1, high) if name < key else (low, start)
        return {}

    def _at(self, number: str) -> Source:
        reached = set(self.releases[: self.releases.index(number) + 1])

        def entry(owner: str, name: str) -> Any:
            timeline = self.timelines(owner).get(name, {})
            return next((timeline[first] for first in reversed(timeline) if first in reached), None)

        return entry

    def modules_naming(self, name: str) -> Iterator[str]:
        """In any release."""
        text, end = self._text, 0
        while (found := text.find(f'"{name}":{{'.encode(), end)) >= 0:
            start, end = text.rfind(b"\n", 0, found) + len('\n"'), found + 1
            if b":" not in (owner := text[start : text.index(b'"', start)]):
                yield owner.decode()


table = cache(Table)


def is_set_on_others(name: str, packages: Iterable[str] = PACKAGES.keys() - FRAMEWORKS) -> bool:
    """Whether any release of these gives an attribute of this name to an object that is not its own."""
    return any(name in table(package).timelines(SET_ON_OTHERS) for package in packages)


@dataclass(frozen=True)
class Verdict(Generic[T]):
    """A fault that the newest of the releases has."""

    fault: T
    version: Version
    """Of the library that decides."""
    everywhere: bool
    """Whether all the releases in range have it."""
    doubt: str = ""
    """Why the tables may not hold for them."""
    free_of_it: tuple[str, ...] = ()
    """The tabled releases without it, in range or not."""
    package: str = ""


class Surface:
    """`installed` has the sources of the packages that are at hand, which outrank the tables."""

    def __init__(self, versions: Mapping[str, Version], installed: Mapping[str, Source] = {}) -> None:
        self._versions, self._installed = versions, installed
        self._coverage = cache(self._cover)
        self._lineages: dict[tuple[str, ...], list[str]] = {}
        self._truths: dict[str, Truth] = {}
        self._verdicts: dict[Hashable, Any] = {}

    def has(self, dotted: str) -> Truth:
        """YES or NO only where all the releases agree, and nothing dynamic or compiled is involved."""
        if dotted not in self._truths:
            self._truths[dotted] = self._has(dotted)
        return self._truths[dotted]

    def _has(self, dotted: str) -> Truth:
        package = dotted.partition(".")[0]
        covered = self._coverage(package)
        numbers = [None] if package in self._installed or not covered else covered.releases
        found = {self.namespace(package, number, exact=True).find(dotted) for number in numbers}
        missing = {symbol.is_missing for symbol in found}
        if UNKNOWN in found or (True in missing and covered and covered.gap and package not in self._installed):
            return Truth.UNKNOWN
        return Truth.of(not missing.pop()) if len(missing) == 1 else Truth.UNKNOWN

    def namespace(self, package: str = "", number: str | None = None, exact: bool = False) -> Namespace:
        """The newest releases in range, but `number` of `package`. Unless `exact`, a table may stand in for sources."""

        def source(name: str) -> Source | None:
            if name == package and number:
                return table(name).at(number)
            covered = self._coverage(name)
            if name in self._installed and (exact or not covered or covered.gap or ".dev" in covered.version.text):
                return self._installed[name]
            return table(name).at(covered.releases[-1]) if covered else None

        return Namespace(source)

    def ever_had(self, bases: tuple[str, ...], name: str) -> bool:
        """Whether any release has the name in one of the classes that these now derive from. It is cheap."""
        if bases not in self._lineages:
            names = self.namespace()
            self._lineages[bases] = [path for path in names.lineage([names.find(base) for base in bases]) if path]
        return any(
            name in table(path.partition(":")[0].partition(".")[0]).timelines(path) for path in self._lineages[bases]
        )

    def ask(self, question: Callable[..., T | None], *details: Hashable) -> Verdict[T] | None:
        """`question(namespace, *details)` gives a fault, if there is one."""
        key = (question, details)
        if key not in self._verdicts:
            self._verdicts[key] = self._ask(lambda namespace: question(namespace, *details))
        return self._verdicts[key]  # type: ignore[no-any-return]

    def _ask(self, question: Callable[[Namespace], T | None]) -> Verdict[T] | None:
        if not question(self.namespace()) or not (fault := question(newest := self.namespace(exact=True))):
            return None
        verdicts = []
        for package in (name for name, source in newest.consulted.items() if source):
            version, covered = self._version(package), self._coverage(package)
            numbers = table(package).releases
            free = tuple(number for number in numbers if not question(self.namespace(package, number)))
            verdict = partial(Verdict, fault, version, free_of_it=free, package=package)
            if package in self._installed or not covered:
                verdicts.append(verdict(True))
            else:
                # What was removed, or not yet added, is so in an open-ended range too. A new name is in no table.
                everywhere = set(covered.releases).isdisjoint(free) and bool(free or not covered.newer)
                verdicts.append(verdict(everywhere, covered.gap if covered.newer or not free else ""))
        return min(verdicts, key=lambda one: (one.everywhere, not one.free_of_it), default=None)

    def _version(self, package: str) -> Version:
        return self._versions.get(PACKAGES[package]) or Version(PACKAGES[package])

    def _cover(self, package: str) -> Coverage | None:
        """None where there is no table, or every release in range is older than it."""
        if package not in PACKAGES:
            return None
        version, numbers = self._version(package), table(package).releases
        return None if version.high and version.high <= release(numbers[0]) else covering(numbers, version)


def surface(library: str, version: Version | str) -> Surface:
    """`surface("transformers", "4.57.6").has("transformers.AdamW")` is `Truth.NO`."""
    return Surface({library: Version.exactly(library, version) if isinstance(version, str) else version})
