"""Which probes to run: those of the given runs, or with none, one for each hazard."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, fields, replace

from trainlint.model import Run, Severity, Truth
from trainlint.registry import apply_rules, load_rules
from trainlint.runtime.doctor.hazards import HAZARDS, Changes, Hazard
from trainlint.runtime.doctor.needs import deepspeed_ops, flash_reached, libraries_of, severity_of
from trainlint.runtime.doctor.probe import Probe
from trainlint.runtime.doctor.probes.libraries import LATER_FLASH
from trainlint.runtime.doctor.probes.recipe import Recipe
from trainlint.runtime.doctor.recipes import recipe_of
from trainlint.runtime.doctor.stack import Stack

HALF = ("bf16", "fp16")
USUAL_HEAD_SIZE = 128
PLAIN_STEP = "training-step"
DEEPSPEED_OP = "deepspeed-op"
PLAIN_FIELDS = ("sharding", "precision", "zero_init", "fsdp_dtype")
UNKNOWN_NAMES = {
    "checkpoint": "checkpoint mode",
    "frozen": "frozen weights",
    "weights": "dtype of the weights",
    "small_adapters": "size of the adapters",
}


def plan_probes(runs: Sequence[Run], stack: Stack, modules: Collection[str] = ()) -> list[Probe]:
    """`modules` are those that the interpreter can find, besides the stack's libraries."""
    half = "fp16" if stack.card and stack.card.bf16 is False else "bf16"
    probes = [
        Probe(f"checkpoint-{mode}", "", "numerics.checkpoint_gradients", {"mode": mode})
        for mode in ("reentrant", "non-reentrant")
    ]
    probes += [
        Probe("gpu-memory", "", "machine.free_memory", severity="warning", needs_gpu=True),
        Probe("shared-memory", "", "machine.shared_memory", {"folder": "/dev/shm"}, severity="warning"),
        Probe("convolution", half, "numerics.convolution", {"dtype": half}, severity="warning"),
    ]
    if "triton" in modules:
        severity = (
            severity_of(need) if (need := max(map(_uses_triton, runs), default=Truth.NO)) >= Truth.MAYBE else "note"
        )
        probes.append(Probe("triton", "", "triton_kernel.run", severity=severity, needs_gpu=True))
    if not runs:
        probes += _hazard_probes(half, stack)
    for run in runs:
        probes += [replace(probe, runs=(run.entry,) if run.entry else ()) for probe in _run_probes(run, half, stack)]
    # DeepSpeed patches torch for the rest of the process, which matters where probes have to share one.
    return sorted(_merged(probes), key=lambda probe: ("deepspeed" in probe.libraries, probe.name != DEEPSPEED_OP))


def _uses_triton(run: Run) -> Truth:
    imports = (run.uses(f"import:{package}") for package in ("triton", "liger_kernel", "unsloth"))
    asks = (run.arguments[name] for name in ("torch_compile", "use_liger_kernel"))
    return max(*(min(fact.holds, Truth.MAYBE) for fact in imports), *(fact.holds for fact in asks))


def _hazard_probes(half: str, stack: Stack) -> Iterator[Probe]:
    yield from (_matmul(dtype, "warning") for dtype in HALF)
    yield _sdpa(half, USUAL_HEAD_SIZE, "warning")
    for library in [name for name in ("flash-attn", *LATER_FLASH) if name in stack.libraries] or ["flash-attn"]:
        yield _flash_attention(library, half, USUAL_HEAD_SIZE, "warning")
    yield _quantization("note")
    yield from (_deepspeed_op(op, "note") for op in ("FusedAdam", "CPUAdam"))
    yield _scripted_rotary(half, "note")
    for hazard in HAZARDS:
        if hazard.example:
            in_half: Changes = {name: half for name, value in asdict(hazard.example).items() if value == "bf16"}
            probe = _training(hazard, replace(hazard.example, **in_half), set(PLAIN_FIELDS))
            yield replace(probe, severity="note", unknowns=())


def _run_probes(run: Run, half: str, stack: Stack) -> Iterator[Probe]:
    recipe, unknown = recipe_of(run, apply_rules(load_rules(), run)[0])
    if "precision" in unknown and not run.precision.values:
        recipe = replace(recipe, precision=half)
    dtype = next((dtype for dtype in (recipe.precision, recipe.weights) if dtype in HALF), None)
    if dtype:
        yield _matmul(dtype, "warning" if "precision" in unknown else "error")
    yield from _attention_probes(run, dtype or half, certain=bool(dtype) and "precision" not in unknown)
    if "bitsandbytes" in libraries_of(run):
        yield _quantization(severity_of(run.model.quantization.is_("4bit", "8bit")))
    for op, truth in deepspeed_ops(run):
        if truth >= Truth.MAYBE:  # A login node's compilers need not be a compute node's.
            yield _deepspeed_op(op, severity_of(truth) if stack.card else "warning")
    hazards = [hazard for hazard in HAZARDS if hazard.present(recipe)]
    for hazard in hazards:
        yield _training(hazard, _without(recipe, [other for other in hazards if other is not hazard]), unknown)
    if not hazards:
        # No rule vouches for this step, so every setting has to be known for a failure to be certain.
        yield _training(Hazard(PLAIN_STEP, bool, tuple(item.name for item in fields(Recipe)), {}), recipe, unknown)


