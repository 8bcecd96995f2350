"""Hydra's entry points: `@hydra.main`, `compose`, the `ConfigStore` and `hydra.utils`. Read from hydra-core 1.3."""

from __future__ import annotations

import itertools
import os
import re
from functools import partial
from pathlib import PurePath

from trainlint.model import Crash, Reason, Truth
from trainlint.script.containers import Dict, List
from trainlint.script.evaluator import Evaluator
from trainlint.script.functions import Function
from trainlint.script.library import Table
from trainlint.script.objects import Record
from trainlint.script.process import CWD
from trainlint.script.stdlib import command_line
from trainlint.script.stdlib.command_line import Argument, Option
from trainlint.script.stdlib.commands import refuse_rank
from trainlint.script.values import (
    MAX_ALTERNATIVES,
    MISSING,
    NONE,
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Hidden,
    Items,
    Native,
    Unknown,
    Value,
    constant,
    derived,
    doubt_of,
    is_none,
    join,
    options,
    or_else,
    reasons_of,
)
from trainlint.stacks.configs import composition, nodes, omegaconf, targets
from trainlint.stacks.configs.composition import Composition
from trainlint.stacks.configs.defaults import HEADER, STORED, Sources
from trainlint.stacks.configs.nodes import Config, Container

_RUNNING = Hidden("Hydra's own config, in the job that is running")
_INITIALIZED = Hidden("the folder that `compose` reads, and the `version_base`")
_BEFORE_1_1 = "Hydra before 1.1 composes the config"
_SHOWS = ("--help", "-h", "--hydra-help", "--version", "--cfg", "-c", "--info", "-i", "--shell-completion", "-sc")
_OPTIONS = (
    *(Option((f"--config-{name}", f"-c{name[0]}"), name) for name in ("path", "name", "dir")),
    Option(("--multirun", "-m"), "multirun", 0, TRUE),
    Option(("--run", "-r", "--resolve"), "run", 0, TRUE),
    Option(("--package", "-p", "--experimental-rerun"), "other"),
    Option(_SHOWS, "shows", 0, TRUE),
)

table: Table[Evaluator] = Table()


def _is_legacy(base: Value) -> bool:
    """Whether `version_base` asks for the ways of 1.1."""
    return base is MISSING or constant(base) == "1.1"


def _folder(ev: Evaluator, path: Value, start: str) -> str | None:
    """An entry of the search path; None where it is not in the project."""
    text = constant(path)
    if not isinstance(text, str | PurePath):
        return None
    scheme, _, rest = str(text).rpartition("://")
    if scheme != "pkg":
        return os.path.normpath(os.path.join(start, rest))
    folders = (os.path.join(folder, rest.replace(".", "/")) for folder in ev.process.search_path)
    return next(filter(ev.process.workspace.is_dir, folders), None)


def _compose(ev: Evaluator, folders: list[str | None], legacy: bool, name: Value, words: Items, sweeps: bool) -> Value:
    """The config, with Hydra's own under `_RUNNING`. A sweep over a group gives one for each job."""
    if ev.process.versions["hydra-core"].below("1.1") is Truth.YES or not isinstance(name, Const):
        return Unknown(doubt_of(name, Unknown(_BEFORE_1_1)), exists=True)
    sources, site = Sources(ev, folders, legacy), ev.site
    given = (one.value for one in map(composition.parse, words.items) if one and one.key == "hydra.searchpath")
    primary = sources.load(str(name.value))[0][-1:] if name.value else []
    more = next(given, None) or (nodes.select(primary[0], "hydra.searchpath") if primary else MISSING)
    if more is not MISSING:
        listed = ev.elements(more).items or (UNKNOWN,) * (not isinstance(more, List))
        sources = Sources(ev, [*folders, *(_folder(ev, one, ev.process.started_in) for one in listed)], legacy)
    jobs = list(itertools.islice(itertools.product(*map(partial(_swept, sources), words.items)), MAX_ALTERNATIVES + 1))
    configs = []
    for job in jobs if sweeps and len(jobs) <= MAX_ALTERNATIVES else [words.items]:
        made = Composition(sources, name, name.literal, Items(job, words.sampled), sweeps)
        if refusal := made.defaults.refusal:
            ev.suspect(refusal, site)
            ev.passed.update([site.span] if site else [])
        choices = Dict(made.defaults.chosen.items())
        nodes.merge(made.hydra, Dict([("runtime", Dict([("choices", choices), ("cwd", ev.process.cwd)]))]))
        made.config.slots[_RUNNING] = made.hydra
        configs.append(made.config)
    return join(configs, "a group is swept")


