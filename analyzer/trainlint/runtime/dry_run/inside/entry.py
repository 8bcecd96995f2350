"""Start the job's entry point as its launcher would."""

from __future__ import annotations

import importlib
import json
import os
import runpy
import sys
import tempfile
import types
from typing import Any

from .patching import for_the_job
from .progress import job, now

_TOOL_MODULES = {"axolotl": "axolotl.cli.{}", "swift": "swift.cli.{}", "trl": "trl.scripts.{}"}
_OWN_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "PYTHONPATH")


def run() -> None:
    if job.accelerate is not None:
        os.environ.update((name, value) for name, value in _accelerate_variables() if name not in _OWN_VARIABLES)
    arguments = [*([f"{job.rank_flag}={now.rank}"] if job.rank_flag else []), *job.arguments]
    sys.argv = [job.script or job.tool or "-m", *arguments]
    if job.script:
        _run_script(job.script)
    elif job.tool == "llamafactory":
        for_the_job(for_the_job(importlib.import_module, "llamafactory.train.tuner").run_exp)
    elif job.tool:
        if job.tool == "swift" and arguments and not arguments[0].startswith("-"):
            for_the_job(importlib.import_module("swift.cli.main").parse_yaml_args, arguments)
            sys.argv[1:] = map(str, arguments)
        _run_module(_TOOL_MODULES[job.tool].format(job.module))
    else:
        sys.path.insert(0, os.getcwd())
        _run_module(str(job.module))


def _run_module(name: str) -> None:
    for_the_job(runpy.run_module, name, run_name="__main__", alter_sys=True)


def _run_script(path: str) -> None:
    from .loops import compile_project_file

    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = path
    for_the_job(exec, compile_project_file(path), vars(main))


def _accelerate_variables() -> Any:
    """`accelerate launch` hands its settings over in variables. Its own code works them out."""
    launch = importlib.import_module("accelerate.commands.launch")
    parser, flags = launch.launch_command_parser(), dict(job.accelerate or {})
    if job.accelerate_config:
        with tempfile.NamedTemporaryFile("w", suffix=".json", delete=False) as file:
            json.dump(job.accelerate_config, file)
        flags["config_file"] = file.name
    flags.update(num_processes=str(job.ranks), num_machines="1", machine_rank="0", gpu_ids="all", main_process_port="0")
    switches = {action.dest for action in parser._actions if action.nargs == 0}
    words = [f"--{name}" if name in switches else f"--{name}={value}" for name, value in flags.items()]
    settings, on_file, precision_on_file = launch._validate_launch_command(parser.parse_args([*words, "script.py"]))
    if settings.use_deepspeed:
        fields = [*(on_file.deepspeed_config if on_file else ()), *(["mixed_precision"] if precision_on_file else ())]
        settings.deepspeed_fields_from_accelerate_config = ",".join(fields)
        return launch.prepare_deepspeed_cmd_env(settings)[1].items()
    if settings.use_fsdp or settings.multi_gpu:
        return launch.prepare_multi_gpu_env(settings).items()
    return launch.prepare_simple_launcher_cmd_env(settings)[1].items()
