"""Put what went wrong in a rehearsal at the user's own lines."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from trainlint.model import Finding, Reason, Span
from trainlint.model.lockstep import Disagreement
from trainlint.runtime.dry_run.attempt import Attempt, span_at
from trainlint.runtime.dry_run.crash import Crash
from trainlint.triage.explanation import Explanation

MOST_CALLERS = 4
CRASH, COLLECTIVES, LOSS, LABELS, WEIGHTS = (
    ("TL901", "rehearsal-crash"),
    ("TL902", "ranks-diverge"),
    ("TL903", "loss-not-finite"),
    ("TL904", "no-labels"),
    ("TL905", "weights-never-change"),
)


def of_crash(crash: Crash, explanation: Explanation, entry: Span) -> Finding:
    own = [(_source_of(call.path, crash.attempt), call.line) for call in reversed(crash.calls) if call.in_project]
    loaders = [event["line"] for event in crash.attempt.told("fetching")[-1:] if crash.in_data]
    first, *callers = [*dict.fromkeys(filter(None, map(span_at, own or loaders)))] or [entry]
    if known := next((finding for finding in explanation.findings if finding.severity == "error"), None):
        seen = Reason(f"the rehearsal crashed here, {crash.stage}", first)
        return replace(known, related=(*known.related, seen), symptom=crash.error)
    related = [Reason("called from here", span) for span in callers[:MOST_CALLERS]]
    if crash.calls and not crash.last.in_project and "/stand_ins/" not in crash.last.path:
        path = re.sub(r".*/(site|dist)-packages/", "", crash.last.path)
        related.append(Reason(f"raised in `{crash.last.function}`, {path}:{crash.last.line}"))
    return Finding(
        *((explanation.rule.code, explanation.rule.name) if explanation.rule else CRASH),
        "error",
        f"this job crashes {crash.stage}, with {crash.error.partition(':')[0].rpartition('.')[2]}",
        first,
        f"rank {crash.event['rank']} stopped here" if crash.attempt.ranks > 1 else "it stopped here",
        (*related, *([Reason(explanation.cause)] if explanation.cause else [])),
        crash.error,
        help=explanation.remedy,
    )


def _source_of(path: str, attempt: Attempt) -> str:
    """transformers runs a copy of a model's own code."""
    if "/transformers_modules/" not in path:
        return path
    originals = (os.path.join(event["folder"], os.path.basename(path)) for event in attempt.told("model"))
    return next(filter(os.path.isfile, originals), path)


def of_mismatch(mismatch: Disagreement, entry: Span) -> Finding:
    call, other = mismatch.call, mismatch.other
    return Finding(
        *COLLECTIVES,
        "error",
        f"this job hangs or crashes: {mismatch}",
        call.span or entry,
        f"rank {call.rank} is here",
        (Reason(f"rank {other.rank} is here", other.span or entry),) if other else (),
        help="make the same collectives on every rank, in the same order, and guard only the printing or writing",
    )
