"""Paths, and the reading of JSON and YAML configs."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Set
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from trainlint.model import Cause, Doubt, QuirkKind
from trainlint.script import faults
from trainlint.script.containers import Dict, List
from trainlint.script.convert import NotPlain, from_node, from_plain, to_plain
from trainlint.script.library import Table
from trainlint.script.objects import Record
from trainlint.script.process import CWD, WRITTEN, AbsentConfig
from trainlint.script.values import (
    MISSING,
    SOMETHING,
    TRUE,
    Call,
    Const,
    External,
    Items,
    Native,
    Unknown,
    Value,
    constant,
    derived,
    doubt_of,
    each,
    reasons_of,
)
from trainlint.sources.config_limits import MAX_CONFIG_BYTES
from trainlint.sources.documents import parse_document, read_document
from trainlint.sources.python import read_module
from trainlint.sources.refusals import ENCODING, UNBUILDABLE, Reader, refusal
from trainlint.sources.workspace import Unreadable

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

MAX_DATA_BYTES = 256 * 1024
"""A larger JSON file that is not known to be a config is data, and is not read."""

_YAML_READERS: dict[str, Reader] = {
    **dict.fromkeys(("safe_load", "SafeLoader"), "yaml"),
    **dict.fromkeys(("full_load", "unsafe_load", "FullLoader", "UnsafeLoader", "Loader"), "full-yaml"),
    "CSafeLoader": "libyaml",
}
_EXTENDS_YAML = re.compile(r"constructor|_resolver|YAMLObject|add_to_loader_class")
_DEEPSPEED_NAME = re.compile(r"deepspeed|zero|^ds[_-]", re.IGNORECASE)
_CONFIG_FOLDER = re.compile(r"(conf|cfg|recipe|script|deepspeed|ds)[^/]*/|zero|ds_", re.IGNORECASE)
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,2}")

table: Table[Evaluator] = Table()


@dataclass(slots=True, eq=False)
class File(Value):
    """An open file, or the text read from it."""

    path: Value
    accepted: Set[QuirkKind] = ENCODING
    """What the way that it was opened may get past."""

    def attribute(self, ev: Evaluator, name: str) -> Value | None:
        return Native(lambda call: self) if name == "read" else None


def absolute(ev: Evaluator, path: Value) -> str | None:
    text = constant(path)
    if not isinstance(text, str | PurePosixPath) or str(text).startswith("~") or not str(text):
        return None
    return ev.process.resolve(str(text))


def read_settings(
    ev: Evaluator, path: Value, reader: Reader, role: str = "config", accepted: Set[QuirkKind] = frozenset()
) -> Value:
    """The content of a config that the program gives to `reader`. With no `role`, it may be absent."""
    file = absolute(ev, path)
    if file is None:
        return Unknown(doubt_of(path) if isinstance(path, Unknown) else "a config's path is computed at run time", True)

    def content(written: Value) -> Value:
        return _saved(ev, file, path, reader, role, accepted) if written is MISSING else deep_copy(ev, written)

    return ev.for_each(ev.process.written(file), content)


def _saved(ev: Evaluator, file: str, path: Value, reader: Reader, role: str, accepted: Set[QuirkKind]) -> Value:
    name, workspace = os.path.basename(file), ev.process.workspace
    try:
        workspace.read_bytes(file, MAX_CONFIG_BYTES if role else MAX_DATA_BYTES)
    except Unreadable as error:
        if role and workspace.exists(file):
            ev.unreadable(error.problem) if error.problem.cause is Cause.LIMIT else ev.unchecked.append(error.problem)
        elif role and not ev.handlers:
            ev.trace.record(AbsentConfig(file, role, path), file)
        return Unknown(Doubt(f"{name} was not read: {error.problem.reason}", error.problem.cause), exists=True)
    document = read_document(workspace, file, "json" if reader == "json" else "yaml")
    if any(quirk.kind in UNBUILDABLE for quirk in document.quirks) and _may_extend_yaml(ev):
        accepted = UNBUILDABLE | accepted
    if problem := refusal(document, reader, accepted):
        ev.unreadable(problem)
    return from_node(document.root) if document.root else Unknown(f"{name} does not parse", exists=True)


def _may_extend_yaml(ev: Evaluator) -> bool:
    """Whether the program's code may teach a loader more tags, even in a function that was not followed."""
    try:
        return any(read_module(ev.process.workspace, path).has(_EXTENDS_YAML.pattern) for path in ev.importer.files)
    except Unreadable:
        return True


