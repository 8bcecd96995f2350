"""What a run's activation checkpointing does in a training step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from trainlint.model.fact import Fact
from trainlint.model.finding import Change
from trainlint.model.span import Reason, Span

Frozen: TypeAlias = Literal["none", "linear", "other"]


@dataclass(frozen=True)
class CheckpointUse:
    """One place that checkpoints blocks, summed over all the blocks that pass through it."""

    kind: Literal["call", "model", "wrapper", "deepspeed"]
    """The user's own torch call; a transformers or diffusers model's switch; torch's checkpoint wrapper, which FSDP
    uses, or its composable form; or DeepSpeed's own functions."""
    span: Span | None = None
    """The whole call, where it is in the user's files."""
    active: Fact[bool] = field(default_factory=Fact)
    """Whether a step gets here. The reasons are what switches checkpointing on."""
    reentrant: Fact[bool] = field(default_factory=Fact)
    frozen: Fact[Frozen] = field(default_factory=Fact)
    """The frozen weights in blocks that the backward pass recomputes: none, only `nn.Linear`s, or others too."""
    trainable: Fact[bool] = field(default_factory=Fact)
    """Whether a block holds trainable weights."""
    starved: Fact[bool] = field(default_factory=Fact)
    """Whether a block with trainable weights gets no input that needs a gradient."""
    repeated: Fact[bool] = field(default_factory=Fact)
    """Whether one block runs twice for one backward pass."""
    partial_backward: Fact[bool] = field(default_factory=Fact)
    """Whether `autograd.grad` or `backward(inputs=)` passes through a block."""
    hidden_inputs: Fact[bool] = field(default_factory=Fact)
    """Whether the only inputs that need a gradient are inside a list, tuple or dict."""
    hidden_outputs: Fact[bool] = field(default_factory=Fact)
    """Whether the function returns all its tensors inside a dict or a nested container."""
    keywords: tuple[Reason, ...] = ()
    """Keywords that only the non-reentrant mode takes; each text is the keyword's name."""
    cache: Fact[bool] = field(default_factory=Fact)
    """Whether the blocks write a KV cache."""
    recast_inputs: Fact[bool] = field(default_factory=Fact)
    """Whether an FSDP2 unit inside the checkpoint casts float32 inputs to half precision."""
    to_reentrant: tuple[Change, ...] = ()
    """The edits that would set each mode for this use; empty where no edit of the user's files can."""
    to_non_reentrant: tuple[Change, ...] = ()
    mode_key: str = "use_reentrant"
    """What the run's framework calls the setting."""
    shares_graph: Fact[bool] = field(default_factory=Fact)
    """Whether two blocks use one computed tensor that reaches them by keyword or closure, and not as an input."""


@dataclass(frozen=True)
class EnableCall:
    """A call of `gradient_checkpointing_enable`, or of its newer name, in the user's code."""

    span: Span
    reached: Fact[bool]
    reentrant: Fact[bool]
    """The mode that the model ends up with, after any later call and its own code have had their say."""
    explicit: Fact[bool]
    """Whether the user wrote that mode, as opposed to getting it by default."""
    by_default: bool = True
    """Whether the last call gives no kwargs. Those that only omit `use_reentrant` are reentrant in every release."""


@dataclass(frozen=True)
class RefusedCall:
    """A call that switches checkpointing on or checkpoints a block, and that its library refuses."""

    what: str
    applies: Fact[bool]
    error: str
    advice: str


@dataclass(frozen=True)
class IgnoredSetting:
    """A checkpointing setting that the user wrote and that has no effect."""

    setting: Reason
    overridden_by: tuple[Reason, ...]
    changes: tuple[Change, ...] = ()
    """Edits that would put the setting into effect."""
    is_switch: bool = False
    """It is the switch that should turn checkpointing on, and not a choice of mode."""


@dataclass(frozen=True)
class Checkpointing:
    enabled: Fact[bool] = field(default_factory=Fact)
    reentrant: Fact[bool] = field(default_factory=Fact)
    uses: tuple[CheckpointUse, ...] = ()
    enable_calls: tuple[EnableCall, ...] = ()
    ignored: tuple[IgnoredSetting, ...] = ()
    refused: tuple[RefusedCall, ...] = ()
    wrapper_shares_hook: Fact[bool] = field(default_factory=Fact)
    """Whether a wrapper that forwards attributes, such as torch's checkpoint wrapper, is there when DeepSpeed hooks the
    modules, and then gets a positional input that needs a gradient before the module inside it has ever run."""
