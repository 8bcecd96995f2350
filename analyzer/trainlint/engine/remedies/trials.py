"""Checks the runs again with a remedy applied, to see whether it cures them and harms none."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from trainlint.engine.analysis import Analysis, code_with_sites
from trainlint.engine.caching.stamps import digest
from trainlint.engine.discovery.scope import File
from trainlint.engine.pipeline import CheckedRun, Pipeline, Verdict
from trainlint.engine.reporting.baseline import identity
from trainlint.engine.reporting.report import finding_key
from trainlint.model import Fact, Finding, Run, Truth, Version, Versions
from trainlint.sources.pins import with_framework_ranges
from trainlint.sources.python import read_module
from trainlint.sources.workspace import Unreadable, Workspace

MAX_RUNS_SHARING_A_PIN = 8
"""Besides the runs with the finding, this many others that use the same pin are tried with a new version."""


@dataclass(frozen=True)
class Trial:
    targets: Sequence[Finding]
    contents: Mapping[str, bytes]
    versions: Sequence[Version]
    runs: Sequence[CheckedRun]
    """Those that the change reaches."""
    files: Sequence[File]


class Trials:
    def __init__(self, pipeline: Pipeline, analysis: Analysis) -> None:
        self._pipeline, self._analysis = pipeline, analysis
        self._files = {file.path: file for file in analysis.files}
        self._readers: dict[str, list[CheckedRun]] = {}
        self._holders: dict[object, list[CheckedRun]] = {}
        for checked in analysis.all_runs:
            for path in checked.files:
                self._readers.setdefault(path, []).append(checked)
            for finding in checked.verdict.findings:
                self._holders.setdefault(finding_key(finding), []).append(checked)
        self._holding_files = {finding_key(f): file for file, found in analysis.files.items() for f in found.findings}

    def prepare(self, targets: Sequence[Finding], contents: Mapping[str, bytes], versions: Sequence[Version]) -> Trial:
        holding = [self._holding_files[key] for key in map(finding_key, targets) if key in self._holding_files]
        runs = [checked for path in contents for checked in self._readers.get(path, ())]
        if versions:
            runs += (checked for finding in targets for checked in self._holders.get(finding_key(finding), ()))
            runs += (checked for file in holding for checked in self._readers.get(file.path, ()))
            runs += list(self._sharing_pins(runs, versions))[:MAX_RUNS_SHARING_A_PIN]
        files = [*holding, *(self._files[path] for path in contents if path in self._files)]
        return Trial(targets, contents, versions, list({id(checked): checked for checked in runs}.values()), files)

    def succeeds(self, trial: Trial) -> bool:
        key = digest(
            list(map(finding_key, trial.targets)),
            [(path, digest(content)) for path, content in trial.contents.items()],
            trial.versions,
            [(checked.source, checked.token) for checked in trial.runs],
            [(file, [checked.token for checked in self._readers.get(file.path, ())]) for file in trial.files],
        )
        return self._pipeline.memo.get(f"trial {key}", lambda: self._run(trial)).value

    def _sharing_pins(self, runs: Sequence[CheckedRun], versions: Sequence[Version]) -> Iterator[CheckedRun]:
        sources = (checked.run.versions[version.library].source for checked in runs for version in versions)
        pins = {source.span for source in sources if source and source.span}
        for checked in self._analysis.all_runs if pins else ():
            if any(checked.run.versions[version.library].cited().span in pins for version in versions):
                yield checked

    def _run(self, trial: Trial) -> bool:
        if not all(_allowed(version, checked.run) for version in trial.versions for checked in trial.runs):
            return False
        changed = self._pipeline.trial(trial.contents, trial.versions)
        with changed.workspace.recording() as reads:
            cured = self._compare(trial, changed)
        self._pipeline.workspace.depend_on(reads)
        return cured

    def _compare(self, trial: Trial, changed: Pipeline) -> bool:
        pipeline = self._pipeline
        if any(_parses(path, pipeline.workspace) and not _parses(path, changed.workspace) for path in trial.contents):
            return False
        sources = dict.fromkeys(checked.source for checked in trial.runs)
        before, after = pipeline.runs(list(sources)), changed.runs(list(sources))
        aligned = len(before) == len(after)
        if aligned and any(_blurred(old.run, new.run) for old, new in zip(before, after, strict=True)):
            return False
        reached = {checked.token for checked in trial.runs}
        pairs = (
            [(old.verdict, new.verdict, old.token in reached) for old, new in zip(before, after, strict=True)]
            if aligned
            else [(_joined(before), _joined(after), True)]
        )
        code = (*code_with_sites(trial.runs, pipeline), *code_with_sites(after, changed), *trial.files)
        files = list({file.path: file for file in code}.values())
        others = [checked for checked in self._analysis.all_runs if checked.source not in sources]
        old_files = pipeline.files(files, [checked for checked in (*others, *before) if checked.counts])
        new_files = changed.files(files, [checked for checked in (*others, *after) if checked.counts])
        pairs += ((old, new, True) for old, new in zip(old_files, new_files, strict=True))

        keys = set(map(finding_key, trial.targets))
        seen = {finding_key(finding) for old, _, must_lose in pairs if must_lose for finding in old.findings}
        return keys <= seen and all(
            not _harmed(old, new) and (not must_lose or self._lost(keys, old, new, changed.workspace))
            for old, new, must_lose in pairs
        )

    def _lost(self, keys: Collection[object], old: Verdict, new: Verdict, workspace: Workspace) -> bool:
        """Edits move lines and rewrite them, so findings are counted: by rule, and by the text of their line."""
        targets = [finding for finding in old.findings if finding_key(finding) in keys]
        codes = {finding.code for finding in targets}

        def tally(findings: Sequence[Finding], view: Workspace) -> Counter[object]:
            alike = [finding for finding in findings if finding.code in codes]
            return Counter([*(finding.code for finding in alike), *(identity(finding, "", view) for finding in alike)])

        original = self._pipeline.workspace
        return tally(targets, original) <= tally(old.findings, original) - tally(new.findings, workspace)


def _joined(runs: Sequence[CheckedRun]) -> Verdict:
    findings = tuple(finding for checked in runs for finding in checked.verdict.findings)
    return Verdict(findings, errors=tuple(error for checked in runs for error in checked.verdict.errors))


def _harmed(old: Verdict, new: Verdict) -> bool:
    before, after = (Counter(f.code for f in verdict.findings if f.severity == "error") for verdict in (old, new))
    return not after <= before or len(new.errors) > len(old.errors)


def _blurred(old: Run, new: Run) -> bool:
    """Rules are silent on what is unknown, so a finding also vanishes when an edit hides the facts."""

    def facts(run: Run) -> list[Fact[object]]:
        mode = Fact.of(None) if new.checkpointing.enabled.value is False else run.checkpointing.reentrant
        return [run.sharding, run.precision, run.model.adapter, run.model.dtype, run.checkpointing.enabled, mode]

    if old.trains.holds >= Truth.MAYBE > new.trains.holds:
        return True
    return any(before.known and not after.known for before, after in zip(facts(old), facts(new), strict=True))


def _allowed(version: Version, run: Run) -> bool:
    """Whether the run's framework can be installed with that release."""
    if run.framework is None or version.low is None:
        return True
    others = Versions({name: pinned for name, pinned in run.versions.libraries.items() if name != version.library})
    limit = with_framework_ranges(others, run.framework)[version.library]
    return (limit.low is None or limit.low <= version.low) and (limit.high is None or version.low < limit.high)


def _parses(path: str, workspace: Workspace) -> bool:
    try:
        return not path.endswith((".py", ".ipynb")) or read_module(workspace, path).syntax_problem() is None
    except Unreadable:
        return False
