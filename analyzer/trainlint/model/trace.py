"""What a run does, in order."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar

from trainlint.model.fact import Fact
from trainlint.model.span import Span

T = TypeVar("T", covariant=True)


class Step(Enum):
    """A part of a training step."""

    FORWARD = "forward"
    BACKWARD = "backward"
    UNSCALE = "unscale"
    """A gradient scaler unscales the gradients, by itself or on its way to the optimizer's step."""
    FUSED_UNSCALE = "fused-unscale"
    """A fused optimizer steps. A scaler leaves the unscaling to it, and so never refuses fp16 gradients."""
    OPTIMIZE = "optimize"
    ZERO_GRAD = "zero-grad"


@dataclass(frozen=True)
class Event(Generic[T]):
    what: T
    span: Span | None
    """The line that was being evaluated."""
    reached: Fact[bool]
    """Known where every path that goes on passes through this event, or through one just like it."""
    loops: tuple[Span, ...] = ()
    """The loops around it, outermost first."""
    conditions: tuple[str, ...] = ()
    """Why each of the branches around it is undecided, outermost first."""
