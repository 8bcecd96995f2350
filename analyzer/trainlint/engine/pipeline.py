"""The steps of a check, each remembered until a file that it read changes. No step raises."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

from trainlint.engine.caching.memo import Entry, Memo
from trainlint.engine.caching.stamps import digest
from trainlint.engine.discovery.plans import Planned, Planner, RunSource
from trainlint.engine.discovery.roles import Role, code_of, role_of
from trainlint.engine.discovery.scope import File
from trainlint.engine.unreadable import settle_unreadable
from trainlint.knowledge.requirements import with_whole_sets
from trainlint.launch import TRAINING_FLAG
from trainlint.model import (
    Cause,
    DeepSpeed,
    DeepSpeedConfig,
    Fact,
    Finding,
    Plan,
    Problem,
    Reach,
    Rule,
    Run,
    SourceFile,
    Span,
    Truth,
    Version,
    Versions,
)
from trainlint.registry import collect, describe
from trainlint.sources.documents import read_document
from trainlint.sources.workspace import Unreadable, Workspace
from trainlint.stacks import evaluate_run, examine_file
from trainlint.stacks.core.recognise import may_train

_WORTH_COLLECTING = 10_000


@dataclass(frozen=True)
class Verdict:
    """What all the rules say, selected or not."""

    findings: tuple[Finding, ...] = ()
    problems: tuple[Problem, ...] = ()
    errors: tuple[tuple[str, str], ...] = ()
    """Internal errors, each after the code of the rule that raised it, if a rule did."""


@dataclass(frozen=True)
class Evaluated:
    run: Run
    verdict: Verdict
    meant_to_train: bool
    """It is a training job by its command or its code, even if it is not seen to get that far."""
    past_limits: tuple[Problem, ...]
    """The files that it needs and that were not read because of a limit."""


@dataclass(frozen=True)
class CheckedRun(Evaluated):
    source: RunSource
    token: str
    files: frozenset[str]
    """The files whose content it asked for."""
    probed: frozenset[str]

    @property
    def entry(self) -> Span:
        return self.run.entry or Span(self.source.path)

    @property
    def reach(self) -> Reach:
        return self.run.reach or Reach(self.entry)

    @property
    def counts(self) -> bool:
        """Whether it is a run at all, and not some other script."""
        if self.source.asked_for or self.run.trains.holds >= Truth.MAYBE:
            return True
        if self.run.launch is None:
            # The file looks like a training script, and nothing has shown that it is not.
            return any(stop.cause is Cause.LIMIT for stop in (*self.past_limits, *self.reach.stops))
        return bool(self.run.loads or self.run.rejected)

    @property
    def matters(self) -> bool:
        """Whether its findings are reported."""
        return self.counts or (self.meant_to_train and self.run.launch is not None)

    @property
    def is_listed(self) -> bool:
        """Whether a report names it among its runs, as it does a training launch that was lost before it trained."""
        return self.counts or (self.matters and not self.reach.followed)

    @property
    def is_training(self) -> bool:
        return self.meant_to_train or self.run.trains.holds >= Truth.MAYBE

    @property
    def argument_paths(self) -> set[str]:
        """The words of its command, taken as paths."""
        launch = self.run.launch
        if launch is None:
            return set()
        words = (word.text.rpartition("=")[2] for word in launch.arguments if word.text)
        return {os.path.normpath(os.path.join(launch.cwd, word)) for word in words}


class Pipeline:
    def __init__(self, memo: Memo, planner: Planner, rules: Sequence[Rule], versions: Sequence[Version] = ()) -> None:
        self.memo = memo
        self.workspace = memo.workspace
        self.planner, self.settings = planner, planner.settings
        self.rules = rules
        self._versions = tuple(versions)
        self._has_evaluated = False

    def trial(self, contents: Mapping[str, bytes], versions: Sequence[Version] = ()) -> Pipeline:
        """The same steps, as they would go with other file contents and library versions."""
        return Pipeline(self.memo.with_overlay(contents), self.planner, self.rules, versions)

    def roles(self, files: Iterable[File]) -> list[Role]:
        steps = [(f"role {file.named} {file.path}", partial(self._role, file)) for file in files]
        return [entry.value for entry in self.memo.get_all(steps, "Reading files", attrgetter("error"))]

    def plans(self, sources: Iterable[RunSource]) -> list[Entry[Planned]]:
        steps = [(f"plans {digest(source)}", partial(self._plan, source)) for source in sources]
        return self.memo.get_all(steps, "Reading launch commands", attrgetter("error"))

    def runs(self, sources: Sequence[RunSource]) -> list[CheckedRun]:
        pending = [
            (source, planned, key, plan)
            for source, planned in zip(sources, self.plans(sources), strict=True)
            for key, plan in planned.value.plans
        ]
        steps = [(f"run {key} {self._versions}", partial(self._evaluate, plan)) for _, _, key, plan in pending]
        entries = self.memo.get_all(steps, "Checking runs", attrgetter("verdict.errors"))
        return [
            CheckedRun(
                entry.value.run,
                _without_errors(entry.value.verdict) if source.inferred else entry.value.verdict,
                entry.value.meant_to_train,
                entry.value.past_limits,
                source,
                entry.token,
                frozenset(planned.reads.files | entry.reads.files).union(
                    entry.value.run.code, dict(planned.reads.asked | entry.reads.asked)
                ),
                frozenset(planned.reads.probed | entry.reads.probed),
            )
            for (source, planned, _, _), entry in zip(pending, entries, strict=True)
        ]

    def files(self, files: Sequence[File], runs: Sequence[CheckedRun]) -> list[Verdict]:
        """Check the call sites of each file, in the light of the runs that import it."""
        importers: dict[str, list[CheckedRun]] = {file.path: [] for file in files}
        for checked in runs:
            for path in importers.keys() & checked.run.code:
                importers[path].append(checked)
        steps = [
            (
                f"sites {file.path} {digest(file.root, self._versions, [run.token for run in importers[file.path]])}",
                partial(self.check_file, file, [checked.run for checked in importers[file.path]]),
            )
            for file in files
        ]
        return [entry.value for entry in self.memo.get_all(steps, "Checking files", attrgetter("errors"))]

    def check_file(self, file: File, runs: Sequence[Run]) -> Verdict:
        try:
            versions = (
                runs[0].versions if runs else self.planner.versions(os.path.dirname(file.path), file.root, self.memo)
            )
            for version in self._versions:
                versions = versions.replacing(version)
            if file.kind == "config":
                run = _of_config_alone(file.path, versions, self.workspace)
                return self._apply(lambda rule: rule.check_run(run), Span(file.path), (), versions)
            source = replace(self._scan(file, bool(runs)), versions=versions)
        except Exception as error:
            return Verdict(errors=(("", _failure(file.path, error)),))
        if not runs and file.path not in self.workspace.overlay:
            self.workspace.forget(file.path)
        return self._apply(lambda rule: rule.check_file(source, runs), Span(file.path), source.problems, versions)

    def _role(self, file: File) -> Role:
        try:
            return role_of(file.path, file.kind, file.named, self.workspace)
        except Unreadable as error:
            return Role(problem=error.problem)
        except Exception as error:
            return Role(error=_failure(file.path, error))

    def _plan(self, source: RunSource) -> Planned:
        try:
            return self.planner.plan(source, self.memo)
        except Exception as error:
            return Planned(error=_failure(source.path, error))

    def _evaluate(self, plan: Plan) -> Evaluated:
        self._free_last_evaluation()
        for version in self._versions:
            plan = replace(plan, versions=plan.versions.replacing(version))
        try:
            as_read = evaluate_run(plan, self.workspace)
            run = settle_unreadable(as_read, self.workspace)
        except Exception as error:
            failure = _failure(f"{plan.entry.path}:{plan.entry.line}", error)
            return Evaluated(Run(plan.entry, plan.launch), Verdict(errors=(("", failure),)), False, ())
        run = replace(run, entry=run.entry or plan.entry)
        verdict = self._apply(lambda rule: rule.check_run(run), plan.entry, run.unchecked, run.versions)
        # The evaluator's own budgets are limits too, but leave no file unread.
        unread = {problem.span for problem in as_read.unreadable}
        past_limits = tuple(p for p in run.unchecked if p.cause is Cause.LIMIT and p.span in unread)
        return Evaluated(run, verdict, _meant_to_train(plan, run, self.workspace), past_limits)

    def _free_last_evaluation(self) -> None:
        """Its objects form cycles. A collection in the middle of the next one would take four times as long."""
        if self._has_evaluated and gc.get_count()[0] > _WORTH_COLLECTING and not self.workspace.is_edited_live:
            gc.collect(1)
        self._has_evaluated = True

    def _scan(self, file: File, is_in_run: bool) -> SourceFile:
        """A file in a run is checked again whenever the run changes, though its sites may not have."""
        scan = partial(examine_file, file.path, self.workspace, file.root)
        if self.workspace.is_edited_live:
            scan = partial(scan, lambda key, compute: self.memo.get(key, compute).value)
        return self.memo.get(f"scan {file.path} {digest(file.root)}", scan).value if is_in_run else scan()

    def _apply(
        self, check: Callable[[Rule], Iterable[Finding]], entry: Span, problems: Sequence[Problem], versions: Versions
    ) -> Verdict:
        findings: list[Finding] = []
        errors: list[tuple[str, str]] = []
        for rule in self.rules:
            found, failures = collect([rule], check)
            findings += (with_whole_sets(replace(finding, span=finding.span or entry), versions) for finding in found)
            errors += ((rule.code, f"{entry.path}:{entry.line}: {failure}") for failure in failures)
        return Verdict(tuple(findings), tuple(problems), tuple(errors))


def _of_config_alone(path: str, versions: Versions, workspace: Workspace) -> Run:
    """A run of which nothing is known but its DeepSpeed config, to which a loader may yet add keys.

    It does not train, which rules out the faults that depend on the script or the loader.
    """
    root = read_document(workspace, path).root
    used = Fact.maybe(True, "it may be a template that a script fills in")
    configs = (DeepSpeedConfig(replace(root, open=True), "unknown", used),) if root else ()
    return Run(Span(path), versions=versions, trains=Fact.of(False), deepspeed=DeepSpeed(configs))


def _without_errors(verdict: Verdict) -> Verdict:
    """For a run that is partly a guess. What would be an error is listed as not checked."""
    doubts = (
        Problem(finding.span, f"{finding.rule} may apply here, but it is not known how this is run")
        for finding in verdict.findings
        if finding.severity == "error" and finding.span
    )
    findings = tuple(finding for finding in verdict.findings if finding.severity != "error")
    return replace(verdict, findings=findings, problems=(*verdict.problems, *doubts))


def _meant_to_train(plan: Plan, run: Run, workspace: Workspace) -> bool:
    launch = plan.launch
    if launch and (launch.launcher != "python" or launch.tool or (launch.obstacles and launch.script is None)):
        return True
    if launch and any(TRAINING_FLAG.match(word.text or word.prefix) for word in launch.arguments):
        return True
    script = launch.script or next(iter(run.code), "") if launch else plan.file or ""
    try:
        return bool(launch or script.endswith((".py", ".ipynb"))) and may_train(code_of(script, workspace))
    except Unreadable as error:
        return error.problem.cause is Cause.LIMIT


def _failure(place: str, error: Exception) -> str:
    return f"{place}: the analysis failed: {describe(error)}"
