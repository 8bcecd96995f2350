"""The rules that need only one Python file, as a flake8 plugin."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator, Sequence

from trainlint.masking import mask
from trainlint.model import Finding

NOT_CHECKED = "TL999"


def check(tree: ast.AST, filename: str, lines: Sequence[str]) -> Iterator[tuple[int, int, str, None]]:
    """flake8 calls a plugin once for each file if it takes `tree`. Notes are left out, as flake8 would fail on them."""
    from trainlint.settings import UsageError

    path = os.path.abspath(filename)
    try:
        findings, failures = _lint(path, "".join(lines).encode(errors="replace"))
    except UsageError as error:
        findings, failures = (), (str(error),)
    for failure in failures:
        yield 1, 0, f"{NOT_CHECKED} trainlint could not check this file: {mask(failure)}", None
    for finding in findings:
        if finding.severity != "note" and finding.span and finding.span.path == path:
            message = "; ".join(filter(None, (finding.message, finding.help)))
            yield finding.span.line, finding.span.column - 1, f"{finding.code} {mask(message)}", None


def _lint(path: str, content: bytes) -> tuple[Sequence[Finding], Sequence[str]]:
    from trainlint.sites import may_have_sites

    if not may_have_sites(content):
        return (), ()
    # Most files never get here, and flake8 should not pay for these imports at every start.
    from trainlint.engine import Checker
    from trainlint.engine.analysis import Analysis
    from trainlint.engine.discovery.scope import File
    from trainlint.engine.reporting.reporter import Reporter
    from trainlint.settings import load_settings
    from trainlint.sources.discovery import project_root
    from trainlint.sources.workspace import Workspace

    pipeline = Checker(load_settings([path]), Workspace({path: content})).pipeline
    file = File(path, "python", project_root(path))
    reporter = Reporter(pipeline, pipeline.settings.root or file.root)
    (verdict,) = pipeline.files([file], runs=[])
    report = reporter.report(Analysis([], [], {file: verdict}, {path}, errors=list(verdict.errors)))
    return report.findings, report.internal_errors
