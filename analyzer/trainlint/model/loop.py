"""What a script's own training loop does to its optimizers, schedulers, scalers, samplers and models."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from trainlint.model.fact import Fact
from trainlint.model.span import Span

Verb: TypeAlias = Literal[
    "backward",
    "step",
    "zero_grad",
    "scale",
    "unscale",
    "update",
    "schedule",
    "train",
    "set_epoch",
    "load",
    "divide",
    "average",
]
"""A scheduler's step is "schedule", and "average" is what DDP does to the gradients."""

LapseKind: TypeAlias = Literal[
    "no-backward",
    "cleared-gradient",
    "no-graph",
    "no-step",
    "left-out",
    "no-zero-grad",
    "no-update",
    "no-scale",
    "scaled-clip",
    "scaled-step",
    "no-schedule",
    "slow-schedule",
    "fast-schedule",
    "undivided",
    "divided-twice",
    "cleared-early",
    "softmax-twice",
    "sigmoid-twice",
    "no-sigmoid",
    "no-log",
    "shifted-twice",
    "no-train",
    "no-no-grad",
    "kept-graph",
    "no-set-epoch",
    "no-seed",
    "no-average",
]


@dataclass(frozen=True)
class Act:
    """An event: something is done to an optimizer, a scheduler, a scaler, a sampler or a model."""

    verb: Verb
    subject: Span | None
    """Where the object was built. None for a model, and where it may be any."""
    name: str = ""
    """How this line spells the object, if it names it."""


@dataclass(frozen=True)
class Lapse:
    """An event: a line needs an act that no turn of the loop, and no code that was not followed, can supply.

    Or it does again what was done already.
    """

    kind: LapseKind
    applies: Fact[bool]
    """The reasons cite the line, and then the others that play a part."""
    is_fatal: bool
    """Weights that should learn cannot."""
