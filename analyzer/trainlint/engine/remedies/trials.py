"""Checks the runs again with a remedy applied, to see whether it cures them and harms none."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import cached_property

from trainlint.engine.analysis import Analysis, code_with_sites
from trainlint.engine.caching.stamps import digest
from trainlint.engine.discovery.scope import File
from trainlint.engine.pipeline import CheckedRun, Pipeline, Verdict
from trainlint.engine.reporting.baseline import identity
from trainlint.engine.reporting.report import finding_key
from trainlint.model import Fact, Finding, Remedy, Replace, Run, Severity, Truth, Version, Versions
from trainlint.sources.pins import with_framework_ranges
from trainlint.sources.python import read_module
from trainlint.sources.workspace import Unreadable, Workspace

MAX_RUNS_SHARING_A_PIN = 8
"""Besides the runs with the finding, this many others that use the same pin are tried with a new version."""


class Outcome(Enum):
    FAILS = auto()
    CHANGES_A_RUN = auto()
    """It cures the finding, but a run that was not at fault gets other settings or a new warning."""
    HOLDS = auto()


class Trials:
    def __init__(self, pipeline: Pipeline, analysis: Analysis, runs: Sequence[CheckedRun], budget: float) -> None:
        """`budget` is how many evaluations of a run all the trials may take."""
        self.budget = budget
        self._pipeline, self._runs = pipeline, runs
        self._files = {file.path: file for file in analysis.files}
        self._readers: dict[str, list[CheckedRun]] = {}
        self._holders: dict[object, list[CheckedRun]] = {}
        for checked in runs:
            for path in checked.files:
                self._readers.setdefault(path, []).append(checked)
            for finding in checked.verdict.findings:
                self._holders.setdefault(finding_key(finding), []).append(checked)
        self._proposed: dict[File, dict[object, tuple[Remedy, ...]]] = {}
        self._holding_files = {finding_key(f): file for file, found in analysis.files.items() for f in found.findings}

    def edited(self, edits: Iterable[Replace]) -> dict[str, bytes]:
        """The files with these edits, under every name: an edit also reaches the runs that read it through a link."""
        from trainlint.editing import edited_contents  # A check with no error tries no remedy.

        contents = edited_contents(edits, self._pipeline.workspace)
        real = {os.path.realpath(path): content for path, content in contents.items()}
        return {name: real[target] for name, target in self._real_paths.items() if target in real} | contents

    @cached_property
    def _real_paths(self) -> dict[str, str]:
        return {path: os.path.realpath(path) for path in sorted({*self._files, *self._readers})}

    def is_of_a_file(self, finding: Finding) -> bool:
        return finding_key(finding) in self._holding_files

    def proposed(self, finding: Finding) -> tuple[Remedy, ...]:
        """Its remedies, as the rule judges them given all runs that import the file: the check may have seen fewer."""
        file = self._holding_files.get(finding_key(finding))
        if file is None:
            return finding.remedies
        if file not in self._proposed:
            (verdict,) = self._pipeline.files([file], [run for run in self._readers.get(file.path, ()) if run.counts])
            self._proposed[file] = {finding_key(found): found.remedies for found in verdict.findings}
        asked = [remedy.changes for remedy in finding.remedies]
        return tuple(r for r in self._proposed[file].get(finding_key(finding), ()) if r.changes in asked)

    def outcome(
        self, targets: Sequence[Finding], edits: Iterable[Replace], versions: Sequence[Version] = ()
    ) -> Outcome:
        """A trial that the budget does not cover fails."""
        contents = self.edited(edits)
        holding = [self._holding_files[key] for key in map(finding_key, targets) if key in self._holding_files]
        runs = [checked for path in contents for checked in self._readers.get(path, ())]
        if versions:
            runs += (checked for finding in targets for checked in self._holders.get(finding_key(finding), ()))
            runs += (checked for file in holding for checked in self._readers.get(file.path, ()))
            runs += list(self._sharing_pins(runs, versions))[:MAX_RUNS_SHARING_A_PIN]
        runs = list({id(checked): checked for checked in runs}.values())
        if (cost := max(len(runs), 1)) > self.budget:
            return Outcome.FAILS
        self.budget -= cost
        files = [*holding, *(self._files[path] for path in contents if path in self._files)]
        key = digest(
            list(map(finding_key, targets)),
            [(path, digest(content)) for path, content in contents.items()],
            versions,
            [(checked.source, checked.token) for checked in runs],
            [(file, [checked.token for checked in self._readers.get(file.path, ())]) for file in files],
        )

        def run() -> Outcome:
            changed, workspace = self._pipeline.trial(contents, versions), self._pipeline.workspace
            with changed.workspace.recording() as reads:
                breaks = any(_parses(path, workspace) and not _parses(path, changed.workspace) for path in contents)
                is_allowed = all(_allowed(version, checked.run) for version in versions for checked in runs)
                outcome = self._compare(targets, runs, files, changed) if is_allowed and not breaks else Outcome.FAILS
            workspace.depend_on(reads)
            return outcome

        return self._pipeline.memo.get(f"trial {key}", run).value

    def _sharing_pins(self, runs: Sequence[CheckedRun], versions: Sequence[Version]) -> Iterator[CheckedRun]:
        sources = (checked.run.versions[version.library].source for checked in runs for version in versions)
        pins = {source.span for source in sources if source and source.span}
        for checked in self._runs if pins else ():
            if any(checked.run.versions[version.library].cited().span in pins for version in versions):
                yield checked

    def _compare(
        self, targets: Sequence[Finding], runs: Sequence[CheckedRun], files: Sequence[File], changed: Pipeline
    ) -> Outcome:
        """`runs` and `files` are those that the change reaches."""
        pipeline = self._pipeline
        sources = dict.fromkeys(checked.source for checked in runs)
        before, after = pipeline.runs(list(sources)), changed.runs(list(sources))
        aligned = len(before) == len(after)
        twins = list(zip(before, after, strict=True)) if aligned else []
        if any(_hides_facts(old.run, new.run) or _repeats(new.run) > _repeats(old.run) for old, new in twins):
            return Outcome.FAILS
        reached = {checked.token for checked in runs}
        pairs = (
            [(old.verdict, new.verdict, old.token in reached) for old, new in twins]
            if aligned
            else [(_joined(before), _joined(after), True)]
        )
        code = (*code_with_sites(runs, pipeline), *code_with_sites(after, changed), *files)
        files = list({file.path: file for file in code}.values())
        others = [checked for checked in self._runs if checked.source not in sources]
        old_files = pipeline.files(files, [checked for checked in (*others, *before) if checked.counts])
        new_files = changed.files(files, [checked for checked in (*others, *after) if checked.counts])
        pairs += ((old, new, True) for old, new in zip(old_files, new_files, strict=True))

        keys = set(map(finding_key, targets))
        seen = {finding_key(finding) for old, _, must_lose in pairs if must_lose for finding in old.findings}
        if not keys <= seen or any(
            _harmed(old, new, "error") or (must_lose and not self._lost(keys, old, new, changed.workspace))
            for old, new, must_lose in pairs
        ):
            return Outcome.FAILS
        # Of a run with the finding, the rule itself has said whether a fix keeps its behaviour.
        changes_a_run = any(
            _settings(old.run) != _settings(new.run) or _harmed(old.verdict, new.verdict, "warning")
            for old, new in twins
            if not any(finding_key(f) in keys and any(r.safe for r in f.remedies) for f in old.verdict.findings)
        )
        return Outcome.CHANGES_A_RUN if changes_a_run or not aligned else Outcome.HOLDS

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


def _harmed(old: Verdict, new: Verdict, severity: Severity) -> bool:
    before, after = (Counter(f.code for f in verdict.findings if f.severity == severity) for verdict in (old, new))
    return not after <= before or len(new.errors) > len(old.errors)


def _settings(run: Run) -> dict[object, object]:
    facts = dict(enumerate([*_main_facts(run), run.checkpointing.reentrant, run.model.attention]))
    return {name: (fact.values, fact.open) for name, fact in (*facts.items(), *run.arguments.values.items())}


def _main_facts(run: Run) -> list[Fact[object]]:
    return [run.sharding, run.precision, run.model.adapter, run.model.dtype, run.checkpointing.enabled]


def _repeats(run: Run) -> int:
    """How many flags the launch gives again."""
    texts = [word.text or word.prefix for word in run.launch.arguments] if run.launch else []
    flags = [text.partition("=")[0].replace("-", "_") for text in texts if text.startswith("--")]
    return len(flags) - len(set(flags))


def _hides_facts(old: Run, new: Run) -> bool:
    """Rules are silent on what is unknown, so a finding also vanishes when an edit hides the facts."""

    def facts(run: Run) -> list[Fact[object]]:
        mode = Fact.of(None) if new.checkpointing.enabled.value is False else run.checkpointing.reentrant
        return [*_main_facts(run), mode]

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
