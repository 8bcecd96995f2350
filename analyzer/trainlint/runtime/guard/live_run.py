"""A `Run` read from live objects. What cannot be seen stays unknown."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from trainlint.model import (
    Adapter,
    Ddp,
    DeepSpeed,
    DeepSpeedConfig,
    Dtype,
    Fact,
    Fsdp,
    Model,
    Node,
    Reason,
    Run,
    Sharding,
    Version,
    Versions,
)
from trainlint.runtime.guard.frames import callers, is_a, listed

LIBRARIES = ("torch", "transformers", "peft", "accelerate", "deepspeed")
DTYPES: dict[str, Dtype] = {"torch.float32": "fp32", "torch.float16": "fp16", "torch.bfloat16": "bf16"}
ZERO_STAGES: tuple[Sharding, ...] = ("zero0", "zero1", "zero2", "zero3")
SEEN = Reason("observed")
DDP, ENGINE, FSDP1, FSDP2 = "DistributedDataParallel", "DeepSpeedEngine", "FullyShardedDataParallel", "FSDPModule"


def unwrapped(model: Any) -> Any:
    while is_a(model, DDP, ENGINE, FSDP1):
        model = model.module
    return model


def read_run(model: Any, optimizer: Any, scaler: Any) -> Run:
    """Call it as the model's forward pass starts: its wrappers are then on the stack, whenever they were added."""
    run = Run(
        versions=_versions(),
        trains=Fact.of(True),
        model=_model(model, optimizer),
        grad_scaler=Fact.of(bool(scaler and scaler.is_enabled() and not is_a(scaler, "ShardedGradScaler"))),
    )
    owners = (frame.f_locals.get("self") for frame in callers() if frame.f_code.co_name == "forward")
    wrapper: Any = next((owner for owner in owners if is_a(owner, DDP, ENGINE, FSDP1)), None)
    if is_a(wrapper, ENGINE):
        return _under_deepspeed(run, wrapper, model)
    if is_a(wrapper, FSDP1):
        return _under_fsdp1(run, wrapper)
    if is_a(wrapper, DDP):
        ddp = Ddp(Fact.of(wrapper.find_unused_parameters, SEEN), Fact.of(wrapper.static_graph))
        return replace(run, sharding=Fact.of("ddp", SEEN), ddp=ddp)
    return replace(run, sharding=Fact.of("fsdp2" if any(is_a(part, FSDP2) for part in model.modules()) else "none"))


def _versions() -> Versions:
    imported = {name: getattr(sys.modules.get(name), "__version__", None) for name in LIBRARIES}
    return Versions({name: Version.exactly(name, str(text)) for name, text in imported.items() if text})


def _dtype(weights: list[Any]) -> Fact[Dtype]:
    dtypes = {DTYPES.get(str(weight.dtype)) for weight in weights}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    return Fact.of(dtype, SEEN) if dtype else Fact()


def _model(model: Any, optimizer: Any) -> Model:
    weights = dict(model.named_parameters())
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    if optimizer:
        stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        trained = {name: weight for name, weight in trained.items() if id(weight) in stepped}
    fp16 = [name for name, weight in trained.items() if str(weight.dtype) == "torch.float16"]
    # Only the CUDA kernel that unscales gradients lacks bf16.
    bf16 = [name for name, weight in trained.items() if str(weight.dtype) == "torch.bfloat16" and weight.is_cuda]
    hidden_size = getattr(getattr(model, "config", None), "hidden_size", None)
    configs = list(getattr(model, "peft_config", {}).values())
    rank = getattr(configs[0], "r", None) if configs else None
    return Model(
        hidden_size=Fact.of(hidden_size) if isinstance(hidden_size, int) else Fact(),
        adapter=Fact.of(_adapter(configs), SEEN),
        adapter_dtype=_dtype([weight for name, weight in weights.items() if "lora_A" in name]),
        adapter_rank=Fact.of(rank) if isinstance(rank, int) else Fact(),
        frozen=Fact.of(any(not weight.requires_grad for weight in weights.values())),
        trainable_fp16=Fact.of(bool(fp16), Reason(listed(fp16))),
        trainable_bf16=Fact.of(bool(bf16), Reason(listed(bf16))),
    )


def _adapter(configs: list[Any]) -> Adapter:
    if not configs:
        return "none"
    if not is_a(configs[0], "LoraConfig"):
        return "other"
    return "dora" if getattr(configs[0], "use_dora", False) else "lora"


def _under_deepspeed(run: Run, engine: Any, model: Any) -> Run:
    stage = int(engine.zero_optimization_stage())
    zero = {
        "stage": Node(stage),
        "stage3_param_persistence_threshold": Node(engine.zero_param_persistence_threshold()),
        "stage3_model_persistence_threshold": Node(engine.zero_model_persistence_threshold()),
    }
    # The engine gives any other model a single dtype.
    mixed = len({weight.dtype for weight in model.parameters()}) > 1
    deepspeed = DeepSpeed(
        configs=(DeepSpeedConfig(Node({"zero_optimization": Node(zero)}, open=True), "deepspeed", Fact.of(True)),),
        zero_init=Fact.of(True) if mixed else Fact(),
        shard_dtype=_dtype([weight for weight in model.parameters() if not weight.requires_grad]),
    )
    sharding = Fact.of(ZERO_STAGES[stage], SEEN)
    return replace(
        run, sharding=sharding, processes=Fact.of(engine.dp_world_size), deepspeed=deepspeed, grad_scaler=Fact.of(False)
    )


def _under_fsdp1(run: Run, root: Any) -> Run:
    units = [name for name, module in root.named_modules() if is_a(module, FSDP1)]
    fsdp = Fsdp(
        param_dtype=Fact.of(DTYPES.get(str(root.mixed_precision.param_dtype)), SEEN),
        wraps_adapters=Fact.of(any("lora_A" in name for name in units), SEEN),
    )
    # Inside the forward pass the root unit's weights read as the policy's dtype, and not as their own.
    model = replace(run.model, trainable_fp16=Fact(), trainable_bf16=Fact())
    return replace(run, sharding=Fact.of("fsdp1", SEEN), fsdp=fsdp, model=model)
