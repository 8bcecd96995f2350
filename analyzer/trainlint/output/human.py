"""The full and concise formats."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence

from trainlint.engine import Report
from trainlint.engine.lines import text_at
from trainlint.masking import mask
from trainlint.model import Finding, Span
from trainlint.output.summary import gaps, summary
from trainlint.output.text import Style, grouped, listed, pad, place, printable, width, without_cwd
from trainlint.registry import SEVERITY_ORDER
from trainlint.sources.text import readable
from trainlint.sources.workspace import Workspace

MAX_EXCERPT = 160
EXCERPT_LEAD = 40
SECRET_REACH = 4_000
MAX_ALIGNED_PLACE = 60
MAX_ALIKE_IN_FULL = 3
MAX_PLACES_NAMED = 20


def render_full(report: Report, style: Style, workspace: Workspace) -> str:
    blocks: list[Sequence[str]] = []
    for alike in grouped(errors_first(report), _fault):
        if len(alike) > MAX_ALIKE_IN_FULL:
            blocks.append([*_finding(alike[0], style, workspace), *_repeats(alike, style)])
        else:
            blocks += (list(_finding(finding, style, workspace)) for finding in alike)
    closing = _closing(report, style)
    fixes = [[remedy.safe for remedy in finding.remedies if remedy.edits] for finding in report.findings]
    if any(fixes):
        flags = "--fix" if all(any(safe) for safe in fixes if safe) else "--fix --unsafe-fixes"
        closing.append(f"`{flags}` makes the edits, and `{flags.replace('--fix', '--diff', 1)}` shows them.")
    return "\n\n".join("\n".join(block) for block in (*blocks, closing)) + "\n"


def render_concise(report: Report, style: Style) -> str:
    lines = [
        f"{printable(place(found.span) or found.rule)}: {_heading(found, style)}" for found in errors_first(report)
    ]
    return "\n".join([*lines, *_closing(report, style)]) + "\n"


def errors_first(report: Report) -> list[Finding]:
    return sorted(report.findings, key=lambda finding: -SEVERITY_ORDER[finding.severity])


def _closing(report: Report, style: Style) -> list[str]:
    return [*(f"{style(f'{title}:', 'dim')} {printable(text)}" for title, text in gaps(report)), summary(report)]


def _fault(finding: Finding) -> Hashable:
    """Equal for findings that differ only in the launch script or config that they are in, and in a name."""
    own = finding.span.path if finding.span and not finding.span.path.endswith((".py", ".ipynb")) else None
    shared = frozenset(reason.span for reason in finding.related if reason.span and reason.span.path != own)
    wording = re.sub("`[^`]*`", "", finding.message)
    return (finding.code, finding.severity, wording, finding.unknowns, shared) if shared else id(finding)


def _repeats(alike: Sequence[Finding], style: Style) -> Iterator[str]:
    """What sets the others apart from the first."""
    shown, *others = alike
    others.sort(key=lambda finding: finding.message != shown.message)
    for same in grouped(others, lambda finding: (finding.message, finding.help)):
        message, help = same[0].message, same[0].help
        if message != shown.message:
            yield f"  {style('and:', shown.severity)} {style(printable(without_cwd(message)), 'bold')}"
        places = listed([place(finding.span) for finding in same], MAX_PLACES_NAMED)
        hint = "; --output-format concise lists them all" if len(same) > MAX_PLACES_NAMED else ""
        advice = f"; {style('help:', 'help')} {printable(without_cwd(help))}" if help not in ("", shown.help) else ""
        title = style("also at:", "bold") if message == shown.message else "     at"
        yield f"  {title} {printable(places)}{hint}{advice}"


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
    return readable(both[:start] + mask(both[start:end]) + both[end:])[len(above) :]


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
