"""Rehearse each run: small first, and again at a fuller size before any failure is believed."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from trainlint.engine import Checker, Report
from trainlint.engine.reporting.selection import Selection
from trainlint.engine.reporting.suppressions import Suppressions
from trainlint.model import Finding, Problem, Reason, Rehearsal, Run, Span, Truth
from trainlint.registry import load_rules, supersede
from trainlint.runtime.dry_run import blame, findings
from trainlint.runtime.dry_run.attempt import Attempt, Setup, attempt, span_at
from trainlint.runtime.dry_run.crash import MOST_ERROR_LENGTH, Crash
from trainlint.runtime.dry_run.inside.job import Job
from trainlint.runtime.dry_run.jobs import Unrehearsable, job_of
from trainlint.runtime.dry_run.loop_faults import loop_faults
from trainlint.runtime.dry_run.shard_faults import shard_faults
from trainlint.runtime.dry_run.silent_faults import silent_faults
from trainlint.settings import Settings
from trainlint.sources.discovery import project_root
from trainlint.sources.workspace import Workspace
from trainlint.triage.explanation import explain
from trainlint.triage.frames import Frame
from trainlint.triage.signatures import Signatures
from trainlint.triage.wording import shortened

NO_RUN = "dry-run found no training run here; name its launch script, or give its command after --"
_CONFINEMENT_NOTES = {
    "command": "not run: {}",
    "upload": "not uploaded: {}",
    "blocked": "refused: {}",
    "assumed": "assumed to exist: {}",
}


@dataclass(frozen=True)
class _Verdict:
    attempt: Attempt
    found: Sequence[Finding] = ()
    doubt: str | None = None
    """Why it is inconclusive."""
    needs_confirming: bool = False


def rehearse_all(settings: Settings, paths: Sequence[str], command: Sequence[str], setup: Setup) -> Report:
    """With `check`'s findings, since a rehearsal starts neither the shell script nor the launcher."""
    setup.show_status("reading the launch")
    # The project's own pins tell a fault from an environment that is not the job's.
    runs = Checker(replace(settings, python=None)).runs(paths, command)
    report = Checker(settings).check(paths, command)
    if not (runs := [run for run in runs if run.trains.holds is not Truth.NO] or [run for run in runs if run.launch]):
        lost = Problem(Span(os.path.abspath(paths[0] if paths else "")), NO_RUN)
        return replace(report, failures=(*report.failures, lost))
    runs = [run for run in runs if not (run.launch and run.launch.doubt)] or runs
    rehearsals: list[Rehearsal] = []
    found: list[Finding] = []
    for run in runs:
        rehearsal, own = _Rehearser(run, report.findings, setup, settings).rehearse()
        rehearsals.append(rehearsal)
        found += own
    seen = {(finding.code, finding.span): finding for finding in (*report.findings, *found)}
    return replace(report, findings=tuple(supersede(list(seen.values()), load_rules())), rehearsals=tuple(rehearsals))


