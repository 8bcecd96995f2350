"""The JSON format. Fields may be added; none is removed or changed within a version."""

from __future__ import annotations

import json
from collections.abc import Mapping

from trainlint.engine import Report
from trainlint.masking import masked
from trainlint.model import Finding, Problem, Reach, Reason, Rehearsal, Remedy, Span
from trainlint.output.text import relative, without_cwd

VERSION = 1


def render_json(report: Report, extra: Mapping[str, object]) -> str:
    return dumps(
        {
            "findings": [_finding(finding) for finding in report.findings],
            "runs": [reach_json(reach) for reach in report.reach],
            "unchecked": [problem_json(problem) for problem in (*report.failures, *report.unchecked)],
            "internal_errors": [without_cwd(error) for error in report.internal_errors],
            "files": report.files,
            "suppressed": report.suppressed,
            "baselined": report.baselined,
            **({"rehearsals": [_rehearsal(each) for each in report.rehearsals]} if report.rehearsals else {}),
            **extra,
        }
    )


def dumps(fields: Mapping[str, object]) -> str:
    return json.dumps(masked({"version": VERSION, **fields}), indent=2) + "\n"


def entry_name(entry: Span) -> str:
    cell = f":cell {entry.cell}" if entry.cell else ""
    return relative(entry.path) + ("" if entry == Span(entry.path) else f"{cell}:{entry.line}")


def reach_json(reach: Reach) -> dict[str, object]:
    return {
        "entry": entry_name(reach.entry),
        "followed": reach.followed,
        "reached_first_step": reach.first_step,
        "reached_end": reach.end,
        "stops": [problem_json(stop) for stop in reach.stops],
        "unpinned": list(reach.unpinned),
    }


def problem_json(problem: Problem) -> dict[str, object]:
    return {**_position(problem.span), "reason": without_cwd(problem.reason), "cause": problem.cause.value}


def reason_json(reason: Reason) -> dict[str, object]:
    return {**(_position(reason.span) if reason.span else {}), "label": without_cwd(reason.text)}


def _position(span: Span | None) -> dict[str, object]:
    if span is None:
        return dict.fromkeys(("path", "line", "column", "end_line", "end_column"))
    return {
        "path": relative(span.path),
        **({"cell": span.cell} if span.cell else {}),
        "line": span.line,
        "column": span.column,
        "end_line": span.end_line,
        "end_column": span.end_column,
    }


def _finding(finding: Finding) -> dict[str, object]:
    return {
        "code": finding.code,
        "rule": finding.rule,
        "severity": finding.severity,
        "message": without_cwd(finding.message),
        "help": without_cwd(finding.help),
        **_position(finding.span),
        "label": without_cwd(finding.label),
        "related": [reason_json(reason) for reason in finding.related if reason.span],
        "notes": [without_cwd(reason.text) for reason in finding.related if not reason.span],
        "symptom": without_cwd(finding.symptom),
        "unknowns": [without_cwd(text) for text in finding.unknowns],
        "fixes": [_fix(remedy) for remedy in masked(finding.remedies) if remedy.edits],
        "fingerprint": finding.fingerprint,
    }


def _rehearsal(rehearsal: Rehearsal) -> dict[str, object]:
    fields = {name: without_cwd(value) if isinstance(value, str) else value for name, value in vars(rehearsal).items()}
    return {**fields, "entry": entry_name(rehearsal.entry), "notes": [reason_json(note) for note in rehearsal.notes]}


def _fix(remedy: Remedy) -> dict[str, object]:
    edits = [{**_position(edit.span), "text": edit.text} for edit in remedy.edits]
    return {"title": remedy.title, "safe": remedy.safe, "edits": edits}
