"""A script that is launched many times and does not train is judged by its first launches."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from trainlint.model import Launch, Truth
from trainlint.sources.workspace import Unreadable, Workspace

if TYPE_CHECKING:
    from trainlint.engine.pipeline import CheckedRun

T = TypeVar("T")

SAMPLED_LAUNCHES = 3
LONG_RUN_STEPS = 50_000
SHORTENED_RUN_STEPS = 25_000
"""It covers start-up, and most training runs."""
_TRAINING_WORDS = (b".backward(", b"Trainer(", b"deepspeed.initialize(")


def repeated(launches: Iterable[tuple[Launch | None, T]]) -> list[tuple[list[T], list[T]]]:
    """For each script or module with launches to spare, the samples and the others."""
    by_target: dict[object, list[T]] = {}
    for launch, item in launches:
        if launch and (launch.script or launch.module):
            by_target.setdefault((launch.script, launch.module, launch.launcher == "python"), []).append(item)
    groups = ((items[:SAMPLED_LAUNCHES], items[SAMPLED_LAUNCHES:]) for items in by_target.values())
    return [(samples, others) for samples, others in groups if others]


def is_helper(checked: CheckedRun, workspace: Workspace) -> bool:
    """Such as a data converter or a job submitter. Its other launches are left out."""
    launch = checked.run.launch
    if checked.matters or checked.run.trains.holds is not Truth.NO or not (launch and launch.script):
        return False
    try:
        contents = [workspace.read_bytes(path) for path in checked.run.code]
    except Unreadable:
        return False
    return not any(word in content for content in contents for word in _TRAINING_WORDS)


def is_slow_without_training(samples: Sequence[CheckedRun]) -> bool:
    """Such as an evaluation harness. Its other launches are shortened."""
    runs = [checked.run for checked in samples]
    return all(run.trains.holds < Truth.YES for run in runs) and any(run.steps > LONG_RUN_STEPS for run in runs)
