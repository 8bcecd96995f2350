"""The base class of every rule, built-in or not."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from trainlint.model.conditions import Conditions
from trainlint.model.fact import Truth
from trainlint.model.finding import Finding, Remedy, Severity
from trainlint.model.run import Run
from trainlint.model.sites import SourceFile
from trainlint.model.span import Reason, Span


@dataclass(frozen=True, slots=True)
class Signature:
    """How a fault shows in a log."""

    pattern: str
    """A regular expression, searched in an exception's type and message, or in a warning."""
    detail: str = ""
    """A second expression that the message must also match. A match with one outranks a match without."""


class Rule:
    """One kind of fault. A subclass's docstring is its explanation, in Markdown; the first line is its summary."""

    code: ClassVar[str]
    name: ClassVar[str]
    evidence: ClassVar[Literal["cpu", "gpu", "source"]] = "source"
    """How the fault is known: run on a CPU, run on a GPU, or read from the libraries' source."""
    signatures: ClassVar[tuple[Signature, ...]] = ()
    supersedes: ClassVar[tuple[str, ...]] = ()
    """Codes of more general rules. Their finding is dropped where it is no more severe, and its line is cited here."""
    blames_pins: ClassVar[bool] = False
    """Whether a finding may be anchored at a version pin although it cites other lines."""

    def check_run(self, run: Run) -> Iterable[Finding]:
        return ()

    def check_file(self, file: SourceFile, runs: Sequence[Run]) -> Iterable[Finding]:
        """Check one Python file's call sites. `runs` are the runs that import it."""
        return ()

    @property
    def summary(self) -> str:
        return self.explanation.partition("\n")[0]

    @property
    def explanation(self) -> str:
        return inspect.cleandoc(type(self).__doc__ or "")

    def report(
        self,
        conditions: Conditions,
        subject: str,
        outcome: str,
        *,
        also: Iterable[Reason] = (),
        symptom: str = "",
        remedies: Iterable[Remedy] = (),
        help: str = "",
        fatal: bool = True,
    ) -> Iterator[Finding]:
        """The finding "`subject` will `outcome`", unless the conditions rule it out.

        Where one of them is in doubt it says "may", is a warning, and names the doubt. `also` cites more lines.
        An outcome that is not `fatal` is a warning however sure it is.
        """
        if not conditions.ruled_out:
            yield self.finding(
                conditions.severity if fatal else "warning",
                f"{subject} {'will' if conditions.truth is Truth.YES else 'may'} {outcome}",
                [*conditions.reasons, *also],
                symptom=symptom,
                unknowns=conditions.unknowns,
                remedies=remedies,
                help=help,
            )

    def finding(
        self,
        severity: Severity,
        message: str,
        reasons: Iterable[Reason],
        *,
        symptom: str = "",
        unknowns: Iterable[str] = (),
        remedies: Iterable[Remedy] = (),
        help: str = "",
    ) -> Finding:
        """A finding anchored at the first of `reasons` that has a line, pins last; the others are its related lines."""
        by_place: dict[Span | str, Reason] = {}
        for reason in reasons:
            by_place.setdefault(reason.span or reason.text, reason)
        lines = [reason for reason in by_place.values() if reason.span]
        # A pin is seldom the line to change, and unrelated runs share it.
        anchor = min(lines, key=lambda reason: reason.is_pin and not self.blames_pins, default=Reason(""))
        related = tuple(reason for reason in by_place.values() if reason is not anchor)
        return Finding(
            self.code,
            self.name,
            severity,
            message,
            anchor.span,
            anchor.text,
            related,
            symptom,
            tuple(dict.fromkeys(filter(None, unknowns))),
            tuple(remedy for remedy in remedies if remedy.changes),
            help,
        )