def _swept(sources: Sources, word: Value) -> list[Value]:
    """One word for each option, where it sweeps over a group."""
    override = composition.parse(word)
    names = [constant(one) for one in options(override.value)] if override and override.is_sweep else [None]
    if not override or None in names or not sources.is_group(override.key):
        return [word]
    key = command_line.split_assignment(word)[0]
    return [Argument(f"{key}={name}", reasons_of(word), None, override.span) for name in names]


@table.function("hydra.main")
def _main(ev: Evaluator, call: Call, name: str) -> Value:
    def start(function: Value, started: Call) -> Value:
        if started.args or started.keywords:
            return ev.call(function, Call([started.get(0, "cfg_passthrough")], site=started.site))
        ev.site = call.site
        return _run(ev, function, call)

    return Native(lambda decorating: Native(partial(start, decorating.get(0))))


def _run(ev: Evaluator, function: Value, call: Call) -> Value:
    words, legacy = command_line.words(ev), _is_legacy(call.get(2, "version_base", MISSING))
    refuse_rank(ev, words.items, "argparse", call)
    own = (word for word in words.items if not re.match("--local.rank", str(constant(word))))
    parsed = command_line.parse(_OPTIONS, Items(tuple(own)))
    if "shows" in parsed.values:
        ev.exit(NONE, call.site)
    is_refused = _refuses_flag(ev, parsed.rest, call)
    file = function.closure.code.path if isinstance(function, Function) else call.site and call.site.module.path
    path = parsed.values.get("path") or call.get(0, "config_path", Const("." if legacy else None))
    folders = [] if is_none(path) else [_folder(ev, path, os.path.dirname(file or ""))]
    folders += [_folder(ev, parsed.values["dir"], ev.process.started_in)] if "dir" in parsed.values else []
    # With no launch command the default config is taken to hold, as a parser's defaults are.
    is_open = words.sampled and (ev.process.argv is not None or ev.cautious)
    rest = [*parsed.rest, *([Unknown(parsed.doubt)] if parsed.doubt and not words.sampled else [])]
    name = parsed.values.get("name") or call.get(1, "config_name")
    if "strict" in call.keywords or str(constant(path)).endswith((".yaml", ".yml")):
        name = Unknown(_BEFORE_1_1)
    name = Unknown("Hydra refuses the command") if is_refused else name
    config = _compose(ev, folders, legacy, name, Items(tuple(rest), is_open), "multirun" in parsed.values)

    def job(config: Value) -> Value:
        if isinstance(config, Config):
            _enter(ev, config, legacy, os.path.splitext(os.path.basename(file or ""))[0], rest)
        return ev.call(function, Call([config], site=call.site))

    ev.for_each(config, job)
    return NONE


def _refuses_flag(ev: Evaluator, words: list[Value], call: Call) -> bool:
    for word in filter(command_line.is_flag, words):
        flag, span = command_line.split_assignment(word)[0], command_line.span_of(word)
        if re.fullmatch(r"--[A-Za-z][\w.]*", flag) and not "--config".startswith(flag):
            reasons = (Reason("Hydra reads the command here", call.span),)
            message, advice = f"error: unrecognized arguments: {flag}", f"write `{flag[2:]}=VALUE`"
            ev.suspect(Crash("refusal", "SystemExit", message, reasons, advice=advice, span=span), call.site)
            return True
    return False


def _enter(ev: Evaluator, config: Config, legacy: bool, job: str, words: list[Value]) -> None:
    """What Hydra does to the process before it calls the app."""
    own = config.slots.pop(_RUNNING)
    assert isinstance(own, Config)
    ev.write(ev.process.changes, _RUNNING, own)
    nodes.update(own, ("job", "name"), or_else(nodes.select(own, "job.name"), Const(job)))
    moves = or_else(nodes.select(own, "job.chdir"), Const(legacy))
    if any(one.truth() for one in options(moves)) and constant(nodes.select(own, "run.dir")) not in (".", "./"):
        ev.write(ev.process.changes, CWD, Unknown("Hydra changes to the job's output folder", exists=True))
    if _sets_variables(own, words):
        ev.environment.invalidate(ev, "a launcher of Hydra's, or `env_set`, may set variables")
    nodes.leave_open(own, "it is one of Hydra's own settings")
    if ev.process.argv is None:
        _expect_values(config)
    if "params" in getattr(own["sweeper"], "slots", ()):
        config.invalidate(ev, "a sweeper chooses the overrides")


