"""The conditions of a fault, and the severity that follows from how sure each one is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from trainlint.model.fact import Fact, Truth
from trainlint.model.finding import Severity
from trainlint.model.span import Reason
from trainlint.model.versions import Version

T = TypeVar("T")


@dataclass
class Conditions:
    """An error needs every condition known. A warning needs evidence for each one that is `required`."""

    truth: Truth = Truth.YES
    reasons: list[Reason] = field(default_factory=list)
    unknowns: list[str] = field(default_factory=list)

    def require(self, fact: Fact[T], part: str, test: Callable[[T], object] = bool) -> None:
        """There is no finding without evidence for this. `part` labels the line that decided the fact."""
        truth = fact.test(test)
        self.add(Truth.NO if truth is Truth.UNKNOWN else truth, fact.labelled(part), _doubt(fact, part))

    def assume(self, fact: Fact[T], part: str, test: Callable[[T], object] = bool) -> None:
        """Where this is unknown, the finding is a warning."""
        truth = fact.test(test)
        self.add(truth, fact.labelled(part) if truth >= Truth.MAYBE else (), _doubt(fact, part))

    def version(self, version: Version, truth: Truth, part: str) -> None:
        """A bound on a library's version; where it is unknown, the finding is a warning."""
        reasons = (version.cited(part),) if truth is Truth.YES else ()
        self.add(truth, reasons, f"which {version.library} release is installed")

    def doubt(self, unknown: str) -> None:
        """Something that the files cannot settle, so the finding is at most a warning."""
        self.add(Truth.MAYBE, unknown=unknown)

    def add(self, truth: Truth, reasons: tuple[Reason, ...] = (), unknown: str = "") -> None:
        self.truth = min(self.truth, truth)
        self.reasons += reasons
        if truth in (Truth.UNKNOWN, Truth.MAYBE) and unknown:
            self.unknowns.append(unknown)

    @property
    def ruled_out(self) -> bool:
        return self.truth is Truth.NO

    @property
    def severity(self) -> Severity:
        return "error" if self.truth is Truth.YES else "warning"


def _doubt(fact: Fact[object], part: str) -> str:
    return f"whether {part} ({fact.why_unknown})" if fact.why_unknown else f"whether {part}"
