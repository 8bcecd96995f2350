"""Writing to the terminal, a pipe or a CI log."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping
from typing import TextIO

from trainlint.engine import Report
from trainlint.output import render
from trainlint.output.text import Style, printable, problem_line, without_cwd
from trainlint.settings import OutputFormat, UsageError
from trainlint.sources.workspace import Workspace

QUIET_SECONDS = 1.0
REFRESH_SECONDS = 0.1


def use_colour(stream: TextIO | None = None) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or is_terminal(stream or sys.stdout)


def emit(text: str | bytes, stream: TextIO | None = None) -> None:
    """Never fails on a character that the terminal lacks, nor when the reader has gone, as `head` does."""
    stream = stream or sys.stdout
    try:
        stream.flush()
        stream.buffer.write(text if isinstance(text, bytes) else text.encode(stream.encoding, "backslashreplace"))
        stream.flush()
    except OSError as error:
        # What is still in the buffer would fail again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is not sys.stderr and not isinstance(error, BrokenPipeError):
            raise UsageError(f"the output could not be written: {error.strerror}") from None


def replace_closed_streams() -> None:
    """Python sets a stream to None if its descriptor was closed, as `>&-` and some schedulers leave it."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115


def complain(message: str, title: str = "error") -> None:
    emit(f"{Style(use_colour(sys.stderr))(f'{title}:', 'error')} {printable(without_cwd(message))}\n", sys.stderr)


def print_failures(report: Report) -> None:
    for problem in report.failures:
        complain(problem_line(problem))
    for error in report.internal_errors:
        complain(error, "internal error")


def print_report(report: Report, format: OutputFormat, extra: Mapping[str, object] | None = None) -> None:
    """The report on standard output, and why it is incomplete, if it is, on standard error."""
    emit(render(report, format, extra=extra, colour=use_colour()))
    print_failures(report)
    if format == "github" and (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        from trainlint.output.github import render_summary

        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write(render_summary(report, Workspace()))
        except OSError as error:
            complain(f"the job summary was not written to {path}: {error.strerror}", "warning")


class ProgressLine:
    """A line on a terminal's standard error that appears once the work proves long, and is wiped after each stage."""

    def __init__(self, wanted: bool = True) -> None:
        self._started, self._line = time.monotonic(), ""
        self._next = self._started + QUIET_SECONDS if wanted and is_terminal(sys.stderr) else float("inf")

    def __call__(self, title: str, done: int, total: int) -> None:
        self._show(f"{title}: {done:,} of {total:,}" if done < total else "")

    def status(self, text: str) -> None:
        self._show(text and f"{time.monotonic() - self._started:3.0f} s  {printable(text)}"[:79])

    def _show(self, line: str) -> None:
        if line != self._line and (not line or time.monotonic() >= self._next):
            emit(f"\r\x1b[K{line}", sys.stderr)
            self._line, self._next = line, time.monotonic() + REFRESH_SECONDS


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"
