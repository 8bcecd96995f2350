"""The real training libraries that scripts/cpu-stack installs. Each function skips the test where they are absent."""

import os
from pathlib import Path

import pytest

BROKEN_DEEPSPEED = "0.19.2"
FIXED_DEEPSPEED = "0.19.3"


def _installed(part):
    root = Path(os.environ.get("TRAINLINT_STACK") or Path(__file__).parents[2] / ".venv-stack")
    path = root.absolute() / part
    if not path.exists():
        pytest.skip(f"{path} is missing: run scripts/cpu-stack, or set TRAINLINT_STACK")
    return str(path)


def python():
    """The stack's interpreter, which has neither trainlint nor libcst."""
    return _installed("bin/python")


def environment(deepspeed=None):
    """The variables under which `python()` runs offline on the CPU, with that DeepSpeed release or with none."""
    return {
        **os.environ,
        "PYTHONPATH": _installed(f"deepspeed/{deepspeed}") if deepspeed else "",
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }


def with_lightning():
    return environment() | {"PYTHONPATH": _installed("lightning")}
