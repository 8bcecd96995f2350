"""The facts about a run that more than one library's model reads or writes. Most become a field of `Run`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar

from trainlint.model import Adapter, Driver, Dtype, Problem, Sharding, Span

T = TypeVar("T")

Feature = Literal[
    "accumulate",
    "deepspeed-without-ranks",
    "gloo",
    "late-accelerator",
    "model-parallel",
    "patched-no-sync",
    "process-group",
    "starts-workers",
]


@dataclass(frozen=True)
class Key(Generic[T]):
    """Names a slot of the run's state, and turns each value that it may hold into the value of a `Fact`."""

    purpose: str
    convert: Callable[[Any], T] = field(default=lambda plain: plain, compare=False)
    subject: Hashable = None

    def of(self, subject: Hashable) -> Key[T]:
        """The same fact about one of several things."""
        return replace(self, subject=subject)


def float_name(dtype: Any) -> Dtype:
    """Raises ValueError for any other dtype, which leaves a fact unknown."""
    if (name := getattr(dtype, "name", None)) not in ("fp32", "fp16", "bf16"):
        raise ValueError(dtype)
    found: Dtype = name
    return found


FEATURE = Key("a library feature is in use", bool)


def feature(name: Feature) -> Key[bool]:
    return FEATURE.of(name)


CALL = Key[object]("a call that bears on memory, by its kind and its place")
MOVED = Key[object]("the device to which the script moves this module")
FRAMEWORK_SETTINGS = Key[object]("the settings of a config-driven framework")
STOP = Key[Problem]("where the program was left short of its end")
STEP_HAS_GAPS = Key("a call inside a forward pass was not followed", bool)
PATCH_APPLIED = Key("the sketch of a model has run this patch of a library's class", bool)
TRAINS = Key("a backward pass is reached", bool)
DRIVER = Key[Driver]("the outermost layer that sets training up")
TRAINER = Key("the trainer's class", str)
HAS_ARGUMENTS = Key("TrainingArguments have been built", bool)
ARGUMENTS = Key[object]("the trainer's arguments")
ARGUMENT = Key[object]("one argument of a driver that has no such object")
PROCESSES = Key("the world size, where the script chooses it", int)
PROCESS_GROUP = Key("the process group has been started", bool)
SHARDING = Key[Sharding]("how the model is spread over the processes")
PRECISION = Key("the mixed precision in effect", float_name)
AUTOCAST = Key("the dtype of the autocast that the script itself enters", float_name)
GRAD_SCALER = Key("torch's own scaler unscales the gradients", bool)
OPTIMIZER = Key("the optimizer that the script builds", str)
LOSS_HAS_GRAD = Key("the loss needs a gradient", bool)
FLASH_FP32 = Key("a flash-attn call gets float32", bool)
ZERO_INIT = Key("the trained model is built under zero.Init", bool)
SHARD_DTYPE = Key("the dtype of zero.Init's shards", float_name)

FSDP_PARAM_DTYPE = Key("the dtype that FSDP computes in", lambda dtype: float_name(dtype) if dtype else None)
FSDP_WRAPS_ADAPTERS = Key("each adapter is a unit of FSDP", bool)
FSDP_WRAP_CLASSES = Key[tuple[str, ...]]("the layer classes that FSDP wraps", tuple)
FSDP_ACTIVATION_CHECKPOINTING = Key("FSDP checkpoints the layers", bool)
DDP_FIND_UNUSED = Key("DDP searches for unused parameters", bool)
DDP_STATIC_GRAPH = Key("DDP's graph is static", bool)

CHECKPOINTING_ASKED = Key("checkpointing is asked for", bool)
CHECKPOINTING_MODE = Key("it is asked to be reentrant", bool)
CHECKPOINTING_EXPLICIT = Key("the user wrote that mode", bool)
CHECKPOINTING_OVERRIDE = Key("the model has its own enable method", bool)
INPUT_HOOKED = Key("the embedding's output is made to need a gradient", bool)
UNSEEN_INPUT_HOOKED = Key("the same, on a model that is not known", bool)

MODEL = Key("the trained model is known", bool)
MODEL_HANDLE = Key[tuple[Span, str] | None]("where the script has the model in a variable, and its name")
MODEL_LOAD = Key[object]("its load, where its sizes are in the files")
MODEL_NAME = Key("the model's path or hub id", str)
MODEL_TYPE = Key("its architecture", str)
MODEL_OWN_CLASSES = Key[frozenset[str]]("the classes of its modules that the project defines")
MODEL_STOCK = Key("it holds one of a library's own architectures", bool)
MODEL_HIDDEN_SIZE = Key("its width", int)
MODEL_HEAD_SIZE = Key("the width of one attention head", int)
MODEL_HAS_CONFIG = Key("it has a `config`", bool)
MODEL_DTYPE = Key("its weights' dtype", float_name)
MODEL_ADAPTER = Key[Adapter]("its kind of adapter")
MODEL_ADAPTER_DTYPE = Key("the adapter's dtype", float_name)
MODEL_ADAPTER_RANK = Key("the adapter's rank", int)
MODEL_ADAPTER_CALL = Key[Span | None]("the user's `get_peft_model` call")
MODEL_QUANTIZATION = Key("its method of quantization", str)
MODEL_QUANT_STORAGE = Key("how its 4-bit weights are stored", str)
MODEL_ATTENTION = Key("its attention implementation", str)
MODEL_IS_SPREAD = Key("a device map spreads it over the GPUs", bool)
MODEL_ZERO_INIT = Key("it was loaded under zero.Init", bool)
MODEL_FROZEN = Key("some of its weights are frozen", bool)
MODEL_TRAINABLE_FP16 = Key("an optimizer steps fp16 weights", bool)
MODEL_TRAINABLE_BF16 = Key("an optimizer steps bf16 weights", bool)
MODEL_TRAINS_BIAS = Key("the adapter may train a bias", bool)
MODEL_TRAINS_UNDECAYED = Key("a bias or norm is trainable", bool)
