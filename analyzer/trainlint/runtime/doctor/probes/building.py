"""Whether what a job compiles as it starts can be compiled here."""

from __future__ import annotations

import importlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from torch.utils import cpp_extension

from .outcome import Skip, Wrong


class _WouldBuild(BaseException):
    """Carries the names of the sources past DeepSpeed's own handlers."""


def deepspeed_op(name: str) -> str:
    """DeepSpeed makes its own checks, up to the build. That takes minutes, so its compilers get one line instead."""

    def stop(*_: Any, sources: list[str], **__: Any) -> NoReturn:
        raise _WouldBuild(*sources)

    builder = getattr(importlib.import_module("deepspeed.ops.op_builder"), f"{name}Builder", None)
    if builder is None:
        raise Skip(f"this DeepSpeed has no {name} for this device")
    # The job activates its environment, which has ninja.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    try:
        with mock.patch.object(cpp_extension, "load", stop):
            builder().load(verbose=False)
    except _WouldBuild as build:
        _compile([os.environ.get("CXX", "c++"), f"-I{sysconfig.get_path('include')}"], "a.cpp", "#include <Python.h>")
        if any(source.endswith(".cu") for source in build.args) and not cpp_extension.IS_HIP_EXTENSION:
            if cpp_extension.CUDA_HOME is None:
                raise Wrong("there is no CUDA toolkit to build it with; load one, or set CUDA_HOME") from None
            host = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []
            _compile([os.path.join(cpp_extension.CUDA_HOME, "bin", "nvcc"), *host], "a.cu", "__global__ void f() {}")
        return "DeepSpeed's checks pass and the compilers work; the job will build it"
    return "it is built already, and loads"


def _compile(compiler: list[str], name: str, source: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(source)
        # CXX may be `ccache g++`.
        command = [*compiler[0].split(), *compiler[1:], "-c", name]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise Wrong(f"{compiler[0]} cannot compile: {done.stderr}")
