"""Which probes to run: those of the given runs, or with none, one for each hazard."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, replace

from trainlint.model import Run, Severity, Truth
from trainlint.registry import apply_rules, load_rules
from trainlint.runtime.doctor.hazards import HAZARDS, Changes, Hazard
from trainlint.runtime.doctor.needs import flash_reached
from trainlint.runtime.doctor.probe import Probe
from trainlint.runtime.doctor.probes.recipe import Recipe
from trainlint.runtime.doctor.recipes import recipe_of
from trainlint.runtime.doctor.stack import Stack

HALF = ("bf16", "fp16")
USUAL_HEAD_SIZE = 128
PLAIN_STEP = "training-step"
PLAIN_FIELDS = ("sharding", "precision", "zero_init", "fsdp_dtype")
UNKNOWN_NAMES = {
    "checkpoint": "checkpoint mode",
    "frozen": "frozen weights",
    "weights": "dtype of the weights",
    "starved": "input gradients",
    "small_adapters": "size of the adapters",
}


def plan_probes(runs: Sequence[Run], stack: Stack) -> list[Probe]:
    half = "fp16" if stack.card and stack.card.bf16 is False else "bf16"
    probes = [
        Probe(f"checkpoint-{mode}", "", "numerics.checkpoint_gradients", {"mode": mode})
        for mode in ("reentrant", "non-reentrant")
    ]
    if not runs:
        probes += _hazard_probes(half)
    for run in runs:
        probes += [replace(probe, runs=(run.entry,) if run.entry else ()) for probe in _run_probes(run, half)]
    # DeepSpeed patches torch for the rest of the process, which matters where probes have to share one.
    return sorted(_merged(probes), key=lambda probe: "deepspeed" in probe.libraries)


def _hazard_probes(half: str) -> Iterator[Probe]:
    yield from (_matmul(dtype, "warning") for dtype in HALF)
    yield _flash_attention(half, USUAL_HEAD_SIZE, "warning")
    yield _scripted_rotary(half, "note")
    for hazard in HAZARDS:
        if hazard.example:
            in_half: Changes = {name: half for name, value in asdict(hazard.example).items() if value == "bf16"}
            probe = _training(hazard, replace(hazard.example, **in_half), set(PLAIN_FIELDS))
            yield replace(probe, severity="note", unknowns=())


def _run_probes(run: Run, half: str) -> Iterator[Probe]:
    recipe, unknown = recipe_of(run, apply_rules(load_rules(), run)[0])
    if "precision" in unknown and not run.precision.values:
        recipe = replace(recipe, precision=half)
    dtype = next((dtype for dtype in (recipe.precision, recipe.weights) if dtype in HALF), None)
    if dtype:
        yield _matmul(dtype, "warning" if "precision" in unknown else "error")
    yield from _attention_probes(run, dtype or half)
    hazards = [hazard for hazard in HAZARDS if hazard.present(recipe)]
    for hazard in hazards:
        yield _training(hazard, _without(recipe, [other for other in hazards if other is not hazard]), unknown)
    if not hazards:
        # No rule vouches for this step, so every setting has to be known for a failure to be certain.
        yield _training(Hazard(PLAIN_STEP, bool, tuple(item.name for item in fields(Recipe)), {}), recipe, unknown)


def _attention_probes(run: Run, dtype: str) -> Iterator[Probe]:
    reached = flash_reached(run)
    if reached < Truth.MAYBE:
        return
    head_size = run.model.head_size.value or USUAL_HEAD_SIZE
    probe = _flash_attention(dtype, head_size, "error" if reached is Truth.YES else "warning")
    if run.flash_fp32.holds is Truth.YES:
        remedy = replace(probe, setting=f"cast q, k and v to {dtype}")
        probe = replace(_flash_attention("fp32", head_size, probe.severity), remedies=(remedy,))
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


def _flash_attention(dtype: str, head_size: int, severity: Severity) -> Probe:
    setting, arguments = f"{dtype}, head size {head_size}", {"dtype": dtype, "head_size": head_size}
    return Probe("flash-attn", setting, "numerics.flash_attention", arguments, ("flash-attn",), severity)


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
