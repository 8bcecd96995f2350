"""The command line. Each command is a function in a module of its own, imported only when it is needed."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from trainlint import __version__
from trainlint.cli.terminal import complain, emit, replace_closed_streams
from trainlint.registry import describe
from trainlint.settings import UsageError

COMMANDS = (
    "check",
    "show",
    "rule",
    "dry-run",
    "doctor",
    "triage",
    "server",
)
"""`trainlint.cli.NAME` holds the function `NAME`."""
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> None:
    """Always ends in SystemExit."""
    replace_closed_streams()
    try:
        os.getcwd()
    except OSError:
        emit("error: the working directory no longer exists\n", sys.stderr)
        sys.exit(2)
    words = list(sys.argv[1:] if arguments is None else arguments)
    # What follows `--` is a launch command; commands find it in `context.obj`.
    split = words.index("--") if "--" in words else len(words)
    try:
        _application(words[0] if words else "")(
            args=words[:split], prog_name="trainlint", obj=tuple(words[split + 1 :])
        )
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except UsageError as error:
        complain(str(error))
    except Exception as error:
        complain(describe(error), "internal error")
    sys.exit(2)


def _application(first_word: str) -> typer.Typer:
    application = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    application.callback()(_options)
    for name in [first_word] if first_word in COMMANDS else COMMANDS:
        function = name.replace("-", "_")
        application.command(name)(getattr(import_module(f"trainlint.cli.{function}"), function))
    return application


def _print_version(wanted: bool) -> None:
    if wanted:
        emit(f"trainlint {__version__}\n")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", "-V", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Tells you, before you queue a GPU job, that it will crash, why, and which line to change."""
