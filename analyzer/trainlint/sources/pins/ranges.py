"""Arithmetic on version ranges."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from trainlint.model import Reason, Version
from trainlint.model.versions import Release, just_after, release

Clause = tuple[str, str]
"""An operator and a version, such as `(">=", "2.1")`. Besides pip's operators there are Poetry's `^` and `~`."""


def from_clauses(library: str, clauses: Iterable[Clause], source: Reason | None = None) -> Version:
    """Exclusions are dropped, which only widens the range. Raises ValueError if no release fits."""
    clauses = [clause for clause in clauses if clause[0] != "!="]
    bounds = [_bounds(*clause) for clause in clauses]
    low = max((low for low, _ in bounds if low), default=None)
    high = min((high for _, high in bounds if high), default=None)
    if low and high and low >= high:
        raise ValueError("no release fits that range")
    pinned = next((text for operator, text in clauses if operator in ("==", "===") and "*" not in text), None)
    return Version.exactly(library, pinned, source) if pinned else _between(library, low, high, source)


def spanning(versions: Sequence[Version]) -> Version:
    """The narrowest range that holds them all."""
    lows, highs = [version.low for version in versions], [version.high for version in versions]
    low = min(filter(None, lows)) if all(lows) else None
    high = max(filter(None, highs)) if all(highs) else None
    widest = next((version for version in versions if (version.low, version.high) == (low, high)), None)
    return widest or _between(versions[0].library, low, high, versions[0].source)


def narrowed(version: Version, limit: Version) -> Version:
    """The part of `version` within `limit`; all of `version` if they have nothing in common."""
    low = max(filter(None, (version.low, limit.low)), default=None)
    high = min(filter(None, (version.high, limit.high)), default=None)
    if (low and high and low >= high) or holds(limit, version):
        return version
    return limit if holds(version, limit) else _between(version.library, low, high, limit.source)


def holds(outer: Version, inner: Version) -> bool:
    above = outer.low is None or (inner.low is not None and inner.low >= outer.low)
    return above and (outer.high is None or (inner.high is not None and inner.high <= outer.high))


def _bounds(operator: str, text: str) -> tuple[Release | None, Release | None]:
    version = release(text)
    numbers = re.split(r"[^\d.]", text.lstrip("v"))[0].rstrip(".")
    parts = numbers.count(".") + 1
    # 2.5.9.post1 counts as 2.5.9, so a strict bound on it must still admit that release.
    strict = numbers == text.lstrip("v") and parts <= 3
    if operator in (">", ">="):
        return just_after(version) if operator == ">" and strict else version, None
    if operator in ("<", "<="):
        return None, version if operator == "<" and strict else just_after(version)
    if operator == "~=":
        return version, _next(version, max(parts - 1, 1))
    if operator == "~":
        return version, _next(version, min(parts, 2))
    if operator == "^":
        return version, _next(version, next((index + 1 for index in range(min(parts, 3)) if version[index]), parts))
    return version, _next(version, parts if "*" in text else 3)


def _next(version: Release, kept: int) -> Release:
    """The first release that differs in the first `kept` numbers."""
    if kept >= 3:
        return just_after(version)
    return (version[0] + 1, 0, 0, 0) if kept == 1 else (version[0], version[1] + 1, 0, 0)


def _between(library: str, low: Release | None, high: Release | None, source: Reason | None) -> Version:
    if low and high == just_after(low):
        return Version.exactly(library, spelt(low), source)
    lower = (">" if low[3] else ">=") + spelt(low) if low else ""
    upper = ("<=" if high[3] else "<") + spelt(high) if high else ""
    return Version(library, low, high, ",".join(filter(None, (lower, upper))), source)


def spelt(version: Release) -> str:
    return ".".join(map(str, version[:3]))
