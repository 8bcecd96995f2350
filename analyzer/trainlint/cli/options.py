"""The options that several commands share, and how they override the settings file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Annotated, Any

import typer

from trainlint.model import Severity
from trainlint.settings import OutputFormat as Format
from trainlint.settings import Settings, UsageError, load_settings

Paths = Annotated[list[str] | None, typer.Argument(metavar="[PATH]...", help="Files and folders. [default: .]")]
OutputFormat = Annotated[Format | None, typer.Option(help="How to print the result. [default: full]")]
FailOn = Annotated[Severity | None, typer.Option(help="The least severity that gives exit status 1. [default: error]")]
ExitZero = Annotated[bool, typer.Option("--exit-zero", help="Exit with 0 whatever is found.")]
Select = Annotated[list[str] | None, typer.Option(metavar="RULES", help="Codes, prefixes or names to report.")]
Ignore = Annotated[list[str] | None, typer.Option(metavar="RULES", help="Codes, prefixes or names to leave out.")]
Exclude = Annotated[list[str] | None, typer.Option(metavar="PATTERNS", help="Files and folders to leave out.")]
Config = Annotated[str | None, typer.Option(metavar="FILE", help="The settings file, instead of the nearest one.")]
Target = Annotated[list[str] | None, typer.Option(metavar="PIN", help="A library version, such as deepspeed==0.15.4.")]
Python = Annotated[str | None, typer.Option(metavar="ENV", help="The interpreter or environment that will train.")]
Gpu = Annotated[str | None, typer.Option(metavar="CARD", help="The card that will train, such as v100 or sm_80.")]
ModelFolder = Annotated[
    list[str] | None, typer.Option(metavar="NAME=FOLDER", help="A local copy of the config and code of a model.")
]
DeepSpeed = Annotated[str | None, typer.Option(metavar="FILE", help="The DeepSpeed config that the runs use.")]
AccelerateConfig = Annotated[str | None, typer.Option(metavar="FILE", help="The accelerate config that the runs use.")]

_FILES = ("deepspeed", "accelerate_config", "baseline")


def settings_from(paths: Sequence[str] | None, config: str | None = None, **options: Any) -> Settings:
    """The project's settings under those of a command's `options` that were given and are named as one."""
    settings = load_settings(paths or (), config)
    given = {field.name: options[field.name] for field in fields(Settings) if options.get(field.name)}
    given |= {"strict": False} if options.get("strict") is False else {}
    given |= {name: os.path.abspath(given[name]) for name in _FILES if name in given}
    given |= {name: _split(given.get(name, ())) for name in ("ignore", "exclude")}
    given["exclude"] = tuple(map(_from_cwd, given["exclude"]))
    given["model_folders"] = {**settings.model_folders, **dict(map(_model_folder, options.get("model_folder") or ()))}
    if "select" in given:
        # As in ruff, `--select` starts afresh, so it also brings back what the file ignores.
        settings = replace(settings, select=_split(given.pop("select")), ignore=())
    return settings.under(given)


def _model_folder(pair: str) -> tuple[str, str]:
    name, _, folder = pair.rpartition("=")
    if not (name and folder):
        raise UsageError(f"--model-folder takes NAME=FOLDER, such as THUDM/glm-4-9b=vendor/glm4, and not `{pair}`")
    return name, os.path.abspath(os.path.expanduser(folder))


def _split(values: Sequence[str]) -> tuple[str, ...]:
    return tuple(part.strip() for value in values for part in value.split(",") if part.strip())


def _from_cwd(pattern: str) -> str:
    return os.path.abspath(pattern) if "/" in pattern.rstrip("/") else pattern
