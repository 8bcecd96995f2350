"""The arguments that the libraries' classes and commands accept, by version."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any

from trainlint.knowledge.annotations import Demand, Kind
from trainlint.knowledge.tables import Coverage, coverage, load
from trainlint.model.fact import Fact, Truth
from trainlint.model.span import Cause, Doubt, Reason
from trainlint.model.versions import Version, Versions

DISTRIBUTIONS = {name: name for name in ("accelerate", "llamafactory", "peft", "transformers", "trl")} | {
    "swift": "ms-swift"
}
BASE_LIBRARY = "transformers"
"""The only library whose classes the others' inherit from."""


@dataclass(frozen=True)
class _Release:
    """One release of one class."""

    number: str
    base: Signature | None
    open: bool
    positional: tuple[str, ...]


class Signature:
    """What one class or command accepts, across the releases that a run may use."""

    def __init__(self, key: str, covered: Coverage, base_version: Version) -> None:
        self.key = key
        self.package = key.partition(".")[0]
        self.version = covered.version
        self._covered = covered
        entry = load(self.version.library)[key]
        self._timelines: dict[str, dict[str, Any]] = entry["parameters"]
        self._kept: dict[str, list[str]] = entry.get("kept", {})
        self._defaults: dict[str, Fact[object]] = {}
        self._found: dict[str, list[tuple[_Release, dict[str, Any] | None]]] = {}
        self._releases = [
            shape and _Release(number, _base(shape["base"], base_version), shape["open"], tuple(shape["positional"]))
            for number, shape in zip(covered.releases, covered.values(entry["shape"]), strict=True)
        ]

    @property
    def exists(self) -> bool:
        return any(self._releases)

    def _lookup(self, name: str) -> list[tuple[_Release, dict[str, Any] | None]]:
        """Each release that has the class, with its own parameter of that name, if any."""
        if name not in self._found:
            parameters = self._covered.values(self._timelines.get(name, {}))
            self._found[name] = [(one, own) for one, own in zip(self._releases, parameters, strict=True) if one]
        return self._found[name]

    def _bases(self, name: str) -> list[Signature]:
        """The bases that decide about `name`, in the releases that do not define it themselves."""
        return list(dict.fromkeys(one.base for one, own in self._lookup(name) if one.base and not own))

    def accepts(self, name: str) -> Truth:
        rejected = self.rejects(name)
        return Truth.of(not rejected.value) if rejected.known else Truth.UNKNOWN

    def rejects(self, name: str) -> Fact[bool]:
        """Only a maybe where no tabled release in range accepts the name, but one beyond the tables might."""
        inherited = {base: base.rejects(name) for base in self._bases(name)}
        answers = [
            Fact.of(False) if own or one.open else inherited[one.base] if one.base else Fact.of(True)
            for one, own in self._lookup(name)
        ]
        if all(answer.value is False for answer in answers):
            return Fact.of(False)
        if not all(answer.values == (True,) for answer in answers):
            return Fact.unknown(
                Doubt(f"only some releases of {self.undecided_library(name)} accept `{name}`", Cause.RELEASE)
            )
        decider = next((base for base in inherited if base.ever_accepts(name)), self)
        reason = decider.version.cited("does not accept it")
        if decider.ever_accepts(name):  # removed, or not yet added, which holds for an open-ended range too
            gap = decider._covered.gap if decider._covered.newer else ""
        else:
            gap = self._covered.gap or next((answer.why_unknown for answer in answers if answer.open), "")
        return Fact.maybe(True, gap, reason) if gap else Fact.of(True, reason)

    def accepted_by_newest(self, name: str) -> bool:
        one, own = self._lookup(name)[-1]
        return bool(own or one.open or (one.base and one.base.accepted_by_newest(name)))

    def ever_accepts(self, name: str) -> bool:
        """Whether any tabled release accepts the name, in range or not."""
        return name in self._timelines or any(base.ever_accepts(name) for base in self._bases(name))

    def library(self, name: str) -> str:
        """The library whose version decides about the name."""
        inherited = self._bases(name)
        defined_here = any(own for _, own in self._lookup(name))
        if not defined_here and any(base.ever_accepts(name) for base in inherited):
            return BASE_LIBRARY
        return self.version.library

    def undecided_library(self, name: str) -> str:
        """The library whose releases in range disagree about the name."""
        by_base = any(base.accepts(name) is Truth.UNKNOWN for base in self._bases(name))
        return BASE_LIBRARY if by_base else self.version.library

    def releases_accepting(self, name: str) -> tuple[str, ...]:
        """The tabled releases of `library(name)` that accept the name, in range or not."""
        if self.library(name) != self.version.library:
            return self._bases(name)[-1].releases_accepting(name)
        everything = coverage(self.version.library, Version(self.version.library))
        parameters = everything.values(self._timelines.get(name, {}))
        return tuple(number for number, own in zip(everything.releases, parameters, strict=True) if own)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names that any release in range accepts."""
        own = [name for name, timeline in self._timelines.items() if any(self._covered.values(timeline))]
        bases = dict.fromkeys(one.base for one in self._releases if one and one.base)
        return tuple(dict.fromkeys([*(name for base in bases for name in base.names), *own]))

    @cached_property
    def positional(self) -> tuple[str, ...]:
        """The first parameters, as far as the releases in range agree on their order."""
        orders = [one.base.positional if one.base else one.positional for one in self._releases if one]
        return tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*orders, strict=False)))

    def kind(self, name: str) -> Kind:
        """By the newest release in range that has the name."""
        own: list[Kind] = [parameter["kind"] for _, parameter in self._lookup(name) if parameter]
        return own[-1] if own else next((base.kind(name) for base in self._bases(name)), "other")

    def lacks_attribute(self, name: str) -> bool:
        """Whether it is an argument of other releases that none in range has, even as a plain attribute."""
        is_kept = any(name in (kept or ()) for kept in self._covered.values(self._kept))
        if is_kept or not self.ever_accepts(name) or self.rejects(name).value is not True:
            return False
        return all(base.lacks_attribute(name) for base in self._bases(name) if base.ever_accepts(name))

    def demands(self, name: str, as_flag: bool = True) -> list[Demand | None]:
        """What its value has to be, in each release in range that has it. Off the command line only enums bind."""
        own = [parameter for _, parameter in self._lookup(name) if parameter]
        inherited = [one for base in self._bases(name) for one in base.demands(name, as_flag)]
        return [*inherited, *(one.get("enum") or (one.get("flag") if as_flag else None) for one in own)]

    def gap(self, name: str) -> str:
        """Why the tables may not hold for the library that decides about the name."""
        return self._covered.gap if self.library(name) == self.version.library else self._bases(name)[-1].gap(name)

    def default(self, name: str) -> Fact[object]:
        """The literal default, in the releases in range that have the name."""
        if name not in self._defaults:
            self._defaults[name] = self._default(name)
        return self._defaults[name]

    def _default(self, name: str) -> Fact[object]:
        own = [parameter for _, parameter in self._lookup(name) if parameter]
        inherited = [base.default(name) for base in self._bases(name) if name in base.names]
        values = [value for fact in inherited for value in fact.values]
        values += [parameter["default"] for parameter in own if "default" in parameter]
        distinct = tuple({repr(value): value for value in values}.values())
        reasons = inherited[0].reasons if inherited and not own else (Reason(f"default in {self.version}"),)
        if not distinct or any("default" not in parameter for parameter in own):
            return Fact(distinct, True, reasons, f"{self.key} has no literal default for {name}")
        if own and self._covered.newer and self._default_has_changed(name):
            return Fact(distinct, True, reasons, self._covered.gap)
        varies = Doubt(f"the default for {name} depends on the release of {self.library(name)}", Cause.RELEASE)
        why = next((fact.why_unknown for fact in inherited if fact.open), varies if len(distinct) > 1 else "")
        return Fact(distinct, any(fact.open for fact in inherited), reasons, why)

    def _default_has_changed(self, name: str) -> bool:
        return len({repr(parameter.get("default")) for parameter in self._timelines[name].values() if parameter}) > 1


def signature(key: str, versions: Versions) -> Signature | None:
    """The signature of `trl.SFTConfig`, `llamafactory.train` and so on; None if no release in range has it."""
    library = DISTRIBUTIONS.get(key.partition(".")[0])
    return _signature(key, versions[library], versions[BASE_LIBRARY]) if library else None


def _base(key: str | None, version: Version) -> Signature | None:
    return _signature(key, version, version) if key else None


@lru_cache(maxsize=256)
def _signature(key: str, version: Version, base_version: Version) -> Signature | None:
    if "." not in key or key not in load(version.library):
        return None
    found = Signature(key, coverage(version.library, version), base_version)
    return found if found.exists else None