class _Rehearser:
    def __init__(self, run: Run, static: Sequence[Finding], setup: Setup, settings: Settings) -> None:
        self._run, self._static, self._setup, self._settings = run, static, setup, settings
        self._entry = run.entry or Span(os.getcwd())

    def rehearse(self) -> tuple[Rehearsal, Sequence[Finding]]:
        started = time.monotonic()
        try:
            job = job_of(self._run, self._settings.model_folders, self._setup.data_seconds)
        except Unrehearsable as reason:
            return Rehearsal(self._entry, "inconclusive", reason=str(reason)), ()
        root = project_root(job.script or job.cwd)
        root = min(root, job.cwd, key=len) if f"{root}/".startswith(f"{job.cwd}/") else root
        first = attempt(job, root, self._setup)
        while (wanted := _with_what_it_lacked(first)) != first.job:
            first = attempt(wanted, root, self._setup)
        verdict = self._judge(first, None)
        if verdict.needs_confirming:
            earlier = Crash(first) if first.failure else None
            deep = not earlier or blame.may_depend_on_depth(earlier)
            whole = not earlier or blame.may_depend_on_length(earlier)
            fuller = replace(first.job, fuller=True, deep=deep, whole=whole)
            verdict = self._judge(attempt(fuller, root, self._setup), earlier)
            if verdict.attempt.broke_off:
                verdict = _Verdict(first, doubt=f"it failed, and at a fuller size {verdict.doubt}")
        return self._summary(verdict, time.monotonic() - started), verdict.found

    def _judge(self, tried: Attempt, earlier: Crash | None) -> _Verdict:
        if tried.mismatch:
            return _Verdict(tried, [findings.of_mismatch(tried.mismatch, self._entry)])
        if tried.broke_off or not (tried.failure or tried.trained):
            ending = tried.broke_off or f"the script ended without training{tried.after_printing}"
            return _Verdict(tried, doubt=ending)
        if not tried.failure:
            found = self._wanted(self._silent_faults(tried), tried)
            is_noise = tried.told("noise") and tried.shrunk("weights")
            if is_noise and any(finding.code == findings.LOSS[0] for finding in found):
                return _Verdict(tried, doubt="the model gives NaN before any step, which its random weights may cause")
            unsure = any(finding.severity == "error" and finding.code != findings.LABELS[0] for finding in found)
            return _Verdict(tried, found, needs_confirming=unsure and not tried.job.fuller)
        crash = Crash(tried)
        why = explain(crash.error, [Frame(*call[:3]) for call in crash.calls], Signatures(load_rules()), self._static)
        found = [findings.of_crash(crash, why, self._entry)]
        if not crash.event["excuse"] and any(finding.severity == "error" for finding in why.findings):
            return _Verdict(tried, found)
        if doubt := blame.of_this_machine(crash, self._run.versions):
            return _Verdict(tried, doubt=doubt)
        if tried.told("shrunk") and not (crash.in_data or tried.job.fuller):
            return _Verdict(tried, needs_confirming=True)
        doubt = blame.of_the_shrinking(crash, earlier)
        return _Verdict(tried, () if doubt else found, doubt)

    def _silent_faults(self, tried: Attempt) -> list[Finding]:
        sharded = shard_faults(tried, self._entry, self._static)
        explained = findings.WEIGHTS[0] if tried.told("stale-optimizer") else ""
        silent = [one for one in silent_faults(tried, self._entry) if one.code != explained]
        return [*sharded, *loop_faults(tried, silent, self._static), *silent]

    def _wanted(self, found: Sequence[Finding], tried: Attempt) -> list[Finding]:
        """Only the faults of a job that ran to its end can be ignored or suppressed."""
        selection = Selection(self._settings, load_rules(), project_root(tried.job.script or tried.job.cwd))
        suppressions = Suppressions(Workspace())
        selected = (each for each in found if each.code in selection.codes and not selection.ignored_in_file(each))
        return [each for each in selected if not suppressions.silence(each)]

    def _summary(self, verdict: _Verdict, seconds: float) -> Rehearsal:
        tried = verdict.attempt
        crash = Crash(tried) if tried.failure and not tried.mismatch else None
        fault = next((finding.message for finding in verdict.found if finding.severity == "error"), None)
        reached = [*dict.fromkeys(event["stage"] for event in tried.told("reached"))]
        seen, total = _rows(tried)
        return Rehearsal(
            self._entry,
            "inconclusive" if verdict.doubt else "failed" if fault else "finished",
            error=crash.error if crash and "Inconclusive" not in crash.error else fault,
            reason=verdict.doubt and shortened(verdict.doubt, MOST_ERROR_LENGTH),
            stage=crash.stage if crash else f"after step {tried.steps}" if tried.mismatch else None,
            device=next((event["name"] for event in tried.told("device")), None),
            ranks=tried.ranks,
            steps=tried.steps,
            reached=(*reached, *(["the last line"] if len(tried.told("ended")) >= tried.ranks else [])),
            rows_seen=seen,
            rows=total,
            seconds=round(seconds, 1),
            notes=tuple(dict.fromkeys(_notes(tried))),
            confinement=tried.guarantee,
        )


def _with_what_it_lacked(tried: Attempt) -> Job:
    """Some needs only show once the job runs."""
    for wish in tried.told("wants"):
        return replace(tried.job, **wish["job"])
    lacks_flash = tried.failure and re.search(
        r"(?is)(Import|ModuleNotFound|PackageNotFound)Error.*flash.?att", tried.failure["error"]
    )
    return replace(tried.job, flash_attn=True) if lacks_flash else tried.job


def _rows(tried: Attempt) -> tuple[int, int | None]:
    """Ranks that each read all of a data set count once."""
    seen: Counter[tuple[int, int | None]] = Counter()
    for rank in tried.told("finished"):
        seen.update({(index, each["total"]): each.get("rows", 0) for index, each in enumerate(rank["data"])})
    totals = [total for _, total in seen]
    return sum(min(count, total or count) for (_, total), count in seen.items()), None if None in totals else sum(
        filter(None, totals)
    )


def _notes(tried: Attempt) -> Iterator[Reason]:
    yield from (Reason(event["text"]) for event in tried.told("note"))
    for note in tried.notes:
        text = shortened(_CONFINEMENT_NOTES[note.kind].format(note.what), MOST_ERROR_LENGTH)
        yield Reason(text, span_at((note.file, note.line)))
