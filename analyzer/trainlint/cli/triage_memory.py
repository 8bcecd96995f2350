"""What `triage` adds to a log that ends out of memory: the project's estimate, and the ways to fit."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from trainlint.engine import Checker
from trainlint.memory import NoEstimate, estimate
from trainlint.memory.savings import savings_of, together
from trainlint.model import Fact, Gpu, Reason, Run, Span
from trainlint.output.json_report import entry_name
from trainlint.output.memory import memory_lines
from trainlint.output.text import Style, printable
from trainlint.settings import Settings
from trainlint.triage.diagnosis import Diagnosis, Triage

MAX_RUNS = 3
MAX_SAVINGS = 3
_CAPACITY = r"total capac[it]+y of (\d{1,4}\.\d+) GiB|(\d{1,4}\.\d+) GiB total capacity"
_RULES = {"gpu-out-of-memory": "out-of-memory", "host-out-of-memory": "host-out-of-memory"}
"""For each kind of failure, the rule that foresees it."""


def explain_memory(triage: Triage, settings: Settings, paths: Sequence[str], command: Sequence[str]) -> list[Run]:
    """Gives the diagnosis the project's findings on the card that the log tells of, and returns the runs to draw."""
    diagnosis, card = next(filter(_ran_out_in_training, triage.diagnoses), None), None
    if diagnosis is None:
        return []
    if stated := re.search(_CAPACITY, diagnosis.messages[0]):
        size = int(float(stated[1] or stated[2]) * 2**30)
        card = Fact.of(Gpu("the log's card", None, (size,)), Reason("the log gives the card's size"))
    checker, rule = Checker(settings, gpu=card, shows_memory=True), _RULES[diagnosis.explanation.name]
    found = tuple(finding for finding in checker.check(paths, command).findings if finding.rule == rule)
    diagnosis.explanation = replace(diagnosis.explanation, findings=found)
    runs = [run for run in checker.survey(paths, command)[0] if run.trains.values]
    at_fault = [run for run in runs if any(run.entry in finding.cited for finding in found)]
    return (at_fault or sorted(runs, key=lambda run: run.workload is None))[:MAX_RUNS]


def _ran_out_in_training(diagnosis: Diagnosis) -> bool:
    evaluates = any(frame.function in ("evaluation_loop", "prediction_loop") for frame in diagnosis.frames)
    return diagnosis.explanation.name in _RULES and not evaluates


def run_lines(run: Run, triage: Triage, style: Style) -> Iterator[str]:
    yield style(printable(f"run {entry_name(run.entry or Span(''))}"), "bold")
    yield from memory_lines(run, style)
    with suppress(NoEstimate):
        is_on_gpu = any(diagnosis.explanation.name == "gpu-out-of-memory" for diagnosis in triage.diagnoses)
        if is_on_gpu and (found := estimate(run)).fits:
            yield "  The estimate leaves out evaluation, saving, other processes and samples longer than it assumes."
            ways = {saving.kind: together(found, saving) for saving in reversed(list(savings_of(found)))}
            smaller = [way.title for way in reversed(ways.values()) if way.estimate.needed < found.needed]
            yield from (f"  {style('to make room:', 'bold')} {title}" for title in smaller[:MAX_SAVINGS])
