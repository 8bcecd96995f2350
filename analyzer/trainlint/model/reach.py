"""How far a run was followed, which is what a result with no finding is worth."""

from __future__ import annotations

from dataclasses import dataclass

from trainlint.model.span import Problem, Span


@dataclass(frozen=True)
class Reach:
    entry: Span
    """The run's launch command, or the file that it starts from."""
    trains: bool = True
    """False only where all of the run was seen, and it has no training step."""
    first_step: bool = False
    """Whether it was followed to its first optimizer step."""
    end: bool = False
    """Whether it was followed to its end."""
    stops: tuple[Problem, ...] = ()
    """Each line at which the run, or a part of it, was lost from sight. The one that matters most comes first."""
    unpinned: tuple[str, ...] = ()
    """The libraries that it uses and whose release is not known."""

    @property
    def followed(self) -> bool:
        return self.end and not self.stops and (self.first_step or not self.trains)
