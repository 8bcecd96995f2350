"""Decides which runs a scope holds: those launched or declared, files named together, and what nothing reaches."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from trainlint.engine.discovery.plans import RunSource, target_of
from trainlint.engine.discovery.roles import Role, strings_of
from trainlint.engine.discovery.scope import File, Scope
from trainlint.engine.pipeline import CheckedRun, Pipeline
from trainlint.model import Span, Truth
from trainlint.settings import DeclaredRun
from trainlint.sources.discovery import is_readme
from trainlint.sources.ignores import folders_up

MAX_NEARBY_CONFIGS = 20
_CONFIG_FOLDER = re.compile(r"conf|deepspeed|^ds(?:$|[-_])|zero", re.IGNORECASE)
_SCRIPTS = ("shell", "makefile", "notebook")
_PYTHON = ("python", "notebook")


class RunFinder:
    def __init__(self, scope: Scope, roles: Mapping[File, Role], pipeline: Pipeline) -> None:
        self._scope, self._roles, self._settings, self._pipeline = scope, roles, pipeline.settings, pipeline
        self._deepspeed_below: dict[str, list[str]] = {}
        for file in self._configs("deepspeed", roles):
            for folder in folders_up(os.path.dirname(file.path), file.root):
                self._deepspeed_below.setdefault(folder, []).append(file.path)
        self.sources: list[RunSource] = []
        """Every source that was planned, also those that gave no run."""

    def find(self) -> list[CheckedRun]:
        """Scripts that turn out not to train are included: see `CheckedRun.counts`."""
        launched = [*self._evaluate(self._through_python(self._declared())), *self._launched()]
        reached = {path for run in launched if run.counts and not run.source.inferred for path in run.files}
        free = [file for file, role in self._roles.items() if file.path not in reached and not role.problem]
        named = [file for file in free if file.named]
        attachments = self._attachments(named)
        lone = self._evaluate([*self._named(named, attachments), *self._lone(free, _arguments(launched))])
        lone = self._doubting_trainer(lone, launched)
        reached.update(path for run in lone if run.counts for path in run.files)
        left = [file for file in free if file.path not in reached]
        mentioned = self._evaluate([*self._mentioning_config(left), *self._without_script(left)])
        return [*self._attached_where_unknown(launched, attachments), *_outermost(lone), *mentioned]

    def _evaluate(self, sources: list[RunSource]) -> list[CheckedRun]:
        self.sources += sources
        return self._pipeline.runs(sources)

    def _source(self, source: RunSource) -> RunSource:
        """Adds what the options attach to every run. A file that is not there is reported once, by the analysis."""
        attached = (source.deepspeed or self._settings.deepspeed, source.accelerate or self._settings.accelerate_config)
        deepspeed, accelerate = (path if path and self._pipeline.workspace.is_file(path) else None for path in attached)
        nearby = () if deepspeed or accelerate else self._nearby(source)
        return replace(source, deepspeed=deepspeed, accelerate=accelerate, nearby_deepspeed=nearby)

    def _declared(self) -> list[RunSource]:
        sources = [self._source(_declared_source(run, self._scope.root)) for run in self._settings.runs]
        in_scope = {run.source for run in self._pipeline.runs(sources) if any(map(self._scope.holds, run.files))}
        sources = [source for source in sources if source in in_scope or self._scope.holds(source.path)]
        if self._scope.command:
            source = RunSource("command", self._scope.cwd, self._scope.root, self._scope.command, asked_for=True)
            sources.append(self._source(replace(source, typed=True)))
        return sources

    def _launched(self) -> list[CheckedRun]:
        files = [file for file, role in self._roles.items() if role.launches]
        scripts = self._scripted([file for file in files if file.kind in _SCRIPTS])
        # A Python file that a script starts has been followed with that script's arguments.
        followed = {path for run in scripts for path in run.source.starters}
        jobs = [file for file in files if file.kind not in (*_SCRIPTS, "markdown") and file.path not in followed]
        documents = [file for file in files if file.kind == "markdown"]
        documents = [file for file in documents if self._wants_examples(file) or is_readme(file.path)]
        commands = {_command(run) for run in scripts}
        carried = self._carried(jobs, set())
        runs = [*scripts, *(run for run in carried if _command(run) not in commands or _names_hardware(run))]
        targets = {target_of(launch) for run in runs if (launch := run.run.launch) and not launch.doubt}
        return [*runs, *self._carried(documents, targets)]

    def _scripted(self, files: Sequence[File]) -> list[CheckedRun]:
        """A launch that another script reaches is seen through that one, with the arguments that it gives."""
        sources = self._through_python([self._source(RunSource("launches", file.path, file.root)) for file in files])
        entries = {
            source.path: {plan.entry for _, plan in planned.value.plans}
            for source, planned in zip(sources, self._pipeline.plans(sources), strict=True)
        }
        reaches = {outer: {entry.path for entry in found} for outer, found in entries.items()}
        covered: dict[str, set[Span]] = {file.path: set() for file in files}
        for outer, found in entries.items():
            for inner in (reaches[outer] & covered.keys()) - self._scope.named_files - {outer}:
                covered[inner] |= set() if outer in reaches[inner] else found
        own = [source for source in sources if not covered[source.path] or entries[source.path] - covered[source.path]]
        return [run for run in self._evaluate(own) if run.entry not in covered[run.source.path]]

    def _carried(self, files: Sequence[File], launched: Collection[str]) -> list[CheckedRun]:
        """The launches in jobs' files and documents. A document's examples are evaluated only when asked for."""
        sources = self._through_python([self._source(RunSource("launches", file.path, file.root)) for file in files])
        for index, planned in enumerate(self._pipeline.plans(sources)):
            targets = {target_of(plan.launch) for _, plan in planned.value.plans if plan.launch}
            if not files[index].named:
                sources[index] = replace(sources[index], launched_elsewhere=tuple(sorted(targets & set(launched))))
        doubtful = [
            replace(source, inferred=True)
            for file, source, planned in zip(files, sources, self._pipeline.plans(sources), strict=True)
            if planned.value.has_doubtful and self._wants_examples(file)
        ]
        return self._evaluate([*sources, *doubtful])

    def _wants_examples(self, file: File) -> bool:
        return file.kind != "markdown" or file.named or self._scope.with_examples

    def _through_python(self, sources: Sequence[RunSource]) -> list[RunSource]:
        """Tells each source which of the scripts that it runs with plain Python start a launcher."""
        completed = []
        for source, planned in zip(sources, self._pipeline.plans(sources), strict=True):
            launches = (plan.launch for _, plan in planned.value.plans if plan.launch)
            paths = sorted({launch.script for launch in launches if launch.script and launch.launcher == "python"})
            roles = self._pipeline.roles(File(path, "python", source.root) for path in paths)
            starters = tuple(path for path, role in zip(paths, roles, strict=True) if role.launches)
            completed.append(replace(source, starters=starters))
        return completed

    def _attachments(self, named: Sequence[File]) -> list[tuple[str | None, str | None]]:
        """Each pair of a named DeepSpeed config and a named accelerate config."""
        deepspeed: list[str | None] = [file.path for file in self._configs("deepspeed", named)]
        accelerate: list[str | None] = [file.path for file in self._configs("accelerate", named)]
        return list(product(deepspeed or [None], accelerate or [None]))

    def _named(
        self, named: Sequence[File], attachments: Sequence[tuple[str | None, str | None]]
    ) -> Iterator[RunSource]:
        settings = self._settings
        attached = attachments != [(None, None)] or bool(settings.deepspeed or settings.accelerate_config)
        python = [file for file in named if file.kind in _PYTHON]
        trainers, arguments = self._configs("trainer", named), self._configs("arguments", named)
        scripts = [file for file in python if self._roles[file].trains]
        if not scripts and not trainers and (attached or arguments):
            scripts = python
        entries: list[tuple[File, str | None]] = [(file, None) for file in scripts or trainers]
        if len(scripts) == 1 and (trainers or arguments):
            entries = [(scripts[0], config.path) for config in (*trainers, *arguments)]
        elif scripts:
            entries += [(file, None) for file in trainers]
        # Many files named at once, as a glob gives them, are no sign that they belong together.
        together = attached or len(scripts) <= 1
        for (file, config), (deepspeed, accelerate) in product(entries, attachments):
            code = tuple(other.path for other in python if together and other not in scripts)
            asked_for = attached or config is not None
            source = RunSource(
                "file", file.path, file.root, (), deepspeed, accelerate, config, code, asked_for=asked_for
            )
            yield self._source(source)

    def _lone(self, free: Sequence[File], passed: Collection[str]) -> Iterator[RunSource]:
        """A config that is `passed` to a script, which was not seen to read it, lacks that launch's settings here."""
        for file in free:
            role = self._roles[file]
            if not file.named and (role.trains or role.config == "trainer"):
                yield self._source(
                    RunSource("file", file.path, file.root, inferred=not role.trains and file.path in passed)
                )

    def _doubting_trainer(self, lone: list[CheckedRun], launched: list[CheckedRun]) -> list[CheckedRun]:
        """A config for no known framework is taken for Trainer's, which is a guess where every script has a loop."""
        runs = [run for run in (*launched, *lone) if run.counts]
        drivers = {driver for run in runs if run.run.code for driver in run.run.driver.values}
        if not drivers or "trainer" in drivers:
            return lone
        guessed = {run.source: None for run in lone if not (run.run.code or run.run.framework)}
        again = self._evaluate([replace(source, inferred=True) for source in guessed])
        return [*(run for run in lone if run.source not in guessed), *again]

    def _without_script(self, unreached: Iterable[File]) -> Iterator[RunSource]:
        """Trainer's arguments that no script is known to read. That script may change them."""
        for file in unreached:
            if self._roles[file].for_trainer:
                yield self._source(RunSource("file", file.path, file.root, inferred=True))

    def _mentioning_config(self, unreached: Iterable[File]) -> Iterator[RunSource]:
        """Code that no run reaches, and that both enables checkpointing and names one of the DeepSpeed configs."""
        for file in unreached:
            configs = self._deepspeed_below.get(file.root)
            if configs and self._roles[file].enables_checkpointing:
                folders = folders_up(os.path.dirname(file.path), file.root)
                names = strings_of(file.path, self._pipeline.workspace)
                paths = {os.path.normpath(os.path.join(at, name)) for name in names for at in folders}
                for config in sorted(paths.intersection(configs)):
                    yield RunSource("file", file.path, file.root, deepspeed=config, asked_for=True, inferred=True)

    def _attached_where_unknown(
        self, launched: list[CheckedRun], attachments: Sequence[tuple[str | None, str | None]]
    ) -> list[CheckedRun]:
        """A config named beside a launch script fills a gap, and never displaces the script's own."""
        named = {file.path for file in self._roles if file.named}
        sources = {run.source: None for run in launched if run.counts and run.source.path in named}
        for run in launched:
            if run.counts and run.run.sharding.known:
                sources.pop(run.source, None)
        if not sources or attachments == [(None, None)]:
            return launched
        completed = [
            self._source(replace(source, deepspeed=deepspeed, accelerate=accelerate))
            for source, (deepspeed, accelerate) in product(sources, attachments)
        ]
        return [*(run for run in launched if run.source not in sources), *self._evaluate(completed)]

    def _nearby(self, source: RunSource) -> tuple[str, ...]:
        """The DeepSpeed configs under the nearest folder, from the run's own upwards, that has any."""
        start = source.path if source.kind == "command" else os.path.dirname(source.path)
        found = next(filter(None, map(self._deepspeed_below.get, folders_up(start, source.root))), None)
        if found is None and not self._scope.holds(start):
            found = self._deepspeed_beside(start, source.root)
        return tuple(found or ())[:MAX_NEARBY_CONFIGS]

    def _deepspeed_beside(self, folder: str, root: str) -> list[str]:
        """The folder is not being checked, so only the likely places are looked at."""
        list_dir = self._pipeline.workspace.list_dir
        folders = [folder, *(os.path.join(folder, name) for name in list_dir(folder) if _CONFIG_FOLDER.search(name))]
        paths = [os.path.join(place, name) for place in folders for name in list_dir(place) if name.endswith(".json")]
        files = [File(path, "config", root) for path in paths[: 5 * MAX_NEARBY_CONFIGS]]
        roles = self._pipeline.roles(files)
        return [file.path for file, role in zip(files, roles, strict=True) if role.config == "deepspeed"]

    def _configs(self, kind: str, files: Iterable[File]) -> list[File]:
        return [file for file in files if self._roles[file].config == kind]


