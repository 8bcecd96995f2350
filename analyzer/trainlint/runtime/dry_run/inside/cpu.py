"""Let a job that was written for CUDA run on the CPU, over gloo. The project's code is told that it has GPUs."""

from __future__ import annotations

import contextlib
import types
import warnings
from functools import partial
from typing import Any

import torch

from .patching import answer, around, for_the_job, in_project, replace
from .progress import callers, job, now

CPU = torch.device("cpu")
_CARD = types.SimpleNamespace(name="A100", major=8, minor=0, total_memory=80 << 30, multi_processor_count=108)
_HALF = (torch.float16, torch.bfloat16)
_groups: list[Any] = []
_TAKE_A_DEVICE_FIRST = {"device": 0, "_parse_to": 0, "to": 1}
# CUDA's autocast runs these in float32, and the CPU's does not (aten/src/ATen/autocast_mode.h).
_AUTOCAST_TO_FLOAT32 = {"layer_norm", "group_norm", "softmax", "log_softmax", "softplus", "cumsum", "sum", "norm"}
_AUTOCAST_TO_FLOAT32 |= {"pow", "__pow__", "exp", "log", "rsqrt", "reciprocal", "cosine_similarity"}


def on_cpu(device: Any) -> Any:
    is_gpu = type(device) is int or (isinstance(device, (str, torch.device)) and str(device).startswith("cuda"))
    return CPU if is_gpu else device


def _asked_by_the_project() -> bool:
    return in_project(next(callers()).f_code.co_filename)


def _reads_as_zeros() -> bool:
    """Weights that are left unset mostly get zeros from a fresh GPU, and anything at all from the CPU."""
    path = next(callers()).f_code.co_filename
    is_a_weight = in_project(path) or path.endswith("nn/modules/module.py")
    return is_a_weight and not torch.are_deterministic_algorithms_enabled()


def _widened(value: Any) -> Any:
    return value.float() if getattr(value, "dtype", None) in _HALF else value


class CudaIsCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("cuda", "pin_memory", "record_stream"):
            return args[0]
        if name == "__get__" and function.__self__ is torch.Tensor.is_cuda:
            return _asked_by_the_project()
        if name == "device" and any(on_cpu(value) is CPU for value in (*args[:1], kwargs.get("type"))):
            return CPU
        if len(args) > (place := _TAKE_A_DEVICE_FIRST.get(name, len(args))):
            args = (*args[:place], on_cpu(args[place]), *args[place + 1 :])
        if "device" in kwargs:
            kwargs = {**kwargs, "device": on_cpu(kwargs["device"])}
        if "pin_memory" in kwargs:
            kwargs = {**kwargs, "pin_memory": False}
        if name in _AUTOCAST_TO_FLOAT32 and not kwargs.get("dtype") and torch.is_autocast_enabled():
            args, kwargs = tuple(map(_widened, args)), {key: _widened(value) for key, value in kwargs.items()}
        drops = function is torch.nn.functional.dropout and kwargs["training"] and not kwargs["inplace"]
        if drops and 0 < kwargs["p"] < 1:
            # As on CUDA, this saves a mask of booleans. One of the input's dtype can differ in a recompute.
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if name in ("empty", "empty_like") and _reads_as_zeros():
            function = getattr(torch, name.replace("empty", "zeros"))
        return function(*args, **kwargs)


@around("torch.autograd", "_engine_run_backward")
def _backward(original: Any, *args: Any, **kwargs: Any) -> Any:
    """torch suspends a mode during the calls that it handles, and checkpointing runs model code during this one."""
    with CudaIsCpu():
        return original(*args, **kwargs)


def _in_float32(product: Any, *args: Any, **kwargs: Any) -> Any:
    """Most CPUs multiply half-precision matrices ten times as slowly. This is below autograd, which sees no change."""
    dtype = args[0].dtype
    fast = dtype in _HALF and all(matrix.dtype == dtype for matrix in args)
    matrices = [matrix.float() for matrix in args] if fast else args
    return for_the_job(product, *matrices, **kwargs, out=matrices[0].new_empty(0)).to(dtype)


@around("torch.accelerator", "current_accelerator")
def _current_accelerator(original: Any, *args: Any, **kwargs: Any) -> Any:
    return CPU if _asked_by_the_project() else original(*args, **kwargs)


@around("torch.cuda torch.accelerator", "is_available")
def _is_available(original: Any) -> bool:
    return _asked_by_the_project()


