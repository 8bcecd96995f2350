"""`trainlint dry-run`."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from trainlint.cli import options
from trainlint.cli.terminal import ProgressLine, emit, print_report
from trainlint.output.text import printable
from trainlint.settings import UsageError

Paths = Annotated[list[str] | None, typer.Argument(metavar="[PATH]...", help="The launch scripts to rehearse.")]
Timeout = Annotated[int, typer.Option(metavar="SECONDS", min=1, max=86_400, help="The time limit for each try.")]
DataTime = Annotated[
    int, typer.Option(metavar="SECONDS", min=0, max=86_400, help="How long to spend on collating the rest of the data.")
]
Cpu = Annotated[bool, typer.Option("--cpu", help="Use the CPU even if there are GPUs.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Print what the job prints, on standard error.")]


def dry_run(
    context: typer.Context,
    paths: Paths = None,
    python: options.Python = None,
    model_folder: options.ModelFolder = None,
    timeout: Timeout = 300,
    data_time: DataTime = 10,
    cpu: Cpu = False,
    verbose: Verbose = False,
    select: options.Select = None,
    ignore: options.Ignore = None,
    output_format: options.OutputFormat = None,
    fail_on: options.FailOn = None,
    exit_zero: options.ExitZero = False,
    config: options.Config = None,
) -> None:
    """Run the real job for a few steps with a narrow model, from a launch script or the launch command after `--`."""
    from trainlint.runtime.doctor.interpreter import find_interpreter
    from trainlint.runtime.dry_run.attempt import Setup
    from trainlint.runtime.dry_run.rehearse import rehearse_all

    if os.name != "posix":
        raise UsageError("dry-run needs Linux, macOS or WSL")
    if not (paths or context.obj):
        raise UsageError("name the launch script to rehearse, or give its command after --")
    if missing := [path for path in paths or () if not os.path.exists(path)]:
        raise UsageError(f"{missing[0]}: no such file or folder")
    settings = options.settings_from(
        paths,
        config,
        python=python,
        model_folder=model_folder,
        select=select,
        ignore=ignore,
        output_format=output_format,
        fail_on=fail_on,
    )
    show_status = ProgressLine(wanted=not verbose).status
    setup = Setup(find_interpreter(settings.python), timeout, data_time, cpu, show_status, _echo if verbose else None)
    try:
        report = rehearse_all(settings, paths or [], context.obj, setup)
    finally:
        show_status("")
    print_report(report, settings.output_format, {} if report.rehearsals else {"rehearsals": []})
    code = report.exit_status(settings.fail_on)
    raise typer.Exit(0 if exit_zero and code == 1 else code)


def _echo(line: str) -> None:
    emit(f"{printable(line)}\n", sys.stderr)
