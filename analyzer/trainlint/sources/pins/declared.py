"""What the files of one folder declare, taken together."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from trainlint.model import Reason, Version
from trainlint.sources.pins import manifests
from trainlint.sources.pins.installs import parse_dockerfile
from trainlint.sources.pins.libraries import LIBRARIES, normalise, packages_of
from trainlint.sources.pins.manifests import Manifest
from trainlint.sources.pins.ranges import holds, spanning
from trainlint.sources.pins.requirement import Pin
from trainlint.sources.pins.setup_script import parse_setup_script
from trainlint.sources.text import decode
from trainlint.sources.workspace import Unreadable, Workspace

MAX_REQUIREMENTS_FILES = 100
"""For one folder, includes counted."""

CHECKOUT = "this is a checkout of"

Parser = Callable[[str, bytes], Manifest]

_PARSERS: dict[str, Parser] = {
    r"(?:.*[-_.])?(?:requirements?|constraints).*\.(?:txt|in|lock)": manifests.parse_requirements,
    r"(?:uv|poetry|pdm)\.lock|pylock(?:\..+)?\.toml": manifests.parse_lock,
    r"pipfile\.lock": manifests.parse_pipfile_lock,
    r"pyproject\.toml": manifests.parse_pyproject,
    r"setup\.py": parse_setup_script,
    r"setup\.cfg": manifests.parse_setup_cfg,
    r"(?:.*[-_.])?(?:environment|env|conda)(?:[-_.].*)?\.ya?ml": manifests.parse_conda,
}
_MANIFEST_NAME = re.compile("|".join(f"({pattern})" for pattern in _PARSERS), re.IGNORECASE)
# Pins for another machine or another job do not narrow the range that the project gives for training.
_SIDE_PURPOSE = re.compile(
    r"(?<![a-z])(?:dev|tests?|docs?|ci|lint|npu|xpu|hpu|tpu|rocm|amd|cpu|mac(?:os)?|win(?:dows)?|eval|vllm|sglang"
    r"|infer(?:ence)?|demo|web|serv(?:e|ing)|deploy|optional|extras?)(?![a-z])"
)
# Any other file in a package's `requirements/` folder is one of its optional features.
_MAIN_PURPOSE = re.compile(r"base|main|core|common|train|framework|runtime|requirements|deepspeed|torch|prod|default")
_NUMBER = r"(\d{1,9}\.\d+[\w.+]*)"
_OWN_VERSION = re.compile(rf"""^[ \t]*(?:__version__|VERSION|version) *= *["']{_NUMBER}["']|\A{_NUMBER}\s*\Z""", re.M)


def folder_pins(workspace: Workspace, folder: str) -> dict[str, list[Pin]]:
    """By library. In a checkout of a library, its own version stands in for any pin of it."""
    by_library: dict[str, list[Pin]] = {}
    projects = set()
    for manifest, on_the_side in _manifests(workspace, folder):
        projects.add(normalise(manifest.project))
        for pin in manifest.pins[: manifests.MAX_PINS]:
            by_library.setdefault(pin.version.library, []).append(
                replace(pin, conditional=True) if on_the_side else pin
            )
    for pin in _image_pins(workspace, folder):
        if not any(other.version.text or other.opaque for other in by_library.get(pin.version.library, ())):
            by_library[pin.version.library] = [pin]
    for library in sorted(projects & LIBRARIES):
        if version := _own_version(workspace, folder, library):
            by_library[library] = [Pin(version)]
    return by_library


def agreed(pins: Sequence[Pin]) -> Version:
    """An exact pin settles the ranges that hold it. Whatever conflicts, or depends on the machine, is spanned."""
    firm = [pin.version for pin in pins if pin.version.exact and not pin.conditional]
    if firm:
        rivals = (pin.version for pin in pins if not any(holds(pin.version, version) for version in firm))
        return spanning([*firm, *rivals])
    # A bare name adds nothing to a range that always applies.
    bounded = any(pin.version.text and not pin.conditional for pin in pins)
    return spanning([pin.version for pin in pins if pin.version.text or pin.opaque or not bounded])


def _image_pins(workspace: Workspace, folder: str) -> list[Pin]:
    """A Dockerfile's count only for libraries that no manifest bounds. Its last install stands."""
    path = os.path.join(folder, "Dockerfile")
    try:
        return list(reversed(workspace.parsed(path, parse_dockerfile).pins)) if workspace.is_file(path) else []
    except Unreadable:
        return []


def _manifests(workspace: Workspace, folder: str) -> Iterator[tuple[Manifest, bool]]:
    pending = sorted(_manifest_files(workspace, folder), key=lambda entry: entry[2])
    seen: set[str] = set()
    while pending and len(seen) < MAX_REQUIREMENTS_FILES:
        path, parser, on_the_side = pending.pop(0)
        if path in seen:
            continue
        seen.add(path)
        try:
            manifest = workspace.parsed(path, parser)
        except Unreadable:
            continue
        yield manifest, on_the_side
        included = (os.path.normpath(os.path.join(os.path.dirname(path), name)) for name in manifest.includes)
        pending[:0] = [(path, manifests.parse_requirements, on_the_side) for path in included]


def _manifest_files(workspace: Workspace, folder: str) -> Iterator[tuple[str, Parser, bool]]:
    parsers = list(_PARSERS.values())
    is_package = any(workspace.is_file(os.path.join(folder, name)) for name in ("pyproject.toml", "setup.py"))
    # The listing of a crowded folder is cut short, so the usual names are asked for outright.
    for name in dict.fromkeys(("requirements.txt", "pyproject.toml", *workspace.list_dir(folder))):
        path = os.path.join(folder, name)
        if name == "requirements":
            for inner in workspace.list_dir(path, MAX_REQUIREMENTS_FILES):
                if inner.endswith((".txt", ".in")):
                    is_extra = is_package and not _MAIN_PURPOSE.search(inner)
                    on_the_side = is_extra or bool(_SIDE_PURPOSE.search(inner))
                    yield os.path.join(path, inner), manifests.parse_requirements, on_the_side
        elif name.endswith(("txt", "in", "lock", "ml", "py", "cfg")) and (match := _MANIFEST_NAME.fullmatch(name)):
            yield path, parsers[(match.lastindex or 1) - 1], bool(_SIDE_PURPOSE.search(name.lower()))


def _own_version(workspace: Workspace, folder: str, library: str) -> Version | None:
    modules = ("version.py", "extras/env.py", "__init__.py")
    packages = packages_of(library)
    sources = [f"{parent}{package}/{module}" for parent in ("src/", "") for package in packages for module in modules]
    for name in ("VERSION", "version.txt", *sources, "pyproject.toml", "setup.py"):
        path = os.path.normpath(os.path.join(folder, name))
        try:
            text = decode(path, workspace.read_bytes(path))
        except Unreadable:
            continue
        if match := _OWN_VERSION.search(text.content):
            group = 1 if match[1] else 2
            source = Reason(f"{CHECKOUT} {library} {match[group]}", text.span(*match.span(group)))
            return Version.exactly(library, match[group], source)
    return None
