"""Probes that compute one thing in two ways, and compare."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator

import torch

from .libraries import MODULES
from .machine import DTYPES, take_device
from .outcome import Skip, Wrong
from .tiny_model import TinyModel, batch
from .wrappers import autocast

# Relative to the whole tensor's norm: a few times each format's rounding error, and far below a real fault's.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 4e-2, "nf4": 0.2}
MATRIX_SIZE = 128
ATTENTION_SHAPE = (2, 128, 4)
"""Batch, sequence and heads."""

Operation = Callable[..., torch.Tensor]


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
    torch.manual_seed(0)
    left, right = torch.randn(2, MATRIX_SIZE, MATRIX_SIZE).to(DTYPES[dtype])
    with _cpu_may_lack(dtype) as device:
        product = left.to(device) @ right.to(device)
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


def flash_attention(library: str, dtype: str, head_size: int) -> str:
    kernel = getattr(importlib.import_module(MODULES[library]), "flash_attn_func", None)
    if kernel is None:
        raise Skip(f"this release of {library} has no flash_attn_func")

    def attention(*qkv: torch.Tensor) -> torch.Tensor:
        result = kernel(*qkv, causal=True)
        return result[0] if isinstance(result, tuple) else result  # Later generations add the softmax's sums.

    return _against_float32(attention, (*ATTENTION_SHAPE, head_size), dtype, _sdpa)


def sdpa(dtype: str, head_size: int) -> str:
    return _against_float32(_sdpa, (*ATTENTION_SHAPE, head_size), dtype, _sdpa)


def convolution(dtype: str) -> str:
    def convolve(images: torch.Tensor, weights: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.conv2d(images, weights[..., :3, :3], padding=1) + residual

    return _against_float32(convolve, (8, 8, 16, 16), dtype, convolve)


def quantization() -> str:
    """bitsandbytes imports even where its CUDA library does not load, and raises at the first kernel."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    torch.manual_seed(0)
    weights = torch.randn(MATRIX_SIZE, MATRIX_SIZE, device=take_device()).half()
    restored = dequantize_4bit(*quantize_4bit(weights, quant_type="nf4"))
    return _compare([restored], [weights], "nf4", "the weights before quantization")


def _sdpa(*qkv: torch.Tensor) -> torch.Tensor:
    """SDPA in flash-attn's layout, which has the sequence before the heads."""
    if not hasattr(torch.nn.functional, "scaled_dot_product_attention"):
        raise Skip("this torch has no SDPA")
    heads_first = [tensor.transpose(1, 2) for tensor in qkv]
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


def _against_float32(operation: Operation, shape: tuple[int, ...], dtype: str, reference: Operation) -> str:
    """Compare the output and gradients of an operation on three tensors with those that the CPU gives."""

    def run(operation: Operation, tensors: torch.Tensor) -> list[torch.Tensor]:
        inputs = [tensor.clone().requires_grad_() for tensor in tensors[:3]]
        output = operation(*inputs)
        output.backward(tensors[3])
        return [output, *(tensor.grad for tensor in inputs)]

    torch.manual_seed(0)
    tensors = torch.randn(4, *shape).to(DTYPES[dtype])
    expected = run(reference, tensors.float())
    with _cpu_may_lack(dtype) as device:
        return _compare(run(operation, tensors.to(device)), expected, dtype, "the float32 output and gradients")


@contextlib.contextmanager
def _cpu_may_lack(dtype: str) -> Iterator[torch.device]:
    device = take_device()
    try:
        yield device
    except RuntimeError as error:
        if device.type == "cpu":
            raise Skip(f"this torch cannot do it in {dtype} on the CPU: {error}") from error
        raise


def _compare(actual: list[torch.Tensor], expected: list[torch.Tensor], dtype: str, reference: str) -> str:
    errors = [_relative_error(tensor, expected[index]) for index, tensor in enumerate(actual)]
    worst = float(torch.stack(errors).max())  # Unlike Python's max, this keeps a NaN.
    if not worst <= TOLERANCES[dtype]:
        raise Wrong(f"differs from {reference} by {worst:.1e}; the limit is {TOLERANCES[dtype]:.0e}")
    return f"within {worst:.0e} of {reference}" if worst else f"equal to {reference}"


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    actual, expected = (tensor.detach().cpu().double() for tensor in (actual, expected))
    return (actual - expected).norm() / expected.norm()
