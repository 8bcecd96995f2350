"""One requirement, as pip, Poetry or conda spells it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename

from trainlint.model import Reason, Version
from trainlint.model.versions import TARGET
from trainlint.sources.pins.libraries import LIBRARIES, normalise
from trainlint.sources.pins.ranges import Clause, from_clauses, spanning
from trainlint.sources.text import Text

MAX_REQUIREMENT_LENGTH = 1_000

_NAME = re.compile(r"[A-Za-z0-9][\w.-]*")
_VERSION = r"\d+\.\d+(?:\.\d+)?(?:\.?(?:a|b|rc|dev|post)\d+)*"
_ARCHIVE = re.compile(r"(?<![^/ ])[^/\s]+(?:\.whl|\.tar\.gz)")
_REPOSITORY = re.compile(r"git\+\S*/(?P<name>[\w.-]+?)(?:\.git)?/?(?:@[^\s/#]+)?(?:[#\s;]|$)")
_EGG = re.compile(r"[#&]egg=(?P<name>[\w.]+(?:-[A-Za-z]\w*)*)")
_TAG = re.compile(rf"(?:@|/archive/(?:refs/tags/)?)v?(?P<version>{_VERSION})(?:\.zip|\.tar\.gz|(?=[#\s;]|$))")
_CLAUSE = re.compile(r"(===?|[<>!~]=|[<>=^~])?\s*(v?\d[\w.*+]*)")


@dataclass(frozen=True, slots=True)
class Pin:
    version: Version
    conditional: bool = False
    """It applies only under an environment marker, or with an extra."""
    opaque: bool = False
    """It names a commit or a branch, which may be any version."""


def parse_target(text: str) -> Version:
    """A version that the user states, such as `deepspeed==0.15.4` or `torch>=2.4`."""
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        requirement = None
    if requirement is None or not requirement.specifier:
        raise ValueError(f"{text!r} is not a library and a version, such as deepspeed==0.15.4")
    library = normalise(requirement.name)
    if library not in LIBRARIES:
        from difflib import get_close_matches

        close = get_close_matches(library, LIBRARIES, 1)
        hint = f"did you mean {close[0]}?" if close else f"expected one of {', '.join(sorted(LIBRARIES))}"
        raise ValueError(f"no check depends on the version of {requirement.name!r}; {hint}")
    clauses = [(clause.operator, clause.version) for clause in requirement.specifier]
    try:
        return from_clauses(library, clauses, TARGET)
    except ValueError as error:
        raise ValueError(f"{text!r}: {error}") from None


def pip_pin(line: str) -> Pin | None:
    """None for another library, and for what is no requirement."""
    if len(line) > MAX_REQUIREMENT_LENGTH:
        return None
    if "@" in line or "/" in line or ".whl" in line:
        return _url_pin(line)
    try:
        requirement = Requirement(line)
        pin = _alternatives(requirement.name, [[(clause.operator, clause.version) for clause in requirement.specifier]])
        extras = tuple(sorted(map(canonicalize_name, requirement.extras)))
        return pin and Pin(replace(pin.version, extras=extras), conditional=requirement.marker is not None)
    except (ValueError, SyntaxError, RecursionError):
        return None


def poetry_pin(name: str, constraint: str) -> Pin | None:
    return _alternatives(name, [[(op or "==", text) for op, text in clauses] for clauses in _split(constraint)])


def conda_pin(spec: str) -> Pin | None:
    """`channel::name=2.1=build`. With `=` or no operator, a short version stands for all that start with it."""
    spec = spec.rpartition("::")[2]
    name = _NAME.match(spec)
    if not name:
        return None
    constraint = re.sub(r"(?<=[\w*])(?:=|\s+(?![<>=!|,\s])).*", "", spec[name.end() :].strip())
    alternatives = [
        [
            ("==", text.rstrip(".*") + ".*" * (text.count(".") < 2 or "*" in text)) if op in ("", "=") else (op, text)
            for op, text in clauses
        ]
        for clauses in _split(constraint)
    ]
    return _alternatives(name[0], alternatives)


def exact_pin(name: str, version: str) -> Pin | None:
    return _alternatives(name, [[("==", version)]])


def placed(pin: Pin | None, text: Text, start: int, end: int, conditional: bool = False) -> list[Pin]:
    """The pin, if there is one, citing the text between those offsets."""
    if pin is None:
        return []
    number = text.content.rfind(pin.version.text, start, end) if pin.version.exact else -1
    literal = text.span(number, number + len(pin.version.text)) if number >= 0 else None
    source = Reason(f"{pin.version} is required here", text.span(start, end))
    version = replace(pin.version, source=source, literal=literal)
    return [replace(pin, version=version, conditional=pin.conditional or conditional)]


def _split(constraint: str) -> list[list[Clause]]:
    return [_CLAUSE.findall(part) for part in re.split(r"\|+", constraint[:MAX_REQUIREMENT_LENGTH])]


def _alternatives(name: str, alternatives: list[list[Clause]]) -> Pin | None:
    library = normalise(name)
    if library not in LIBRARIES:
        return None
    try:
        return Pin(spanning([from_clauses(library, clauses) for clauses in alternatives]))
    except ValueError:
        return None


def _url_pin(line: str) -> Pin | None:
    """pip's own forms, which PEP 508 does not cover: a path, or a URL with or without a name."""
    name, version = _archive(line)
    named = re.match(r"(?P<name>[\w.-]+)\s*(?:\[[^\]]*\]\s*)?@", line)
    found = named or (None if name else _EGG.search(line) or _REPOSITORY.search(line))
    if (library := normalise(found["name"] if found else name)) not in LIBRARIES:
        return None
    version = version or (tag["version"] if (tag := _TAG.search(line)) else "")
    pin = exact_pin(library, version) if version else None
    return replace(pin or Pin(Version(library), opaque=True), conditional=";" in line)


def _archive(line: str) -> tuple[str, str]:
    """The name and version of a wheel or sdist that the line names; empty without one."""
    file = unquote(found[0]) if (found := _ARCHIVE.search(line)) else ""
    try:
        name, version, *_ = parse_wheel_filename(file) if file.endswith(".whl") else parse_sdist_filename(file)
    except ValueError:
        return "", ""
    return name, version.public
