"""Put what went wrong in a rehearsal at the user's own lines."""

from __future__ import annotations

import linecache
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from trainlint.model import Finding, Reason, Severity, Span
from trainlint.output.text import listed
from trainlint.runtime.dry_run.attempt import Attempt
from trainlint.runtime.dry_run.blame import Crash
from trainlint.runtime.dry_run.lockstep import Mismatch
from trainlint.triage.explanation import Explanation
from trainlint.triage.frames import Frame, frame_in
from trainlint.triage.wording import shortened

MOST_ERROR_LENGTH = 600
MOST_CALLERS = 4
CRASH, COLLECTIVES, LOSS, LABELS, WEIGHTS = (
    ("TL901", "rehearsal-crash"),
    ("TL902", "ranks-diverge"),
    ("TL903", "loss-not-finite"),
    ("TL904", "no-labels"),
    ("TL905", "weights-never-change"),
)
_STAGES = {
    r"fetch": "while loading data",
    r"_?save\w*": "while saving",
    r"_?(run_)?(evaluat|validat|predict)\w*|eval|val": "in evaluation",
    r"_?backward|_engine_run_backward": "in a backward pass",
    r"from_pretrained": "while loading the model",
    r"forward": "in a forward pass",
    r"step": "in the optimizer's step",
}


def span_at(place: Sequence[Any] | None) -> Span | None:
    """The whole statement's first line."""
    if not place or not place[0]:
        return None
    text = linecache.getline(place[0], place[1]).rstrip()
    return Span(place[0], place[1], len(text) - len(text.lstrip()) + 1, place[1], len(text) + 1)


def frames_of(crash: Crash) -> list[Frame]:
    """A DataLoader's worker passes its frames on as text."""
    quoted = filter(None, map(frame_in, crash.error.splitlines()))
    return [*(Frame(*frame[:3]) for frame in crash.frames), *(each for each in quoted if "/dry_run/" not in each.path)]


def error_of(crash: Crash) -> str:
    text = re.sub(r"(?s)^.*Original Traceback.*?\n(?=\w)", "", crash.error)
    return shortened(" ".join(text.split()), MOST_ERROR_LENGTH)


def stage_of(crash: Crash) -> str:
    functions = [frame.function for frame in frames_of(crash)]
    doing = next((name for pattern, name in _STAGES.items() if any(re.fullmatch(pattern, f) for f in functions)), "")
    when = (
        f"after step {crash.event['steps']}"
        if crash.event["steps"]
        else "before the first step's end"
        if doing
        else "at start-up"
    )
    return f"{doing}, {when}" if doing and crash.event["steps"] else doing or when


def of_crash(crash: Crash, explanation: Explanation, entry: Span) -> Finding:
    own = {frame[0] for frame in crash.frames if frame[4]}
    frames = [frame for frame in frames_of(crash) if frame.path in own or (frame.is_users and not crash.frames[-1][4])]
    frames = [frame for frame in frames if frame.path in own] if "Original Traceback" not in crash.error else frames
    places = [span_at((_source_of(frame.path, crash.attempt), frame.line)) for frame in reversed(frames)]
    fetching = [span_at(event["line"]) for event in crash.attempt.told("fetching")[-1:] if crash.in_data]
    first, *callers = [*dict.fromkeys(filter(None, places or fetching))] or [entry]
    last, stage = frames_of(crash)[-1:], stage_of(crash)
    inside = [
        f"raised in `{frame.function}`, {_in_library(frame.path)}:{frame.line}"
        for frame in last
        if frame not in frames and "/stand_ins/" not in frame.path
    ]
    related = (*(Reason("called from here", span) for span in callers[:MOST_CALLERS]), *map(Reason, inside))
    if known := next((finding for finding in explanation.findings if finding.severity == "error"), None):
        seen = Reason(f"the rehearsal crashed here, {stage}", first)
        return replace(known, related=(*known.related, seen), symptom=error_of(crash))
    return Finding(
        *((explanation.rule.code, explanation.rule.name) if explanation.rule else CRASH),
        "error",
        f"this job crashes {stage}, with {error_of(crash).partition(':')[0].rpartition('.')[2]}",
        first,
        f"rank {crash.event['rank']} stopped here" if crash.attempt.ranks > 1 else "it stopped here",
        (*related, *([Reason(explanation.cause)] if explanation.cause else [])),
        error_of(crash),
        help=explanation.remedy,
    )


def _in_library(path: str) -> str:
    return re.sub(r".*/(site-packages|dist-packages)/", "", path)


def _source_of(path: str, attempt: Attempt) -> str:
    """transformers runs a copy of a model's own code."""
    if "/transformers_modules/" not in path:
        return path
    originals = (os.path.join(event["folder"], os.path.basename(path)) for event in attempt.told("model"))
    return next(filter(os.path.isfile, originals), path)


