"""flash-attn's kernels."""

from __future__ import annotations

from dataclasses import dataclass

from trainlint.knowledge import flash_kernels
from trainlint.model import Span
from trainlint.script.values import UNKNOWN, Call, External, Items, Unknown, Value, constant, is_none
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import any_of, or_if_none, test
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.dtypes import FORWARD, HALF, DType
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


@library.function(f"^({flash_kernels.KERNEL})$")
def _kernel(state: RunState, call: Call, name: str) -> Value:
    tensors = [call.get(*parameter) for parameter in enumerate(flash_kernels.inputs_of(name))]
    fp32 = any_of(test(dtype_of(tensor), lambda dtype: dtype is DType.fp32) for tensor in tensors)
    reach_kernel(state, call.span, fp32)
    return result_of(state, dtype_of(tensors[0]), tensors)


class KernelModule(Module):
    """flash-attn's attention cores. They have no weights, and assert that their inputs are half precision."""

    def call_forward(self, call: Call) -> Value:
        return _kernel(self.state, call, self.base)


@library.class_(f"^{flash_kernels.MODULE}$")
def _kernel_module(state: RunState, name: str) -> Module | None:
    return None if name.endswith("MHA") else KernelModule(state, name)


@library.function(f"^{flash_kernels.HUB_LOADER}$")
def _from_hub(state: RunState, call: Call, name: str) -> Value:
    return External(flash_kernels.HUB)


@library.function("transformers:fa_peft_integration_check")
def _cast_if_float32(state: RunState, call: Call, name: str) -> Value:
    """It does nothing without a target (modeling_flash_attention_utils.py, 4.57.6)."""
    tensors, target = Items(tuple(call.get(index, default=UNKNOWN) for index in range(3))), call.get(3, "target_dtype")
    if is_none(target):
        return tensors
    cast = Call([], {"dtype": or_if_none(target, UNKNOWN)}, call.site)
    is_half = constant(dtype_of(tensors.items[0])) in HALF
    return tensors if is_half else Items(tuple(state.ev.call_method(one, "to", cast) for one in tensors.items))
