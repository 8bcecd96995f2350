"""What a rehearsal saw of the project's own loop, as a trace that `check`'s rules judge."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from trainlint.model import Event, Fact, Finding, Lapse, Reason, Run
from trainlint.model.loop import LapseKind
from trainlint.registry import SEVERITY_ORDER, load_rules
from trainlint.runtime.dry_run.attempt import Attempt, span_at
from trainlint.runtime.dry_run.findings import WEIGHTS

_LABELS = {
    "line": "the rehearsal saw it here",
    "backward_line": "the gradients are computed here",
    "cleared_line": "this clears the gradients",
    "step_line": "the optimizer steps here",
    "optimizer_line": "the optimizer is made here",
    "idle_schedule_line": "the schedule is made here",
}
_DOUBTS = {
    "no-zero-grad": "whether a step after those of the rehearsal clears them",
    "no-schedule": "whether it is stepped after the rehearsal's few steps",
    "scaled-clip": "whether the script unscales them by hand",
}


def loop_faults(attempt: Attempt, silent: Sequence[Finding], static: Sequence[Finding]) -> list[Finding]:
    """`silent` may say that no weight changes. Where the cause was seen, its rule supersedes that."""
    lapses = [_lapse(told["lapse"], told, "line", is_fatal=False) for told in attempt.told("lapse")]
    for finding in silent:
        if finding.code == WEIGHTS[0]:
            lapses += _cause(attempt.trained[0], finding.severity == "error")
    run = Run(trace=tuple(Event(lapse, lapse.applies.span, Fact.of(True)) for lapse in dict.fromkeys(lapses)))
    rules = (rule for rule in load_rules() if rule.code.startswith("TL7"))
    return [_with(static, finding) for rule in rules for finding in rule.check_run(run)]


def _cause(rank: dict[str, Any], has_no_update: bool) -> Iterator[Lapse]:
    if not has_no_update:
        if rank["idle_schedule_line"] and not rank["any_rate"]:
            yield _lapse("no-schedule", rank, "idle_schedule_line", "backward_line")
    elif not rank["steps"]:
        yield _lapse("no-step", rank, "backward_line", "optimizer_line")
    elif not rank["backwards"]:
        yield _lapse("no-backward", rank, "step_line")
    elif rank["cleared_line"]:
        yield _lapse("cleared-gradient", rank, "cleared_line", "backward_line", "step_line")
    elif rank["has_no_graph"]:
        yield _lapse("no-graph", rank, "backward_line", "step_line")


def _lapse(kind: LapseKind, told: dict[str, Any], *lines: str, is_fatal: bool = True) -> Lapse:
    reasons = [Reason(_LABELS[line], span_at(told[line])) for line in lines]
    applies = Fact.maybe(True, _DOUBTS[kind], *reasons) if kind in _DOUBTS else Fact.of(True, *reasons)
    return Lapse(kind, applies, is_fatal)


def _with(static: Sequence[Finding], seen: Finding) -> Finding:
    """What `check` has found too is given once, with its fixes and at the higher severity."""
    paths = {span.path for span in seen.cited}
    same = (one for one in static if one.code == seen.code and not paths.isdisjoint(span.path for span in one.cited))
    if (known := next(same, None)) is None:
        return seen
    if SEVERITY_ORDER[known.severity] < SEVERITY_ORDER[seen.severity]:
        known = replace(known, severity=seen.severity, message=seen.message, unknowns=())
    lines = {(span.path, span.line) for span in known.cited}
    reasons = (Reason(seen.label, seen.span), *seen.related)
    more = (one for one in reasons if one.span and (one.span.path, one.span.line) not in lines)
    return replace(known, related=(*known.related, *more))
