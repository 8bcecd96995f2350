"""From the facts of a run to the recipe that imitates its training step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trainlint.model import CheckpointUse, Fact, Finding, Run, Truth
from trainlint.runtime.doctor.hazards import DTYPE_MISMATCH
from trainlint.runtime.doctor.probes.recipe import Recipe


def recipe_of(run: Run, findings: Sequence[Finding]) -> tuple[Recipe, set[str]]:
    """The recipe, and the names of the fields that the run leaves open. Those take a value that it may have."""
    facts = {**_model_facts(run), **_checkpoint_facts(run), **_sharding_facts(run, findings)}
    defaults = Recipe()
    values: dict[str, Any] = {name: _likeliest(fact, getattr(defaults, name)) for name, fact in facts.items()}
    if values["adapter"] == "other":  # Prefix tuning and the like freeze the model as LoRA does.
        values["adapter"] = "none"
    return Recipe(**values), {name for name, fact in facts.items() if not fact.known}


def _likeliest(fact: Fact[object], default: object) -> object:
    """Among several values, one that departs from the default, since the defaults are safe."""
    return next((value for value in fact.values if value != default), default)


def _model_facts(run: Run) -> dict[str, Fact[object]]:
    model = run.model
    facts: dict[str, Fact[object]] = {"precision": run.precision, "adapter": model.adapter}
    facts["weights"] = model.dtype
    if model.adapter.is_("lora", "dora") >= Truth.MAYBE:
        facts["adapter_dtype"] = model.adapter_dtype
    # Whether a scaler takes fp16 weights depends on the optimizer and not on the machine, so that is left to TL204.
    scaled = run.grad_scaler.holds is not Truth.NO and model.trainable_fp16.holds < Truth.MAYBE
    if scaled and run.sharding.is_("none", "ddp") is Truth.YES:
        facts["grad_scaler"] = run.grad_scaler
        # Code often casts just the trainable weights, and theirs is the dtype that a scaler meets.
        trainable = model.trainable_bf16.map(lambda half: "bf16" if half else "fp32")
        facts["adapter_dtype" if "adapter_dtype" in facts else "weights"] = trainable
    return facts


def _checkpoint_facts(run: Run) -> dict[str, Fact[object]]:
    uses = [use for use in run.checkpointing.uses if use.active.holds >= Truth.MAYBE and use.kind != "deepspeed"]
    if not uses:
        off = run.checkpointing.enabled.holds is Truth.NO
        return {
            "checkpoint": Fact.of("off") if off else Fact(),
            "frozen": run.model.frozen.map(lambda frozen: "other" if frozen else "none"),
        }
    use = max(uses, key=_risk)
    mode = use.reentrant.map(lambda reentrant: "reentrant" if reentrant else "non-reentrant")
    facts: dict[str, Fact[object]] = {"checkpoint": _only_if(use.active, mode), "frozen": use.frozen}
    if use.frozen.value == "none":  # Adapters outside the checkpointed blocks play no part.
        facts["adapter"] = Fact.of("none")
    elif use.frozen.value == "linear":
        facts |= _frozen_linear_facts(run)
    return facts


def _frozen_linear_facts(run: Run) -> dict[str, Fact[object]]:
    """Frozen linear layers behave as `zero.Init` and its config make them, so those must be known as well."""
    config = next(iter(run.deepspeed.configs), None)
    efficient = config.root.fact("zero_optimization", "memory_efficient_linear", default=True) if config else Fact()
    return {
        "adapter": Fact.of("none"),  # The tiny model's adapters would freeze its norms too.
        "frozen": Fact(("linear",), open=not (efficient.known and run.deepspeed.zero_init.known)),
        "efficient_linear": efficient.map(bool),
    }


def _risk(use: CheckpointUse) -> tuple[Truth, Truth]:
    return use.active.holds, use.frozen.test(lambda frozen: frozen != "none")


def _sharding_facts(run: Run, findings: Sequence[Finding]) -> dict[str, Fact[object]]:
    facts: dict[str, Fact[object]] = {"sharding": run.sharding}
    sharding = _likeliest(run.sharding, "none")
    if sharding in ("fsdp1", "fsdp2"):
        facts["fsdp_dtype"] = run.fsdp.param_dtype.map(lambda dtype: "" if dtype in (None, "fp32") else dtype)
        if sharding == "fsdp1" and run.model.adapter.is_("lora", "dora") >= Truth.MAYBE:
            facts["wraps_adapters"] = run.fsdp.wraps_adapters
    elif sharding == "zero3":
        facts["zero_init"] = run.deepspeed.zero_init
        if casts := [cast for cast in run.deepspeed.casts if cast.reached.holds >= Truth.MAYBE]:
            facts["cast"] = _only_if(casts[-1].reached, casts[-1].dtype)
        elif mismatch := next((finding for finding in findings if finding.rule == DTYPE_MISMATCH), None):
            # The tiny model's sizes say nothing of the real one's, so the rule decides whether its adapters are small.
            facts["small_adapters"] = Fact((True,), open=mismatch.severity != "error")
    return facts


def _only_if(condition: Fact[bool], fact: Fact[object]) -> Fact[object]:
    return fact if condition.holds is Truth.YES else Fact(fact.values)
