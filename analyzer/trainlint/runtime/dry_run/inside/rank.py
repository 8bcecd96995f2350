"""One rank, from its set-up to its last message."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib.metadata
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from . import entry, failure
from .patching import around, for_the_job
from .progress import Inconclusive, job, note, now, tell

LINGER_SECONDS = 2
_LIBRARIES = (
    "transformers",
    "trl",
    "peft",
    "accelerate",
    "deepspeed",
    "datasets",
    "lightning",
    "pytorch-lightning",
    "torch",
)
_PARTS = (
    "narrowing",
    "weights",
    "loaders",
    "loops",
    "trainers",
    "deepspeed_sizes",
    "learning",
    "shards",
    "collectives",
)


def main() -> NoReturn:
    faulthandler.register(signal.SIGUSR2, all_threads=False)  # How trainlint asks where a slow rank is.
    gc.set_threshold(100_000)  # Importing the libraries makes millions of objects, and little garbage.
    _report(_run)
    time.sleep(LINGER_SECONDS)  # A peer may still be reading from this rank.
    os._exit(0)  # The libraries' exit handlers are slow, and hang after a failed collective.


def _run() -> None:
    for folder in job.folders:
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    for path, content in job.files.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(f"{path}.{now.rank}", "w") as file:
            json.dump(content, file)
        os.replace(file.name, path)
    os.chdir(job.cwd)
    _choose_device()
    for part in (*(("cpu", "cpu_libraries") if now.on_cpu else ()), *_PARTS):
        importlib.import_module(f"{__package__}.{part}")
    entry.run()


def _choose_device() -> None:
    try:
        import torch
    except ImportError as error:
        raise Inconclusive(f"{sys.executable} cannot import torch ({error}); name the job's with --python") from None
    gpus = torch.cuda.device_count()
    now.on_cpu = gpus < job.devices
    if now.on_cpu and gpus:
        note(f"the CPU was used, since {job.devices} ranks need a GPU each")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    tell("device", name="cpu" if now.on_cpu else "cuda", versions=dict(_versions()))


def _versions() -> Iterator[tuple[str, str]]:
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield library, importlib.metadata.version(library).partition("+")[0]


def _report(function: Callable[[], object]) -> None:
    try:
        try:
            function()
        except SystemExit as stop:
            if stop.code:
                raise
        tell("ended")
        from . import learning, loaders

        tell("finished", **loaders.finish(), **learning.summary())
    except BaseException as error:
        told = failure.describe(error)
        _flush()
        stack = [f"  {path}:{line} in {name}" for path, line, name, *_ in told["frames"]]
        os.write(2, "\n".join([*stack, told["error"], ""]).encode(errors="replace"))
        tell("failure", **told)
        os._exit(1)
    _flush()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


@around("torch.multiprocessing.spawn torch.multiprocessing", "start_processes")
def _fork_ranks(original: Any, fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **options: Any) -> Any:
    """A script that starts its own ranks gets forks, which inherit all that is set up here."""

    def be_rank(rank: int, *arguments: Any) -> None:
        now.rank = rank
        _report(partial(for_the_job, fn, rank, *arguments))

    if nprocs == job.devices == 1:  # It has probably counted the GPUs.
        tell("wants", job={"devices": 2})
        raise Inconclusive("the script starts its own ranks")
    tell("forked", ranks=nprocs)
    now.rank = -1
    options = {**dict(zip(("join", "daemon"), rest)), **options, "start_method": "fork"}  # noqa: B905
    return original(be_rank, args, nprocs, **options)
