"""What a framework's release requires of the libraries under it. scripts/framework_ranges.py writes the table."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from trainlint.knowledge.requirements import requirements
from trainlint.model import Reason, Version, Versions
from trainlint.sources.pins.ranges import narrowed, spanning, spelt
from trainlint.sources.pins.requirement import pip_pin


def with_framework_ranges(versions: Versions, framework: str) -> Versions:
    """Narrows what is not pinned. A release that is not in the table narrows nothing, nor does a development one."""
    installed = versions["ms-swift" if framework == "swift" else framework]
    if not installed.low or not installed.exact or "dev" in installed.text:
        return versions
    for limit in _requirements(installed.library, spelt(installed.low), installed.extras):
        versions = versions.replacing(narrowed(versions[limit.library], limit))
    return versions


@cache
def _requirements(framework: str, version: str, extras: tuple[str, ...]) -> tuple[Version, ...]:
    by_library: dict[str, list[Version]] = {}
    for pin in filter(None, map(pip_pin, requirements(framework, version, extras))):
        by_library.setdefault(pin.version.library, []).append(pin.version)
    source = Reason(f"required by {framework} {version}")
    return tuple(replace(spanning(choices), source=source) for choices in by_library.values())
