"""A use of a library that its release does not allow."""

from __future__ import annotations

from dataclasses import dataclass

from trainlint.model.span import Span


@dataclass(frozen=True)
class ImportedName:
    """One name of a `from` statement."""

    statement: Span
    bound_as: str
    removal: Span | None
    """What to erase to take it out: the statement, if it has no other name. None where a comment would go too."""


@dataclass(frozen=True)
class Mismatch:
    library: str
    subject: str
    """The dotted name of what is missing, or of what is called."""
    doubt: str = ""
    """Why the tables may not hold for the run's release."""
    free_of_it: tuple[str, ...] = ()
    """The tabled releases in which it is no fault, oldest first."""
    written: Span | None = None
    """The name that a fix may respell."""
    imported: ImportedName | None = None
    bases: tuple[str, ...] = ()
    """The classes in which a member was looked for."""
