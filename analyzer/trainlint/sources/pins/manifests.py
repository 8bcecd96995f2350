"""One parser for each kind of file that declares dependencies. What does not parse declares nothing."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainlint.model import Node
from trainlint.sources.documents import parse_document
from trainlint.sources.pins.requirement import Pin, conda_pin, exact_pin, pip_pin, placed, poetry_pin
from trainlint.sources.text import Text, decode

MAX_PINS = 500
"""Of training libraries, in one file or list."""

_LINE = re.compile(r"#[^\r\n]*|\S(?:[^\r\n\\]|\\\r?\n?)*")
_INCLUDE = re.compile(r"(?:-[rc]|--requirement|--constraint)[\s=]*(\S+)")
_EDITABLE = re.compile(r"^(?:-e|--editable)[\s=]*")
_TAIL = re.compile(r"\s(?:#|--?[A-Za-z])|\\\r?\n\s+--")
_LOCKED = re.compile(r'^name = "([\w.-]+)"\r?\nversion = "([^"\r\n]+)"', re.MULTILINE)
_CFG_LINE = re.compile(
    r"^(?:\[(?P<section>[^\r\n]*)\]|(?P<key>[\w.-]+)[ \t]*[=:])?[ \t]*(?P<value>[^\r\n#]*)", re.MULTILINE
)


@dataclass(frozen=True, slots=True)
class Manifest:
    pins: tuple[Pin, ...] = ()
    includes: tuple[str, ...] = ()
    """Requirements files, relative to this file's folder."""
    project: str = ""
    """The name of the package that this file builds."""


def parse_requirements(path: str, content: bytes) -> Manifest:
    text = decode(path, content)
    pins: list[Pin] = []
    includes = []
    for line in _LINE.finditer(text.content):
        if include := _INCLUDE.match(line[0]):
            includes.append(include[1])
        elif not line[0].startswith("#"):
            written = _TAIL.split(line[0], maxsplit=1)[0].rstrip("\\ \t\r\n")
            pins += placed(_line_pin(written), text, line.start(), line.start() + len(written))
        if len(pins) >= MAX_PINS:
            break
    return Manifest(tuple(pins), tuple(includes))


def _line_pin(written: str) -> Pin | None:
    if re.fullmatch(r"[\w.-]+=\d[\w.]*=\S+", written):
        return conda_pin(written)  # As `conda list --export` writes it.
    return pip_pin(_EDITABLE.sub("", re.sub(r"\\\r?\n", "", written)))


def parse_lock(path: str, content: bytes) -> Manifest:
    """uv, Poetry, PDM and pylock all write the version under the name. Parsing megabytes of TOML would be slow."""
    text = decode(path, content)
    entries = _LOCKED.finditer(text.content)
    return Manifest(tuple(pin for at in entries for pin in placed(exact_pin(at[1], at[2]), text, *at.span())))


def parse_pipfile_lock(path: str, content: bytes) -> Manifest:
    text = decode(path, content)
    root = parse_document(path, text.content, "json").root or Node(None)
    pins: list[Pin] = []
    for group in ("default", "develop"):
        for name, entry in (root.get(group) or Node(None)).entries.items():
            version = entry.get("version")
            if version and version.span and isinstance(version.value, str):
                pins += placed(pip_pin(name + version.value), text, *text.offsets(version.span))
    return Manifest(tuple(pins))


def parse_conda(path: str, content: bytes) -> Manifest:
    if b"dependencies" not in content:
        return Manifest()
    text = decode(path, content)
    root = parse_document(path, text.content, "yaml").root or Node(None)
    pins: list[Pin] = []
    includes = []
    for dependency in _items(root.get("dependencies")):
        for item in (dependency, *_items(dependency.get("pip"))):
            if not isinstance(item.value, str) or not item.span:
                continue
            if include := _INCLUDE.match(item.value):
                includes.append(include[1].removeprefix("file:"))
            pin = conda_pin(item.value) if item is dependency else _line_pin(item.value)
            pins += placed(pin, text, *text.offsets(item.span))
    return Manifest(tuple(pins), tuple(includes))


def _items(node: Node | None) -> tuple[Node, ...]:
    return node.value if node and isinstance(node.value, tuple) else ()


def parse_setup_cfg(path: str, content: bytes) -> Manifest:
    text = decode(path, content)
    pins: list[Pin] = []
    section = key = project = ""
    for line in _CFG_LINE.finditer(text.content):
        section, key, value = line["section"] or section, line["key"] or key, line["value"].rstrip()
        is_extra = section == "options.extras_require"
        if section == "metadata" and line["key"] == "name":
            project = value
        elif is_extra or (section, key) == ("options", "install_requires"):
            pins += placed(pip_pin(value), text, line.start("value"), line.start("value") + len(value), is_extra)
    return Manifest(tuple(pins), project=project)


def parse_pyproject(path: str, content: bytes) -> Manifest:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = decode(path, content)
    try:
        data = tomllib.loads(text.content)
    except (ValueError, RecursionError):
        return Manifest()
    project, poetry = _table(data, "project"), _table(data, "tool", "poetry")
    pins = list(_listed_pins(text, project.get("dependencies"), conditional=False))
    for group in (*_table(project, "optional-dependencies").values(), *_table(data, "dependency-groups").values()):
        pins += _listed_pins(text, group, conditional=True)
    # An override replaces what the lists say, so both stay possible.
    pins += _listed_pins(text, _table(data, "tool", "uv").get("override-dependencies"), conditional=True)
    pins += _poetry_pins(text, _table(poetry, "dependencies"), conditional=False)
    for group in _table(poetry, "group").values():
        pins += _poetry_pins(text, _table(group, "dependencies"), conditional=True)
    name = project.get("name", poetry.get("name"))
    return Manifest(tuple(pins), project=name if isinstance(name, str) else "")


def _table(data: object, *keys: str) -> dict[str, Any]:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def _listed_pins(text: Text, requirements: object, conditional: bool) -> Iterator[Pin]:
    for requirement in requirements[:MAX_PINS] if isinstance(requirements, list) else ():
        if isinstance(requirement, str) and (pin := pip_pin(requirement)):
            written = re.escape(requirement).replace('"', r'\\?"')
            yield from placed(pin, text, *_locate(text, rf"""[^#\r\n]*?["']({written})["']"""), conditional)


def _poetry_pins(text: Text, dependencies: dict[str, Any], conditional: bool) -> Iterator[Pin]:
    for name, declared in dependencies.items():
        for choice in declared if isinstance(declared, list) else [declared]:
            options = _table(choice)
            constraint = choice if isinstance(choice, str) else options.get("version", options.get("tag", ""))
            if pin := poetry_pin(name, str(constraint)):
                marked = conditional or not options.keys().isdisjoint(("markers", "python", "platform"))
                yield from placed(pin, text, *_locate(text, rf'[ \t]*("?{re.escape(name)}"?[ \t]*=[^\r\n]*)'), marked)


def _locate(text: Text, line_pattern: str) -> tuple[int, int]:
    """tomllib keeps no positions, so the text is looked up again."""
    match = re.search("^" + line_pattern, text.content, re.MULTILINE)
    return match.span(1) if match else (0, 0)
