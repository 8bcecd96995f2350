"""The device that probes run on, and torch's view of the machine."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
from typing import Any

import torch

from .outcome import Skip, Wrong

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
GIB = 2**30
OWN_MEMORY = 3 * GIB
"""What the driver and doctor's own CUDA contexts may take of a GPU."""
ENOUGH_SHARED_MEMORY = GIB // 2
DRIVER_QUERY_SECONDS = 10
FIRST_BF16_CAPABILITY = (8, 0)
AMD_WITHOUT_BF16 = ("gfx8", "gfx900", "gfx906", "gfx10")


def take_device() -> torch.device:
    """This rank's GPU, made current, or else the CPU. ROCm's devices are called "cuda" too."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # A scheduler that gives each task a GPU of its own shows it as number 0, whatever the local rank.
    index = int(os.environ["TRAINLINT_LOCAL_RANK"]) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" and torch.distributed.is_nccl_available() else "gloo"


def sees_gpu() -> bool:
    return bool(torch.cuda.is_available())


def compute() -> str:
    """Run a kernel on the device, and return the device's name in torch."""
    device = take_device()
    if torch.ones(4, device=device).sum().item() != 4:
        raise Wrong(f"a sum on {device} is wrong")
    return str(device)


def free_memory() -> str:
    free, total = torch.cuda.mem_get_info(take_device())
    detail = f"{free / GIB:.1f} of {total / GIB:.1f} GiB are free"
    if total - free > OWN_MEMORY:
        raise Wrong(f"{detail}; another process is using this GPU")
    return detail


def shared_memory(folder: str) -> str:
    if not os.path.isdir(folder):
        raise Skip(f"this system has no {folder}")
    free = shutil.disk_usage(folder).free
    if free < ENOUGH_SHARED_MEMORY:
        raise Wrong(f"{folder} has {free >> 20} MiB free; DataLoader workers and NCCL may need more (--shm-size)")
    return f"{folder} has {free / GIB:.1f} GiB free"


def build() -> dict[str, Any]:
    """What torch was built for and the driver that it meets. None of this starts CUDA."""
    cuda, rocm = torch.version.cuda, getattr(torch.version, "hip", None)
    return {"cuda": cuda, "rocm": rocm, "nccl": _nccl() if cuda or rocm else None, "driver": _driver(cuda, rocm)}


def gpus() -> list[dict[str, Any]]:
    return [_gpu(index) for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []


def _gpu(index: int) -> dict[str, Any]:
    card = torch.cuda.get_device_properties(index)
    # `torch.cuda.is_bf16_supported` counts emulation, and ROCm's major and minor are not CUDA capabilities.
    if getattr(torch.version, "hip", None):
        architecture = getattr(card, "gcnArchName", "")
        capability, bf16 = None, not architecture.startswith(AMD_WITHOUT_BF16) if architecture else None
    else:
        capability, bf16 = [card.major, card.minor], (card.major, card.minor) >= FIRST_BF16_CAPABILITY
    return {"name": card.name, "capability": capability, "memory": card.total_memory, "bf16": bf16}


def _nccl() -> str | None:
    try:
        version = torch.cuda.nccl.version()
    except (AttributeError, RuntimeError):
        return None
    return ".".join(map(str, version)) if isinstance(version, tuple) else str(version)


def _driver(cuda: str | None, rocm: str | None) -> str | None:
    if not cuda and not rocm:
        return None
    with contextlib.suppress(OSError), open(f"/sys/module/{'amdgpu' if rocm else 'nvidia'}/version") as file:
        return file.read().strip()
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=DRIVER_QUERY_SECONDS).partition("\n")[0] or None
    return None
