"""From where a run comes from, to all that is known of it before evaluation."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from trainlint.engine.caching.memo import Memo
from trainlint.engine.caching.stamps import digest
from trainlint.engine.discovery.roles import code_of
from trainlint.knowledge.gpus import find_gpu, gpu_of
from trainlint.launch import Found, find_launches, from_command
from trainlint.model import Cause, Fact, Gpu, Launch, Node, Plan, Problem, Reason, Span, Version, Versions
from trainlint.settings import Settings
from trainlint.sources.documents import read_document
from trainlint.sources.pins import has_own_pins, parse_target, resolve_versions, site_packages
from trainlint.stacks import launches_in_python
from trainlint.stacks.core.recognise import may_train


@dataclass(frozen=True)
class RunSource:
    """Where one or more runs come from."""

    kind: Literal["launches", "command", "file"]
    path: str
    """A file with launch commands, a command's working directory, or a script or trainer config."""
    root: str
    command: tuple[str, ...] = ()
    deepspeed: str | None = None
    accelerate: str | None = None
    trainer_config: str | None = None
    code: tuple[str, ...] = ()
    nearby_deepspeed: tuple[str, ...] = ()
    gpu: str | None = None
    asked_for: bool = False
    """The user said that this is a run, so it counts even if no training is seen."""
    typed: bool = False
    """It is the command after `--`, which is about to be run."""
    inferred: bool = False
    """The link between script and config is only a mention, or the script is unknown: too little for an error.

    Of a file's launches, it selects those that are in doubt."""
    starters: tuple[str, ...] = ()
    """The Python scripts among its launches that start a launcher in turn."""
    launched_elsewhere: tuple[str, ...] = ()
    """For a document: the targets that the project has a real launch for."""


@dataclass(frozen=True)
class Planned:
    plans: tuple[tuple[str, Plan], ...] = ()
    """Each with a digest of itself."""
    problems: tuple[Problem, ...] = ()
    error: str = ""
    has_doubtful: bool = False


