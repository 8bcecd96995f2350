"""Whether the machine has what the runs need before any step: their libraries, and enough GPUs."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile

from trainlint.model import Launch, Run, Severity, Span, Truth
from trainlint.runtime.doctor.probe import Result
from trainlint.runtime.doctor.probes.libraries import MODULES
from trainlint.runtime.doctor.stack import Stack

_FLASH = {"flash_attention_2": "flash-attn", "flash_attention_3": "flash-attn-3", "flash_attention_4": "flash-attn-4"}
_LIBRARY_OF = {module: library for library, module in MODULES.items()}
_FLASH_SUBSTITUTES = ("kernels", "flash_attn_interface", "flash_attn")
"""transformers falls back on `kernels`, and a script may choose among the generations."""
_PUBLISHED = {
    *MODULES,
    *("datasets", "diffusers", "evaluate", "hydra", "liger_kernel", "lightning", "numpy", "omegaconf"),
    *("pytorch_lightning", "safetensors", "sentence_transformers", "sklearn", "timm", "torchaudio", "torchvision"),
    *("tqdm", "trl", "unsloth", "wandb", "xformers", "yaml"),
}
"""Any other name could be the user's own module, on a path that is set only when the job runs."""


def libraries_of(run: Run) -> dict[str, Truth]:
    """How sure it is that the run needs each library."""
    found = {}
    for feature, use in run.features.items():
        if feature.startswith("import:"):
            name = feature.removeprefix("import:")
            name = _LIBRARY_OF.get(name, name)
            found[name] = min(use.holds, Truth.YES if name in _PUBLISHED else Truth.MAYBE)
    if launch := run.launch:
        if launch.launcher in MODULES:
            found[launch.launcher] = Truth.YES
        if launch.tool:
            found[launch.tool] = Truth.YES
    for name, truth in (
        ("transformers", run.driver.is_("trainer")),
        ("accelerate", run.driver.is_("trainer", "accelerate")),
        ("deepspeed", run.sharding.test(lambda sharding: sharding.startswith("zero"))),
        ("peft", run.model.adapter.is_("lora", "dora", "other")),
        ("bitsandbytes", run.model.quantization.is_("4bit", "8bit")),
        *flash_reached(run).items(),
    ):
        found[name] = max(truth, found.get(name, Truth.NO))
    return {name: truth for name, truth in found.items() if truth >= Truth.MAYBE}


def flash_reached(run: Run) -> dict[str, Truth]:
    """How sure it is that each generation of flash-attn runs."""
    reached = {library: run.model.attention.is_(name) for name, library in _FLASH.items()}
    if own_calls := [use.reached.holds for use in run.flash_calls if use.span or max(reached.values()) < Truth.MAYBE]:
        library = "flash-attn-3" if run.uses("import:flash_attn_interface").holds is Truth.YES else "flash-attn"
        reached[library] = max(reached[library], *own_calls)
    return {library: truth for library, truth in reached.items() if truth >= Truth.MAYBE}


def deepspeed_ops(run: Run) -> Iterator[tuple[str, Truth]]:
    """The optimizers that DeepSpeed compiles when the run starts, by the names of their builders."""
    for name, op in (("FusedAdam", "FusedAdam"), ("DeepSpeedCPUAdam", "CPUAdam")):
        yield op, run.optimizer.map(lambda path: re.sub(r"^deepspeed\..*\.", "", path)).is_(name)
    for config in run.deepspeed.configs:
        read = config.root.fact
        offloads = read("zero_optimization", "offload_optimizer", "device").is_("cpu", "nvme")
        named = read("optimizer", "type").test(lambda name: str(name).lower() in ("adam", "adamw"))
        builds = min(named, read("optimizer", "params", "torch_adam").holds.negated)
        if config.loader != "trainer" and run.optimizer.is_("none") is not Truth.YES:
            builds = min(builds, Truth.MAYBE)  # An optimizer of the script's own comes first.
        if config.loader in ("trainer", "accelerate") and read("optimizer").is_(None) is Truth.YES:
            builds = min(offloads, read("zero_force_ds_cpu_optimizer", default=True).holds)  # accelerate swaps it in.
        if config.loader != "zero.Init":
            yield "CPUAdam", min(config.used.holds, builds, offloads)
            yield "FusedAdam", min(config.used.holds, builds, offloads.negated)


def sought(runs: Sequence[Run]) -> list[str]:
    """The modules to look for, besides the stack's own libraries."""
    return [*_FLASH_SUBSTITUTES, *(name for run in runs for name in libraries_of(run) if name not in MODULES)]


def missing_libraries(stack: Stack, runs: Sequence[Run], found: Collection[str]) -> Iterator[Result]:
    """`found` holds those of `sought(runs)` that the interpreter can find."""
    needs = [(run, libraries_of(run)) for run in runs]
    for name in dict.fromkeys(["torch", *stack.libraries, *(name for _, needed in needs for name in needed)]):
        library = stack.libraries.get(name)
        if library.imports is not False if library else name in found:
            continue
        truth = max((needed.get(name, Truth.NO) for _, needed in needs), default=Truth.NO)
        if name in _FLASH.values() and not library and any(module in found for module in _FLASH_SUBSTITUTES):
            truth = min(truth, Truth.MAYBE)
        yield Result(
            f"import-{name}",
            "failed",
            library.error if library else f"{name} is not installed",
            severity=severity_of(Truth.YES if name == "torch" else truth),
            runs=_entries(run for run, needed in needs if needed.get(name) is truth),
        )


