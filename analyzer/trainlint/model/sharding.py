"""How a run spreads over processes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from trainlint.model.config import Node, Quirk
from trainlint.model.fact import Fact
from trainlint.model.finding import Change
from trainlint.model.span import Reason, Span

Sharding: TypeAlias = Literal["none", "ddp", "zero0", "zero1", "zero2", "zero3", "fsdp1", "fsdp2"]
Sharder: TypeAlias = Literal["fsdp1", "fsdp2", "zero.Init", "zero3"]
ShardFaultKind: TypeAlias = Literal["ungathered", "dtypes", "frozen", "stale-optimizer", "idle-experts", "saved"]
Dtype: TypeAlias = Literal["fp32", "fp16", "bf16"]
Loader: TypeAlias = Literal["deepspeed", "zero.Init", "trainer", "accelerate", "lightning", "unknown"]


@dataclass(frozen=True)
class DeepSpeedConfig:
    """A DeepSpeed config as one loader receives it: after the script's own edits, before "auto" is filled in."""

    root: Node
    loader: Loader
    """`deepspeed.initialize`; a model built under `zero.Init` or a bare `HfDeepSpeedConfig`, which fill in nothing;
    transformers' Trainer; `Accelerator.prepare`; or Lightning. "unknown" for a config that is checked alone."""
    used: Fact[bool]
    """Whether the loader certainly gets this config. The reasons are the lines that name it."""
    parser: Literal["json", "hjson"] | None = None
    """What parses the file; None for a dict, or where the user's own code reads it."""
    quirks: tuple[Quirk, ...] = ()
    generated: bool = False
    """Made by a library from its own settings or a preset. Only values that the user chose have spans."""
    from_accelerate: bool = False
    """It came through accelerate's launcher or plugin, and not through the trainer's `deepspeed` argument."""


@dataclass(frozen=True)
class Cast:
    """A cast of parameters that `zero.Init` has already partitioned."""

    span: Span
    dtype: Fact[Dtype]
    reached: Fact[bool]
    while_loading: bool = False
    """In the model's constructor, before `from_pretrained` gathers the weights."""


@dataclass(frozen=True)
class Save:
    span: Span
    reached: Fact[bool]
    kind: Literal["raw", "by-config"]
    """"raw" writes the parameters as they stand. "by-config" (`save_model`, `save_16bit_model`, `get_state_dict`)
    gathers them only if the config says so."""
    function: str = ""


@dataclass(frozen=True)
class ShardFault:
    """Something is done with sharded parameters that their sharding does not allow."""

    kind: ShardFaultKind
    """They are used while nothing has gathered them; one unit holds two dtypes, or frozen beside trainable weights;
    an optimizer steps those that sharding has replaced; each rank gathers only the experts that its tokens chose; or
    one rank's part is saved as the whole."""
    sharder: Sharder
    applies: Fact[bool]
    sharded: tuple[Reason, ...] = ()
    """The lines that shard them."""
    detail: str = ""
    """Which weights or modules they are, or what saves them."""
    changes: tuple[Change, ...] = ()
    """The edit that would mend it, where there is a plain one."""


@dataclass(frozen=True)
class DeepSpeed:
    configs: tuple[DeepSpeedConfig, ...] = ()
    """The engine's config comes last. Where a branch chooses it, every alternative is listed."""
    zero_init: Fact[bool] = field(default_factory=Fact)
    """Whether the trained model is built under `zero.Init`."""
    shard_dtype: Fact[Dtype] = field(default_factory=Fact)
    casts: tuple[Cast, ...] = ()
    saves: tuple[Save, ...] = ()
    """Saves of the trained model, made after it was partitioned and outside `GatheredParameters`."""

    @property
    def config(self) -> DeepSpeedConfig | None:
        return self.configs[-1] if self.configs else None

    @property
    def alternatives(self) -> tuple[DeepSpeedConfig, ...]:
        """The engine's config, or each of those among which a branch chooses."""
        if self.config is None or self.config.used.known:
            return self.configs[-1:]
        loading = self.config.loader == "zero.Init"
        return tuple(one for one in self.configs if not one.used.known and (one.loader == "zero.Init") == loading)


@dataclass(frozen=True)
class Fsdp:
    param_dtype: Fact[Dtype | None] = field(default_factory=Fact)
    """The mixed-precision policy's parameter dtype; None without a policy."""
    wraps_adapters: Fact[bool] = field(default_factory=Fact)
    """Whether each trainable adapter is a unit of its own, as under peft's wrap policy."""
    wrap_classes: Fact[tuple[str, ...]] = field(default_factory=Fact)
    """The layer classes to wrap, as the user named them; empty where none is named or the policy ignores them."""
    activation_checkpointing: Fact[bool] = field(default_factory=Fact)
    """As set in the accelerate config or the trainer's `fsdp_config`."""


@dataclass(frozen=True)
class Ddp:
    find_unused: Fact[bool] = field(default_factory=Fact)
    static_graph: Fact[bool] = field(default_factory=Fact)