def _attention_probes(run: Run, dtype: str, certain: bool) -> Iterator[Probe]:
    """`certain` says whether the run is known to compute in `dtype`."""
    head_size = run.model.head_size.value or USUAL_HEAD_SIZE
    if not (reached := flash_reached(run)):
        yield _sdpa(dtype, head_size, severity_of(run.model.attention.is_("sdpa")) if certain else "warning")
        return
    for library, truth in reached.items():
        probe = _flash_attention(library, dtype, head_size, severity_of(truth))
        if run.flash_fp32.holds is Truth.YES:
            remedy = replace(probe, setting=f"cast q, k and v to {dtype}")
            probe = replace(_flash_attention(library, "fp32", head_size, probe.severity), remedies=(remedy,))
        yield probe
    if run.flash_fp32.holds >= Truth.MAYBE and run.model.own_classes.holds >= Truth.MAYBE:
        yield _scripted_rotary(dtype, "note")


def _training(hazard: Hazard, recipe: Recipe, unknown: set[str]) -> Probe:
    unknowns = tuple(UNKNOWN_NAMES.get(name, name.replace("_", " ")) for name in hazard.depends if name in unknown)
    plain = Recipe(**{name: getattr(recipe, name) for name in PLAIN_FIELDS})
    return replace(
        _step(hazard.rule, recipe),
        severity="warning" if unknowns else "error",
        unknowns=unknowns,
        remedies=tuple(
            replace(_step(hazard.rule, replace(recipe, **changes)), setting=advice)
            for advice, changes in hazard.remedies.items()
        ),
        control=replace(_step(PLAIN_STEP, plain), severity="error" if unknown.isdisjoint(PLAIN_FIELDS) else "note"),
    )


def _step(name: str, recipe: Recipe) -> Probe:
    return Probe(name, str(recipe), "training.train", asdict(recipe), recipe.libraries)


def _without(recipe: Recipe, hazards: Sequence[Hazard]) -> Recipe:
    for hazard in hazards:
        recipe = replace(recipe, **next(iter(hazard.remedies.values())))
    return recipe


def _matmul(dtype: str, severity: Severity) -> Probe:
    return Probe(f"{dtype}-matmul", "", "numerics.matmul", {"dtype": dtype}, severity=severity)


def _sdpa(dtype: str, head_size: int, severity: Severity) -> Probe:
    setting, arguments = f"{dtype}, head size {head_size}", {"dtype": dtype, "head_size": head_size}
    return Probe("sdpa", setting, "numerics.sdpa", arguments, severity=severity)


def _flash_attention(library: str, dtype: str, head_size: int, severity: Severity) -> Probe:
    setting, arguments = f"{dtype}, head size {head_size}", {"library": library, "dtype": dtype, "head_size": head_size}
    return Probe(library, setting, "numerics.flash_attention", arguments, (library,), severity, needs_gpu=True)


def _quantization(severity: Severity) -> Probe:
    return Probe("bitsandbytes", "", "numerics.quantization", {}, ("bitsandbytes",), severity, needs_gpu=True)


def _deepspeed_op(name: str, severity: Severity) -> Probe:
    return Probe(DEEPSPEED_OP, name, "building.deepspeed_op", {"name": name}, ("deepspeed",), severity)


def _scripted_rotary(dtype: str, severity: Severity) -> Probe:
    name, function = "flash-attn-fp32-run", "numerics.scripted_rotary"
    remedy = Probe(name, "remove `@torch.jit.script`", function, {"dtype": dtype, "scripted": False})
    setting = f"a TorchScript rotary under {dtype} autocast"
    return Probe(name, setting, function, {"dtype": dtype, "scripted": True}, severity=severity, remedies=(remedy,))


def _merged(probes: Sequence[Probe]) -> list[Probe]:
    """Runs that ask the same question share one probe."""
    merged: dict[str, Probe] = {}
    for probe in probes:
        first = merged.setdefault(key := repr(replace(probe, runs=())), probe)
        merged[key] = replace(first, runs=tuple(dict.fromkeys((*first.runs, *probe.runs))))
    return list(merged.values())
