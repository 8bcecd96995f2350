"""SARIF 2.1.0, in the shape that GitHub code scanning takes."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from urllib.parse import quote

from trainlint import __version__
from trainlint.engine import Report
from trainlint.masking import mask
from trainlint.model import Finding, Problem, Reach, Rule, Span
from trainlint.output.rehearsals import rehearsal_lines
from trainlint.output.repository import Repository, closing_lines
from trainlint.output.summary import besides_the_stop, how_far
from trainlint.output.text import without_cwd
from trainlint.registry import load_rules
from trainlint.sources.workspace import Workspace

SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
MAX_DESCRIPTION = 1024


def render_sarif(report: Report, workspace: Workspace) -> str:
    repository = Repository(workspace)
    rules = {rule.code: rule for rule in load_rules()}
    reported = {finding.code: finding.rule for finding in report.findings}
    codes = sorted(reported)
    notifications: list[dict[str, object]] = [
        {"level": "error", "message": _message(error)} for error in report.internal_errors
    ]
    notifications += (_notification(problem, "error", repository) for problem in report.failures)
    notes = [Problem(reach.entry, _how_far(reach, repository)) for reach in report.reach]
    notes += besides_the_stop(report.unchecked, report.reach)
    notifications += (_notification(problem, "note", repository) for problem in notes)
    notifications += (
        {"level": "error" if title == "inconclusive" else "note", "message": _message(f"{title}: {text}")}
        for title, text in rehearsal_lines(report.rehearsals, repository.place)
    )
    descriptors = [_descriptor(code, reported[code], rules.get(code)) for code in codes]
    run = {
        "tool": {"driver": {"name": "trainlint", "version": __version__, "rules": descriptors}},
        "invocations": [
            {"executionSuccessful": report.exit_status() != 2, "toolExecutionNotifications": notifications}
        ],
        "columnKind": "unicodeCodePoints",
        "results": [_result(finding, codes, report.runs, repository) for finding in report.findings],
    }
    return json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _how_far(reach: Reach, repository: Repository) -> str:
    return how_far(reach, repository.place) + (f"; unpinned: {', '.join(reach.unpinned)}" if reach.unpinned else "")


def _descriptor(code: str, name: str, rule: Rule | None) -> dict[str, object]:
    explanation = (rule.explanation if rule else "") or name
    paragraphs = explanation.split("\n\n")
    return {
        "id": code,
        "name": name,
        "shortDescription": {"text": explanation.partition("\n")[0][:MAX_DESCRIPTION]},
        "fullDescription": {"text": " ".join(" ".join(paragraphs[:2]).split())[:MAX_DESCRIPTION]},
        "help": {"text": explanation, "markdown": explanation},
    }


def _result(finding: Finding, codes: list[str], runs: Sequence[Span], repository: Repository) -> dict[str, object]:
    # GitHub refuses a whole upload if one result has no location.
    cited = repository.anchor(finding)
    anchor = next(filter(None, map(repository.locate, (cited, *runs))), Span("."))
    label = finding.label if cited == finding.span else f"{repository.place(finding.span)}: {finding.label}"
    lines = [_plain(text) for text in (finding.message, label.strip(": ")) if text]
    related: list[dict[str, object]] = []
    for reason in finding.related:
        where = _plain(repository.place(reason.span))
        if span := repository.locate(reason.span):
            related.append({"id": len(related) + 1, **_location(span), "message": _message(reason.text or where)})
            where = f"[{where}]({len(related)})"
        lines.append(": ".join(filter(None, (where, _plain(reason.text)))))
    result = {
        "ruleId": finding.code,
        "ruleIndex": codes.index(finding.code),
        "level": finding.severity,
        "message": {"text": "\n".join([*lines, *map(_plain, closing_lines(finding))])},
        "locations": [_location(anchor)],
        "relatedLocations": related,
    }
    fingerprints = dict.fromkeys(("primaryLocationLineHash", "trainlint/v1"), finding.fingerprint)
    return {**result, "partialFingerprints": fingerprints} if finding.fingerprint else result


def _notification(problem: Problem, level: str, repository: Repository) -> dict[str, object]:
    return {"level": level, "message": _message(f"{repository.place(problem.span)}: {problem.reason}")}


def _location(span: Span) -> dict[str, object]:
    region = {
        "startLine": span.line,
        "startColumn": span.column,
        "endLine": span.end_line,
        "endColumn": span.end_column,
    }
    uri = quote(span.path, errors="surrogateescape")
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}


def _message(text: str) -> dict[str, str]:
    return {"text": _plain(text)}


def _plain(text: str) -> str:
    """Square brackets make links in a SARIF message, and braces make placeholders."""
    return re.sub(r"[\[\]\\]", r"\\\g<0>", mask(without_cwd(text))).replace("{", "{{").replace("}", "}}")
