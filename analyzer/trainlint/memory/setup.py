"""A training step in plain values. Dtypes are their sizes in bytes."""

from __future__ import annotations

from typing import Literal, NamedTuple

from trainlint.memory.shape import Linear, Shape


class Optimizer(NamedTuple):
    """A row of the table of optimizers."""

    copies: int = 0
    bytes: int = 0
    paged: int = 0
    """Bytes for each weight in unified memory, which leave the card when it is full."""
    temporary: Literal["all", "one", ""] = ""


class Lora(NamedTuple):
    rank: int
    targets: tuple[Linear, ...]
    dtype: int = 4
    dropout: bool = False
    dora: bool = False
    saves_embedding: bool = False
    saves_head: bool = False


class Sharding(NamedTuple):
    engine: Literal["none", "ddp", "zero", "fsdp"] = "none"
    ranks: int = 1
    """How many GPUs share what is sharded."""
    stage: int = 0
    """ZeRO's. FSDP counts as 3, or as 2 where it keeps the weights gathered from the forward pass to the backward."""
    offloads_optimizer: bool = False
    offloads_weights: bool = False
    buckets: float = 5e8
    """The elements of DeepSpeed's buffers for reducing gradients."""
    gathered: float = 1e9
    """How many weights ZeRO-3 keeps gathered."""
    sub_group: float = 1e9
    """How many weights ZeRO-3 updates at once."""
    skips_sync: bool = False
    """FSDP accumulates whole gradients, and shards them only in the last micro-batch."""


class Setup(NamedTuple):
    shape: Shape
    has_head: bool = True
    """Whether it predicts tokens."""
    linears: int = 2
    embeddings: int = 2
    norms: int = 2
    quantized: float = 0
    """The bytes of each quantized weight, without its scales."""
    scales: float = 0
    half: Literal["fp16", "bf16"] = "bf16"
    autocast: bool = False
    trains_all: bool = False
    lora: Lora | None = None
    optimizer: Optimizer = Optimizer()
    sharding: Sharding = Sharding()
    has_reference: bool = False
    """A frozen copy of the model is on the card too."""
    batch: int = 0
    """The sequences in one forward pass."""
    length: int = 0
    varies: bool = False
    """`length` is only a cap."""
    accumulates: bool = False
    """Gradients are there throughout the step."""
    checkpointing: Literal["", "reentrant", "non-reentrant", "wrapper"] = ""
    attention: Literal["eager", "sdpa", "flash"] = "flash"
    fp32_logits: bool = True
    shifts_a_copy: bool = False
    """The loss holds the logits as they came, upcast, and shifted."""
    kept_logits: int = 0
    """The dtype of those that the loop holds through the backward pass."""
    fused_loss: bool = False
    fused_norm: bool = False
    fused_mlp: bool = False

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    @property
    def compute(self) -> int:
        """The dtype of matrix products."""
        return 2 if self.autocast else self.norms if self.quantized else self.linears
