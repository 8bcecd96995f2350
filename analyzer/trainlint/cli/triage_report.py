"""What `triage` prints, in each format."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from trainlint.cli.terminal import emit, print_failures, print_report, use_colour
from trainlint.engine import Report
from trainlint.model import Finding, Reason, Span
from trainlint.output.text import Style, counted, place, printable
from trainlint.registry import SEVERITY_ORDER
from trainlint.settings import OutputFormat
from trainlint.triage.diagnosis import Diagnosis, Kind, Triage
from trainlint.triage.wording import spell_ranks

UNKNOWN = "unknown-error"
MAX_HOSTS_NAMED = 4
_UNKNOWN_TITLES = {
    Kind.ERROR: "trainlint does not know this error",
    Kind.TRACE: "this failure left no traceback, and no rule knows it",
    Kind.AFTERMATH: "the job failed or was interrupted, and trainlint finds no cause in this log",
    Kind.WARNING: "this error did not end the job",
}


def print_triage(triage: Triage, log: str | None, report: Report, searched: bool, format: OutputFormat) -> None:
    """`searched` says whether `report` comes from a project. Only its findings that explain the log are shown."""
    diagnoses = [_settled(diagnosis, report.findings) for diagnosis in triage.diagnoses]
    causes = [_findings_of(diagnosis, report.findings) for diagnosis in diagnoses]
    report = replace(report, findings=tuple(dict.fromkeys(finding for found in causes for finding in found)))
    if format == "json":
        print_report(report, format, {"diagnoses": list(map(_json, diagnoses, causes))})
    elif format in ("github", "sarif"):
        in_log = [_as_finding(diagnosis, log) for diagnosis in diagnoses]
        print_report(replace(report, findings=(*in_log, *report.findings)), format)
    else:
        style = Style(use_colour())
        for diagnosis, found in zip(diagnoses, causes, strict=True):
            if format == "concise":
                emit(f"{printable(_place(diagnosis, log))}: {_tag(diagnosis, style)}: {printable(diagnosis.error)}\n")
            else:
                emit("\n".join(_lines(diagnosis, log, found, searched, style)) + "\n\n")
        emit(_summary(triage) + "\n")
        if report.findings:
            emit("\n" if format == "full" else "")
            print_report(report, format)
        else:
            print_failures(report)


def _settled(diagnosis: Diagnosis, findings: Sequence[Finding]) -> Diagnosis:
    """Where the log fits several rules, the one that the project breaks comes first."""
    broken = {finding.code for finding in findings if finding.severity != "note"}
    proven = {finding.code for finding in findings if finding.severity == "error"}
    rules = diagnosis.rules or [rule for rule in diagnosis.resembles if rule.code in proven]
    return replace(diagnosis, rules=tuple(sorted(rules, key=lambda rule: rule.code not in broken)))


def _findings_of(diagnosis: Diagnosis, findings: Sequence[Finding]) -> list[Finding]:
    """The rule's findings, or else those of the more general rules that it would have replaced."""
    if diagnosis.rule is None:
        return []
    own = [finding for finding in findings if finding.code == diagnosis.rule.code]
    found = own or [finding for finding in findings if finding.code in diagnosis.rule.supersedes]
    return sorted(found, key=lambda finding: -SEVERITY_ORDER[finding.severity])


def _json(diagnosis: Diagnosis, findings: Sequence[Finding]) -> dict[str, object]:
    return {
        "rule": diagnosis.rule and diagnosis.rule.name,
        "code": diagnosis.rule and diagnosis.rule.code,
        "error": diagnosis.error,
        "ranks": sorted(diagnosis.ranks),
        "hosts": sorted(diagnosis.hosts),
        "kind": diagnosis.kind.name.lower(),
        "survived": diagnosis.survived,
        "log_line": diagnosis.line,
        "frame": diagnosis.frame and asdict(diagnosis.frame),
        "led_to": diagnosis.led_to or None,
        "other_rules": [rule.name for rule in diagnosis.rules[1:] or diagnosis.resembles if rule is not diagnosis.rule],
        "change": [place(finding.span) for finding in findings if finding.span],
    }


def _as_finding(diagnosis: Diagnosis, log: str | None) -> Finding:
    code, name = (diagnosis.rule.code, diagnosis.rule.name) if diagnosis.rule else (UNKNOWN, UNKNOWN)
    return Finding(
        code,
        name,
        "warning" if diagnosis.kind is Kind.WARNING else "error",
        diagnosis.error,
        Span(os.path.abspath(log), diagnosis.line, 1, diagnosis.line, 1) if log else None,
        related=tuple(Reason(f"{title}: {text}") for title, text in _facts(diagnosis)),
    )


def _lines(
    diagnosis: Diagnosis, log: str | None, findings: Sequence[Finding], searched: bool, style: Style
) -> Iterator[str]:
    rule = diagnosis.rule
    title = rule.summary if rule else _UNKNOWN_TITLES[diagnosis.kind]
    yield f"{_tag(diagnosis, style)}: {style(printable(title), 'bold')}"
    yield f"  {style('-->', 'frame')} {printable(_place(diagnosis, log))}"
    yield f"   {style('|', 'frame')} {printable(diagnosis.error)}"
    facts = [*_facts(diagnosis), *(("change", f"{place(found.span)}: {found.help}") for found in findings[:1])]
    if rule and not findings:
        advice = "the project has no finding of this rule" if searched else "add the project's folder to get the line"
        facts.append(("help", f"`trainlint rule {rule.code}` gives the remedies; {advice}"))
    yield from (f"  {style(f'{title}:', 'bold')} {printable(text)}" for title, text in facts)


def _facts(diagnosis: Diagnosis) -> Iterator[tuple[str, str]]:
    hosts = sorted(diagnosis.hosts)
    named = ", ".join(hosts[:MAX_HOSTS_NAMED]) + (" and more" if len(hosts) > MAX_HOSTS_NAMED else "")
    if who := " on ".join(filter(None, (spell_ranks(diagnosis.ranks) if diagnosis.ranks else "", named))):
        yield "from", who
    if frame := diagnosis.frame:
        yield "your last frame", f"{frame.path}:{frame.line}" + (f" in {frame.function}" if frame.function else "")
    if diagnosis.survived:
        yield "survived", "training went on after this"
    if diagnosis.led_to:
        yield "led to", diagnosis.led_to
    if others := diagnosis.rules[1:] if diagnosis.rule else diagnosis.resembles:
        yield "also fits" if diagnosis.rule else "resembles", ", ".join(f"{rule.code} {rule.name}" for rule in others)


def _tag(diagnosis: Diagnosis, style: Style) -> str:
    severity = "warning" if diagnosis.kind is Kind.WARNING else "error"
    rule = diagnosis.rule
    return f"{style(f'{severity}[{rule.code}]', severity)} {rule.name}" if rule else style(severity, severity)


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
