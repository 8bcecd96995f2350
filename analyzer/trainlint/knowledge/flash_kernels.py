"""The ways into flash-attn's kernels, which take only half precision.

Read from flash-attn 1.0.9, 2.8.3, its hopper/ folder (version 3), 4.0.0b43 and ring-flash-attn 0.1.8. The backward
kernels are left out, since they get what the forward ones saved.
"""

from __future__ import annotations

import re

HUB = "kernels.hub"
"""Stands for the module that `kernels.get_kernel` returns."""
HUB_LOADER = r"kernels\.get_(?:local_|locked_)?kernel"
UNPAD = "flash_attn.bert_padding.unpad_input"

FUNCTION = (
    r"flash_attn_(?:(?:varlen_|unpadded_)?(?:qkvpacked_(?:split_)?|kvpacked_)?func|with_kvcache"
    r"|(?<=\b_flash_attn_)(?:varlen_)?(?:forward|fwd))\b"
)
"""How a function's name ends. Ring attention adds a prefix."""
_PACKAGE = r"(?:\w*flash_?attn\w*|hopper|kernels|transformers|vllm|yunchang)\.(?:\w+\.)*"
_FUNCTION = re.compile(rf"{_PACKAGE}\w*{FUNCTION}|(?:flash_attn(?:_\d)?_cuda|{HUB})\.(?:varlen_)?fwd")
_MODULES = {
    "FlashAttention": ("qkv",),
    "FlashSelfAttention": ("qkv",),
    "FlashCrossAttention": ("q", "kv"),
    # These project their input first. The last two use the kernel only with `use_flash_attn`.
    "FlashMHA": ("x",),
    "MHA": ("x",),
    "ParallelMHA": ("x",),
}
MODULE = rf"flash_attn\.(?:\w+\.)*({'|'.join(_MODULES)})"
KERNEL = rf"{_FUNCTION.pattern}|{MODULE}(?:\.forward)+"
"""The dotted name of anything that can be called. A module's instance goes by the name of its `forward`."""


def short_name(kernel: str) -> str:
    return kernel.replace(".forward", "").rpartition(".")[2]


def inputs_of(kernel: str) -> tuple[str, ...]:
    """The leading parameters, which hold the query, key and value."""
    name = short_name(kernel)
    if "kvpacked" in name:
        return ("qkv",) if "qkvpacked" in name else ("q", "kv")
    return _MODULES.get(name) or (("q", "k_cache", "v_cache") if name.endswith("kvcache") else ("q", "k", "v"))


def is_optional(module: str) -> bool:
    return short_name(module) in ("MHA", "ParallelMHA")
