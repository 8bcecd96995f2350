"""Findings as diagnostics: one in each file that a finding cites."""

from __future__ import annotations

import os
from collections.abc import Iterator

from lsprotocol import types

from trainlint.lsp.places import Places
from trainlint.lsp.rule_pages import rule_link
from trainlint.model import Finding, Reason, Span
from trainlint.output.repository import closing_lines
from trainlint.output.text import printable, without_cwd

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


def finding_diagnostics(finding: Finding, places: Places) -> Iterator[tuple[str, types.Diagnostic]]:
    """With each file's path. The diagnostic is at the first line that the finding cites there."""
    cited = cited_lines(finding)
    link = rule_link(finding.code)
    notes = [f"note: {reason.text}" for reason in finding.related if reason.span is None]
    firsts = {span.path: (span, part) for span, part in reversed(cited)}
    located = {span: places.location(span) for span, _ in cited}
    for path, (span, part) in firsts.items():
        # The advice comes early, since a pop-up shows only its first lines.
        lines = [finding.message, part and f"here: {part}", *reversed(closing_lines(finding)), *notes]
        related = [
            types.DiagnosticRelatedInformation(located[other], _plain(text or "the line to change"))
            for other, text in cited
            if other != span
        ]
        diagnostic = types.Diagnostic(
            range=located[span].range,
            message="\n".join(map(_plain, filter(None, lines))),
            severity=_SEVERITIES[finding.severity],
            code=finding.code,
            code_description=types.CodeDescription(link) if link else None,
            source=SOURCE,
            related_information=related,
        )
        yield path, diagnostic


def notice(span: Span, message: str, severity: types.DiagnosticSeverity, places: Places) -> types.Diagnostic:
    """A diagnostic about the check itself. `span` is in the text that the editor shows."""
    return types.Diagnostic(places.marked(span), _plain(message), severity, source=SOURCE)


def _plain(text: str) -> str:
    # Most texts hold no path, and asking for the working directory is a system call on every keystroke.
    return printable(without_cwd(text) if os.sep in text else text)
