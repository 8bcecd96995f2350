"""Find and import the training libraries."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import importlib.util
import os
import platform
import socket
import sys
from typing import Any

# In import order. transformers loads its parts lazily, so only a deep import shows whether it works.
MODULES = {
    "torch": "torch",
    "deepspeed": "deepspeed",
    "accelerate": "accelerate",
    "transformers": "transformers.trainer",
    "peft": "peft",
    "bitsandbytes": "bitsandbytes",
    "flash-attn": "flash_attn",
    "flash-attn-3": "flash_attn_interface",
    "flash-attn-4": "flash_attn.cute",
}
LATER_FLASH = ("flash-attn-3", "flash-attn-4")
"""Only their distributions tell them apart from flash-attn 2, whose package holds modules of the same names."""


def survey() -> dict[str, Any]:
    """The interpreter, and the version of each library that it can find, without importing any."""
    return {
        "host": socket.gethostname(),
        "python": platform.python_version(),
        "installed": {library: _recorded_version(library) for library in MODULES if _is_installed(library)},
    }


def findable(modules: list[str]) -> list[str]:
    return [module for module in modules if module in sys.modules or importlib.util.find_spec(module)]


def load(library: str) -> str:
    """Import a library, and return the version that it gives for itself."""
    if library == "deepspeed" and not importlib.import_module("torch").cuda.is_available():
        os.environ["DS_ACCELERATOR"] = "cpu"  # Older releases assume CUDA.
    importlib.import_module(MODULES[library])
    return "" if library in LATER_FLASH else str(getattr(sys.modules[_package(library)], "__version__", ""))


def preload() -> None:
    """Import what torch's optimizers import on first use, so that no fork pays for it again."""
    with contextlib.suppress(ImportError):
        importlib.import_module("torch._dynamo")


def _package(library: str) -> str:
    return MODULES[library].partition(".")[0]


def _is_installed(library: str) -> bool:
    if library in LATER_FLASH:
        return bool(_recorded_version(library))
    spec = importlib.util.find_spec(_package(library))
    # A folder of configs called `deepspeed` is a namespace package, which has no origin.
    return spec is not None and spec.origin is not None


def _recorded_version(library: str) -> str:
    try:
        return importlib.metadata.version(library.replace("-", "_")) or ""
    except importlib.metadata.PackageNotFoundError:
        return ""
