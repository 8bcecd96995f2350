"""Calls of interest in one Python file, found without any run."""

from __future__ import annotations

from dataclasses import dataclass, field

from trainlint.model.fact import Fact
from trainlint.model.span import Problem, Reason, Span
from trainlint.model.versions import Versions


@dataclass(frozen=True, slots=True)
class CheckpointSite:
    """A call of torch's `checkpoint` or `checkpoint_sequential`."""

    span: Span
    """The whole call."""
    callee: Span
    function: str
    use_reentrant: Fact[bool | None]
    """None where it is absent or None."""
    keywords: tuple[Reason, ...] = ()
    """Keywords meant for the wrapped function; each text is the keyword's name."""
    via: tuple[Reason, ...] = ()
    """The aliases and partials that lead from the callee to torch."""
    for_old_torch: bool = False
    """It is the fallback for a torch that lacks the parameter: the other arm sets the mode."""
    takes_mode: Fact[bool] = field(default_factory=Fact)
    """Whether the callee takes `use_reentrant`, and has no mode bound to it. Open if it may be replaced."""
    names: tuple[str, ...] = ()
    """The names by which the callee is looked up."""


@dataclass(frozen=True, slots=True)
class FlashSite:
    """A direct call of a flash-attn kernel."""

    span: Span
    callee: Span
    function: str
    guard: Reason | None
    """What keeps float32 from the call; None where it can get there."""
    tensors: tuple[Reason, ...] = ()
    """The query, key and value arguments, or their packed forms; each text is the argument's source."""
    replaceable: bool = False
    """Whether a line before the call's statement can compute stand-ins for all its tensors, affecting nothing else.

    The statement then always makes the call, the callee can only be a kernel whose `output` is at hand, and no
    hand-written backward pass or in-place cache keeps the inputs.
    """
    in_module: bool = False
    """Whether `self` is an `nn.Module` there."""
    names_in_use: frozenset[str] = frozenset()
    """The names that the function around it uses."""
    within: Span | None = None
    """That function."""
    output: Reason | None = None
    """The expression that gives its tensor. Where the text is a name: the variable that gets it, maybe in a tuple."""
    float32: tuple[str, ...] = ()
    """The kernel's parameters that float32 can reach."""
    widened_by: tuple[Reason, ...] = ()
    """Where only some of them are float32, the lines that make them so."""


@dataclass(frozen=True, slots=True)
class UnpadSite:
    """A call of flash-attn's `unpad_input` whose result is unpacked."""

    span: Span
    targets: tuple[Span, ...]
    onward: Span
    """From its statement to the end of its block: the code that is reached only through it."""


@dataclass(frozen=True, slots=True)
class EnableSite:
    """A call of `gradient_checkpointing_enable`, or of its newer name."""

    span: Span
    use_reentrant: Fact[bool | None]
    """What the call itself says; None where it says nothing."""


@dataclass(frozen=True)
class SourceFile:
    path: str
    checkpoints: tuple[CheckpointSite, ...] = ()
    flash_calls: tuple[FlashSite, ...] = ()
    enable_calls: tuple[EnableSite, ...] = ()
    problems: tuple[Problem, ...] = ()
    versions: Versions = field(default_factory=Versions)
    unpads: tuple[UnpadSite, ...] = ()
