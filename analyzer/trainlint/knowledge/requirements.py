"""What releases require of each other: the pins that clash, and those that have to move along with one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from trainlint.knowledge.bad_versions import bad_sets
from trainlint.knowledge.releases import TRL_FOR_TRANSFORMERS_5
from trainlint.knowledge.tables import load
from trainlint.model import Finding, Remedy, SetVersion, Truth, Version, Versions
from trainlint.model.versions import Release, release

_ANY_RUN = frozenset({"trainer", "imports-peft", "imports-deepspeed"})
"""The triggers of the bad sets that hardly any run avoids."""


def requirements(library: str, version: str, extras: Iterable[str] = ()) -> list[str]:
    """The lines of this very release's metadata; none for a release that is not tabled."""
    rows = load("framework_ranges").get(library, {})
    row: dict[str, Any] = next((row for number, row in rows.items() if release(number) == release(version)), {})
    return [*row.get("requires", ()), *(line for extra in extras for line in row.get("extras", {}).get(extra, ()))]


def clashes(versions: Versions) -> Iterator[tuple[Version, str, Version]]:
    """Each exact pin with a line of its metadata, and the version that this line rules out."""
    from packaging.requirements import Requirement

    released = {name: one for name, one in versions.libraries.items() if one.text and "dev" not in one.text}
    # The table has what transformers checks as it runs, which an installer does not see.
    for pin in (one for one in released.values() if one.exact and one.library != "transformers"):
        for line in requirements(pin.library, pin.text, pin.extras):
            wanted = Requirement(line)
            other = released.get(wanted.name.lower().replace("_", "-"))
            if other and not wanted.marker and any(_excludes(c.operator, c.version, other) for c in wanted.specifier):
                yield pin, line, other


def _excludes(operator: str, bound: str, version: Version) -> bool:
    if "*" in bound:
        return False
    if operator == "!=":
        return version.text == bound
    too_old = operator in (">=", ">", "==", "~=") and version.at_least(bound) is Truth.NO
    too_new = operator in ("<=", "==") and version.at_most(bound) is Truth.NO
    return too_old or too_new or (operator == "<" and version.below(bound) is Truth.NO)


def ways_out(pin: Version, other: Version, versions: Versions) -> Iterator[Remedy]:
    """For each of two pins that clash, the nearest release that lets the other stay, with all that moves along."""
    for moving, staying in ((other, pin), (pin, other)):
        kept = {staying.library: staying.text} if staying.exact else {}
        fitting = [one for one in _releases(moving.library) if kept and _fits(moving.library, one, kept)]
        nearest = next((one for one in fitting if moving.low and release(one) > moving.low), fitting and fitting[-1])
        if isinstance(nearest, str):
            change = SetVersion(moving.library, nearest)
            if whole := completed(Remedy(f"install {moving.library} {nearest}", (change,)), versions):
                yield whole


def with_whole_sets(finding: Finding, versions: Versions) -> Finding:
    """Each of its remedies names every pin that it moves. One that no set of pins allows is dropped."""
    remedies, advice = [], finding.help
    for remedy in finding.remedies:
        if whole := completed(remedy, versions):
            remedies.append(whole)
            advice = advice.replace(remedy.title, whole.title)
    return replace(finding, remedies=tuple(remedies), help=advice)


def completed(remedy: Remedy, versions: Versions) -> Remedy | None:
    """Each pin that clashes with a moved one goes to the nearest release that fits, and may move others in turn."""
    moved = {change.library: change.version for change in remedy.changes if isinstance(change, SetVersion)}
    asked = len(moved)
    pins = [pin for pin in versions.libraries.values() if pin.text]
    while stuck := next((pin for pin in pins if pin.library not in moved and not _can_stay(pin, moved)), None):
        fitting = [one for one in _releases(stuck.library) if _fits(stuck.library, one, moved)]
        if not fitting:
            return None
        later = (one for one in fitting if stuck.low and release(one) > stuck.low)
        moved[stuck.library] = next(later, fitting[-1])
    added = [SetVersion(library, version) for library, version in list(moved.items())[asked:]]
    along = " and ".join(f"{change.library} {change.version}" for change in added)
    return replace(remedy, title=f"{remedy.title} with {along}", changes=(*remedy.changes, *added)) if added else remedy


def _can_stay(pin: Version, moved: dict[str, str]) -> bool:
    if not moved:
        return True
    in_range = (
        [pin.text] if pin.exact else [one for one in _releases(pin.library) if pin.between(one, one) is not Truth.NO]
    )
    return not in_range or any(_fits(pin.library, one, moved) for one in in_range)


def _fits(library: str, version: str, moved: dict[str, str]) -> bool:
    return not any(_clash(library, version, *other) for other in moved.items())


@cache
def _clash(library: str, version: str, other: str, its_version: str) -> bool:
    pair = {library: Version.exactly(library, version), other: Version.exactly(other, its_version)}
    is_bad = any(
        all(bound.library in pair and bound.holds(pair[bound.library]) is Truth.YES for bound in bad.bounds)
        for bad in bad_sets()
        if _ANY_RUN.issuperset(bad.triggers)
    )
    return is_bad or not (_allows(library, version, pair[other]) and _allows(other, its_version, pair[library]))


def _allows(library: str, version: str, other: Version) -> bool:
    """By the last tabled release up to this one. Several lines for one library are for different platforms."""
    from packaging.requirements import Requirement

    is_old_trl = library == "trl" and release(version) < release(TRL_FOR_TRANSFORMERS_5)
    if is_old_trl and other.library == "transformers" and other.at_least("5") is Truth.YES:
        return False
    rows = [
        row for number, row in load("framework_ranges").get(library, {}).items() if release(number) <= release(version)
    ]
    lines = [line for line in (rows[-1]["requires"] if rows else ()) if line.startswith(other.library)]
    return not lines or any(Requirement(line).specifier.contains(_spelt(release(other.text))) for line in lines)


@cache
def _releases(library: str) -> list[str]:
    """Oldest first. Of a library without a table, those that the other tables ask for."""
    ranges = load("framework_ranges")
    if library in ranges or library in ("accelerate", "deepspeed"):
        return sorted(ranges.get(library) or load(library)["releases"], key=release)
    lines = {line for rows in ranges.values() for row in rows.values() for line in row["requires"]}
    named = [found[1] for line in lines if (found := re.match(rf"{library}\b.*[>=]=([\d.]+)", line))]
    named += [number for bad in bad_sets() for name, number in bad.ways_out if name == library]
    return [_spelt(one) for one in sorted(set(map(release, named)))]


def _spelt(numbers: Release) -> str:
    return ".".join(map(str, numbers[:3]))
