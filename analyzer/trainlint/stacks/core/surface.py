"""Holds each outside name that a run imports, reads or calls against the releases that it may use."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Set
from dataclasses import replace
from functools import lru_cache
from typing import Any

from trainlint.knowledge import questions
from trainlint.knowledge.binding import Shape
from trainlint.knowledge.flash_kernels import UNPAD
from trainlint.knowledge.questions import Use
from trainlint.knowledge.signatures import signature
from trainlint.knowledge.surface import FRAMEWORKS, PACKAGES, Surface, Verdict, is_set_on_others
from trainlint.model import Cause, Crash, Doubt, ImportedName, Mismatch, Span, Truth, Version
from trainlint.script.interfaces import Interfaces
from trainlint.script.objects import Class, Instance, Super
from trainlint.script.process import VERSIONS
from trainlint.script.values import OPEN, Call, External, Site, Value, may_be_missing, remembered
from trainlint.sources.pins.installed import Installed
from trainlint.stacks.core.copies import code_has, is_rewritten
from trainlint.stacks.core.state import RunState

_MAY_BE_TABLED = (Instance, External, Class, Super)
_FILLS_SYS_MODULES = r"\bmodules(\[[^\n]*\] *=[^=]|\.setdefault|\.update)|\bmeta_path\b"


class Releases(Interfaces):
    def __init__(self, state: RunState) -> None:
        self.state, self.ev = state, state.ev
        self._built: tuple[Value | None, Surface] | None = None
        self._callees: dict[ast.AST, Use] = {}

    @property
    def surface(self) -> Surface:
        process = self.ev.process
        if not self._built or self._built[0] is not process.changes.slots.get(VERSIONS):
            versions = process.versions.libraries
            folders = {name: versions[library].folder for name, library in PACKAGES.items() if library in versions}
            installed = {
                name: Installed(process.workspace, folder)
                for name, folder in folders.items()
                if folder and process.workspace.is_file(os.path.join(folder, name, "__init__.py"))
            }
            built = Surface(versions, installed) if installed else _tabled(tuple(versions.items()))
            self._built = process.changes.slots.get(VERSIONS), built
        return self._built[1]

    def imports(self, module: str, site: Site) -> None:
        verdict = self.surface.ask(questions.missing_module, module) if _is_tabled(module) else None
        if verdict and not code_has(self.ev, _FILLS_SYS_MODULES):
            crash = Crash("library-name", "ModuleNotFoundError", f"No module named '{verdict.fault}'", span=site.span)
            is_from = isinstance(site.node, ast.ImportFrom)
            written = _span_of(site, rf"from +({re.escape(module)})\b") if is_from else None
            self.report(verdict, crash, Mismatch("", module, written=written), "has no such module")

    def reads(self, owner: Value, name: str, site: Site) -> None:
        if isinstance(owner, _MAY_BE_TABLED) and (use := self._use(owner, name)):
            self._read(owner, use, name, site)

    def _read(self, owner: Value, use: Use, name: str, site: Site) -> None:
        if not (verdict := self._missing(owner, use)):
            return
        if isinstance(site.node, ast.ImportFrom):
            index = [alias.name for alias in site.node.names].index(name)
            written, imported = _span_of(Site(site.module, site.node.names[index]), r"(\w+)"), _imported(site, index)
            crash = Crash("library-name", "ImportError", f"cannot import name '{name}' from '{site.node.module}'")
        else:
            span, imported = site.span, None
            written = replace(span, line=span.end_line, column=span.end_column - len(name))
            crash = Crash("library-name", "AttributeError", f"{_described(owner)} has no attribute '{name}'")
        if isinstance(owner, Instance) and name in owner.never_has:
            verdict = replace(verdict, doubt="")  # No other code, and no later release, will add it.
        elif isinstance(owner, Instance) and owner.exposed:
            verdict = replace(verdict, doubt=verdict.doubt or "whether code that is not followed sets it")
        subject = f"{use.bases[0]}.{name}" if use.bases else use.name
        mismatch = Mismatch("", subject, written=written, imported=imported, bases=use.bases)
        self.report(verdict, replace(crash, name=name, span=written), mismatch, "does not have it")

    def lacks(self, owner: Value, name: str) -> bool:
        use = self._use(owner, name)
        verdict = self._missing(owner, use) if use else None
        return bool(verdict and verdict.everywhere and not is_rewritten(self.ev, PACKAGES[verdict.package], name))

    def may_lack(self, owner: Value, name: str) -> bool:
        if not isinstance(owner, External) or not _is_tabled(owner.name):
            return False
        return self.surface.has(f"{owner.name}.{name}") is not Truth.YES

    def calls(self, owner: Value, name: str, call: Call) -> None:
        if not isinstance(owner, _MAY_BE_TABLED) or not (use := self._use(owner, name)):
            return
        assert call.site and isinstance(call.site.node, ast.Call)
        if name:
            self._read(owner, use, name, Site(call.site.module, call.site.node.func))
        if use.on_instance and use.bases[0].startswith("torch.optim."):  # It may have been wrapped.
            return
        self._callees[call.site.node] = use
        keywords = tuple([keyword for keyword, value in call.keywords.items() if not may_be_missing(value)])
        self._fit(use, name, call, _shape(call.site.node, keywords))

    def configures(self, callee: Value, call: Call, may_be_short: Set[str] = frozenset()) -> None:
        if isinstance(callee, _MAY_BE_TABLED) and (use := self._use(callee, "")):
            keywords = tuple([keyword for keyword, value in call.keywords.items() if not may_be_missing(value)])
            self._fit(use, "", call, Shape(0, keywords, complete=False), may_be_short)

    def _fit(self, use: Use, name: str, call: Call, shape: Shape, may_be_short: Set[str] = frozenset()) -> None:
        verdict = self.surface.ask(questions.bad_call, use, shape)
        if not verdict or self._has_argument_table(use, verdict):
            return
        subject = f"{use.bases[0]}.{name}".rstrip(".") if use.bases else use.name
        for misfit in verdict.fault.misfits:
            if misfit.keyword in may_be_short and any(one.startswith(misfit.keyword) for one in misfit.accepted):
                continue
            place = call.keyword_span(misfit.keyword)
            message = f"{verdict.fault.function}() {misfit.message}"
            crash = Crash(
                "library-call", "TypeError", message, (), misfit.keyword, misfit.accepted, span=place or call.span
            )
            self.report(verdict, crash, Mismatch("", subject, written=place), "does not take it")

    def unpacks(self, site: Site) -> None:
        match site.node:
            case ast.Assign(targets=[ast.Tuple(elts=names) | ast.List(elts=names) as target], value=value):
                use = self._callees.pop(value, None) if ast.Starred not in map(type, names) else None
                # TL208 has that one, with or without a run.
                if use and use.name != UNPAD and (verdict := self.surface.ask(questions.other_length, use, len(names))):
                    count, returned = len(names), verdict.fault
                    said = f"too many values to unpack (expected {count})"
                    if returned < count:
                        said = f"not enough values to unpack (expected {count}, got {returned})"
                    advice = f"unpack {returned} values"
                    crash = Crash("library-call", "ValueError", said, advice=advice, span=site.module.span(target))
                    self.report(verdict, crash, Mismatch("", use.name), f"returns {returned} values")

    def report(self, verdict: Verdict[Any], crash: Crash, mismatch: Mismatch, part: str) -> None:
        """`part` says what the release does."""
        ev, version = self.ev, verdict.version
        if is_rewritten(ev, PACKAGES[verdict.package], *mismatch.subject.split(".")[-2:]):
            return
        if not version.source and self._has_folder(verdict.package):
            return
        is_caught = ev.catches(crash.error)
        is_tested = any(Cause.of(why) in (Cause.RELEASE, Cause.LIBRARY) for why in ev.paths.conditions)
        if verdict.everywhere and (is_caught or not is_tested):
            mismatch = replace(mismatch, library=version.library, doubt=verdict.doubt, free_of_it=verdict.free_of_it)
            ev.crash(replace(crash, reasons=(*crash.reasons, version.cited(part)), mismatch=mismatch))
        elif verdict.free_of_it and not is_caught and not ev.paths.conditions:
            reason = f"only some releases of {version.library} allow this use of `{mismatch.subject}`"
            self.state.uncheck(Doubt(f"{reason}; pin the one that the run uses", Cause.RELEASE), crash.span)

    def _has_folder(self, package: str) -> bool:
        """Where the library is not installed, the project's `datasets/` is imported, even without `__init__.py`."""
        process = self.ev.process
        names = (
            name for folder in process.search_path for name in process.workspace.list_dir(f"{folder}/{package}", 200)
        )
        return any(name.endswith(".py") for name in names)

    def _use(self, owner: Value, name: str) -> Use | None:
        """None where the project defines it, or no library that has a table does."""
        if name.endswith("_checkpointing_enable"):  # Its calls have a rule of their own.
            return None
        if isinstance(owner, External):
            return _outside_use(owner.name, name)
        if isinstance(owner, Super):
            cls = owner.receiver.cls if isinstance(owner.receiver, Instance) else None
            above = cls.mro[cls.mro.index(owner.after) + 1 :] if cls and owner.after in cls.mro else []
            return _inherited(above, "" if name == "__init__" else name, on_instance=False)
        if isinstance(owner, Class):
            return None if name else _inherited(owner.mro, "", on_instance=False)
        if isinstance(owner, Instance) and name and name not in owner.slots and OPEN not in owner.slots:
            # Another object may be only a sketch, or have been put into a wrapper that has more attributes.
            is_exact = owner.base.endswith(("Trainer", "DataParallel"))
            return _inherited(owner.cls.mro if owner.cls else [External(owner.base)] * is_exact, name, on_instance=True)
        return None

    def _missing(self, owner: Value, use: Use) -> Verdict[Any] | None:
        name = use.name.rpartition(".")[2]
        is_own = isinstance(owner, Instance) and owner.cls is not None
        if not name or (isinstance(owner, Instance) and owner.overrides("__getattr__")):
            return None
        # The project's objects get attributes in too many ways, so theirs count only where another release has them.
        if is_own and not self.surface.ever_had(use.bases, name):
            return None
        verdict = self.surface.ask(questions.missing_name, use)
        if not verdict or self._argument_of(use.bases, name):
            return None
        had = {use.find(self.surface.namespace(verdict.package, number)).kind for number in verdict.free_of_it}
        if had.isdisjoint(("module", "class", "function", "defined")):
            is_certain = verdict.fault.kind == "absent" and ("present" in had or not is_own)
            imported = set(self.ev.process.imported)
            setters = [verdict.package] if "present" in had else PACKAGES.keys() - (FRAMEWORKS - imported)
            if not is_certain or is_set_on_others(name, setters):
                return None
        stored = rf"\.{name} *(=[^=]|,[^\n()]*=|:[^\n()]*=)"
        lineage = owner.cls.mro if isinstance(owner, Instance) and owner.cls else []
        return None if code_has(self.ev, stored, lineage) else verdict

    def _argument_of(self, bases: tuple[str, ...], name: str) -> bool:
        tables = (signature(_key(base), self.ev.process.versions) for base in bases)
        return any(one and one.key.endswith(("Arguments", "Config")) and one.ever_accepts(name) for one in tables)

    def _has_argument_table(self, use: Use, verdict: Verdict[Any]) -> bool:
        """TL404 then says more, unless the installed release is newer than that table."""
        keys = map(_key, use.bases or [use.name])
        tables = [
            signature(key, self.ev.process.versions) for key in keys if verdict.fault.function.endswith("__init__")
        ]
        return any(one and not (one.version.folder and one.gap("")) for one in tables)


