"""`trainlint triage`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from trainlint.cli import options
from trainlint.engine import Checker, Report
from trainlint.engine.caching.cache import cache_folder
from trainlint.model import Finding
from trainlint.registry import load_errors, load_rules
from trainlint.settings import UsageError

if TYPE_CHECKING:
    from trainlint.triage.diagnosis import Triage

STDIN = "-"

Log = Annotated[str, typer.Argument(metavar="[LOG]", help="The job's output, plain or packed. - is standard input.")]
Paths = Annotated[
    list[str] | None, typer.Argument(metavar="[PATH]...", help="The project, in which to find the line to change.")
]


def triage(
    context: typer.Context,
    log: Log = STDIN,
    paths: Paths = None,
    output_format: options.OutputFormat = None,
    exit_zero: options.ExitZero = False,
    target: options.Target = None,
    python: options.Python = None,
    model_folder: options.ModelFolder = None,
    gpu: options.Gpu = None,
    deepspeed: options.DeepSpeed = None,
    accelerate_config: options.AccelerateConfig = None,
    config: options.Config = None,
) -> None:
    """Find the cause of a crash in its log, and with the project at hand, the line to change."""
    from trainlint.cli.triage_memory import explain_memory
    from trainlint.cli.triage_report import print_triage

    settings = options.settings_from(
        paths,
        config,
        output_format=output_format,
        target=target,
        python=python,
        model_folder=model_folder,
        gpu=gpu,
        deepspeed=deepspeed,
        accelerate_config=accelerate_config,
    )
    report = Report(internal_errors=tuple(load_errors()))
    if searched := bool(paths or context.obj):
        # The crash has happened, so a finding that was accepted into a baseline counts again.
        report = Checker(replace(settings, baseline=None), cache=cache_folder()).check(paths or (), context.obj)
    result = _read(log, report.findings)
    runs = explain_memory(result, replace(settings, baseline=None), paths or (), context.obj) if searched else []
    report = replace(report, internal_errors=(*report.internal_errors, *result.internal_errors))
    print_triage(result, None if log == STDIN else log, report, searched, settings.output_format, runs)
    raise typer.Exit(2 if report.exit_status() == 2 else int(result.failed and not exit_zero))


def _read(log: str, findings: Sequence[Finding]) -> Triage:
    from trainlint.triage.diagnosis import triage_log

    if log == STDIN and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("name a log, or pipe one in")
    try:
        if log == STDIN:
            return triage_log(sys.stdin.buffer, load_rules(), findings)
        with open(log, "rb") as stream:
            return triage_log(stream, load_rules(), findings)
    except OSError as error:
        raise UsageError(f"cannot read {log}: {error.strerror or error}") from error
