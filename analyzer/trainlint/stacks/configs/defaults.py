"""Hydra's defaults lists: which configs make up the whole, in which order, and where in it each one goes.

Read from `defaults_list.py` and `default_element.py` of hydra-core 1.3, and compared with it in the tests.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from trainlint.model import Crash, Reason, Span
from trainlint.script.containers import List
from trainlint.script.evaluator import Evaluator
from trainlint.script.values import MISSING, UNKNOWN, Const, Hidden, Unknown, Value, constant, doubt_of, is_none
from trainlint.sources.text import decode
from trainlint.sources.workspace import Unreadable
from trainlint.stacks.configs import nodes, omegaconf
from trainlint.stacks.configs.nodes import Config, ConfigList, Deferred

STORED = Hidden("with a config's path: what `ConfigStore` holds under it")
HEADER = Hidden("the package that a stored config asks for")
_HEADER = re.compile(r"(?:\s*#\s*@.*\n)*?\s*#\s*@package +(\S+)")
_ERRORS = ((("Could not find",), "MissingConfigException"), (("missing", "mismatched"), "OverrideParseException"))
_LEAVES_ITS_GROUP = re.compile(r"@package|@_global_|override ")
_REGISTERS = re.compile(r"ConfigStore|hydra_zen|SearchPathPlugin|GlobalHydra")


class Entry(NamedTuple):
    """An item of a defaults list. One that only names a config cannot be overridden, and so is no `choice`."""

    group: str
    option: Value
    package: str | None = None
    span: Span | None = None
    is_choice: bool = True
    keywords: Sequence[str] = ()


class Layer(NamedTuple):
    package: str
    content: Value


class Sources:
    """The search path: folders, and then the `ConfigStore`."""

    def __init__(self, ev: Evaluator, folders: Sequence[str | None], is_legacy: bool) -> None:
        self.ev, self.workspace, self.is_legacy = ev, ev.process.workspace, is_legacy
        self.folders = [folder for folder in folders if folder and self.workspace.is_dir(folder)]
        self.stored = ev.process.under(STORED)
        has_plugins = any(self.workspace.is_dir(f"{folder}/hydra_plugins") for folder in ev.process.search_path)
        self.is_complete = len(self.folders) == len(folders) and not has_plugins and "" not in self.stored

    def is_group(self, group: str) -> bool:
        is_stored = any(path.startswith(f"{group}/") for path in self.stored)
        return is_stored or any(self.workspace.is_dir(_joined(folder, group)) for folder in self.folders)

    def files_of(self, group: str) -> list[str]:
        folders = [_joined(folder, group) for folder in self.folders]
        return [f"{at}/{name}" for at in folders for name in self.workspace.list_dir(at) if name.endswith(".yaml")]

    def load(self, path: str) -> tuple[list[Value], str | None]:
        """The stored config of this name and the file, as far as they exist, and the package that they ask for."""
        name = path if path.endswith(".yml") and self.is_legacy else path.removesuffix(".yaml") + ".yaml"
        files = (_joined(folder, name) for folder in self.folders)
        written = self.ev.process.written
        file = next((one for one in files if self.workspace.is_file(one) or written(one) is not MISSING), None)
        stored = self.stored.get(name.removesuffix(".yaml"))
        found = [nodes.adopted(self.ev, stored, None)] if stored else []
        if not file:
            return found, constant(stored[HEADER]) if isinstance(stored, Config) else None
        header = _HEADER.match(self.text_of(file)[:512])
        return [*found, omegaconf.load(self.ev, Const(file))], header and header[1]

    def text_of(self, file: str) -> str:
        try:
            return decode(file, self.workspace.read_bytes(file)).readable
        except Unreadable:
            return ""

    def may_hide(self, group: str) -> bool:
        """Whether an option may come from code that was not followed, or from an installed package."""
        texts = map(self.text_of, self.ev.importer.files)
        return not self.is_complete or not self.files_of(group) or any(map(_REGISTERS.search, texts))


class Defaults:
    """Lists are walked from their ends, so that a later `override` is known by the time that its group is reached."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.overrides: dict[str, Entry] = {}
        self.appended: list[Entry] = []
        self.deleted: dict[str, Entry] = {}
        self.chosen: dict[str, Value] = {}
        self.refusal: Crash | None = None
        self.doubt = ""
        """Why a part that was not read may have changed anything."""
        self._used: set[str] = set()
        self._inside: list[str] = []

    def layers(self, primary: Value, span: Span | None) -> list[Layer]:
        entry = _named(primary.value, span) if isinstance(primary, Const) and primary.value else None
        layers = self._expand(entry, "", "") if entry else self._within([Config(self.sources.ev)], "", "")
        for verb, entries in (("override", self.overrides), ("delete", self.deleted)):
            for key in (key for key in entries if key not in self._used and not key.startswith("hydra/")):
                advice = f"write `+{key}=` to add the group" if verb == "override" else "leave it out"
                self.refuse(f"Could not {verb} '{key}'. No match in the defaults list", entries[key].span, advice)
        return layers

    def refuse(self, message: str, span: Span | None, advice: str, name: str = "", there: Sequence[str] = ()) -> None:
        """Only the first counts, and none behind a part that was not read."""
        if not self.doubt:
            error = next((error for start, error in _ERRORS if message.startswith(start)), "ConfigCompositionException")
            reasons = (Reason("Hydra composes the config here", self.sources.ev.site and self.sources.ev.site.span),)
            self.refusal = Crash("refusal", error, message, reasons, name, tuple(there), advice, span=span)
            self.doubt = "Hydra cannot compose the config"

    def _expand(self, entry: Entry, folder: str, outer: str) -> list[Layer]:
        group, key = _group(entry, folder), _key(entry, folder, outer)
        name = constant(entry.option)
        if group.startswith("hydra/"):  # Its own settings, which installed plugins add to.
            return []
        if entry.is_choice:
            if key in self.deleted and constant(self.deleted[key].option) in (None, name):
                self._used.add(key)
                return []
            earlier = self.chosen.setdefault(key, entry.option)
            if isinstance(earlier, Const) and isinstance(entry.option, Const) and earlier.value != name:
                advice = f"leave out the `+` before `{key}`, or in a defaults list write `override {key}`"
                self.refuse(f"Multiple values for {key}", earlier.literal or entry.span, advice)
        if is_none(entry.option):
            return []
        if name == "???" and self.sources.ev.process.argv is not None:
            self.refuse(f"You must specify '{key}'", entry.span, f"pass `{key}=OPTION`")
        path = f"{group}/{name}".lstrip("/")
        if not isinstance(name, str) or name == "???" or "${" in name or path in self._inside:
            return self._unread(entry, group, outer, Unknown(doubt_of(entry.option)))
        contents, header = self.sources.load(path)
        if not contents:
            if "optional" in entry.keywords and self.sources.is_complete:
                return []
            if not self.sources.may_hide(group):
                there = [os.path.basename(file).removesuffix(".yaml") for file in self.sources.files_of(group)]
                self.refuse(f"Could not find '{path}'", entry.span, "add the file, or correct its name", name, there)
            contents = [Unknown(f"the config {path} is not in the project")]
        header = None if header == "_group_" and self.sources.is_legacy else header
        package = _package(entry._replace(package=_first(entry.package, header and f"_global_.{header}")), outer)
        if re.search("_group_|_name_", package):
            contents = [Unknown("a package is named in the way of Hydra 1.0")]
        self._inside.append(path)
        layers = self._within(contents, group, package)
        self._inside.pop()
        return layers

    def _unread(self, entry: Entry, group: str, outer: str, unknown: Unknown) -> list[Layer]:
        """An option that is not known changes only its own package, if none in its group does more."""
        files = self.sources.files_of(group)
        texts = map(self.sources.text_of, files)
        if not files or self.sources.stored or any(map(_LEAVES_ITS_GROUP.search, texts)):
            self.doubt = self.doubt or unknown.why
        self._used.update(key for key in (*self.overrides, *self.deleted) if key.startswith(group))
        return [Layer(_package(entry, outer), unknown)]

    def _within(self, contents: Sequence[Value], group: str, package: str) -> list[Layer]:
        entries = self._listed(contents[-1])
        entries += [] if None in entries else [None]
        entries, self.appended = [*entries, *self.appended], []  # The primary config comes first, and takes them.
        for entry in entries:
            if entry and "override" in entry.keywords:
                self.overrides.setdefault(_key(entry, group, package), entry)
        parts: dict[int, list[Layer]] = {}
        late = {}
        for index, entry in reversed(list(enumerate(entries))):
            if entry is None:
                parts[index] = [Layer(package, content) for content in contents]
            elif "override" not in entry.keywords:
                if entry.is_choice and (key := _key(entry, group, package)) in self.overrides:
                    self._used.add(key)
                    entry = entry._replace(option=self.overrides[key].option, span=self.overrides[key].span)
                if "${" in str(constant(entry.option)):
                    late[index] = entry
                else:
                    parts[index] = self._each_option(entry, group, package)
        for index, entry in late.items():
            name = re.sub(r"\$\{([^${}]+)\}", self._choice, constant(entry.option))
            parts[index] = self._expand(entry._replace(option=Const(name)), group, package)
        return [layer for index in sorted(parts) for layer in parts[index]]

    def _choice(self, named: re.Match[str]) -> str:
        return str(constant(self.chosen.get(named[1], MISSING)) or named[0])

    def _each_option(self, entry: Entry, group: str, package: str) -> list[Layer]:
        if not isinstance(entry.option, List):
            return self._expand(entry, group, package)
        named = (entry._replace(option=one, is_choice=False) for one in reversed(entry.option.contents.items))
        parts = [self._expand(_in_subgroup(one), group, package) for one in named]
        return [layer for part in reversed(parts) for layer in part]

    def _listed(self, content: Value) -> list[Entry | None]:
        """Takes the defaults list out of a config. None stands for `_self_`."""
        listed = content.slots.pop("defaults", MISSING) if isinstance(content, Config) else content
        if listed is MISSING or isinstance(content, ConfigList):
            return []
        try:
            return [_entry(item) for item in (listed.raw.items if isinstance(listed, ConfigList) else [UNKNOWN])]
        except ValueError:
            self.doubt = self.doubt or doubt_of(content, Unknown("a defaults list is not understood"))
            return []