@lru_cache(maxsize=16)
def _tabled(versions: tuple[tuple[str, Version], ...]) -> Surface:
    return Surface(dict(versions))


@remembered
def _outside_use(owner: str, name: str) -> Use | None:
    return Use(f"{owner}.{name}".rstrip(".")) if _is_tabled(owner) else None


@remembered
def _shape(call: ast.Call, keywords: tuple[str, ...]) -> Shape:
    count = next((index for index, one in enumerate(call.args) if isinstance(one, ast.Starred)), len(call.args))
    return Shape(count, keywords, count == len(call.args) and all(one.arg for one in call.keywords))


def _is_tabled(dotted: str) -> bool:
    return dotted.partition(".")[0] in PACKAGES


def _key(dotted: str) -> str:
    return f"{dotted.partition('.')[0]}.{dotted.rpartition('.')[2]}"


def _inherited(lineage: list[Value], name: str, on_instance: bool) -> Use | None:
    """What these classes inherit under a name. With none, it is their constructor."""
    bases: tuple[str, ...] = ()
    for entry in lineage:
        if type(entry) is External and _is_tabled(entry.name):
            bases += (entry.name,)
        elif type(entry) is not Class or _may_define(entry, name):
            return None
    return Use(name, bases, on_instance, True) if bases else None


