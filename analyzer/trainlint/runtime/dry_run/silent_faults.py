"""Find the faults of a job that ran to its end."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from trainlint.model import Finding, Reason, Severity, Span
from trainlint.output.text import listed
from trainlint.runtime.dry_run.attempt import Attempt, span_at
from trainlint.runtime.dry_run.findings import COLLECTIVES, LABELS, LOSS, WEIGHTS


def silent_faults(attempt: Attempt, entry: Span) -> list[Finding]:
    ranks = attempt.trained
    losses = [float(loss) for rank in ranks for loss in rank["losses"]]
    place = span_at(ranks[0]["backward_line"] or ranks[0]["step_line"]) or entry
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
