"""Fingerprints that stay the same when lines move, and the file that lists the findings already accepted."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from trainlint.engine.caching.stamps import digest
from trainlint.engine.discovery.scope import is_within
from trainlint.engine.lines import text_at
from trainlint.model import Finding, Span
from trainlint.registry import SEVERITY_ORDER
from trainlint.settings import UsageError
from trainlint.sources.discovery import project_root
from trainlint.sources.workspace import Unreadable, Workspace

VERSION = 1


def identity(finding: Finding, root: str, workspace: Workspace) -> tuple[str, str, str]:
    """The rule, the file and the text of the line without its spaces."""
    span = finding.span or Span("")
    line = "".join(text_at(workspace, span).line(span.line).split())
    return finding.code, _portable(span.path, root), line or finding.message


def with_fingerprints(findings: Sequence[Finding], root: str, workspace: Workspace) -> list[Finding]:
    """`findings` are in order of place, which numbers those on lines that are alike."""
    seen: Counter[tuple[str, ...]] = Counter()
    marked = []
    for finding in findings:
        key = identity(finding, root, workspace)
        seen[key] += 1
        marked.append(replace(finding, fingerprint=digest(json.dumps([*key, seen[key]]))))
    return marked


def write_baseline(path: str, findings: Sequence[Finding]) -> None:
    """The paths and codes are for people who review the file; matching goes by fingerprint."""
    root = project_root(path)
    entries = [
        {"path": _portable(f.span.path, root), "code": f.code, "severity": f.severity, "fingerprint": f.fingerprint}
        for f in findings
        if f.span
    ]
    entries.sort(key=lambda entry: list(entry.values()))
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(json.dumps({"version": VERSION, "findings": entries}, indent=2) + "\n")
    except OSError as error:
        raise UsageError(f"cannot be written: {(error.strerror or '').lower()}", Span(path)) from None


def read_baseline(path: str, workspace: Workspace) -> dict[str, int]:
    """The rank of the severity at which each fingerprint was accepted."""
    try:
        baseline = json.loads(workspace.read_bytes(path))
        if baseline["version"] != VERSION:
            raise UsageError(f"only version {VERSION} of the baseline format is known; write it again", Span(path))
        return {entry["fingerprint"]: SEVERITY_ORDER[entry["severity"]] for entry in baseline["findings"]}
    except Unreadable as error:
        raise UsageError(f"{error.problem.reason}; --write-baseline writes a baseline", Span(path)) from None
    except json.JSONDecodeError as error:
        place = Span(path, error.lineno, error.colno, error.lineno, error.colno)
        raise UsageError(f"not valid JSON: {error.msg.lower()}", place) from None
    except (KeyError, TypeError, ValueError, RecursionError):
        raise UsageError("not a trainlint baseline", Span(path)) from None


def _portable(path: str, root: str) -> str:
    """Outside the project, as in a model cache, the folder differs from one machine to the next."""
    return os.path.relpath(path, root).replace(os.sep, "/") if is_within(path, root) else os.path.basename(path)
