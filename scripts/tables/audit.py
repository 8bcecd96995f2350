"""Holds a table against griffe's reading of the same release, so that a new idiom cannot make a name seem absent."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tables.archive import Archive
from tables.surfaces import is_read, module_of
from trainlint.knowledge.binding import Shape
from trainlint.knowledge.namespace import Namespace
from trainlint.knowledge.questions import Use, bad_call
from trainlint.knowledge.surface import Surface


def disagreements(name: str, archive: Archive) -> Iterator[str]:
    """What griffe finds and the table denies."""
    import griffe

    names = Surface({}).namespace(name, archive.version)
    with tempfile.TemporaryDirectory() as folder, archive.opened() as files:
        paths = [path for path in files.namelist() if path.startswith(f"{name}/") and module_of(path)]
        files.extractall(folder, [path for path in paths if is_read(name, path)])
        yield from _denied(griffe.load(name, search_paths=[Path(folder)], allow_inspection=False), names)


def _denied(owner: Any, names: Namespace) -> Iterator[str]:
    for name, member in owner.members.items():
        use = Use(name, (owner.path,), on_instance=True) if owner.is_class else Use(member.path)
        if name.isidentifier() and use.find(names).is_missing:
            yield f"{member.path} is called absent"
        elif member.is_alias:
            continue
        elif member.is_module or member.is_class:
            yield from _denied(member, names)
        elif member.is_function:
            keywords = (one.name for one in member.parameters if "keyword" in one.kind.value)
            taken = tuple(one for one in keywords if not member.parameters[one].kind.value.startswith("variadic"))
            is_bound = "classmethod" in member.labels
            if fault := bad_call(names, use, Shape(0, taken[is_bound:], complete=False)):
                yield f"{member.path}() {fault.misfits[0].message}"
