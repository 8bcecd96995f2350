"""The command line, the environment and versions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from trainlint.model import Cause, Doubt
from trainlint.model.versions import release
from trainlint.script.containers import Dict, List
from trainlint.script.imports import whether_installed
from trainlint.script.library import Table
from trainlint.script.operators import VersionText
from trainlint.script.process import ON_PATH, UnsetVariable
from trainlint.script.stdlib.methods import update_dict
from trainlint.script.values import (
    ANY_ITEMS,
    FALSE,
    MISSING,
    NONE,
    SOMETHING,
    TRUE,
    Call,
    Const,
    Items,
    Native,
    Obj,
    Unknown,
    Value,
    constant,
    derived,
    or_else,
)

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

table: Table[Evaluator] = Table()


class Environment(Obj):
    """`os.environ`. A variable that the launch does not set takes the script's default, or else is unknown."""

    def __init__(self, variables: Mapping[str, Value]) -> None:
        super().__init__()
        self.assumes_defaults = True
        self.slots.update((name, NONE if value is MISSING else value) for name, value in variables.items())

    def read(self, key: Value, default: Value = MISSING) -> Value:
        name = constant(key)
        unknown = Unknown(Doubt(f"the environment variable {name} is not set in the files", Cause.SURROUNDINGS))
        fallback = or_else(default, unknown) if self.assumes_defaults else unknown
        value = self[name] if isinstance(name, str) else unknown
        return or_else(default, NONE) if value is NONE else or_else(value, fallback)

    def item(self, ev: Evaluator, key: Value) -> Value:
        found = self.read(key)
        if found is NONE and not ev.handlers and ev.site:
            ev.trace.record(UnsetVariable(constant(key), ev.site.span), ev.site)
        return ev.fail("KeyError") if found is NONE else found

    def set_item(self, ev: Evaluator, key: Value, value: Value) -> None:
        if not isinstance(key, Const):
            return self.invalidate(ev, "the environment is set at run time")
        return ev.write(self, key.value, or_else(value, NONE))

    def contains(self, key: Value) -> bool | None:
        value = self[constant(key)]
        return False if value is NONE else True if isinstance(value, Const) else None

    def attribute(self, ev: Evaluator, name: str) -> Value | None:
        if name in ("get", "pop"):
            return Native(lambda call: self.read(call.get(0), call.get(1, "default", MISSING)))
        if name == "setdefault":
            return Native(lambda call: self.set_item(ev, call.get(0), self.read(call.get(0), call.get(1))))
        return Native(lambda call: self._update(ev, call)) if name == "update" else None

    def _update(self, ev: Evaluator, call: Call) -> None:
        more = Dict()
        update_dict(ev, more, call)
        if more.open:
            self.invalidate(ev, "the environment is set at run time")
        for key, value in more.entries():
            ev.write(self, key, or_else(value, self[key]))

    def invalidate(self, ev: Evaluator, why: str) -> None:
        for name in [name for name, value in self.slots.items() if value is NONE]:
            ev.write(self, name, MISSING)


@table.value("os.environ")
def _environ(ev: Evaluator, name: str) -> Value:
    return ev.environment


@table.function("dotenv.load_dotenv")
def _load_dotenv(ev: Evaluator, call: Call, name: str) -> None:
    ev.environment.invalidate(ev, "a .env file is loaded")


@table.function("os.getenv")
def _getenv(ev: Evaluator, call: Call, name: str) -> Value:
    return ev.environment.read(call.get(0, "key"), call.get(1, "default", MISSING))


@table.value("sys.argv")
def _argv(ev: Evaluator, name: str) -> Value:
    return ev.argv


def initial_argv(words: Sequence[Value] | None) -> List:
    return List(ANY_ITEMS if words is None else Items(tuple(words)))


@table.function("sys.path.append", "sys.path.insert")
def _extend_path(ev: Evaluator, call: Call, name: str) -> None:
    folder = constant(call.args[-1]) if call.args else None
    if folder is not None and (path := ev.process.resolve(str(folder))):
        ev.write(ev.process.changes, (ON_PATH, path), TRUE)
    else:
        ev.importer.path_is_known = False


@table.function("sys.exit", "builtins.exit", "builtins.quit", "os._exit", r"^os\.exec[lv]")
def _exit(ev: Evaluator, call: Call, name: str) -> None:
    with ev.muted(replaces := name.startswith("os.exec")):
        ev.may_have_ended |= replaces
        ev.exit(TRUE if replaces else call.get(0), call.site)


@table.value("typing.TYPE_CHECKING")
def _type_checking(ev: Evaluator, name: str) -> Value:
    return Const(False)


@table.function("importlib.import_module")
def _import_module(ev: Evaluator, call: Call, name: str) -> Value:
    dotted = constant(call.get(0, "name"))
    return ev.importer.resolve(dotted)[-1] if isinstance(dotted, str) and dotted[:1].isalpha() else SOMETHING


@table.function("importlib.util.find_spec", r"^\w+\..*is_\w+_available$")
def _available(ev: Evaluator, call: Call, name: str) -> Value:
    package = constant(call.get(0)) if name.endswith("find_spec") else name.rpartition("is_")[2][: -len("_available")]
    package = str(package).removesuffix("_2")
    if ev.importer.installed(package):
        return TRUE
    is_for_a_tpu = package in ("torch_tpu", "torch_xla", "tpu")  # A job is taken to run on GPUs.
    return FALSE if is_for_a_tpu and not ev.cautious else Unknown(whether_installed(package))


@table.value(r"^\w+\.__version__$")
def _version(ev: Evaluator, name: str) -> Value:
    return _installed_version(ev, name.partition(".")[0])


@table.function("importlib.metadata.version", "importlib_metadata.version")
def _metadata_version(ev: Evaluator, call: Call, name: str) -> Value:
    return _installed_version(ev, str(constant(call.get(0))))


def _installed_version(ev: Evaluator, package: str) -> Value:
    version = ev.process.versions[package.replace("_", "-")]
    if not version.exact:
        return Unknown(Doubt(f"it depends on the release of {package}", Cause.RELEASE), exists=True)
    return (VersionText if package == "torch" else Const)(version.text, (version.cited(),))


@table.function("packaging:parse", "packaging:Version", "distutils:LooseVersion", "pkg_resources:parse_version")
def _parse_version(ev: Evaluator, call: Call, name: str) -> Value:
    try:
        return derived(release(constant(call.get(0))), call.get(0))
    except (ValueError, AttributeError):
        return derived(None, call.get(0))
