"""Whether the machine has what the runs need before any step: their libraries, and enough GPUs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile

from trainlint.model import Launch, Run, Severity, Span, Truth
from trainlint.runtime.doctor.probe import Result
from trainlint.runtime.doctor.probes.libraries import MODULES
from trainlint.runtime.doctor.stack import Stack

_FLASH_SUBSTITUTES = ("kernels", "flash_attn_interface", "flash_attn")
"""transformers falls back on `kernels`. The others are flash-attn 3 and 4."""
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
            name = "flash-attn" if name == "flash_attn" else name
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
        ("flash-attn", flash_reached(run)),
    ):
        found[name] = max(truth, found.get(name, Truth.NO))
    return {name: truth for name, truth in found.items() if truth >= Truth.MAYBE}


def flash_reached(run: Run) -> Truth:
    return max([run.model.attention.is_("flash_attention_2"), *(use.reached.holds for use in run.flash_calls)])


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
        if name == "flash-attn" and not library and any(module in found for module in _FLASH_SUBSTITUTES):
            truth = Truth.MAYBE
        yield Result(
            f"import-{name}",
            "failed",
            library.error if library else f"{name} is not installed",
            severity=_severity(Truth.YES if name == "torch" else truth),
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
        users = _entries(run for run in runs if needs_gpu(run) is need)
        yield Result("gpu", "failed", f"{reason}; --cpu tries what needs none", severity=_severity(need), runs=users)


def _gpu_count(run: Run, gpus: int, variables: Mapping[str, str]) -> Result | None:
    launch, truth = run.launch, needs_gpu(run)
    if launch is None or truth is Truth.NO:
        return None
    setting, processes = "", launch.local_processes.value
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
        "gpu-count", "failed" if processes > gpus else "passed", detail, setting, _severity(truth), runs=_entries([run])
    )


def _devices(launch: Launch) -> str | None:
    word = launch.env.get("CUDA_VISIBLE_DEVICES")
    return word.text if word else None


def _severity(need: Truth) -> Severity:
    return "error" if need is Truth.YES else "warning"


def _entries(runs: Iterable[Run]) -> tuple[Span, ...]:
    return tuple(dict.fromkeys(run.entry for run in runs if run.entry))