def _entry(item: Value) -> Entry | None:
    """Raises ValueError."""
    if isinstance(item, Const) and isinstance(item.value, str):
        return None if item.value == "_self_" else _named(item.value, item.literal)
    if not isinstance(item, Config):
        raise ValueError(item)
    [(key, option)] = item.written()
    *keywords, spelt = str(key).split(" ")
    group, at, package = spelt.partition("@")
    option = option.text if isinstance(option, Deferred) else option
    span = getattr(option, "literal", None) or item.key_span(key)
    return Entry(group, option, package if at else None, span, True, keywords)


def _named(spelt: object, span: Span | None) -> Entry:
    path, at, package = str(spelt).partition("@")
    root = "/" if path.startswith("/") else ""
    return _in_subgroup(Entry(root, Const(path.lstrip("/")), package if at else None, span, is_choice=False))


def _in_subgroup(entry: Entry) -> Entry:
    """The folders in a config's path belong to its group, where those in a choice's option do not."""
    folder, slash, name = str(constant(entry.option)).rpartition("/")
    return entry._replace(group=posixpath.join(entry.group, folder), option=Const(name)) if slash else entry


def _first(*packages: str | None) -> str | None:
    return next((package for package in packages if package is not None), None)


def _joined(folder: str, path: str) -> str:
    return os.path.normpath(f"{folder}/{path}")


def _group(entry: Entry, folder: str) -> str:
    return posixpath.join(folder, entry.group).strip("/")


def _package(entry: Entry, outer: str) -> str:
    own = _first(entry.package, entry.group.strip("/").replace("/", "."))
    whole = ".".join(filter(None, (outer, "" if own == "_here_" else own)))
    return whole.rpartition("_global_")[2].strip(".")


def _key(entry: Entry, folder: str, outer: str) -> str:
    """What an override of it is called."""
    group, package = _group(entry, folder), _package(entry, outer)
    return group if package == group.replace("/", ".") else f"{group}@{package or '_global_'}"