def of_mismatch(mismatch: Mismatch, entry: Span) -> Finding:
    call, other = mismatch.call, mismatch.other

    def does(event: dict[str, Any]) -> str:
        size = f" on {event['size']:,} bytes" if other and other["name"] == call["name"] else ""
        return f"rank {event['rank']} calls {event['name']}{size}"

    meanwhile = does(other) if other else f"rank {mismatch.other_rank} has reached the end of the script"
    return Finding(
        *COLLECTIVES,
        "error",
        f"this job hangs or crashes: {does(call)} while {meanwhile}",
        span_at(call["line"]) or entry,
        f"rank {call['rank']} is here",
        (Reason(f"rank {other['rank']} is here", span_at(other["line"]) or entry),) if other else (),
        help="make the same collectives on every rank, in the same order, and guard only the printing or writing",
    )


def of_silent_faults(attempt: Attempt, entry: Span) -> list[Finding]:
    """What a job that ran to its end has failed to learn from."""
    ranks = attempt.trained
    losses = [float(loss) for rank in ranks for loss in rank["losses"]]
    place = span_at(ranks[0]["backward_line"]) or entry
    found = list(_labels(ranks, losses, place))
    if not found and not all(map(math.isfinite, losses)):
        stays = any(not math.isfinite(float(rank["losses"][-1])) for rank in ranks if rank["losses"])
        stays &= not any(loader.get("empty") for rank in ranks for loader in rank["data"])  # A mean over no labels.
        number, first = next(
            (n, loss) for rank in ranks for n, loss in enumerate(rank["losses"], 1) if isinstance(loss, str)
        )
        message = f"the loss is {first} in backward pass {number}" + (", and at the end" if stays else "")
        advice = "look for a division by zero or a log of zero in the loss, and for float16 weights without a scaler"
        found.append(Finding(*LOSS, "error" if stays else "warning", message, place, help=advice))
    if not any(finding.severity == "error" for finding in found):
        found += _weights(ranks, place)
    return [*found, *_uneven(ranks, place)]


def _labels(ranks: list[dict[str, Any]], losses: list[float], place: Span) -> Iterator[Finding]:
    data = [loader for rank in ranks for loader in rank["data"] if loader.get("trains")]
    rows, empty, batches = (sum(each.get(key, 0) for each in data) for key in ("labelled", "empty", "empty_batches"))
    advice = "raise the maximum length, or check the masking: a prompt that fills the length leaves only -100"
    if rows and empty == rows and not any(loss and math.isfinite(loss) for loss in losses):
        message = f"this job learns nothing: every label is -100 in all {rows:,} rows that were seen"
        yield Finding(*LABELS, "error", message, place, "it trains here", help=advice)
    elif batches or empty > rows / 2:
        message = f"every label is -100 in {empty:,} of {rows:,} rows; batches with no label at all: {batches:,}"
        yield Finding(*LABELS, "warning", message, place, "it trains here", help=advice)


def _weights(ranks: list[dict[str, Any]], place: Span) -> Iterator[Finding]:
    first = ranks[0]
    made = tuple(
        Reason("the optimizer is made here", span)
        for span in [span_at(first["optimizer_line"])]
        if span and span != place
    )

    def finding(severity: Severity, message: str, advice: str) -> Finding:
        return Finding(*WEIGHTS, severity, message, place, "the gradients are computed here", made, help=advice)

    if any(rank["moved"] for rank in ranks) and not any(rank["any_gradient"] for rank in ranks):
        return  # Something other than an optimizer's step updates them.
    if not any(rank["steps"] for rank in ranks):
        if first["has_optimizer"]:
            yield finding(
                "error",
                f"no weight changes: the optimizer has not stepped by backward pass {first['backwards']:,}",
                "call `optimizer.step()` after `backward()`",
            )
    elif not any(rank["any_gradient"] for rank in ranks):
        advice = (
            "make the optimizer after wrapping the model, and call `backward`, `step` and `zero_grad` in that order"
        )
        yield finding(
            "error", "no weight changes: none of the optimizer's weights has a gradient when it steps", advice
        )
    elif not first["any_rate"] and first["steps"] > 2:
        yield finding(
            "warning",
            f"no weight changes: the learning rate is 0 in all {first['steps']} steps",
            "step the scheduler after each optimizer step",
        )
    else:
        if names := first["left_out"]:
            yield finding(
                "warning",
                f"trainable weights never change, since no optimizer holds them: {listed(names, 3)}",
                "give them to the optimizer, or freeze them",
            )
        if names := [name for name in first["idle"] if all(name in rank["idle"] for rank in ranks)]:
            yield finding(
                "warning",
                f"trainable weights got no gradient in any step: {listed(names, 3)}",
                "use them in the loss, or freeze them",
            )


def _uneven(ranks: list[dict[str, Any]], place: Span) -> Iterator[Finding]:
    lengths = {next((each["batches"] for each in rank["data"] if each.get("trains")), None) for rank in ranks}
    if len(counts := sorted(filter(None, lengths))) > 1:
        message = (
            f"this job may hang at the epoch's end: one rank has {counts[0]:,} batches, and another {counts[-1]:,}"
        )
        yield Finding(
            *COLLECTIVES, "warning", message, place, help="give each rank as many, as DistributedSampler does"
        )
