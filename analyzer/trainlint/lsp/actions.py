"""Quick fixes: the remedies that hold, and a suppression comment."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lsprotocol import types

from trainlint.editing import in_model_cache
from trainlint.lsp.buffers import Buffers
from trainlint.lsp.diagnostics import cited_lines, diagnostic, marked_lines
from trainlint.lsp.places import Places
from trainlint.lsp.suppress import suppression
from trainlint.model import Finding, Remedy, Replace
from trainlint.output.text import printable, relative


class Actions:
    def __init__(self, buffers: Buffers, places: Places, versioned: bool) -> None:
        """With `versioned`, edits name the version that they are for, so the editor refuses a stale one."""
        self._buffers, self._places, self._versioned = buffers, places, versioned

    def for_finding(self, finding: Finding, held: Sequence[Remedy], root: str, path: str) -> Iterator[types.CodeAction]:
        """As offered in the file at `path`."""
        spans = [span for _, span in marked_lines([finding], self._buffers.open) if span.path == path]
        remedies = [remedy for remedy in held if self._can_apply(remedy.edits)]
        offers = [(remedy.title, remedy.edits, remedy.safe) for remedy in remedies]
        if comment := self._comment(finding, path):
            offers.append(("suppress it with a comment", (comment,), True))
        for index, (title, edits, safe) in enumerate(offers):
            elsewhere = dict.fromkeys(relative(e.span.path, root) for e in edits if e.span.path != path)
            notes = [*([f"in {', '.join(elsewhere)}"] if elsewhere else []), *([] if safe else ["changes the run"])]
            yield types.CodeAction(
                title=printable(f"{finding.code}: {title}" + (f" ({'; '.join(notes)})" if notes else "")),
                kind=types.CodeActionKind.QuickFix,
                diagnostics=[diagnostic(finding, span, self._places) for span in spans],
                # Editors apply a preferred fix without asking.
                is_preferred=index == 0 and safe and bool(remedies),
                edit=self._edit(edits),
            )

    def _comment(self, finding: Finding, path: str) -> Replace | None:
        """In this file if it takes comments, or else at another line that the finding cites."""
        spans = sorted((span for span, _ in cited_lines(finding)), key=lambda span: span.path != path)
        editable = (span for span in spans if span.path not in self._buffers.held and not in_model_cache(span.path))
        return next(filter(None, (suppression(finding, span, self._buffers.workspace) for span in editable)), None)

    def _can_apply(self, edits: Sequence[Replace]) -> bool:
        """The edits for a half-typed file were worked out on its earlier text."""
        return bool(edits) and not any(edit.span.path in self._buffers.held for edit in edits)

    def _edit(self, edits: Sequence[Replace]) -> types.WorkspaceEdit:
        places = self._places
        by_path: dict[str, list[types.TextEdit]] = {}
        for edit in edits:
            by_path.setdefault(edit.span.path, []).append(types.TextEdit(places.range(edit.span), edit.text))
        if not self._versioned:
            return types.WorkspaceEdit(changes={places.uri(path): found for path, found in by_path.items()})
        changes = [
            types.TextDocumentEdit(
                types.OptionalVersionedTextDocumentIdentifier(places.uri(path), places.version(path)), found
            )
            for path, found in by_path.items()
        ]
        return types.WorkspaceEdit(document_changes=changes)
