"""flash-attn's kernels."""

from __future__ import annotations

from dataclasses import dataclass

from trainlint.model import Span
from trainlint.script.values import Call, Unknown, Value, constant
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import any_of, test
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.dtypes import FORWARD, DType
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.tensors import dtype_of, result_of

GETS_FP32 = Key("the kernel call at this place gets float32", bool)


@dataclass(frozen=True)
class KernelCall:
    span: Span | None


def reach_kernel(state: RunState, span: Span | None, fp32: Value) -> None:
    if state.ev.handlers > (constant(state.ev.contexts[FORWARD]) or 0):
        fp32 = Unknown("the model catches the kernel's error")
    state.trace.record(KernelCall(span), (span,))
    state.flag(GETS_FP32.of(span), fp32)
    state.flag(keys.FLASH_FP32, fp32)


@library.function(r"^flash_attn\w*\.(.*\.)?flash_attn_(\w*func|with_kvcache)$")
def _kernel(state: RunState, call: Call, name: str) -> Value:
    names = ("qkv",) if "qkvpacked" in name else ("q", "kv") if "kvpacked" in name else ("q", "k", "v")
    tensors = [call.get(position, keyword) for position, keyword in enumerate(names)]
    reach_kernel(
        state, call.span, any_of(test(dtype_of(tensor), lambda dtype: dtype is DType.fp32) for tensor in tensors)
    )
    return result_of(state, dtype_of(tensors[0]), tensors)


class KernelModule(Module):
    """flash-attn's attention cores. They have no weights, and assert that their inputs are half precision."""

    def call_forward(self, call: Call) -> Value:
        return _kernel(self.state, call, "kvpacked" if self.base.endswith("CrossAttention") else "qkvpacked")


@library.class_("flash_attn:FlashSelfAttention", "flash_attn:FlashCrossAttention", "flash_attn:FlashAttention")
def _kernel_module(state: RunState, name: str) -> Module:
    return KernelModule(state, name)