def needs_gpu(run: Run) -> Truth:
    """A run is taken to need one unless it says otherwise: a job that falls back on the CPU wastes its allocation."""
    launch, arguments = run.launch, run.arguments
    choices = [arguments["use_cpu"].holds, arguments["no_cuda"].holds, arguments["accelerator"].is_("cpu")]
    if run.accelerate:
        choices += [run.accelerate.fact("use_cpu").holds, run.accelerate.fact("distributed_type").is_("MULTI_CPU")]
    if launch:
        choices.append(Truth.of("cpu" in launch.options or _devices(launch) in ("", "-1")))
    if Truth.YES in choices:
        return Truth.NO
    return Truth.MAYBE if run.uses("gloo").holds is Truth.YES else Truth.YES


def gpu_results(stack: Stack, runs: Sequence[Run], cpu: bool, variables: Mapping[str, str]) -> Iterator[Result]:
    """`cpu` says that the user asked only for what can be tried without a GPU."""
    need = max(map(needs_gpu, runs), default=Truth.YES)
    if obstacle := stack.obstacle():
        yield Result("gpu", "failed" if stack.device_error else "skipped", stack.device_error or obstacle)
    elif stack.card:
        yield Result("gpu", "passed", f"a kernel ran on {stack.device}, {stack.card.name}")
        yield from filter(None, (_gpu_count(run, len(stack.gpus), variables) for run in runs))
    elif cpu or need is Truth.NO:
        yield Result("gpu", "skipped", "--cpu was given" if cpu else "the runs ask for the CPU")
    else:
        reason = "torch sees no GPU" if stack.cuda or stack.rocm else "this torch is built without CUDA or ROCm"
        reason += f" with CUDA_VISIBLE_DEVICES={hidden}" if (hidden := variables.get("CUDA_VISIBLE_DEVICES")) else ""
        users = _entries(run for run in runs if needs_gpu(run) is need)
        yield Result("gpu", "failed", f"{reason}; --cpu tries what needs none", severity=severity_of(need), runs=users)


def _gpu_count(run: Run, gpus: int, variables: Mapping[str, str]) -> Result | None:
    launch, truth = run.launch, needs_gpu(run)
    if launch is None or truth is Truth.NO:
        return None
    setting, processes = "", processes_on_a_node(run)
    if processes != launch.local_processes.value and run.sharding.is_("none") is not Truth.NO:
        truth = Truth.MAYBE  # Tasks that train apart may share a GPU.
    devices = _devices(launch)
    if devices and devices != variables.get("CUDA_VISIBLE_DEVICES") and launch.launcher != "deepspeed":
        setting, listed = f"CUDA_VISIBLE_DEVICES={devices}", [device.strip() for device in devices.split(",")]
        if "CUDA_VISIBLE_DEVICES" in variables or not all(map(str.isdecimal, listed)):
            truth = Truth.MAYBE  # The launch may reach GPUs that are hidden from this process.
        else:  # CUDA ends the list at the first GPU that does not exist.
            gpus, processes = len(list(takewhile(lambda device: int(device) < gpus, listed))), processes or 1
    if processes is None:
        return None
    if run.arguments["ddp_backend"].is_("gloo") is Truth.YES or not (run.trains.holds is Truth.YES or launch.tool):
        truth = Truth.MAYBE  # Its processes may share a GPU.
    detail = f"processes on each node: {processes}; GPUs that they can use here: {gpus}"
    return Result(
        "gpu-count",
        "failed" if processes > gpus else "passed",
        detail,
        setting,
        severity_of(truth),
        runs=_entries([run]),
    )


def processes_on_a_node(run: Run) -> int | None:
    """Under `srun`, each task is a process, unless it is bound to GPUs of its own and sees only those."""
    if (launch := run.launch) is None:
        return None
    slurm = launch.slurm
    if slurm and slurm.srun and launch.launcher == "python" and not {"gpus-per-task", "gpu-bind"} & set(slurm.options):
        return slurm.tasks_per_node.value or launch.local_processes.value
    return launch.local_processes.value


def chosen_devices(runs: Sequence[Run]) -> str | None:
    """The CUDA_VISIBLE_DEVICES that all the runs set for themselves."""
    # DeepSpeed's launcher ignores the variable where its own flags choose.
    own = {"include", "exclude", "num_gpus", "num_nodes"}
    launches = [run.launch for run in runs]
    chosen = {
        None if not launch or (launch.launcher == "deepspeed" and own & set(launch.options)) else _devices(launch)
        for launch in launches
    }
    return chosen.pop() if len(chosen) == 1 else None


def _devices(launch: Launch) -> str | None:
    word = launch.env.get("CUDA_VISIBLE_DEVICES")
    return word.text if word else None


def severity_of(need: Truth) -> Severity:
    return "error" if need is Truth.YES else "warning"


def _entries(runs: Iterable[Run]) -> tuple[Span, ...]:
    return tuple(dict.fromkeys(run.entry for run in runs if run.entry))
