"""`trainlint doctor`."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from trainlint.cli import options
from trainlint.cli.terminal import complain, emit
from trainlint.engine import Checker, Report
from trainlint.model import Problem, Run, Span, Truth
from trainlint.settings import Settings, UsageError

if TYPE_CHECKING:
    from trainlint.runtime.doctor.job import Job
    from trainlint.runtime.doctor.probe import Result
    from trainlint.runtime.doctor.stack import Stack

DEFAULT_TIMEOUT = 120
NO_RUN = "doctor found no training run to try; name its launch script, or give its command after --"

Paths = Annotated[
    list[str] | None, typer.Argument(metavar="[PATH]...", help="The runs to try. With none, each hazard is tried.")
]
Timeout = Annotated[
    int, typer.Option(metavar="SECONDS", min=1, max=86_400, help="The time limit for each import and each probe.")
]
Cpu = Annotated[bool, typer.Option("--cpu", help="Try only what needs no GPU, and do not fail for the lack of one.")]


def doctor(
    context: typer.Context,
    paths: Paths = None,
    python: options.Python = None,
    model_folder: options.ModelFolder = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    cpu: Cpu = False,
    select: options.Select = None,
    ignore: options.Ignore = None,
    exclude: options.Exclude = None,
    output_format: options.OutputFormat = None,
    fail_on: options.FailOn = None,
    exit_zero: options.ExitZero = False,
    deepspeed: options.DeepSpeed = None,
    accelerate_config: options.AccelerateConfig = None,
    config: options.Config = None,
) -> None:
    """Try the real torch and GPU stack with a tiny model, set up like these runs or the launch command after `--`."""
    from trainlint.cli.doctor_report import exit_status, print_examination
    from trainlint.runtime.doctor.job import Job
    from trainlint.runtime.doctor.peers import Peers
    from trainlint.runtime.doctor.worker import Worker

    if os.name != "posix":
        raise UsageError("doctor needs Linux, macOS or WSL")
    if missing := [path for path in paths or () if not os.path.exists(path)]:
        raise UsageError(f"{missing[0]}: no such file or folder")  # Before the imports, which are slow.
    settings = options.settings_from(
        paths,
        config,
        python=python,
        model_folder=model_folder,
        select=select,
        ignore=ignore,
        exclude=exclude,
        output_format=output_format,
        fail_on=fail_on,
        deepspeed=deepspeed,
        accelerate_config=accelerate_config,
    )
    job = Job.of({**os.environ, "CUDA_VISIBLE_DEVICES": ""} if cpu else os.environ)
    stack, report, results = _examine(job, settings, paths or [], context.obj, timeout, cpu)
    lint_status = report.exit_status(settings.fail_on) if report else 0
    with Worker(stack.interpreter, job.rendezvous_environment() if job.size > 1 else {}, timeout) as worker:
        peers = Peers(worker, job)
        if job.size > 1:
            _progress(job, f"meeting {job.size} ranks")
            results, lint_status = peers.pool(stack, results, lint_status)
        status = exit_status(lint_status, results, settings.fail_on)
        if job.rank == 0:
            print_examination(stack, report, results, settings.output_format)
        elif status and not peers.met:  # Rank 0 has not heard of it.
            for result in filter(lambda result: result.fails(settings.fail_on), results):
                complain(f"rank {job.rank} on {stack.host}: {result.name}: {result.detail}")
        peers.part()
    raise typer.Exit(0 if exit_zero and status == 1 else status)


def _examine(
    job: Job, settings: Settings, paths: list[str], command: tuple[str, ...], timeout: int, cpu: bool
) -> tuple[Stack, Report | None, list[Result]]:
    """All that one rank can do alone."""
    from functools import partial

    from trainlint.runtime.doctor.examine import examine
    from trainlint.runtime.doctor.interpreter import find_interpreter
    from trainlint.runtime.doctor.needs import chosen_devices
    from trainlint.runtime.doctor.node import node_results
    from trainlint.runtime.doctor.stack import read_stack
    from trainlint.runtime.doctor.worker import Worker

    progress = partial(_progress, job)
    early = (paths or command) and job.alone_on_node and not cpu
    runs = _training_runs(Checker(replace(settings, python=None)), paths, command) if early else []
    if devices := chosen_devices(runs):  # The worker has to start on the job's GPUs.
        job = replace(job, variables={**job.variables, "CUDA_VISIBLE_DEVICES": devices})
    with Worker(find_interpreter(settings.python), job.probe_environment(), timeout) as worker:
        stack = read_stack(worker, progress)
        report, runs = _lint(stack, settings, paths, command) if paths or command else (None, [])
        if report and not runs:
            lost = Problem(Span(os.path.abspath(paths[0] if paths else "")), NO_RUN)
            report = replace(report, failures=(*report.failures, lost))
        results = examine(worker, stack, runs, cpu, progress)
    # Only now, since a GPU in exclusive mode takes one process.
    return stack, report, _heeding(settings, results + node_results(job, stack, runs, timeout))


def _lint(stack: Stack, settings: Settings, paths: list[str], command: tuple[str, ...]) -> tuple[Report, list[Run]]:
    from trainlint.sources.pins.environment import site_packages
    from trainlint.sources.workspace import Workspace

    # The environment also knows the frameworks' versions, which no probe reads.
    trains_here = "torch" in stack.libraries and site_packages(Workspace(), stack.interpreter)
    settings = replace(settings, python=stack.interpreter if trains_here else None)
    checker = Checker(settings, versions=stack.versions(), gpu=stack.gpu())
    return checker.check(paths, command), _training_runs(checker, paths, command)


def _training_runs(checker: Checker, paths: list[str], command: tuple[str, ...]) -> list[Run]:
    return [run for run in checker.runs(paths, command) if run.trains.holds is not Truth.NO]


def _heeding(settings: Settings, results: list[Result]) -> list[Result]:
    """The probe of a rule that is switched off still runs, and cannot stop the job."""
    from trainlint.engine.reporting.selection import Selection
    from trainlint.registry import load_rules

    rules = load_rules()
    selection = Selection(settings, rules, os.getcwd())
    off = {rule.name for rule in rules if rule.code not in selection.codes}
    return [replace(result, severity="note") if result.name in off else result for result in results]


def _progress(job: Job, text: str) -> None:
    if job.rank == 0:
        emit(f"doctor: {text}\n", sys.stderr)
