"""The full and concise formats."""

from __future__ import annotations

from collections.abc import Iterator

from trainlint.engine import Report
from trainlint.engine.lines import text_at
from trainlint.masking import mask
from trainlint.model import Finding, Problem, Span
from trainlint.output.text import Style, counted, pad, place, printable, problem_line, width, without_cwd
from trainlint.sources.workspace import Workspace

MAX_EXCERPT = 160
EXCERPT_LEAD = 40
SECRET_REACH = 4_000
MAX_ALIGNED_PLACE = 60
MAX_UNCHECKED_SHOWN = 10


def render_full(report: Report, style: Style, workspace: Workspace) -> str:
    blocks = ["\n".join(_finding(finding, style, workspace)) for finding in report.findings]
    return "\n\n".join([*blocks, "\n".join(_closing(report, style))]) + "\n"


def render_concise(report: Report, style: Style) -> str:
    lines = [
        f"{printable(place(finding.span) or finding.rule)}: {_heading(finding, style)}" for finding in report.findings
    ]
    return "\n".join([*lines, summary(report)]) + "\n"


def summary(report: Report) -> str:
    counts = [counted(report.count("error"), "error"), counted(report.count("warning"), "warning")]
    counts += [counted(notes, "note")] if (notes := report.count("note")) else []
    hidden = {"suppressed": report.suppressed, "in the baseline": report.baselined}
    aside = ", ".join(f"{number:,} {why}" for why, number in hidden.items() if number)
    checked = f"Checked {counted(len(report.runs), 'run')} and {counted(report.files, 'file')}: {', '.join(counts)}"
    return f"{checked}{f' ({aside})' if aside else ''}. {_coverage(report)}"


def _coverage(report: Report) -> str:
    if report.internal_errors:
        return "The check is incomplete: trainlint itself failed."
    if gaps := len(report.unchecked) + len(report.failures):
        return f"{counted(gaps, 'thing')} could not be checked."
    if not report.runs:
        return "No training run was found."
    return f"Everything the {'run needs' if len(report.runs) == 1 else 'runs need'} was read."


def _closing(report: Report, style: Style) -> Iterator[str]:
    by_reason: dict[str, list[Problem]] = {}
    for problem in report.unchecked:
        by_reason.setdefault(problem.reason, []).append(problem)
    groups = list(by_reason.values())
    for first, *others in groups[:MAX_UNCHECKED_SHOWN]:
        elsewhere = f" (also at {counted(len(others), 'other place')})" if others else ""
        yield f"{style('not checked:', 'dim')} {problem_line(first)}{elsewhere}"
    if more := sum(map(len, groups[MAX_UNCHECKED_SHOWN:])):
        yield f"{style('not checked:', 'dim')} {more:,} more; --output-format json lists them all"
    yield summary(report)
    fixes = [[remedy.safe for remedy in finding.remedies if remedy.edits] for finding in report.findings]
    if any(fixes):
        flags = "--fix" if all(any(safe) for safe in fixes if safe) else "--fix --unsafe-fixes"
        yield f"`{flags}` makes the edits, and `{flags.replace('--fix', '--diff', 1)}` shows them."


def _heading(finding: Finding, style: Style) -> str:
    tag = style(printable(f"{finding.severity}[{finding.code}]"), finding.severity)
    return f"{tag} {style(printable(f'{finding.rule}: {without_cwd(finding.message)}'), 'bold')}"


def _finding(finding: Finding, style: Style, workspace: Workspace) -> Iterator[str]:
    span = finding.span
    margin = " " * max(len(str(span.line)) if span else 0, 2)
    yield _heading(finding, style)
    if span:
        line = "" if span == Span(span.path) else _masked_line(span, workspace)
        label = "" if line else f"   {finding.label}"
        yield f"{margin}{style('-->', 'frame')} {printable(place(span) + label)}".rstrip()
        if line:
            yield from _excerpt(finding, span, line, margin, style)
    located = [reason for reason in finding.related if reason.span]
    places = [printable(place(reason.span)) for reason in located]
    cells = max((width(text) for text in places if width(text) <= MAX_ALIGNED_PLACE), default=0)
    for where, reason in zip(places, located, strict=True):
        yield f"{margin}{style(':::', 'frame')} {pad(where, cells)}   {printable(without_cwd(reason.text))}".rstrip()
    notes = [("note", "bold", reason.text) for reason in finding.related if not reason.span]
    notes += [("symptom", "bold", finding.symptom), *(("unknown", "bold", text) for text in finding.unknowns)]
    for title, role, text in (*notes, ("help", "help", finding.help)):
        if text:
            yield f"{margin}{style(f'{title}:', role)} {printable(' '.join(without_cwd(text).splitlines()))}"


def _masked_line(span: Span, workspace: Workspace) -> str:
    """A secret's flag may end the line above. Of a very long line, only the part around the excerpt is searched."""
    text = text_at(workspace, span)
    above = text.line(span.line - 1)[-SECRET_REACH:] + "\n" if span.line > 1 else ""
    both = above + text.line(span.line)
    start, end = max(len(above) + span.column - SECRET_REACH, 0), len(above) + span.column + SECRET_REACH
    return (both[:start] + mask(both[start:end]) + both[end:])[len(above) :]


def _excerpt(finding: Finding, span: Span, line: str, margin: str, style: Style) -> Iterator[str]:
    start = span.column - 1
    end = span.end_column - 1 if span.end_line == span.line else len(line.rstrip())
    first = max(start - EXCERPT_LEAD, 0) if len(line) > MAX_EXCERPT else 0
    last = first + MAX_EXCERPT
    before = ("..." if first else "") + printable(line[first:start])
    shown = ("..." if first else "") + printable(line[first:last]) + ("..." if len(line) > last else "")
    carets = "^" * max(width(printable(line[start : min(end, last)])), 1)
    marked = style(f"{carets} {printable(without_cwd(finding.label))}".rstrip(), finding.severity)
    yield f"{margin} {style('|', 'frame')}"
    yield f"{style(f'{span.line:>{len(margin)}} |', 'frame')} {shown}"
    yield f"{margin} {style('|', 'frame')} {' ' * width(before)}{marked}"