def _declared_source(run: DeclaredRun, root: str) -> RunSource:
    source = RunSource(
        "command", run.cwd, root, run.command, run.deepspeed, run.accelerate_config, gpu=run.gpu, asked_for=True
    )
    if entry := run.script or run.config:
        return replace(source, kind="file", path=entry, trainer_config=run.config if run.script else None)
    return source


def _names_hardware(checked: CheckedRun) -> bool:
    launch = checked.run.launch
    return bool(launch and (launch.host_limit or (launch.card and checked.run.gpu.values)))


def _command(run: CheckedRun) -> object:
    """Equal where a job only starts a script that is checked by itself."""
    launch = run.run.launch
    return run.entry, launch and tuple(word.text for word in launch.arguments), run.run.processes.value


def _arguments(runs: Iterable[CheckedRun]) -> set[str]:
    """The words of the commands that may start training, taken as paths."""
    return {
        path
        for checked in runs
        if (launch := checked.run.launch) and not (launch.tool or launch.doubt)
        if launch.launcher != "python" or checked.run.trains.holds >= Truth.MAYBE
        for path in checked.argument_paths
    }


def _outermost(runs: Sequence[CheckedRun]) -> list[CheckedRun]:
    """Leaves out a script that another run imports, and a config that another run reads."""
    readers: dict[str, list[CheckedRun]] = {run.source.path: [] for run in runs}
    for run in runs:
        for path in readers.keys() & run.files if run.counts else ():
            readers[path].append(run)
    return [run for run in runs if all(reader.source.path in run.files for reader in readers[run.source.path])]
