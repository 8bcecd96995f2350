"""What a rehearsal saw of sharded weights, as a trace that `check`'s own rules judge."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trainlint.model import Event, Fact, Finding, Reason, Run, ShardFault, Span
from trainlint.registry import load_rules
from trainlint.runtime.dry_run.attempt import Attempt, span_at

OBSERVED = ("TL314", "TL316")


def shard_faults(attempt: Attempt, entry: Span, static: Sequence[Finding]) -> list[Finding]:
    saves = attempt.told("saved")
    seen = attempt.told("stale-optimizer") + [save for save in saves if _is_alone(save, saves)]
    trace = tuple(_event(told, entry) for told in seen if not told["rank"])
    run = Run(processes=Fact.of(attempt.ranks), trace=trace)
    rules = (rule for rule in load_rules() if rule.code in OBSERVED)
    found = {finding.span: finding for rule in rules for finding in rule.check_run(run)}
    return [_in_place_of(static, finding) for finding in found.values()]


def _is_alone(save: dict[str, Any], saves: list[dict[str, Any]]) -> bool:
    """Another rank may write its part from the same line, or from one that rank 0 never runs."""
    paths, lines = ([one[key] for one in saves if not one["rank"]] for key in ("path", "line"))
    others = (one for one in saves if one["line"] == save["line"] or one["line"] not in lines)
    return all(one["path"] in paths for one in others)


def _event(told: dict[str, Any], entry: Span) -> Event[object]:
    span = span_at(told["line"]) or entry
    here = Reason("they were saved here" if told["kind"] == "saved" else "the optimizer was built here", span)
    sharded = tuple(Reason("FSDP sharded the model here", at) for at in [span_at(told.get("sharded"))] if at)
    return Event(ShardFault(told["kind"], told["sharder"], Fact.of(True, here), sharded), span, Fact.of(True))


def _in_place_of(static: Sequence[Finding], finding: Finding) -> Finding:
    """`check`'s finding on the same line has the columns, and is then given only once."""
    line = finding.span and (finding.span.path, finding.span.line)
    spans = (one.span for one in static if one.code == finding.code and one.span)
    return replace(finding, span=next((span for span in spans if (span.path, span.line) == line), finding.span))