def _sets_variables(own: Config, words: list[Value]) -> bool:
    is_chosen = any("hydra/launcher" in str(constant(word)) for word in words)
    return is_chosen or "launcher" in own.slots or isinstance(nodes.select(own, "job.env_set"), Config)


def _expect_values(config: Value) -> None:
    """The launch command, which is not known, gives the mandatory values."""
    for key, raw in config.written() if isinstance(config, Config) else ():
        assert isinstance(config, Config)
        config.put(key, Unknown(command_line.NO_LAUNCH)) if nodes.is_mandatory(raw) else _expect_values(raw)


@table.function("hydra:initialize", "hydra:initialize_config_dir", "hydra:initialize_config_module")
def _initialize(ev: Evaluator, call: Call, name: str) -> Value:
    kind = name.rpartition("_")[2] if "_config_" in name else "path"
    legacy = _is_legacy(call.get(3 if kind == "path" else 2, "version_base", MISSING))
    path = call.get(0, f"config_{kind}", Const("." if legacy else None))
    path = derived(constant(path) and f"pkg://{constant(path)}") if kind == "module" else path
    folders = [] if is_none(path) else [_folder(ev, path, os.path.dirname(call.site.module.path) if call.site else "")]
    ev.write(ev.process.changes, _INITIALIZED, Const((tuple(folders), legacy)))
    return Value()


@table.function("hydra:compose")
def _compose_call(ev: Evaluator, call: Call, name: str) -> Value:
    setup, given = constant(ev.process.changes[_INITIALIZED]), call.get(1, "overrides")
    if not setup or call.get(2, "return_hydra_config").truth() is not False:
        return Unknown("Hydra composes the config", exists=True)
    words = Items() if is_none(given) else ev.elements(given)
    config = _compose(ev, list(setup[0]), setup[1], call.get(0, "config_name"), words, sweeps=False)
    if isinstance(config, Config):
        del config.slots[_RUNNING]
    return config


@table.function("hydra:ConfigStore.instance", "hydra:ConfigStore")
def _config_store(ev: Evaluator, call: Call, name: str) -> Value:
    def store(call: Call) -> None:
        name, group, package = call.get(0, "name"), call.get(2, "group"), call.get(3, "package")
        node = omegaconf.structured(ev, call.get(1, "node"))
        if isinstance(node, Config):
            node.slots[HEADER] = package
        is_known = all(isinstance(one, Const) for one in (name, group, package))
        path = f"{constant(group) or ''}/{constant(name)}".lstrip("/").removesuffix(".yaml") if is_known else ""
        ev.write(ev.process.changes, (STORED, path), node)

    instance = Record(ev, name)
    instance.complete, instance.slots["store"] = False, Native(store)
    return instance


@table.function("hydra:instantiate", "hydra:utils.call")
def _instantiate(ev: Evaluator, call: Call, name: str) -> Value:
    rest = call.with_args(call.args[1:])
    if not call.args:
        rest.keywords = {key: value for key, value in call.keywords.items() if key != "config"}
    return ev.for_each(call.get(0, "config"), lambda config: targets.instantiate(ev, config, rest))


@table.function("hydra:get_class", "hydra:get_method", "hydra:get_static_method", "hydra:get_object")
def _get_object(ev: Evaluator, call: Call, name: str) -> Value:
    return targets.locate(ev, call.get(0, "path"), call.site)


@table.function("hydra:HydraConfig.get")
def _own_config(ev: Evaluator, call: Call, name: str) -> Value:
    return or_else(ev.process.changes[_RUNNING], SOMETHING)


@table.function("hydra:get_original_cwd", "hydra:to_absolute_path")
def _original_path(ev: Evaluator, call: Call, name: str) -> Value:
    path = call.get(0, "path", Const("."))
    start = constant(nodes.select(ev.process.changes[_RUNNING], "runtime.cwd")) or constant(ev.process.cwd)
    return derived(_folder(ev, path, start) if start else None, path)


def _own_setting(container: Container, call: Call) -> Value:
    path = constant(call.get(0))
    return or_else(nodes.select(container.ev.process.changes[_RUNNING], path), UNKNOWN) if path else UNKNOWN


nodes.RESOLVERS["hydra"] = _own_setting