def _may_define(cls: Class, name: str) -> bool:
    if name:
        return name in cls.slots or name in cls.annotations
    return "__init__" in cls.slots or "__new__" in cls.slots or bool(getattr(cls.site.node, "decorator_list", None))


def _described(owner: Value) -> str:
    if isinstance(owner, External):
        short = owner.name.rpartition(".")[2]
        return f"type object '{short}'" if short[:1].isupper() else f"module '{owner.name}'"
    return f"'{owner.class_name if isinstance(owner, Instance) else 'super'}' object"


def _span_of(site: Site, pattern: str) -> Span | None:
    """Of the group of a pattern that the first line starts with."""
    span, match = site.span, re.match(pattern, site.module.source(site.node))
    start, end = match.span(1) if match else (0, 0)
    return replace(span, column=span.column + start, end_line=span.line, end_column=span.column + end) if end else None


def _imported(site: Site, index: int) -> ImportedName:
    assert isinstance(site.node, ast.ImportFrom)
    aliases, removal = site.node.names, site.span
    if len(aliases) > 1:
        own, beside = (site.module.span(aliases[at]) for at in (index, index - 1 if index else 1))
        removal = replace(own, end_line=beside.line, end_column=beside.column)
        if index:
            removal = replace(own, line=beside.end_line, column=beside.end_column)
    lines = site.module.source(site.node).split("\n")[removal.line - site.span.line : removal.end_line - site.span.line]
    # A comment ends its line, so the last has none before it.
    is_clean = "#" not in "".join(lines) and not removal.cell
    return ImportedName(site.span, aliases[index].asname or aliases[index].name, removal if is_clean else None)
