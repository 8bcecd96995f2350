"""The unit of analysis: one launch command and all that it reaches.

Every fact defaults to unknown, so the runtime checks fill in only what they can see.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias

from trainlint.model.checkpointing import Checkpointing
from trainlint.model.config import Node
from trainlint.model.crash import Crash
from trainlint.model.fact import Fact
from trainlint.model.finding import Change
from trainlint.model.launch import Gpu, Launch, MissingFile
from trainlint.model.ranks import RankFault
from trainlint.model.reach import Reach
from trainlint.model.sharding import Ddp, DeepSpeed, Dtype, Fsdp, Sharding
from trainlint.model.span import Problem, Reason, Span
from trainlint.model.trace import Event
from trainlint.model.versions import Versions

if TYPE_CHECKING:
    from trainlint.model.workload import Workload

Driver: TypeAlias = Literal["trainer", "accelerate", "deepspeed", "lightning", "torch"]
Adapter: TypeAlias = Literal["none", "lora", "dora", "other"]


@dataclass(frozen=True)
class Arguments:
    """The trainer's arguments when training starts, under transformers' names (Lightning's, for Lightning).

    `gradient_checkpointing` and its kwargs go by those names on every version.
    """

    values: Mapping[str, Fact[object]] = field(default_factory=dict)
    place: Span | None = None
    """The call, command or mapping to which `SetKey` can add an argument."""

    def __getitem__(self, name: str) -> Fact[object]:
        return self.values.get(name) or Fact.unknown(f"the trainer's {name} is not known")


@dataclass(frozen=True)
class ModelLoad:
    """A call of a transformers model's `from_pretrained`."""

    span: Span | None
    reached: Fact[bool]
    zero3: Fact[bool]
    """Whether transformers knows of a ZeRO-3 config by then."""
    device_map: Fact[bool]
    low_cpu_mem_usage: Fact[bool]
    quantized: Fact[bool]


@dataclass(frozen=True)
class Model:
    """The model that is trained, at its first step."""

    name: Fact[str] = field(default_factory=Fact)
    model_type: Fact[str] = field(default_factory=Fact)
    """transformers' name for the architecture. Not `known` where only the model's name suggests it."""
    own_classes: Fact[frozenset[str]] = field(default_factory=Fact)
    """The classes of its modules that come from the user's code; empty for a stock transformers model."""
    stock: Fact[bool] = field(default_factory=Fact)
    """Whether it is, or contains, one of a library's own architectures."""
    hidden_size: Fact[int] = field(default_factory=Fact)
    has_config: Fact[bool] = field(default_factory=Fact)
    dtype: Fact[Dtype] = field(default_factory=Fact)
    adapter: Fact[Adapter] = field(default_factory=Fact)
    adapter_dtype: Fact[Dtype] = field(default_factory=Fact)
    adapter_rank: Fact[int] = field(default_factory=Fact)
    adapter_call: Span | None = None
    """The user's `get_peft_model` call."""
    quantization: Fact[str] = field(default_factory=Fact)
    """"none", "4bit" or "8bit" (bitsandbytes), or another method's name, such as "gptq"."""
    quant_storage: Fact[str] = field(default_factory=Fact)
    """How 4-bit weights are stored: "uint8" or a dtype."""
    attention: Fact[str] = field(default_factory=Fact)
    """transformers' name for it, or "default" where transformers chooses."""
    frozen: Fact[bool] = field(default_factory=Fact)
    """Whether any weight is frozen."""
    trainable_fp16: Fact[bool] = field(default_factory=Fact)
    trainable_bf16: Fact[bool] = field(default_factory=Fact)
    trains_undecayed: Fact[bool] = field(default_factory=Fact)
    """Whether a bias or norm is trainable, so that Trainer's no-decay group is not empty."""
    to_input_grads: tuple[Change, ...] = ()
    """The edit that would call `enable_input_require_grads()` on it."""
    head_size: Fact[int] = field(default_factory=Fact)
    """The width of one attention head."""


@dataclass(frozen=True)
class FlashUse:
    """A flash-attn kernel that a step may reach."""

    span: Span | None
    """The whole call; None inside transformers."""
    reached: Fact[bool]
    fp32: Fact[bool]
    """Whether an input is float32. The reasons say what made it so."""


@dataclass(frozen=True)
class RejectedArgument:
    """A flag, key or keyword that its receiver does not accept, or whose value it does not."""

    name: str
    """As written: `--local_rank`, `enable_liger_kernel`."""
    span: Span | None
    receiver: str
    """"argparse", "HfArgumentParser", a framework, or a callable such as "SFTTrainer"."""
    rejected: Fact[bool]
    """Not `known` where the version or the path to it is uncertain. The reasons cite the receiver."""
    library: str | None = None
    """The library whose version decides; None where the user's own parser does."""
    accepted: tuple[str, ...] = ()
    tables: tuple[str, ...] = ()
    """The keys of the argument tables that were consulted."""
    from_launcher: bool = False
    advice: str = ""
    """Set where the cure is not to respell or remove the name."""
    fault: Literal["name", "value", "attribute", "override", "ignored"] = "name"
    """The last three: it is read as an attribute; the project's override lacks it; that takes it and ignores it."""
    value: Fact[object] = field(default_factory=Fact)
    error: str = ""
    """What the receiver says of a value that it refuses. `accepted` then holds the choices, if it has any."""


@dataclass(frozen=True)
class Refusal:
    """A combination of settings that a library's own checks refuse, or settle in silence."""

    topic: Literal["conflict", "precision", "quantization", "launch", "batch", "auto"]
    what: str
    """Such as "LLaMA-Factory refuses pure_bf16 under ZeRO-3"."""
    applies: Fact[bool]
    error: str = ""
    """What the library raises; empty where one setting silently wins."""
    advice: str = ""
    outcome: str = ""
    """What the run then does, such as "stop at start-up", where `what` does not say."""


@dataclass(frozen=True)
class Run:
    entry: Span | None = None
    launch: Launch | None = None
    versions: Versions = field(default_factory=Versions)
    gpu: Fact[Gpu] = field(default_factory=Fact)
    framework: str | None = None
    """"llamafactory", "axolotl", "swift" or "trl"."""
    trains: Fact[bool] = field(default_factory=Fact)
    """Whether a backward pass is reached. The facts about a step describe the paths on which it is."""
    driver: Fact[Driver] = field(default_factory=Fact)
    """The outermost layer that sets training up."""
    trainer: Fact[str] = field(default_factory=Fact)
    """The library's trainer class, or the one that the project's own derives from."""
    arguments: Arguments = field(default_factory=Arguments)
    accelerate: Node | None = None
    """accelerate's settings, from the launch or an attached config."""
    distributed: Fact[bool] = field(default_factory=Fact)
    processes: Fact[int] = field(default_factory=Fact)
    sharding: Fact[Sharding] = field(default_factory=Fact)
    precision: Fact[Dtype] = field(default_factory=Fact)
    """The mixed precision in effect; "fp32" for none."""
    grad_scaler: Fact[bool] = field(default_factory=Fact)
    """Whether torch's own gradient scaler unscales the gradients. DeepSpeed and FSDP bring their own."""
    optimizer: Fact[str] = field(default_factory=Fact)
    """The dotted class name of an optimizer that the user's code builds; "none" where it builds none."""
    loss_has_grad: Fact[bool] = field(default_factory=Fact)
    model: Model = field(default_factory=Model)
    workload: Workload | None = None
    """None where the sizes of the trained model are not in the files, or nothing calls for an estimate."""
    loads: tuple[ModelLoad, ...] = ()
    checkpointing: Checkpointing = field(default_factory=Checkpointing)
    flash_calls: tuple[FlashUse, ...] = ()
    flash_fp32: Fact[bool] = field(default_factory=Fact)
    """Whether some flash-attn call gets float32. It can be known though no single call is certainly reached."""
    deepspeed: DeepSpeed = field(default_factory=DeepSpeed)
    fsdp: Fsdp = field(default_factory=Fsdp)
    ddp: Ddp = field(default_factory=Ddp)
    features: Mapping[str, Fact[bool]] = field(default_factory=dict)
    """Library features in use: `import:<package>`, "patched-model" (a library's model code is monkey-patched),
    "model-parallel", "accumulate" (`Accelerator.accumulate`), "late-accelerator"
    (a bare `Accelerator()` after `TrainingArguments`), "process-group" (`init_process_group` from the environment),
    "rank-variable" (one that is unset is read), "spread-model" (`device_map="auto"`), "too-few-devices" (the script
    itself hides GPUs), "deepspeed-without-ranks", "gloo" and "patched-no-sync"."""
    rejected: tuple[RejectedArgument, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    missing: tuple[MissingFile, ...] = ()
    unreadable: tuple[Problem, ...] = ()
    """Files that the run needs and that do not parse."""
    unchecked: tuple[Problem, ...] = ()
    code: tuple[str, ...] = ()
    """The Python files that the run imports."""
    complete: bool = False
    """Whether the whole step was followed, so that a call which it did not reach is avoided."""
    stand_ins: tuple[Reason, ...] = ()
    """Table entries that stood in for model code which is not on disk."""
    trace: tuple[Event[object], ...] = ()
    """What it does, in order: each `Step`, `ModelLoad`, `DeepSpeedConfig`, `Cast`, `Save`, `FlashUse`,
    `RejectedArgument` and `Refusal`. The fields that list one of these kinds are selections from it."""
    reach: Reach | None = None
    """None for a live run, which is watched and not followed."""
    crashes: tuple[Crash, ...] = ()
    rank_faults: tuple[RankFault, ...] = ()
    out_of_steps: bool = False
    steps: int = field(default=0, compare=False)
    """How many expressions were evaluated, which tells how long it takes to do that again."""

    def uses(self, feature: str) -> Fact[bool]:
        return self.features.get(feature) or Fact.of(False)
