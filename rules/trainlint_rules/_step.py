"""Conditions and remedies that the rules about a training step share."""

from collections.abc import Iterable, Iterator
from operator import not_

from trainlint.model import (
    Change,
    CheckpointUse,
    Conditions,
    DeepSpeedConfig,
    Fact,
    Finding,
    Remedy,
    RemoveKey,
    Run,
    SetKey,
    SetValue,
    Span,
    Truth,
)

CHECKPOINT_ERROR = (
    "torch.utils.checkpoint.CheckpointError: torch.utils.checkpoint: Recomputed values for the following tensors "
    "have different metadata than during the forward pass."
)
RECOMPUTE_DIFFERS = r"Recomputed values for the following tensors have different metadata"
HALF = ("fp16", "bf16")


def in_training(run: Run) -> Conditions:
    """A step's facts describe the paths on which training happens, so each fault starts from this condition."""
    conditions = Conditions()
    conditions.add(run.trains.holds, unknown="whether the run gets as far as training")
    return conditions


def checkpointed(run: Run, use: CheckpointUse, *, reentrant: bool) -> Conditions:
    """Training passes through `use` in the given mode. A line that sets the mode is cited first."""
    conditions = in_training(run)
    if reentrant:
        conditions.require(use.reentrant, "checkpointing is reentrant")
    else:
        conditions.require(use.reentrant, "checkpointing is non-reentrant", not_)
    conditions.require(use.active, "checkpointing is on")
    if len(use.reentrant.values) > 1 and use.active.holds is not Truth.YES:
        conditions.add(Truth.NO)  # It may be on or off, and in either mode: that is no evidence.
    return conditions


def under_zero3(conditions: Conditions, run: Run) -> None:
    conditions.require(run.sharding, "ZeRO stage 3 partitions the weights", lambda sharding: sharding == "zero3")


def zero3_configs(run: Run) -> list[DeepSpeedConfig]:
    """The configs that the engine may get, without those of a lower stage."""
    stages = ((config, config.root.fact("zero_optimization", "stage")) for config in run.deepspeed.alternatives)
    return [config for config, stage in stages if stage.is_(None, 0, 1, 2) is not Truth.YES]


def surest(findings: Iterable[Finding]) -> list[Finding]:
    """Of findings with one cause, the first error, or else the first."""
    return sorted(findings, key=lambda finding: finding.severity != "error")[:1]


def rewrite(fact: Fact[object], value: object) -> tuple[Change, ...]:
    """The edit that gives a setting another value; none where it is not spelt out."""
    return (SetValue(fact.literal, value),) if fact.literal else ()


def removal(*spans: Span | None) -> tuple[Change, ...]:
    """The edits that take out these settings, where they are spelt out."""
    return tuple(RemoveKey(span) for span in spans if span)


def set_argument(run: Run, name: str, value: object) -> tuple[Change, ...]:
    """The edit that sets one of the trainer's arguments, where it stands or else beside the others."""
    place = run.arguments.place
    return rewrite(run.arguments[name], value) or ((SetKey(place, (name,), value),) if place else ())


def together(title: str, *parts: tuple[Change, ...]) -> Remedy:
    """A remedy that needs every one of its parts."""
    return Remedy(title, tuple(change for part in parts for change in part) if all(parts) else ())


def non_reentrant_remedy(use: CheckpointUse) -> Remedy:
    return Remedy(f"set `{use.mode_key}` to false", use.to_non_reentrant)


def reentrant_remedies(run: Run, use: CheckpointUse) -> Iterator[Remedy]:
    """The reentrant mode, with input gradients where it would otherwise cut the blocks off."""
    if use.starved.holds < Truth.MAYBE:
        yield Remedy(f"set `{use.mode_key}` to true", use.to_reentrant)
    if use.starved.holds is not Truth.NO:
        title = f"set `{use.mode_key}` to true and call `enable_input_require_grads()`"
        yield together(title, use.to_reentrant, run.model.to_input_grads)


def stage_2_remedy(run: Run) -> Remedy:
    stages = [config.root.fact("zero_optimization", "stage") for config in zero3_configs(run)] or [run.sharding]
    return together("use ZeRO stage 2, if the model fits on one GPU", *(rewrite(stage, 2) for stage in stages))


def switch_precision(run: Run, old: str, new: str) -> Remedy:
    return together(f"train in {new} instead of {old}", set_argument(run, old, False), set_argument(run, new, True))
