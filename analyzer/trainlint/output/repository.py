"""Places as a code host knows them: relative to the repository, and in a notebook's raw lines."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import replace

from trainlint.engine.discovery.scope import is_within
from trainlint.engine.lines import in_file
from trainlint.model import Finding, Reason, Span
from trainlint.output.text import place, relative
from trainlint.sources.ignores import folders_up
from trainlint.sources.workspace import Unreadable, Workspace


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
        return next(filter(self.locate, finding.cited), None)

    def place(self, span: Span | None) -> str:
        located = self.locate(span and replace(span, cell=0))
        return place(replace(span, path=located.path) if span and located else span)

    def details(self, finding: Finding, shown_at: Span | None) -> list[str]:
        """The rest of a finding as lines, for hosts that show one place only. That place is not repeated."""
        cited = (Reason(finding.label, finding.span), *finding.related)
        lines = (filter(None, ("" if r.span == shown_at else self.place(r.span), r.text)) for r in cited)
        return [*filter(None, map(": ".join, lines)), *closing_lines(finding)]

    def _root(self, folder: str) -> str | None:
        if folder not in self._roots:
            checkouts = [place for place in folders_up(folder) if os.path.exists(os.path.join(place, ".git"))]
            while len(checkouts) > 1 and self._is_submodule(*checkouts[:2]):
                del checkouts[0]
            runner = os.environ.get("GITHUB_WORKSPACE")
            candidates = [*checkouts[:1], *([os.path.realpath(runner)] if runner else []), os.getcwd()]
            self._roots[folder] = next((root for root in candidates if is_within(folder, root)), None)
        return self._roots[folder]

    def _is_submodule(self, inner: str, outer: str) -> bool:
        """A worktree or a separate clone inside another checkout is a repository of its own."""
        with suppress(Unreadable):
            modules = os.fsdecode(self._workspace.read_bytes(os.path.join(outer, ".gitmodules")))
            return relative(inner, outer) in re.findall(r'(?m)^\s*path\s*=\s*"?(.*?)"?\s*$', modules)
        return False


def closing_lines(finding: Finding) -> list[str]:
    notes = [("symptom", finding.symptom), *(("unknown", text) for text in finding.unknowns), ("help", finding.help)]
    return [f"{title}: {text}" for title, text in notes if text]
