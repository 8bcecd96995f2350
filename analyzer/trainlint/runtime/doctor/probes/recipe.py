"""What a training probe trains, and how. Both processes use this module."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """The settings of a run that decide whether its step works, in the words of `trainlint.model`."""

    sharding: str = "none"
    precision: str = "bf16"
    weights: str = "fp32"
    """The dtype that the model is loaded in. DeepSpeed chooses its own."""
    adapter: str = "none"
    """"none", "lora" or "dora"."""
    adapter_dtype: str = "fp32"
    frozen: str = "none"
    """The frozen weights in each block, where there is no adapter: "none", "linear" or "other"."""
    checkpoint: str = "off"
    """"off", "reentrant" or "non-reentrant"."""
    zero_init: bool = False
    efficient_linear: bool = True
    """`zero.Init` swaps in its own linear function."""
    cast: str = ""
    """The dtype that the model is cast to after `zero.Init` has partitioned it."""
    small_adapters: bool = False
    """The adapters lie under ZeRO-3's persistence threshold."""
    fsdp_dtype: str = ""
    """The parameter dtype of FSDP's mixed-precision policy."""
    wraps_adapters: bool = False
    grad_scaler: bool = False

    @property
    def zero_stage(self) -> int | None:
        return int(self.sharding[-1]) if self.sharding.startswith("zero") else None

    @property
    def trainable_dtype(self) -> str:
        return self.weights if self.adapter == "none" else self.adapter_dtype

    @property
    def needs_peer(self) -> bool:
        """Whether the point is an all-gather, which DeepSpeed can skip where there is one rank."""
        return self.zero_stage == 3 and bool(self.cast or self.small_adapters)

    @property
    def libraries(self) -> tuple[str, ...]:
        needed = {"deepspeed": self.zero_stage is not None, "peft": self.adapter != "none"}
        return tuple(library for library in needed if needed[library])

    def __str__(self) -> str:
        sharding = {"none": ""}.get(self.sharding, self.sharding.upper().replace("ZERO", "ZeRO-"))
        adapter = {"lora": "LoRA", "dora": "DoRA"}.get(self.adapter)
        tuning = "full fine-tune" if self.frozen == "none" else "frozen weights"
        parts = [
            sharding,
            self.precision,
            f"{adapter} in {self.adapter_dtype}" if adapter else tuning,
            "no checkpointing" if self.checkpoint == "off" else f"{self.checkpoint} checkpointing",
            self.cast and f"cast to {self.cast} after partitioning",
            self.small_adapters and "persistent adapters",
            self.wraps_adapters and "adapters wrapped apart",
            self.grad_scaler and "gradient scaler" + ("" if adapter else f" over {self.weights} weights"),
        ]
        return ", ".join(part for part in parts if part)
