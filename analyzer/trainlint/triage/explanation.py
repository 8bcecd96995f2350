"""From an exception to the user's line, the rule or kind of failure, and the remedy. `dry-run` asks here too."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile

from trainlint.knowledge.failures import Failure, failure_of
from trainlint.masking import mask
from trainlint.model import Finding, Rule
from trainlint.registry import SEVERITY_ORDER
from trainlint.triage.frames import Frame, frame_in, users_last
from trainlint.triage.lines import HEADER
from trainlint.triage.signatures import MAX_MESSAGE_LENGTH, Signatures

UNKNOWN = "unknown-error"


@dataclass(frozen=True)
class Explanation:
    frame: Frame | None = None
    """The user's last."""
    rules: tuple[Rule, ...] = ()
    """Those whose signatures match, best first."""
    resembles: tuple[Rule, ...] = ()
    """Where none matches, those that would but for a detail."""
    failure: Failure | None = None
    """The kind of failure. Beside a rule, its remedy covers the message's other reasons too."""
    findings: tuple[Finding, ...] = ()
    """The project's findings of the rule, worst first. They have the line to change."""

    @property
    def rule(self) -> Rule | None:
        return self.rules[0] if self.rules else None

    @property
    def is_specific(self) -> bool:
        return bool(self.rule or (self.failure and not self.failure.general))

    @property
    def name(self) -> str:
        known = self.rule or self.failure
        return known.name if known else UNKNOWN

    @property
    def cause(self) -> str:
        return self.rule.summary if self.rule else self.failure.cause if self.failure else ""

    @property
    def remedy(self) -> str:
        if self.findings and self.findings[0].help:
            return self.findings[0].help
        if self.failure:
            return self.failure.remedy
        section = self.rule and re.search(r"^## Remedy\n\n(.*?)(?:\n\n|\Z)", self.rule.explanation, re.M | re.S)
        return " ".join(section[1].split()) if section else ""


def explain(
    error: str, frames: Sequence[Frame], signatures: Signatures, findings: Sequence[Finding] = ()
) -> Explanation:
    """`error` is `Class: message`, `frames` start with the outermost, and `findings` are `check`'s for the project."""
    if HEADER in error:  # A worker's exception is raised again with its whole traceback as the message.
        lines = error.rpartition(HEADER)[2].splitlines()[1:]
        frames = [*frames, *filter(None, map(frame_in, lines))]
        error = " ".join(dropwhile(lambda line: line.startswith(" "), lines)) or error
    error = mask(" ".join(error.split()))[:MAX_MESSAGE_LENGTH]
    failure = failure_of(error, " ".join(f"{frame.path}:{frame.function}" for frame in frames).replace("\\", "/"))
    broken = {finding.code for finding in findings if finding.severity != "note"}
    proven = {finding.code for finding in findings if finding.severity == "error"}
    unlikely = set(failure.instead_of if failure else ()) - broken
    similar = [rule for rule in signatures.resembling(error) if rule.code not in unlikely]
    matching = [rule for rule in signatures.matching(error) if rule in similar]
    # Where several rules fit, the one that the project breaks comes first.
    rules = sorted(matching or [rule for rule in similar if rule.code in proven], key=lambda r: r.code not in broken)
    found = _findings_of(rules[0], findings) if rules else ()
    return Explanation(
        users_last(frames),
        tuple(rules),
        () if rules else tuple(similar),
        None if found or (rules and failure and failure.general) else failure,
        found,
    )


def _findings_of(rule: Rule, findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """The rule's findings, or else those of the more general rules that it would have replaced."""
    own = [finding for finding in findings if finding.code == rule.code]
    found = own or [finding for finding in findings if finding.code in rule.supersedes]
    return tuple(sorted(found, key=lambda finding: -SEVERITY_ORDER[finding.severity]))
