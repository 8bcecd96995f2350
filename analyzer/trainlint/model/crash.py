"""An exception that ends a run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from trainlint.model.fact import Fact
from trainlint.model.mismatch import Mismatch
from trainlint.model.span import Reason, Span

Phase: TypeAlias = Literal[
    "on import",
    "at start-up",
    "in its first step",
    "during training",
    "at its first evaluation or save",
    "after training",
]


@dataclass(frozen=True)
class Crash:
    """An exception that no handler around it catches."""

    kind: str
    """Says which rule reports it."""
    error: str
    """The exception's class, such as "KeyError"."""
    message: str
    """What the exception says."""
    reasons: tuple[Reason, ...] = ()
    """The flags, keys and lines that lead to it."""
    name: str = ""
    """What was looked for in vain."""
    candidates: tuple[str, ...] = field(default=(), compare=False)
    """What is there instead."""
    advice: str = ""
    mismatch: Mismatch | None = None
    """Set where it is a library's release that decides."""
    span: Span | None = None
    """The line that raises. This and the following fields are filled in from the trace."""
    reached: Fact[bool] = field(default_factory=Fact)
    phase: Phase = "at start-up"
