"""The libraries whose versions matter, and the other names that they go by."""

from __future__ import annotations

from packaging.utils import canonicalize_name

LIBRARIES = frozenset(
    {
        "accelerate",
        "axolotl",
        "bitsandbytes",
        "datasets",
        "deepspeed",
        "diffusers",
        "flash-attn",
        "hydra-core",
        "liger-kernel",
        "lightning",
        "llamafactory",
        "ms-swift",
        "numpy",
        "omegaconf",
        "peft",
        "setfit",
        "torch",
        "transformers",
        "triton",
        "trl",
        "unsloth",
        "unsloth-zoo",
        "xformers",
    }
)
_ALIASES = {
    "flash-attention": "flash-attn",
    "llama-factory": "llamafactory",
    "llmtuner": "llamafactory",
    "pytorch": "torch",
    "pytorch-cpu": "torch",
    "pytorch-gpu": "torch",
    "pytorch-lightning": "lightning",
}
_PACKAGES = {"ms-swift": ("swift",), "llamafactory": ("llamafactory", "llmtuner"), "flash-attn": ("flash_attn",)}


def packages_of(library: str) -> tuple[str, ...]:
    """The names that it is or was imported by."""
    return _PACKAGES.get(library, (library,))


def normalise(name: str) -> str:
    canonical = canonicalize_name(name)
    return _ALIASES.get(canonical, canonical)
