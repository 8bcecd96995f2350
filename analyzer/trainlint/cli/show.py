"""`trainlint show`."""

from __future__ import annotations

from typing import Annotated, Literal

import typer

from trainlint.cli import options
from trainlint.cli.terminal import ProgressLine, emit, print_failures, use_colour
from trainlint.engine import Checker
from trainlint.engine.caching.workers import Workers, available_cores
from trainlint.output.runs import runs_json, runs_text
from trainlint.output.text import Style


def show(
    context: typer.Context,
    paths: options.Paths = None,
    output_format: Annotated[Literal["full", "json"], typer.Option(help="How to print the runs.")] = "full",
    exclude: options.Exclude = None,
    target: options.Target = None,
    python: options.Python = None,
    model_folder: options.ModelFolder = None,
    gpu: options.Gpu = None,
    deepspeed: options.DeepSpeed = None,
    accelerate_config: options.AccelerateConfig = None,
    config: options.Config = None,
) -> None:
    """Print each run's effective settings, and the line or default that decided each."""
    settings = options.settings_from(**context.params)
    checker = Checker(settings, workers=Workers(available_cores(), ProgressLine()), shows_memory=True)
    runs, report = checker.survey(paths or (), context.obj, with_examples=True)
    emit(runs_json(runs) if output_format == "json" else runs_text(runs, Style(use_colour())))
    print_failures(report)
    raise typer.Exit(report.exit_status())
