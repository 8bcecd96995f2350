"""What rules report, and the remedies that they propose."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from trainlint.model.span import Reason, Span

Severity: TypeAlias = Literal["error", "warning", "note"]


@dataclass(frozen=True, slots=True)
class SetValue:
    """Rewrite the literal at `span`, in that file's syntax."""

    span: Span
    value: object


@dataclass(frozen=True, slots=True)
class SetKey:
    """Set a possibly nested key in a Python call or dict, a YAML or JSON mapping, or a shell command."""

    place: Span
    keys: tuple[str, ...]
    value: object


@dataclass(frozen=True, slots=True)
class RemoveKey:
    """Remove the keyword, entry or flag whose name or value is at `span`."""

    span: Span


@dataclass(frozen=True, slots=True)
class InsertLine:
    """Add a Python statement beside the one that holds `anchor`, at the same indentation."""

    anchor: Span
    text: str
    where: Literal["before", "after"] = "after"


@dataclass(frozen=True, slots=True)
class Replace:
    """Put `text` in place of `span`, as it is."""

    span: Span
    text: str


@dataclass(frozen=True, slots=True)
class Erase:
    """Take out `span` with the blanks that set it off, and its line if nothing else is on it."""

    span: Span


@dataclass(frozen=True, slots=True)
class UseLfLineEnds:
    path: str


@dataclass(frozen=True, slots=True)
class SetVersion:
    """Install another release. It is advice: no fix edits a pin."""

    library: str
    version: str


Change: TypeAlias = SetValue | SetKey | RemoveKey | InsertLine | Replace | Erase | UseLfLineEnds | SetVersion


@dataclass(frozen=True, slots=True)
class Remedy:
    """A way out. A rule proposes it; it is offered only if the runs, checked again with it applied, are cured."""

    title: str
    """An imperative phrase: "set `use_reentrant` to true"."""
    changes: tuple[Change, ...]
    safe: bool = False
    """It keeps the behaviour of every run that does not crash."""
    edits: tuple[Replace, ...] = ()
    """In a report, the changes as edits of the files as saved. Empty where the remedy is only advice."""
    relies_on: tuple[str, ...] = ()
    """Names of functions. It is not safe if a file of the project replaces one of them in a module."""
    promises: bool = False
    """Its title says what will come of it, so it is tried even for a warning, while the budget lasts."""


@dataclass(frozen=True)
class Finding:
    code: str
    rule: str
    severity: Severity
    message: str
    """The consequence, in one line."""
    span: Span | None = None
    label: str = ""
    """The part that the line at `span` plays."""
    related: tuple[Reason, ...] = ()
    symptom: str = ""
    """The error that the user would have seen."""
    unknowns: tuple[str, ...] = ()
    """The conditions that could not be settled."""
    remedies: tuple[Remedy, ...] = ()
    help: str = ""
    """From a rule, the advice to give where no remedy holds. In a report, the advice as shown."""
    fingerprint: str = ""
    """In a report, an identity that stays the same when lines move."""

    @property
    def cited(self) -> list[Span]:
        """Every place that it names, the line to change first."""
        return [span for span in (self.span, *(reason.span for reason in self.related)) if span]