def parse_json_text(text: Value) -> Value:
    """A JSON string, such as a flag's value. Every part of it is spelt where the string is."""
    if not isinstance(text, Const) or not isinstance(text.value, str):
        return Unknown(doubt_of(text), exists=True)
    root = parse_document("", text.value, "json").root
    return from_plain(root.plain(), text.reasons) if root else SOMETHING


def deep_copy(ev: Evaluator, value: Value, depth: int = 0) -> Value:
    if isinstance(value, List):
        return List(value.contents, value.is_set)
    if not isinstance(value, Dict) or depth > 8:
        return value
    twin = value.copy(ev)
    if type(twin) is Dict:  # A library's own kind of dict copies its parts itself.
        twin.slots.update((key, deep_copy(ev, item, depth + 1)) for key, item in twin.entries())
    return twin


def allow_attributes(value: Value, depth: int = 0) -> Value:
    if isinstance(value, Dict) and depth < 8:
        value.attribute_access = True
        for _, item in value.entries():
            allow_attributes(item, depth + 1)
    return value


@table.function("builtins.open", "io.open", "codecs.open")
def _open(ev: Evaluator, call: Call, name: str) -> Value:
    path, mode = call.get(0, "file"), constant(call.get(1, "mode", Const("r")))
    if (file := absolute(ev, path)) and not str(mode).startswith("r"):
        ev.write(ev.process.changes, (WRITTEN, file), Unknown(f"{os.path.basename(file)} is written at run time", True))
    if "b" in str(mode) or len(call.args) > 2 or call.keywords.keys() - {"file", "mode", "encoding"}:
        return File(path)
    if "encoding" not in call.keywords:
        return File(path, {"not-utf8"})  # The machine's locale decides.
    is_utf8 = str(constant(call.keywords["encoding"])).lower() in ("utf-8", "utf8")
    return File(path, frozenset() if is_utf8 else ENCODING)


@table.function("json.load", "json.loads", r"^(ruamel\.)?yaml\.(safe_|full_|unsafe_)?load$")
def _load(ev: Evaluator, call: Call, name: str) -> Value:
    source, is_json = call.get(0), name.startswith("json")
    if not isinstance(source, File):
        return parse_json_text(source) if is_json else Unknown(doubt_of(source))

    loader = call.get(1, "Loader", External(name))
    named = loader.name.split(".") if isinstance(loader, External) else [""]
    reader: Reader = "json" if is_json else _YAML_READERS.get(named[-1] if named[0] == "yaml" else "", "any-yaml")

    def read(path: Value) -> Value:
        # A JSON file that is not there is more often data than a config.
        is_config = not is_json or _DEEPSPEED_NAME.search(os.path.basename(str(constant(path))))
        # In a folder that is not there, it is more often part of a download.
        folder = os.path.dirname(absolute(ev, path) or "")
        is_config = is_config and (ev.process.workspace.is_dir(folder) or _CONFIG_FOLDER.search(str(constant(path))))
        settings = read_settings(ev, path, reader, "config" if is_config else "", source.accepted)
        if ev.cautious and not is_json and (reader == "any-yaml" or _may_extend_yaml(ev)):
            settings.expose()  # Such a loader may read `1e-4` as a number, or include other files.
        return settings

    return each(source.path, read)


