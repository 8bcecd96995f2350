"""A report as text, one module for each format."""

from __future__ import annotations

from collections.abc import Mapping

from trainlint.engine import Report
from trainlint.settings import OutputFormat
from trainlint.sources.workspace import Workspace


def render(
    report: Report,
    format: OutputFormat = "full",
    *,
    extra: Mapping[str, object] | None = None,
    colour: bool = False,
    workspace: Workspace | None = None,
) -> str:
    """`extra` holds more keys for the JSON object. Source lines come from `workspace`."""
    workspace = workspace or Workspace()
    if format == "json":
        from trainlint.output.json_report import render_json

        return render_json(report, extra or {})
    if format == "sarif":
        from trainlint.output.sarif import render_sarif

        return render_sarif(report, workspace)
    if format == "github":
        from trainlint.output.github import render_annotations

        return render_annotations(report, workspace)
    from trainlint.output.human import render_concise, render_full
    from trainlint.output.text import Style

    return (
        render_concise(report, Style(colour)) if format == "concise" else render_full(report, Style(colour), workspace)
    )
