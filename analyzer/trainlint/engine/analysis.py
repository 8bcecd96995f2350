"""One pass over a scope: its runs, its files' call sites, and what could not be checked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from trainlint.engine.discovery.finder import RunFinder
from trainlint.engine.discovery.plans import RunSource
from trainlint.engine.discovery.roles import Role
from trainlint.engine.discovery.scope import File, Scope, is_within
from trainlint.engine.pipeline import CheckedRun, Pipeline, Verdict
from trainlint.launch import COMMAND_LINE
from trainlint.model import Cause, Problem, Span
from trainlint.settings import Settings
from trainlint.sources.documents import read_document
from trainlint.sources.ignores import matches

MAX_FILES_PARSED_WHOLE = 30
_MAYBE_DATA = ("config", "markdown", "dockerfile")


@dataclass
class Analysis:
    all_runs: list[CheckedRun]
    runs: list[CheckedRun]
    """Those that are reported on."""
    files: dict[File, Verdict]
    """The files with call sites, and the DeepSpeed configs that no run uses."""
    read: set[str]
    data: set[str] = field(default_factory=set)
    """Of those, the JSON, YAML, Markdown and Dockerfiles that play no part in a run."""
    unchecked: list[Problem] = field(default_factory=list)
    failures: list[Problem] = field(default_factory=list)
    errors: list[tuple[str, str]] = field(default_factory=list)
    unfollowed: list[Problem] = field(default_factory=list)

    @property
    def verdicts(self) -> list[Verdict]:
        return [*(run.verdict for run in self.runs), *self.files.values()]


def analyse(scope: Scope, pipeline: Pipeline) -> Analysis:
    pipeline.planner.require_environment(pipeline.memo)
    roles = dict(zip(scope.files, pipeline.roles(scope.files), strict=True))
    finder = RunFinder(scope, roles, pipeline)
    evaluated = finder.find()
    all_runs = [run for run in evaluated if run.matters]
    if pipeline.settings.source and scope.reports_on([pipeline.settings.source]):
        scope = replace(scope, affected=None)
    runs = [run for run in all_runs if scope.reports_on(run.files | run.probed)]
    own = {file: role for file, role in roles.items() if scope.reports_on([file.path])}
    used = {path for run in all_runs for path in run.files}
    # A run also reads the configs near it, only to guess its sharding.
    loaded = {path for run in all_runs for path in run.files if run.run.deepspeed.configs or run.source.deepspeed}
    alone = [file for file, role in own.items() if role.config == "deepspeed" and file.path not in loaded]
    files = [*_with_sites(own, runs, scope, pipeline), *alone]
    verdicts = pipeline.files(files, [run for run in all_runs if run.counts])
    needed = {path for run in runs for path in run.files if is_within(path, run.source.root) or path in run.run.code}
    read = {file.path for file in own}.union(filter(pipeline.workspace.is_file, needed))
    data = {file.path for file, role in own.items() if file.kind in _MAYBE_DATA and not (file.named or role.config)}
    analysis = Analysis(all_runs, runs, dict(zip(files, verdicts, strict=True)), read, data - needed)

    sources = {*(source for source in finder.sources if scope.reports_on([source.path])), *(run.source for run in runs)}
    # A run whose analysis failed may have stopped before it got to a changed file.
    others = [run for run in evaluated if not run.matters and (scope.reports_on(run.files) or _analysis_failed(run))]
    _add_file_problems(analysis, scope, own, used)
    _add_syntax_problems(analysis, own, pipeline)
    _add_source_problems(analysis, scope, [source for source in finder.sources if source in sources], pipeline)
    _add_attachment_problems(analysis, pipeline.settings, pipeline)
    _add_run_problems(analysis, scope, others)
    return analysis


def code_with_sites(runs: Sequence[CheckedRun], pipeline: Pipeline) -> list[File]:
    """Also the files with a checkpoint call that only evaluating the run could recognise."""
    roots = {path: run.source.root for run in runs if run.counts for path in run.run.code}
    uses = (use for run in runs for use in run.run.checkpointing.uses)
    called = {use.span.path for use in uses if use.span and use.kind == "call"}
    files = [File(path, "notebook" if path.endswith(".ipynb") else "python", root) for path, root in roots.items()]
    return [file for file, role in zip(files, pipeline.roles(files), strict=True) if role.sites or file.path in called]


def _analysis_failed(run: CheckedRun) -> bool:
    return any(not code for code, _ in run.verdict.errors)


def _with_sites(roles: Mapping[File, Role], runs: Sequence[CheckedRun], scope: Scope, pipeline: Pipeline) -> list[File]:
    files = {file.path: file for file, role in roles.items() if role.sites}
    for file in code_with_sites(runs, pipeline):
        root = pipeline.settings.root or file.root
        if not (is_within(file.path, root) and matches(file.path, scope.exclude, root)):
            files.setdefault(file.path, file)
    return [files[path] for path in sorted(files)]


def _add_run_problems(analysis: Analysis, scope: Scope, others: Sequence[CheckedRun]) -> None:
    """The `others` were evaluated, and did not turn out to be runs."""
    runs = [*analysis.runs, *others]
    analysis.failures += (problem for run in analysis.runs for problem in run.past_limits)
    analysis.unchecked += (problem for verdict in analysis.verdicts for problem in verdict.problems)
    analysis.unchecked += (problem for run in others for problem in (*run.run.unreadable, *run.past_limits))
    with_training = {run.source for run in runs if run.is_training}
    for run in runs:
        # A job's other steps, such as preparing data, need not be followed.
        if (run.is_training or (run.counts and run.source not in with_training)) and not run.reach.followed:
            stop = _where_lost(run)
            analysis.unfollowed.append(replace(stop, reason=f"a training run could not be followed: {stop.reason}"))
            analysis.unchecked += [] if run.counts else [stop]
    if scope.affected is None and not analysis.unfollowed and not any(run.counts for run in runs):
        analysis.unfollowed.append(Problem(Span(next(iter(scope.paths), COMMAND_LINE)), "no training run was found"))
    for verdict in (*analysis.verdicts, *(run.verdict for run in others)):
        analysis.errors += verdict.errors


def _where_lost(run: CheckedRun) -> Problem:
    missed = "its end was not reached" if run.reach.first_step else "no optimizer step was found"
    return (*run.reach.stops, *run.run.unreadable, *run.verdict.problems, Problem(run.entry, missed))[0]


def _add_file_problems(analysis: Analysis, scope: Scope, roles: Mapping[File, Role], used: set[str]) -> None:
    reported = {problem.span.path for run in analysis.runs for problem in run.run.unreadable}
    for problem in scope.problems:
        (analysis.failures if problem.span.path in scope.paths else analysis.unchecked).append(problem)
    for file, role in roles.items():
        if role.error:
            analysis.errors.append(("", role.error))
        if role.skipped:
            analysis.unchecked.append(role.skipped)
        if role.problem and (file.named or file.path not in reported):
            (analysis.failures if file.named else analysis.unchecked).append(role.problem)
        elif file.kind == "config" and (file in analysis.files or (file.named and file.path not in used)):
            extent = ", so only its own keys and values were checked" if file in analysis.files else ""
            reason = f"no run was seen to use this config{extent}; name it together with its script"
            analysis.unchecked.append(Problem(Span(file.path), reason))
    # Any of these may hold a run, but JSON that large is data.
    unread = (role.problem for file, role in roles.items() if not file.path.endswith(".json"))
    analysis.unfollowed += (problem for problem in unread if problem and problem.cause is Cause.LIMIT)
    # So may a launch that is not followed, or a folder or link that cannot be opened. A folder of data sets does not.
    skipped = [
        role.skipped for file, role in roles.items() if role.skipped and (file.kind != "notebook" or role.trains)
    ]
    analysis.unfollowed += (*skipped, *(problem for problem in scope.problems if problem.cause is not Cause.LIMIT))
    accounted = used | {file.path for file in scope.files} | {problem.span.path for problem in scope.problems}
    for path in scope.named_files:
        if path not in accounted:
            reason = "not a kind of file that holds code, a config or a launch, and no run reads it"
            analysis.failures.append(Problem(Span(path), reason))


def _add_syntax_problems(analysis: Analysis, roles: Mapping[File, Role], pipeline: Pipeline) -> None:
    """Where a small project has no run, a syntax error may be why. If no file parses, nothing was checked."""
    code = [file for file in roles if file.kind in ("python", "notebook")]
    if analysis.all_runs or len(code) > MAX_FILES_PARSED_WHOLE:
        return
    whole = pipeline.roles(replace(file, named=True) for file in code)
    problems = [role.problem for role in whole if role.problem]
    analysis.unchecked += (role.skipped for role in whole if role.skipped)
    (analysis.failures if len(problems) == len(code) else analysis.unchecked).extend(problems)


def _add_source_problems(analysis: Analysis, scope: Scope, sources: Sequence[RunSource], pipeline: Pipeline) -> None:
    # A launch script that was not read may be the one that a training script lacks.
    unlaunched = any(run.run.launch is None and run.run.code for run in analysis.all_runs)
    with_runs, entries = {run.source for run in analysis.runs}, {run.entry for run in analysis.runs}
    for source, entry in zip(sources, pipeline.plans(sources), strict=True):
        planned = entry.value
        if planned.error:
            analysis.errors.append(("", planned.error))
        asked_for = source.kind == "command" or source.path in scope.named_files
        (analysis.failures if asked_for and not planned.plans else analysis.unchecked).extend(planned.problems)
        # A problem at a launch itself is the cap on a sweep, which leaves no file unread.
        sweeps = {plan.entry for _, plan in planned.plans}
        if asked_for or unlaunched or source in with_runs:
            analysis.failures += (p for p in planned.problems if p.cause is Cause.LIMIT and p.span not in sweeps)
        analysis.unfollowed += (p for p in planned.problems if p.span not in sweeps or p.span in entries)
        if source.kind == "command" and not (planned.plans or planned.problems or planned.error):
            analysis.failures.append(
                Problem(Span(COMMAND_LINE), f"`{source.command[0]}` launches no run that is known")
            )


def _add_attachment_problems(analysis: Analysis, settings: Settings, pipeline: Pipeline) -> None:
    configs = [settings.deepspeed, settings.accelerate_config]
    configs += (path for run in settings.runs for path in (run.deepspeed, run.accelerate_config, run.config))
    documents = (read_document(pipeline.workspace, path) for path in filter(None, configs))
    analysis.failures += (document.problem for document in documents if document.problem)
    scripts = filter(None, (run.script for run in settings.runs))
    missing = (path for path in scripts if not pipeline.workspace.is_file(path))
    analysis.failures += (Problem(Span(path), "no such file or directory") for path in missing)
