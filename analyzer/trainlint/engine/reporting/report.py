"""The result of a check."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

from trainlint.model import Finding, Problem, Reach, Rehearsal, Severity, Span
from trainlint.registry import SEVERITY_ORDER


@dataclass(frozen=True)
class Report:
    findings: tuple[Finding, ...] = ()
    """In order of place. Their remedies are those that were tried and held."""
    runs: tuple[Span, ...] = ()
    """Each run's launch command, or the file that it starts from."""
    files: int = 0
    """How many files were read."""
    unchecked: tuple[Problem, ...] = ()
    failures: tuple[Problem, ...] = ()
    """What makes the check incomplete: a named path, or a file that a run needs, could not be checked."""
    internal_errors: tuple[str, ...] = ()
    suppressed: int = 0
    baselined: int = 0
    reach: tuple[Reach, ...] = ()
    """How far each of `runs` was followed."""
    unfollowed: tuple[Problem, ...] = ()
    """Why the check does not vouch for every training run. Under `strict`, these are among the failures."""
    rehearsals: tuple[Rehearsal, ...] = ()

    def strictly(self) -> Report:
        lost = {problem.span for problem in self.unfollowed}.difference(problem.span for problem in self.failures)
        return replace(
            self,
            failures=(*self.failures, *(problem for problem in self.unfollowed if problem.span in lost)),
            unchecked=tuple(problem for problem in self.unchecked if problem.span not in lost),
        )

    def with_errors(self, errors: Iterable[str]) -> Report:
        return replace(self, internal_errors=tuple(dict.fromkeys([*errors, *self.internal_errors])))

    def count(self, severity: Severity) -> int:
        return sum(finding.severity == severity for finding in self.findings)

    def exit_status(self, fail_on: Severity = "error") -> int:
        if self.failures or self.internal_errors or any(each.outcome == "inconclusive" for each in self.rehearsals):
            return 2
        return int(any(SEVERITY_ORDER[finding.severity] >= SEVERITY_ORDER[fail_on] for finding in self.findings))


def finding_key(finding: Finding) -> tuple[object, ...]:
    """Equal for findings with one cause. A whole file or the command line is too wide a place to tell by."""
    span = finding.span
    precise = span is not None and os.path.isabs(span.path) and span != Span(span.path)
    return finding.code, span, "" if precise else finding.message
