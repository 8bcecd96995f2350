"""The file that lists the findings already accepted, and the launches for which each error was."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trainlint.engine.caching.stamps import digest
from trainlint.engine.discovery.scope import is_within
from trainlint.engine.lines import text_at
from trainlint.engine.pipeline import CheckedRun
from trainlint.launch import COMMAND_LINE
from trainlint.model import Finding, Severity, Span
from trainlint.registry import SEVERITY_ORDER
from trainlint.settings import UsageError
from trainlint.sources.discovery import project_root
from trainlint.sources.ignores import spelt_above
from trainlint.sources.workspace import Unreadable, Workspace

VERSION = 1


class KnownLaunch(NamedTuple):
    path: str
    fingerprint: str
    starts: tuple[str, ...]
    """Its script and the files on its command line. Each looks like a run of its own when it is checked alone."""


@dataclass(frozen=True)
class Accepted:
    path: str
    code: str
    severity: Severity
    fingerprint: str
    launches: tuple[KnownLaunch, ...] | None = None
    """Those that have the error. None accepts it for any launch."""


class Baseline:
    def __init__(self, path: str | None, root: str, workspace: Workspace) -> None:
        """Raises UsageError for a bad file."""
        self._root, self._workspace = root, workspace
        self._listed_from = spelt_above(project_root(path), root) if path else root
        self._entries = read_baseline(path, workspace) if path else {}

    def entries_for(self, findings: Sequence[Finding]) -> list[Accepted | None]:
        """A fingerprint with no firm text behind it may differ between releases, so there file and rule will do."""
        current = {finding.fingerprint for finding in findings}
        spare: dict[tuple[str, str], list[Accepted]] = {}
        for entry in self._entries.values():
            if entry.fingerprint not in current:
                spare.setdefault((entry.path, entry.code), []).append(entry)

        def stand_in(finding: Finding) -> Accepted | None:
            span = finding.span or Span("")
            alike = spare.get((portable(span.path, self._listed_from), finding.code))
            return alike.pop() if alike and not _has_firm_text(span, self._workspace) else None

        return [self._entries.get(finding.fingerprint) or stand_in(finding) for finding in findings]

    def unexcused(self, entry: Accepted, runs: Sequence[CheckedRun]) -> list[CheckedRun]:
        """Of the runs that have an accepted error, those that the user named, and those that were added since."""
        listed = {launch.fingerprint for launch in entry.launches or ()}
        started = {path for launch in entry.launches or () for path in launch.starts}

        def is_known(run: CheckedRun, launch: KnownLaunch) -> bool:
            alone = run.run.launch is None and launch.path in started
            return entry.launches is None or launch.fingerprint in listed or alone

        launches = known_launches(runs, self._root, self._workspace)
        return [run for run, known in zip(runs, launches, strict=True) if run.source.typed or not is_known(run, known)]


def identity(finding: Finding, root: str, workspace: Workspace) -> tuple[str, str, str]:
    """The rule, the file and the text of the line without its spaces."""
    span = finding.span or Span("")
    line = "".join(text_at(workspace, span).line(span.line).split())
    return finding.code, portable(span.path, root), line or finding.message


def with_fingerprints(findings: Sequence[Finding], root: str, workspace: Workspace) -> list[Finding]:
    """`findings` are in order of place, which numbers those on lines that are alike."""
    seen: Counter[tuple[str, ...]] = Counter()
    marked = []
    for finding in findings:
        key = identity(finding, root, workspace)
        seen[key] += 1
        marked.append(replace(finding, fingerprint=digest(json.dumps([*key, seen[key]]))))
    return marked


def known_launches(runs: Sequence[CheckedRun], root: str, workspace: Workspace) -> list[KnownLaunch]:
    """A launch goes by its file and its command as written. Those that are alike, as in a loop, are numbered."""
    alike: dict[tuple[str, str], dict[object, int]] = {}
    known = []
    for run in runs:
        entry, launch, source = run.entry, run.run.launch, run.source
        text = text_at(workspace, entry)
        command = "".join(source.command) if entry.path == COMMAND_LINE else text.content[slice(*text.offsets(entry))]
        key = portable(entry.path, root), "".join(command.replace("\\", "").split())
        # One launch can be reached twice: by itself, and through the script that calls it.
        words = (*launch.options.values(), *launch.arguments, *launch.env.values()) if launch else ()
        variant = entry, source.deepspeed, source.accelerate, source.trainer_config, *(word.text for word in words)
        variants = alike.setdefault(key, {})
        rank = variants.setdefault(variant, len(variants))
        files = {*run.run.code[:1], *run.argument_paths} & run.files if launch else set()
        starts = sorted(portable(path, root) for path in files)
        known.append(KnownLaunch(key[0], digest(json.dumps([*key, rank])), tuple(starts)))
    return known


def read_baseline(path: str, workspace: Workspace) -> dict[str, Accepted]:
    """The entries by fingerprint."""
    try:
        baseline = json.loads(workspace.read_bytes(path))
        if baseline["version"] != VERSION:
            raise UsageError(f"only version {VERSION} of the baseline format is known", Span(path))
        return {entry["fingerprint"]: _entry(entry) for entry in baseline["findings"]}
    except Unreadable as error:
        raise UsageError(f"{error.problem.reason}; --write-baseline writes a baseline", Span(path)) from None
    except json.JSONDecodeError as error:
        place = Span(path, error.lineno, error.colno, error.lineno, error.colno)
        raise UsageError(f"not valid JSON: {error.msg.lower()}", place) from None
    except (KeyError, TypeError, ValueError, RecursionError):
        raise UsageError("not a trainlint baseline", Span(path)) from None


def portable(path: str, root: str) -> str:
    """Outside the project, as in a model cache, the folder differs from one machine to the next."""
    return os.path.relpath(path, root).replace(os.sep, "/") if is_within(path, root) else os.path.basename(path)


def _entry(entry: Any) -> Accepted:
    if entry["severity"] not in SEVERITY_ORDER:
        raise ValueError
    launches = tuple(
        KnownLaunch(str(launch["path"]), str(launch["fingerprint"]), tuple(map(str, launch["starts"])))
        for launch in entry.get("launches", ())
    )
    path, code = str(entry.get("path", "")), str(entry.get("code", ""))
    return Accepted(path, code, entry["severity"], entry["fingerprint"], launches if "launches" in entry else None)


def _has_firm_text(span: Span, workspace: Workspace) -> bool:
    """Without text, a fingerprint rests on the message's wording; outside UTF-8, on how the bytes are decoded."""
    text = text_at(workspace, span)
    line = text.line(span.line).strip()
    return bool(line) and (line.isascii() or next(text.odd_bytes(), None) is None)