class Planner:
    """`versions` and `gpu` are known for certain, and beat the files and the settings."""

    def __init__(
        self, settings: Settings, versions: Mapping[str, Version], gpu: Fact[Gpu] | None, shows_memory: bool
    ) -> None:
        self.settings, self._shows_memory = settings, shows_memory
        self._targets = {version.library: version for version in map(self._target, settings.target)} | dict(versions)
        self._gpu = gpu
        names = filter(None, (settings.gpu, *(run.gpu for run in settings.runs)))
        self._cards = {name: self._card(name) for name in names}

    def require_environment(self, memo: Memo) -> None:
        python = self.settings.python
        if python and not site_packages(memo.workspace, python):
            raise self.settings.error(python, f"{python} is not a Python interpreter or environment")
        for name, folder in self.settings.model_folders.items():
            if not memo.workspace.is_dir(folder):
                raise self.settings.error(name, f"{folder}, which is given for the model {name}, is not a folder")

    def versions(self, folder: str, root: str, memo: Memo, notebook: str | None = None) -> Versions:
        def resolve() -> Versions:
            return resolve_versions(memo.workspace, folder, root, self._targets, self.settings.python, notebook)

        return memo.get(f"versions {folder} {root} {notebook}", resolve).value

    def plan(self, source: RunSource, memo: Memo) -> Planned:
        if source.kind == "file":
            plan = self._plan(source, None, memo)
            return Planned(((digest(plan), plan),))
        found = self._launches(source, memo)
        launches = [_with_doubt(launch, source) for launch in found.launches]
        wanted = [each for each in launches if source.kind == "command" or bool(each.doubt) == source.inferred]
        plans = (self._plan(source, launch, memo) for launch in wanted)
        return Planned(
            tuple((digest(plan), plan) for plan in plans), found.problems, has_doubtful=len(wanted) < len(launches)
        )

    def _launches(self, source: RunSource, memo: Memo) -> Found:
        if source.kind == "command":
            found = from_command(source.command, source.path, memo.workspace, source.root)
        elif source.path.lower().endswith(".py"):
            return launches_in_python(self._plan(source, None, memo), memo.workspace)
        else:
            found = find_launches(source.path, memo.workspace, source.root)
        launches, problems = [], list(found.problems)
        for launch in found.launches:
            is_starter = launch.launcher == "python" and launch.script in source.starters
            inner = launches_in_python(self._plan(source, launch, memo), memo.workspace) if is_starter else Found()
            started = [replace(each, doubt=each.doubt or launch.doubt) for each in inner.launches]
            # A script that also trains, as one that starts itself again does, is a run in its own right.
            trains = not started or may_train(code_of(launch.script or "", memo.workspace))
            launches += [launch, *started] if trains else started
            problems += inner.problems
        return Found(tuple(launches), tuple(problems))

    def _plan(self, source: RunSource, launch: Launch | None, memo: Memo) -> Plan:
        accelerate = read_document(memo.workspace, source.accelerate).root if source.accelerate else None
        notebook = source.path if source.path.endswith(".ipynb") else None
        folder, python = _entry_folder(source, launch), self.settings.python
        if launch and has_own_pins(launch):
            versions = resolve_versions(memo.workspace, folder, source.root, self._targets, python, notebook, launch)
        else:
            versions = self.versions(folder, source.root, memo, notebook)
        gpu = self._gpu_fact(source, launch)
        limits_host = bool(launch and launch.limits_host)
        return Plan(
            entry=launch.span if launch else Span(source.path),
            root=source.root,
            launch=_with_accelerate(launch, accelerate),
            file=None if launch else source.path,
            deepspeed=source.deepspeed,
            accelerate=None if launch else accelerate,
            trainer_config=source.trainer_config,
            code=source.code,
            nearby_deepspeed=source.nearby_deepspeed,
            models=self.settings.model_folders,
            versions=versions,
            gpu=gpu,
            estimates_memory=self._shows_memory or limits_host or any(card.memory for card in gpu.values),
        )

    def _gpu_fact(self, source: RunSource, launch: Launch | None) -> Fact[Gpu]:
        if self._gpu is not None:
            return self._gpu
        if name := source.gpu or self.settings.gpu:
            return self._cards[name]
        if launch and launch.card and (card := find_gpu(launch.card.text or "")):
            return Fact.of(card, Reason(f"the job asks for {card.name}", launch.card.span))
        return gpu_of(launch.slurm) if launch and launch.slurm else Fact.unknown("no card is named; see --gpu")

    def _card(self, name: str) -> Fact[Gpu]:
        card = find_gpu(name)
        if card is None:
            raise self.settings.error(name, f"unknown GPU `{name}`; name a card such as a100, or a capability: sm_80")
        place = self.settings.places.get(name)
        return Fact.of(card, Reason(f"the card is {card.name}" + ("" if place else " (--gpu)"), place))

    def _target(self, text: str) -> Version:
        try:
            version = parse_target(text)
        except ValueError as error:
            raise self.settings.error(text, str(error)) from None
        place = self.settings.places.get(text)
        return replace(version, source=Reason("the `target` setting", place)) if place else version


def target_of(launch: Launch) -> str:
    return launch.tool or launch.script or launch.module or ""


def _with_doubt(launch: Launch, source: RunSource) -> Launch:
    is_second = target_of(launch) in source.launched_elsewhere
    doubt = launch.doubt or ("the project launches this elsewhere too" if is_second else "")
    if not doubt:
        return launch
    problem = Problem(launch.span, f"this command is only taken for an example, since {doubt}", Cause.INFERRED)
    return replace(launch, doubt=doubt, unchecked=(*launch.unchecked, problem))


def _entry_folder(source: RunSource, launch: Launch | None) -> str:
    """The pins that count are those nearest above the script, or above the launch where that is elsewhere."""
    if launch and launch.script and launch.script.startswith(os.path.join(source.root, "")):
        return os.path.dirname(launch.script)
    return source.path if source.kind == "command" else os.path.dirname(source.path)


def _with_accelerate(launch: Launch | None, attached: Node | None) -> Launch | None:
    """An attached config stands in for the one that `accelerate launch` could not read; its flags still win."""
    if launch is None or attached is None or launch.launcher != "accelerate" or launch.accelerate_file:
        return launch
    merged = _merged(attached, launch.accelerate) if launch.accelerate else attached
    launch = replace(launch, accelerate=merged, accelerate_file=attached, unchecked=())
    kind, count = merged.fact("distributed_type"), merged.fact("num_processes")
    if kind.value in (None, False, "NO"):
        return launch
    processes = count.map(lambda value: int(str(value))) if str(count.value).isdecimal() else launch.processes
    return replace(launch, processes=processes, distributed=kind.map(bool))


def _merged(under: Node, over: Node) -> Node:
    if not isinstance(over.value, dict) or not isinstance(under.value, dict):
        return over
    above = {key: _merged(under.value[key], node) if key in under.value else node for key, node in over.value.items()}
    return replace(under, value={**under.value, **above})
