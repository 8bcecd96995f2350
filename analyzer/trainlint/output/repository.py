"""Places as a code host knows them: relative to the repository, and in a notebook's raw lines."""

from __future__ import annotations

import os
from dataclasses import replace

from trainlint.engine.discovery.scope import is_within
from trainlint.engine.lines import in_file
from trainlint.model import Finding, Reason, Span
from trainlint.output.text import place, relative
from trainlint.sources.ignores import folders_up
from trainlint.sources.workspace import Workspace


class Repository:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._roots: dict[str, str | None] = {}

    def locate(self, span: Span | None) -> Span | None:
        """With links resolved and a relative path; None outside the repository, as in a model cache."""
        if span is None or not os.path.isabs(span.path):
            return None
        path = os.path.realpath(span.path)
        root = self._root(os.path.dirname(path))
        return replace(in_file(self._workspace, span), path=relative(path, root)) if root else None

    def anchor(self, finding: Finding) -> Span | None:
        """The first line that the finding cites within the repository."""
        spans = (finding.span, *(reason.span for reason in finding.related))
        return next(filter(None, map(self.locate, spans)), None)

    def place(self, span: Span | None) -> str:
        located = self.locate(span and replace(span, cell=0))
        return place(replace(span, path=located.path) if span and located else span)

    def details(self, finding: Finding) -> list[str]:
        """The rest of a finding as lines, for hosts that show one place only."""
        cited = [Reason(finding.label, finding.span)] if finding.label else []
        lines = [": ".join(filter(None, (self.place(r.span), r.text))) for r in (*cited, *finding.related)]
        return [*lines, *closing_lines(finding)]

    def _root(self, folder: str) -> str | None:
        if folder not in self._roots:
            ancestors = folders_up(folder, os.path.splitdrive(folder)[0] + os.sep)
            checkouts = [place for place in ancestors if os.path.exists(os.path.join(place, ".git"))]
            runner = os.environ.get("GITHUB_WORKSPACE")
            candidates = [*checkouts[:1], *([os.path.realpath(runner)] if runner else []), os.getcwd()]
            self._roots[folder] = next((root for root in candidates if is_within(folder, root)), None)
        return self._roots[folder]


def closing_lines(finding: Finding) -> list[str]:
    notes = [("symptom", finding.symptom), *(("unknown", text) for text in finding.unknowns), ("help", finding.help)]
    return [f"{title}: {text}" for title, text in notes if text]
