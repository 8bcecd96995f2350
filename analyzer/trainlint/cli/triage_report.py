"""What `triage` prints, in each format."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from trainlint.cli.terminal import emit, print_failures, print_report, use_colour
from trainlint.cli.triage_memory import run_lines
from trainlint.engine import Report
from trainlint.model import Finding, Reason, Run, Span
from trainlint.output.json_report import entry_name
from trainlint.output.memory import memory_json
from trainlint.output.text import Style, counted, place, printable
from trainlint.settings import OutputFormat
from trainlint.triage.diagnosis import Diagnosis, Kind, Triage
from trainlint.triage.wording import spell_ranks

MAX_HOSTS_NAMED = 4
MAX_ALSO_QUOTED = 4
_UNKNOWN_TITLES = {
    Kind.ERROR: "trainlint does not know this error",
    Kind.TRACE: "this failure left no traceback",
    Kind.AFTERMATH: "the job failed or was interrupted, and trainlint finds no cause in this log",
    Kind.WARNING: "this error did not end the job",
}


def print_triage(
    triage: Triage, log: str | None, report: Report, searched: bool, format: OutputFormat, runs: Sequence[Run] = ()
) -> None:
    """`searched` says whether `report` comes from a project. Only its findings that explain the log are shown.

    `runs` are those whose memory the log calls into question.
    """
    diagnoses = triage.diagnoses
    causes = dict.fromkeys(finding for diagnosis in diagnoses for finding in diagnosis.explanation.findings)
    report = replace(report, findings=tuple(causes))
    if format == "json":
        estimates = [{"entry": entry_name(run.entry or Span("")), **memory_json(run)} for run in runs]
        print_report(report, format, {"diagnoses": list(map(_json, diagnoses)), "estimates": estimates})
    elif format in ("github", "sarif"):
        in_log = [_as_finding(diagnosis, log) for diagnosis in diagnoses]
        print_report(replace(report, findings=(*in_log, *report.findings)), format)
    else:
        style = Style(use_colour())
        advised: set[str] = set()
        for diagnosis in diagnoses:
            if format == "concise":
                emit(f"{printable(_place(diagnosis, log))}: {_tag(diagnosis, style)}: {printable(diagnosis.error)}\n")
            else:
                emit("\n".join(_lines(diagnosis, log, searched, advised, style)) + "\n\n")
        for run in runs if format == "full" else ():
            emit("\n".join(run_lines(run, triage, style)) + "\n\n")
        emit(_summary(triage) + "\n")
        if report.findings:
            emit("\n" if format == "full" else "")
            print_report(report, format)
        else:
            print_failures(report)


def _json(diagnosis: Diagnosis) -> dict[str, object]:
    known = diagnosis.explanation
    return {
        "rule": known.rule and known.rule.name,
        "code": known.rule and known.rule.code,
        "failure": known.failure and known.failure.name,
        "cause": known.cause or None,
        "remedy": known.remedy or None,
        "error": diagnosis.error,
        "also": diagnosis.also,
        "ranks": sorted(diagnosis.ranks),
        "hosts": sorted(diagnosis.hosts),
        "kind": diagnosis.kind.name.lower(),
        "survived": diagnosis.survived,
        "log_line": diagnosis.line,
        "frame": known.frame and asdict(known.frame),
        "led_to": diagnosis.led_to or None,
        "other_rules": [rule.name for rule in known.rules[1:] or known.resembles],
        "change": [place(finding.span) for finding in known.findings if finding.span],
    }


def _as_finding(diagnosis: Diagnosis, log: str | None) -> Finding:
    known = diagnosis.explanation
    return Finding(
        known.rule.code if known.rule else known.name,
        known.name,
        "warning" if diagnosis.kind is Kind.WARNING else "error",
        diagnosis.error,
        Span(os.path.abspath(log), diagnosis.line, 1, diagnosis.line, 1) if log else None,
        related=tuple(Reason(f"{title}: {text}") for title, text in _facts(diagnosis)),
        help=known.remedy if known.rule else f"{known.cause} {known.remedy}".strip(),
    )


def _lines(diagnosis: Diagnosis, log: str | None, searched: bool, advised: set[str], style: Style) -> Iterator[str]:
    """`advised` collects the remedies, so that each is given once."""
    known = diagnosis.explanation
    yield f"{_tag(diagnosis, style)}: {style(printable(known.cause or _UNKNOWN_TITLES[diagnosis.kind]), 'bold')}"
    yield f"  {style('-->', 'frame')} {printable(_place(diagnosis, log))}"
    for error in (diagnosis.error, *diagnosis.also[:MAX_ALSO_QUOTED]):
        yield f"   {style('|', 'frame')} {printable(error)}"
    facts = list(_facts(diagnosis))
    if known.findings:
        facts.append(("change", f"{place(known.findings[0].span)}: {known.remedy}"))
    elif known.remedy and known.remedy not in advised:
        facts.append(("remedy", known.remedy))
        advised.add(known.remedy)
    if known.rule and not known.findings:
        advice = "the project has no finding of this rule" if searched else "add the project's folder to get the line"
        facts.append(("help", f"`trainlint rule {known.rule.code}` says more; {advice}"))
    yield from (f"  {style(f'{title}:', 'bold')} {printable(text)}" for title, text in facts)


def _facts(diagnosis: Diagnosis) -> Iterator[tuple[str, str]]:
    hosts = sorted(diagnosis.hosts)
    named = ", ".join(hosts[:MAX_HOSTS_NAMED]) + (" and more" if len(hosts) > MAX_HOSTS_NAMED else "")
    if who := " on ".join(filter(None, (spell_ranks(diagnosis.ranks) if diagnosis.ranks else "", named))):
        yield "from", who
    if frame := diagnosis.explanation.frame:
        yield "your last frame", f"{frame.path}:{frame.line}" + (f" in {frame.function}" if frame.function else "")
    if diagnosis.survived:
        yield "survived", "training went on after this"
    if diagnosis.led_to:
        yield "led to", diagnosis.led_to
    if others := diagnosis.explanation.rules[1:] or diagnosis.explanation.resembles:
        yield "also fits" if diagnosis.rule else "resembles", ", ".join(f"{rule.code} {rule.name}" for rule in others)


def _tag(diagnosis: Diagnosis, style: Style) -> str:
    severity = "warning" if diagnosis.kind is Kind.WARNING else "error"
    rule, failure = diagnosis.rule, diagnosis.explanation.failure
    if rule:
        return f"{style(f'{severity}[{rule.code}]', severity)} {rule.name}"
    return style(f"{severity}[{failure.name}]" if failure else severity, severity)


def _place(diagnosis: Diagnosis, log: str | None) -> str:
    return f"{place(Span(os.path.abspath(log))) if log else '<stdin>'}:{diagnosis.line}"


def _summary(triage: Triage) -> str:
    read = f"Read {counted(triage.lines, 'line')}"
    errors = [diagnosis for diagnosis in triage.diagnoses if diagnosis.kind is not Kind.WARNING]
    warnings = len(triage.diagnoses) - len(errors)
    if not triage.diagnoses:
        return f"{read}: no exception, no sign of a failed job, and no message that a rule knows."
    omitted = f" {counted(triage.omitted, 'later error')} left out." if triage.omitted else ""
    order = " (the likeliest cause first)" if len(errors) > 1 else ""
    return f"{read}: {counted(len(errors), 'error')}{order}, {counted(warnings, 'warning')}.{omitted}"
