"""Findings as diagnostics: one for each, at the line to change, with the other lines as related places."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Iterable, Iterator

from lsprotocol import types

from trainlint.lsp.places import Places, path_of
from trainlint.lsp.rule_pages import rule_link
from trainlint.model import Finding, Reason, Span
from trainlint.output.repository import closing_lines
from trainlint.output.text import printable, relative, without_cwd
from trainlint.registry import SEVERITY_ORDER

SOURCE = "trainlint"
_SEVERITIES = {
    "error": types.DiagnosticSeverity.Error,
    "warning": types.DiagnosticSeverity.Warning,
    "note": types.DiagnosticSeverity.Information,
}


def cited_lines(finding: Finding) -> list[tuple[Span, str]]:
    """Each place in a file, with its part. The line to change comes first."""
    reasons = (Reason(finding.label, finding.span), *finding.related)
    return [(reason.span, reason.text) for reason in reasons if reason.span and os.path.isabs(reason.span.path)]


def marked_lines(findings: Iterable[Finding], open_paths: Container[str]) -> Iterator[tuple[Finding, Span]]:
    """Where each finding is shown.

    Many editors show nothing of a closed file. So while the line to change is in one, an open config or launch script
    that leads to it is marked too, once for each line.
    """
    pointers: dict[tuple[str, int], tuple[Finding, Span]] = {}
    for finding in findings:
        for span, _ in cited_lines(finding)[:1]:
            yield finding, span
            leads = (r.span for r in reversed(finding.related) if r.span and not r.is_pin)
            for lead in {lead.path: lead for lead in leads if span.path not in open_paths}.values():
                other, _ = pointers.get((lead.path, lead.line), (None, None))
                is_worse = other is None or SEVERITY_ORDER[finding.severity] > SEVERITY_ORDER[other.severity]
                if is_worse and lead.path in open_paths and not lead.path.endswith((".py", ".ipynb")):
                    pointers[lead.path, lead.line] = finding, lead
    yield from pointers.values()


def diagnostic(finding: Finding, span: Span, places: Places) -> types.Diagnostic:
    """At one of the places that the finding cites."""
    cited, link = dict(reversed(cited_lines(finding))), rule_link(finding.code)
    part = cited.pop(span)
    notes = [f"note: {reason.text}" for reason in finding.related if reason.span is None]
    # The advice comes early, since a pop-up shows only its first lines.
    lines = [finding.message, part and f"here: {part}", *reversed(closing_lines(finding)), *notes]
    return types.Diagnostic(
        range=places.location(span).range,
        message="\n".join(map(_plain, filter(None, lines))),
        severity=_SEVERITIES[finding.severity],
        code=finding.code,
        code_description=types.CodeDescription(link) if link else None,
        source=SOURCE,
        related_information=[
            types.DiagnosticRelatedInformation(places.location(other), _plain(text or "the line to change"))
            for other, text in reversed(cited.items())
        ],
    )


def fit(diagnostics: Iterable[types.Diagnostic], declared: Callable[[str], object]) -> None:
    """Takes out what the editor has not declared that it takes. Related places then go into the message."""
    for found in diagnostics:
        if not declared("text_document.publish_diagnostics.code_description_support"):
            found.code_description = None
        if not declared("text_document.publish_diagnostics.related_information"):
            for related in found.related_information or ():
                where = f"{relative(path_of(related.location.uri) or '')}:{related.location.range.start.line + 1}"
                found.message += f"\n{printable(where)}: {related.message}"
            found.related_information = None


def notice(span: Span, message: str, severity: types.DiagnosticSeverity, places: Places) -> types.Diagnostic:
    """A diagnostic about the check itself. `span` is in the text that the editor shows."""
    return types.Diagnostic(places.marked(span), _plain(message), severity, source=SOURCE)


def _plain(text: str) -> str:
    return printable(without_cwd(text))
