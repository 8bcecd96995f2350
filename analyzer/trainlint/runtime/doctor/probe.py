"""A probe to run, and what came of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from trainlint.model import Severity, Span
from trainlint.registry import SEVERITY_ORDER
from trainlint.runtime.doctor.worker import Status


@dataclass(frozen=True)
class Probe:
    name: str
    setting: str
    """What it tries, in words."""
    function: str
    arguments: Mapping[str, object] = field(default_factory=dict)
    libraries: tuple[str, ...] = ()
    """What it needs besides torch."""
    severity: Severity = "error"
    """What a failure means: the job will fail; it may; or only that a job with this setting would."""
    unknowns: tuple[str, ...] = ()
    """The settings that the run's files leave open."""
    runs: tuple[Span, ...] = ()
    remedies: tuple[Probe, ...] = ()
    """Tried in order after a failure, until one passes. A remedy's `setting` is the advice."""
    needs_gpu: bool = False
    control: Probe | None = None
    """The same machinery with no hazard in it. Its severity is "error" if the run certainly uses that machinery."""


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    detail: str
    setting: str = ""
    severity: Severity = "error"
    unknowns: tuple[str, ...] = ()
    runs: tuple[Span, ...] = ()
    remedies: tuple[Result, ...] = ()
    ranks: tuple[int, ...] = ()
    """In a job of several ranks, those that got this result."""

    def fails(self, fail_on: Severity) -> bool:
        return self.status == "failed" and SEVERITY_ORDER[self.severity] >= SEVERITY_ORDER[fail_on]
