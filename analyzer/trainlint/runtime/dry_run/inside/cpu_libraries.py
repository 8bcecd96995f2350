"""Have the training libraries take the paths that they take on GPUs, with stand-ins for their compiled kernels."""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import Any

import torch

from .patching import answer, around, named, on_import
from .progress import job, note

os.environ.update(DS_ACCELERATOR="cpu", ACCELERATE_TORCH_DEVICE="cpu")

if job.flash_attn or importlib.util.find_spec("flash_attn"):
    sys.path.insert(0, os.path.join(os.path.dirname(__file__), "stand_ins"))
    answer("transformers.utils.import_utils", "is_flash_attn_2_available", True)
answer("transformers.utils.import_utils", "is_torch_bf16_gpu_available is_torch_tf32_available", True)
answer("accelerate.utils.dataclasses", "is_cuda_available", True)
answer("accelerate.utils.dataclasses", "get_torch_accelerator_backend", ("cuda", None))


@around("accelerate.state", "PartialState._prepare_backend")
def _backend(original: Any, state: Any, cpu: bool = False, sagemaker: bool = False, backend: Any = None) -> Any:
    """With MULTI_CPU, accelerate would leave FSDP out."""
    if cpu or int(os.environ.get("LOCAL_RANK", -1)) < 0:
        return original(state, cpu, sagemaker, backend)
    return backend or "gloo", sys.modules["accelerate.state"].DistributedType.MULTI_GPU


@around("accelerate.accelerator", "Accelerator.__init__")
def _fp16(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    """On a CPU it passes over fp16 in silence."""
    original(accelerator, *args, **kwargs)
    if accelerator.state.mixed_precision == "fp16" and accelerator.distributed_type in ("NO", "MULTI_GPU"):
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler()


for _package in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"):
    # These refuse FSDP and DeepSpeed without CUDA.
    _connectors = f"{_package}.connector {_package}.trainer.connectors.accelerator_connector"
    answer(
        _connectors, "_Connector._check_strategy_and_fallback _AcceleratorConnector._check_strategy_and_fallback", None
    )
    answer(f"{_package}.strategies.deepspeed", "_validate_device_index_selection", None)
    on_import(f"{_package}.strategies.deepspeed", lambda module: setattr(module, "CUDAAccelerator", object))


@around("axolotl.monkeypatch.lora_kernels", "patch_self_attn_lora apply_lora_kernel_patches")
def _without_triton(original: Any, *args: Any, **kwargs: Any) -> None:
    note("peft's own LoRA layers stood in for Axolotl's Triton kernels")


@around("deepspeed.runtime.engine", "DeepSpeedEngine._set_distributed_vars")
def _device_rank(original: Any, engine: Any, settings: Any) -> Any:
    """Lightning passes its device's index, which a CPU lacks."""
    return original(engine, None if getattr(settings, "device_rank", 0) is None else settings)


def _without_compiling(deepspeed: Any) -> None:
    vars(deepspeed.ops).get("__compatible_ops__", {})["deepspeed_shm_comm"] = False


on_import("deepspeed", _without_compiling)
answer("deepspeed.accelerator.cpu_accelerator", "CPU_Accelerator.is_fp16_supported", True)
answer(
    "deepspeed.accelerator.cpu_accelerator",
    "CPU_Accelerator.supported_dtypes",
    [torch.float, torch.half, torch.bfloat16],
)
_ADAMS = ("deepspeed.ops.adam.cpu_adam deepspeed.ops.adam.fused_adam", "DeepSpeedCPUAdam.{0} FusedAdam.{0}")


@around(_ADAMS[0], _ADAMS[1].format("__init__"))
def _make_adam(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    bound = named(original, (optimizer, *args), kwargs)
    bound.apply_defaults()
    _, weights, *_ = bound.arguments.values()
    settings = {name: bound.arguments[name] for name in ("lr", "betas", "eps", "weight_decay", "bias_correction")}
    torch.optim.Optimizer.__init__(optimizer, weights, settings)
    optimizer.set_grad_none = True
    note("a plain Adam stood in for DeepSpeed's compiled one")


@around(_ADAMS[0], _ADAMS[1].format("step"))
def _adam_step(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    for group in optimizer.param_groups:
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            state = optimizer.state[weight]
            state["step"] = state.get("step", 0) + 1
            mean, square = (state.setdefault(key, torch.zeros_like(weight.data)) for key in ("exp_avg", "exp_avg_sq"))
            mean.lerp_(weight.grad.to(mean.dtype), 1 - group["betas"][0])
            square.lerp_(weight.grad.to(mean.dtype).square(), 1 - group["betas"][1])
            weight.data.addcdiv_(mean, square.sqrt() + group["eps"], value=-group["lr"])


answer(_ADAMS[0], _ADAMS[1].format("__del__"), None)
