"""Probes that compute one thing in two ways, and compare."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .machine import DTYPES, take_device
from .outcome import Skip, Wrong
from .tiny_model import TinyModel, batch
from .wrappers import autocast

# Relative to the whole tensor's norm: a few times each format's rounding error, and far below a real fault's.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 4e-2}
MATRIX_SIZE = 128
ATTENTION_SHAPE = (2, 128, 4)
"""Batch, sequence and heads."""


def checkpoint_gradients(mode: str) -> str:
    device = take_device()

    def gradients(mode: str) -> list[torch.Tensor]:
        torch.manual_seed(0)
        model = TinyModel(mode).to(device)
        for block in model.blocks:
            block.dropout.p = 0.25  # The recompute has to draw the same mask.
        model(batch(device)).backward()
        if any(parameter.grad is None for parameter in model.parameters()):
            raise Wrong("some weights get no gradient")
        return [parameter.grad for parameter in model.parameters()]

    return _compare(gradients(mode), gradients("off"), "fp32", "the gradients without checkpointing")


def matmul(dtype: str) -> str:
    device = take_device()
    torch.manual_seed(0)
    left, right = torch.randn(2, MATRIX_SIZE, MATRIX_SIZE).to(DTYPES[dtype])
    try:
        product = left.to(device) @ right.to(device)
    except RuntimeError as error:
        if device.type == "cpu" and "not implemented" in str(error):
            raise Skip(f"this torch has no {dtype} matrix product for the CPU") from error
        raise
    return _compare([product], [left.double() @ right.double()], dtype, "a float64 product")


def _rotate(states: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    return torch.stack([states * table - states.flip(-1) * table, states * table + states.flip(-1) * table], -1)


def scripted_rotary(dtype: str, scripted: bool) -> str:
    device = take_device()
    if device.type == "cuda" and dtype == "bf16" and not torch.cuda.is_bf16_supported():
        raise Skip("this GPU has no bf16")
    if scripted and not hasattr(torch.jit, "script"):
        raise Skip("this torch has no TorchScript")
    rotate = torch.jit.script(_rotate) if scripted else _rotate
    states = torch.ones(2, 4, device=device, dtype=DTYPES[dtype])
    with autocast(device, dtype):
        result = rotate(states, states)  # One call only: a second would compile a fused kernel.
    if result.dtype == torch.float32:
        raise Wrong(f"{dtype} goes in and float32 comes out, which flash-attn refuses")
    return f"the result stays {dtype}"


def flash_attention(dtype: str, head_size: int) -> str:
    device = take_device()
    if device.type != "cuda":
        raise Skip("flash-attn needs a GPU")
    if not hasattr(torch.nn.functional, "scaled_dot_product_attention"):
        raise Skip("this torch has no SDPA to compare with")
    import flash_attn

    if not hasattr(flash_attn, "flash_attn_func"):
        raise Skip("this release of flash-attn has no flash_attn_func")
    torch.manual_seed(0)
    tensors = torch.randn(4, *ATTENTION_SHAPE, head_size, device=device).to(DTYPES[dtype])
    actual = _attend(lambda *qkv: flash_attn.flash_attn_func(*qkv, causal=True), tensors)
    return _compare(actual, _attend(_sdpa, tensors.float()), dtype, "SDPA's output and gradients")


def _sdpa(*qkv: torch.Tensor) -> torch.Tensor:
    """SDPA in flash-attn's layout, which has the sequence before the heads."""
    heads_first = [tensor.transpose(1, 2) for tensor in qkv]
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


def _attend(attention: Callable[..., torch.Tensor], tensors: torch.Tensor) -> list[torch.Tensor]:
    """The output and the gradients of q, k and v. `tensors` stacks those three and the output's gradient."""
    qkv = [tensor.clone().requires_grad_() for tensor in tensors[:3]]
    output = attention(*qkv)
    output.backward(tensors[3])
    return [output, *(tensor.grad for tensor in qkv)]


def _compare(actual: list[torch.Tensor], expected: list[torch.Tensor], dtype: str, reference: str) -> str:
    errors = [_relative_error(tensor, expected[index]) for index, tensor in enumerate(actual)]
    worst = float(torch.stack(errors).max())  # Unlike Python's max, this keeps a NaN.
    if not worst <= TOLERANCES[dtype]:
        raise Wrong(f"differs from {reference} by {worst:.1e}; the limit is {TOLERANCES[dtype]:.0e}")
    return f"within {worst:.0e} of {reference}" if worst else f"equal to {reference}"


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    actual, expected = (tensor.detach().cpu().double() for tensor in (actual, expected))
    return (actual - expected).norm() / expected.norm()
