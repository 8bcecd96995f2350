"""A Triton kernel, as `torch.compile` and fused layers use. Its first launch needs a C compiler."""

import torch
import triton  # type: ignore[import-not-found]
import triton.language as tl  # type: ignore[import-not-found]

from .machine import take_device
from .outcome import Wrong


@triton.jit
def _double(values):  # type: ignore[no-untyped-def]
    places = values + tl.arange(0, 32)
    tl.store(places, 2 * tl.load(places))


def run() -> str:
    values = torch.ones(32, device=take_device())
    _double[(1,)](values)
    if values.sum().item() != 64:
        raise Wrong("the kernel's result is wrong")
    return "a kernel compiled and ran"
