"""Library versions, exact or as ranges."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from trainlint.model.fact import Truth
from trainlint.model.span import Reason, Span

Release = tuple[int, int, int, int]


def release(text: str) -> Release:
    """The numbers of a version: `0.9.2.dev0` counts as 0.9.2, and `+cu124` is dropped."""
    match = re.match(r"v?(\d{1,9})(?:\.(\d{1,9}))?(?:\.(\d{1,9}))?", text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a version")
    major, minor, patch = (int(part or 0) for part in match.groups())
    return major, minor, patch, 0


def just_after(version: Release) -> Release:
    return version[0], version[1], version[2], 1


TARGET = Reason("given as the target")


@dataclass(frozen=True, slots=True)
class Version:
    """The releases of one library that a run may use: from `low`, and below `high`. None is unbounded."""

    library: str
    low: Release | None = None
    high: Release | None = None
    text: str = ""
    """As a person would write it: `0.15.4` or `>=0.18.6,<0.19`."""
    source: Reason | None = None
    literal: Span | None = None
    """The version number of an exact pin, which a fix may rewrite."""
    folder: str = ""
    """The `site-packages` in which it is installed."""
    extras: tuple[str, ...] = ()
    """Those that the pin names, as in `axolotl[deepspeed]`."""

    @staticmethod
    def exactly(library: str, text: str, source: Reason | None = None, literal: Span | None = None) -> Version:
        return Version(library, release(text), just_after(release(text)), text, source, literal)

    @property
    def exact(self) -> bool:
        return self.low is not None and self.high == just_after(self.low)

    def at_least(self, bound: str) -> Truth:
        """YES or NO only if that holds across the whole range."""
        return self._reaches(release(bound))

    def below(self, bound: str) -> Truth:
        return self.at_least(bound).negated

    def at_most(self, bound: str) -> Truth:
        return self._reaches(just_after(release(bound))).negated

    def between(self, first: str, last: str) -> Truth:
        """Both bounds are inclusive."""
        return min(self.at_least(first), self.at_most(last))

    def _reaches(self, bound: Release) -> Truth:
        if self.low is not None and self.low >= bound:
            return Truth.YES
        return Truth.NO if self.high is not None and self.high <= bound else Truth.UNKNOWN

    def cited(self, part: str = "") -> Reason:
        """The pin as a line of a finding: `deepspeed 0.15.4 <part>`."""
        text = f"{self} {part}".rstrip()
        if self.source and not self.source.span:
            text += f" ({self.source.text})"
        return Reason(text, self.source.span if self.source else None, is_pin=True)

    def __str__(self) -> str:
        return f"{self.library} {self.text}" if self.text else f"{self.library} (version unknown)"


@dataclass(frozen=True)
class Versions:
    """Versions by normalised distribution name (`flash-attn`, `ms-swift`). A library not listed is unknown."""

    libraries: Mapping[str, Version] = field(default_factory=dict)

    def __getitem__(self, library: str) -> Version:
        return self.libraries.get(library) or Version(library)

    def replacing(self, version: Version) -> Versions:
        return Versions({**self.libraries, version.library: version})
