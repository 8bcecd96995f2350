"""The settings under which a training step is known to break on some stacks. Whether it does is for a probe to say."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trainlint.runtime.doctor.probes.recipe import Recipe

Changes = Mapping[str, Any]

DTYPE_MISMATCH = "zero3-dtype-mismatch"


@dataclass(frozen=True)
class Hazard:
    rule: str
    present: Callable[[Recipe], object]
    depends: tuple[str, ...]
    """The fields of a recipe that must be known for a failed probe to be the run's failure too."""
    remedies: Mapping[str, Changes]
    """Best first. The first one also takes the hazard away while another is probed."""
    example: Recipe | None = None
    """What is probed where no run is given."""


HAZARDS = (
    Hazard(
        "zero3-non-reentrant-checkpoint",
        lambda r: r.zero_stage == 3 and r.checkpoint == "non-reentrant" and (r.adapter, r.frozen) != ("none", "none"),
        ("sharding", "checkpoint", "frozen"),
        {
            "set `use_reentrant` to true": {"checkpoint": "reentrant"},
            "use ZeRO stage 2": {"sharding": "zero2", "zero_init": False},
        },
        Recipe("zero3", frozen="other", checkpoint="non-reentrant", zero_init=True),
    ),
    Hazard(
        "fsdp-recompute-mismatch",
        lambda r: r.sharding == "fsdp1" and r.adapter == "dora" and r.fsdp_dtype and r.wraps_adapters,
        ("sharding", "checkpoint", "adapter", "adapter_dtype", "fsdp_dtype", "wraps_adapters"),
        {
            "wrap whole layers only, with `use_orig_params`": {"wraps_adapters": False},
            "use plain LoRA": {"adapter": "lora"},
        },
        Recipe("fsdp1", adapter="dora", checkpoint="non-reentrant", fsdp_dtype="bf16", wraps_adapters=True),
    ),
    Hazard(
        DTYPE_MISMATCH,
        lambda r: r.zero_stage == 3 and r.cast,
        ("sharding", "precision", "zero_init", "cast"),
        {"drop the cast": {"cast": ""}},
        Recipe("zero3", precision="fp32", zero_init=True, cast="fp16"),
    ),
    Hazard(
        DTYPE_MISMATCH,
        lambda r: r.zero_stage == 3 and r.small_adapters,
        ("small_adapters",),
        {"set `stage3_param_persistence_threshold` to 0": {"small_adapters": False}},
    ),
    Hazard(
        "grad-scaler-bf16-params",
        lambda r: r.grad_scaler and r.trainable_dtype == "bf16",
        ("grad_scaler", "weights", "adapter", "adapter_dtype"),
        {"keep the trainable weights in fp32": {"weights": "fp32", "adapter_dtype": "fp32"}},
    ),
)
