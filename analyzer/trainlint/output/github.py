"""GitHub Actions: annotations as workflow commands, and the job summary as Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from trainlint.engine import Report
from trainlint.model import Finding, Span
from trainlint.output.human import errors_first
from trainlint.output.repository import Repository
from trainlint.output.summary import gaps, summary
from trainlint.output.text import printable, problem_line, without_cwd
from trainlint.sources.workspace import Workspace

MAX_MESSAGE = 4096
MAX_SUMMARY_BYTES = 1_000_000
"""GitHub drops the whole of a summary that is larger than 1 MiB."""
_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}


def render_annotations(report: Report, workspace: Workspace) -> str:
    repository = Repository(workspace)
    failures = [*map(problem_line, report.failures), *map(printable, report.internal_errors)]
    lines = [f"::error title=trainlint::{_data(failure)}" for failure in failures]
    lines += (_annotation(finding, repository) for finding in errors_first(report))
    # One notice for them all, since only ten are shown.
    if missed := [f"{title}: {text}" for title, text in gaps(report, repository.place)]:
        lines.append(_command("notice", None, "What trainlint could not check", missed))
    return "\n".join([*lines, summary(report)]) + "\n"


def render_summary(report: Report, workspace: Workspace) -> str:
    """Every finding, since only ten annotations of each level are shown."""
    repository = Repository(workspace)
    blocks = [f"## trainlint\n\n{_markdown(summary(report))}\n\n"]
    room = MAX_SUMMARY_BYTES
    for block in _summary_items(report, repository):
        room -= len(block.encode())
        if room < 0:
            blocks.append("\nThe rest does not fit in a job summary; see the step's log.\n")
            break
        blocks.append(block)
    return "".join(blocks) + "\n"


def _annotation(finding: Finding, repository: Repository) -> str:
    anchor = repository.anchor(finding)
    lines = [finding.message, *repository.details(finding, anchor)]
    return _command(_COMMANDS[finding.severity], repository.locate(anchor), f"{finding.code} {finding.rule}", lines)


def _command(name: str, span: Span | None, title: str, lines: Iterable[str]) -> str:
    message = "\n".join(printable(without_cwd(line)) for line in lines)
    written = ",".join(f"{key}={_property(str(value))}" for key, value in {**_location(span), "title": title}.items())
    return f"::{name} {written}::{_data(message[:MAX_MESSAGE])}"


def _location(span: Span | None) -> dict[str, object]:
    if span is None:
        return {}
    lines: dict[str, object] = {"file": span.path, "line": span.line, "endLine": span.end_line}
    # GitHub refuses columns on an annotation of several lines.
    return {**lines, "col": span.column, "endColumn": span.end_column} if span.line == span.end_line else lines


def _data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(text: str) -> str:
    return printable(_data(text).replace(":", "%3A").replace(",", "%2C"))


def _summary_items(report: Report, repository: Repository) -> Iterator[str]:
    yield from (f"- **{title}** {_markdown(text)}\n" for title, text in gaps(report, repository.place))
    for finding in errors_first(report):
        heading = _markdown(f"{finding.code} {finding.rule} at {repository.place(finding.span)}: {finding.message}")
        details = "".join(f"  - {_markdown(line)}\n" for line in repository.details(finding, finding.span))
        yield f"- **{finding.severity}** {heading}\n{details}"
    for problem in report.failures:
        yield f"- **not checked** {_markdown(f'{repository.place(problem.span)}: {problem.reason}')}\n"
    for error in report.internal_errors:
        yield f"- **internal error** {_markdown(error)}\n"


def _markdown(text: str) -> str:
    """With every punctuation mark escaped, users' text can form no link, image, mention or HTML."""
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", printable(without_cwd(text)).strip())