@table.function("ruamel.yaml.YAML")
def _ruamel(ev: Evaluator, call: Call, name: str) -> Value:
    def load(loading: Call) -> Value:
        source = loading.get(0, "stream")
        is_path = isinstance(constant(source), PurePosixPath)
        return with_exponents(_load(ev, Call([File(source) if is_path else source]), "yaml.load"))

    parser = Record(ev, name)
    parser.complete, parser.slots["load"] = False, Native(load)
    return parser


@table.function("json.dump", "yaml.dump", "yaml.safe_dump")
def _dump(ev: Evaluator, call: Call, name: str) -> Value:
    target = call.get(1)
    if isinstance(target, File) and (file := absolute(ev, target.path)):
        ev.write(ev.process.changes, (WRITTEN, file), deep_copy(ev, call.get(0)))
    return SOMETHING


def with_exponents(value: Value, depth: int = 0) -> Value:
    """`1e-4` is a number to every YAML reader but PyYAML."""
    if isinstance(value, Dict) and depth < 8:
        value.slots.update((key, with_exponents(item, depth + 1)) for key, item in value.entries())
    elif isinstance(value, List) and depth < 8:
        items = tuple(with_exponents(item, depth + 1) for item in value.contents.items)
        return List(Items(items, value.contents.sampled))
    elif isinstance(value, Const) and isinstance(value.value, str) and _EXPONENT.fullmatch(value.value):
        is_quoted = value.literal and value.literal.end_column - value.literal.column > len(value.value)
        return value if is_quoted else Const(float(value.value), value.reasons, value.literal)
    return value


@table.function("pathlib.Path", "pathlib.PurePath", r"^os\.path\.(join|dirname|basename|normpath|splitext|split)$")
def _compute_path(ev: Evaluator, call: Call, name: str) -> Value:
    compute = PurePosixPath if name.startswith("pathlib") else getattr(posixpath, name.rpartition(".")[2])
    try:
        return from_plain(compute(*map(to_plain, call.args)), reasons_of(*reversed(call.args)))
    except (NotPlain, TypeError):
        for part in call.args:
            faults.attempt(ev, os.fspath, [part], call.site)
        return Unknown(doubt_of(*call.args), exists=True)


@table.function("os.path.abspath", "os.path.realpath")
def _abspath(ev: Evaluator, call: Call, name: str) -> Value:
    return derived(absolute(ev, call.get(0)), call.get(0))


@table.function("os.path.expanduser", "os.fspath")
def _expand(ev: Evaluator, call: Call, name: str) -> Value:
    return derived(str(constant(call.get(0))) if absolute(ev, call.get(0)) else None, call.get(0))


@table.function("os.getcwd", "pathlib.Path.cwd")
def _cwd(ev: Evaluator, call: Call, name: str) -> Value:
    folder = ev.process.resolve(os.curdir)
    return derived(PurePosixPath(folder) if folder and name.startswith("pathlib") else folder, ev.process.cwd)


@table.function("os.chdir")
def _chdir(ev: Evaluator, call: Call, name: str) -> None:
    ev.write(ev.process.changes, CWD, derived(absolute(ev, call.get(0)), call.get(0)))


@table.function("os.path.exists", "os.path.isfile", "os.path.isdir")
def _exists(ev: Evaluator, call: Call, name: str) -> Value:
    """What is not here may well be on the machine that trains."""
    file, workspace = absolute(ev, call.get(0)), ev.process.workspace
    if file and workspace.exists(file):
        return TRUE if name.endswith("exists") else Const(workspace.is_dir(file) == name.endswith("dir"))
    return Unknown(Doubt("it depends on files that are not in the project", Cause.SURROUNDINGS))


def path_method(ev: Evaluator, path: Const, name: str, call: Call) -> Value:
    if name in ("resolve", "absolute", "expanduser"):
        file = absolute(ev, path)
        return derived(PurePosixPath(file) if file else None, path)
    if name in ("exists", "is_file", "is_dir"):
        return _exists(ev, Call([path]), name)
    if name in ("open", "read_text", "write_text"):
        return _open(ev, call.with_args([path, *(call.args if name == "open" else [Const(name), *call.args])]), name)
    return SOMETHING
