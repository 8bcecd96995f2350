"""`trainlint show`."""

from __future__ import annotations

from enum import Enum
from typing import Annotated

import typer

from trainlint.cli import options
from trainlint.cli.terminal import ProgressLine, emit, print_failures, use_colour
from trainlint.engine import Checker
from trainlint.engine.caching.workers import Workers, available_cores
from trainlint.output.runs import runs_json, runs_text
from trainlint.output.text import Style


class Format(str, Enum):
    full = "full"
    json = "json"


def show(
    context: typer.Context,
    paths: options.Paths = None,
    output_format: Annotated[Format, typer.Option(help="How to print the runs.")] = Format.full,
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
    settings = options.settings_from(
        paths,
        config,
        exclude=exclude,
        target=target,
        python=python,
        model_folder=model_folder,
        gpu=gpu,
        deepspeed=deepspeed,
        accelerate_config=accelerate_config,
    )
    checker = Checker(settings, workers=Workers(available_cores(), ProgressLine()))
    runs, report = checker.survey(paths or (), context.obj)
    emit(runs_json(runs) if output_format is Format.json else runs_text(runs, Style(use_colour())))
    print_failures(report)
    raise typer.Exit(report.exit_status())