@around("torch.cuda torch.accelerator", "device_count")
def _device_count(original: Any) -> int:
    return job.devices if _asked_by_the_project() else 0


@around("torch.cuda torch.accelerator", "current_device current_device_index")
def _current_device(original: Any) -> int:
    return now.rank


class _Idle(contextlib.nullcontext):  # type: ignore[type-arg]
    """A stream, an event or a choice of device."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: 1.0


@around("torch.cuda", "stream current_stream default_stream")
def _idle(original: Any, *args: Any, **kwargs: Any) -> Any:
    return _Idle()


@around("torch.amp.autocast_mode", "autocast.__init__")
def _autocast(original: Any, self: Any, device_type: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
    if on_cpu(device_type) is CPU:
        device_type, dtype = "cpu", dtype or torch.float16
    original(self, device_type, dtype, *args, **kwargs)


@around("torch.amp.autocast_mode", "_cast")
def _cast_inputs(original: Any, value: Any, device_type: str, dtype: Any) -> Any:
    return original(value, "cpu", dtype)


@around("torch.amp.grad_scaler", "GradScaler.__init__")
def _scaler(original: Any, self: Any, *args: Any, device: str = "cuda", **kwargs: Any) -> None:
    original(self, "cpu", *args[1:], **kwargs)


@around("torch", "load")
def _load(original: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return original(file, CPU, *args, **kwargs)


@around("torch.distributed torch.distributed.distributed_c10d", "init_process_group")
def _init_process_group(original: Any, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
    return original("gloo", *args, **{key: kwargs[key] for key in kwargs.keys() - {"device_id", "pg_options"}})


@around("torch.distributed torch.distributed.distributed_c10d", "new_group barrier")
def _without_devices(original: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **{key: kwargs[key] for key in kwargs.keys() - {"backend", "device_id", "device_ids"}})


@around("torch.distributed.distributed_c10d", "_new_process_group_helper")
def _keep_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Freeing one waits, with the GIL, for gloo's threads, and they need the GIL to let go of the mode above."""
    _groups.append(original(*args, **kwargs))
    return _groups[-1]


@around("torch.distributed.device_mesh torch.distributed", "init_device_mesh")
def _mesh(original: Any, *args: Any, device_type: str = "", **kwargs: Any) -> Any:
    return original("cpu", *args[0 if device_type else 1 :], **kwargs)


@around("torch.nn.parallel.distributed", "DistributedDataParallel.__init__")
def _ddp(
    original: Any, self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **kwargs: Any
) -> None:
    original(self, module, None, None, *args, **kwargs)


@around("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel.__init__")
def _fsdp(original: Any, *args: Any, **kwargs: Any) -> None:
    original(*args, **{**kwargs, "device_id": CPU})


answer("torch.cuda", "set_device synchronize init reset_peak_memory_stats reset_max_memory_allocated ipc_collect", None)
answer("torch.cuda", "set_per_process_memory_fraction set_rng_state set_rng_state_all", None)
answer("torch.accelerator", "set_device_index set_device_idx synchronize", None)
answer("torch.distributed.fsdp._init_utils", "_check_module_states_for_sync_module_states", None)
# It would free the very storage that it has "copied" to the CPU.
answer("torch.distributed.fsdp._flat_param", "FlatParamHandle.to_cpu", contextlib.nullcontext())
answer("torch.cuda.nvtx", "range_push range_pop mark", None)
answer("torch.cuda", "get_rng_state", torch.get_rng_state())
answer("torch.cuda", "is_bf16_supported", True)
answer("torch.cuda", "get_device_name", _CARD.name)
answer("torch.cuda", "get_device_capability", (_CARD.major, _CARD.minor))
answer("torch.cuda", "get_device_properties", _CARD)
answer("torch.cuda", "mem_get_info", (_CARD.total_memory, _CARD.total_memory))
for _name in ("is_autocast_enabled", "get_autocast_dtype"):
    replace(torch, _name, lambda original, *args, **kwargs: original("cpu"))
replace(torch, "get_autocast_gpu_dtype", lambda original: torch.get_autocast_dtype("cpu"))
for _name in ("Stream", "Event", "device"):
    setattr(torch.cuda, _name, type(_name, (_Idle,), {}))
_kernels = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    for _name in ("mm", "addmm", "bmm"):
        _kernels.impl(_name, partial(_in_float32, getattr(torch.ops.aten, _name).out), "CPU")
CudaIsCpu().__enter__()
