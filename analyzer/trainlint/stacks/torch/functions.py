"""torch's free functions and context managers."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from trainlint.model import Reason
from trainlint.script.containers import List
from trainlint.script.convert import from_plain
from trainlint.script.evaluator import Evaluator
from trainlint.script.functions import Decorated, Function
from trainlint.script.objects import Instance
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Hidden,
    Items,
    Native,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    join,
    or_else,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import citing, negation, pick, truthy
from trainlint.stacks.core.state import Modelled, RunState, library
from trainlint.stacks.torch.dtypes import (
    AUTOCAST,
    DEPTH,
    FLOAT32,
    INTEGER,
    NEW_PARAMETERS,
    NO_GRAD,
    SCALAR,
    SCRIPTED,
    DType,
)
from trainlint.stacks.torch.losses import judged
from trainlint.stacks.torch.modes import GRADIENTS_SWITCHED
from trainlint.stacks.torch.tensors import NUMBER, Tensor, apply_function, dtype_of, result_of

DEFAULT_DTYPE = Key("torch.set_default_dtype", keys.float_name)
_MAY_STOP_GRADIENTS = re.compile(r"grad|infer|eval", re.IGNORECASE)
_MAY_AUTOCAST = re.compile(r"cast|amp(?![a-z])|precision|fp16|bf16|ctx|context", re.IGNORECASE)


@dataclass(slots=True, eq=False)
class Setting(Value):
    """A context manager, and a decorator, that holds one setting."""

    key: Hidden
    value: Value

    def context(self, ev: Evaluator) -> AbstractContextManager[object]:
        return ev.within(self.key, self.value)

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        return Decorated(call.get(0), self)

    def attribute(self, ev: Evaluator, name: str) -> Value | None:
        return Native(lambda call: self.escape(ev)) if name == "__enter__" else None

    def escape(self, ev: Evaluator) -> None:
        """It is entered by hand or by an `ExitStack`, and where it is left is not followed."""
        ev.hold(self.key, join((self.value, or_else(ev.contexts[self.key], NONE)), "a context is entered by hand"))


@library.function("unknown.context")
def _unknown_context(state: RunState, call: Call, name: str) -> Value:
    if _MAY_STOP_GRADIENTS.search(constant(call.get(0))):
        state.note(GRADIENTS_SWITCHED, TRUE)
    if not _MAY_AUTOCAST.search(constant(call.get(0))):
        return NONE
    setting = Unknown("a context manager that is not followed may turn autocast on")
    if state.ev.contexts[DEPTH] is MISSING:
        state.note(keys.AUTOCAST, state.get(keys.AUTOCAST, setting))
    return Setting(AUTOCAST, setting)


def default_dtype(state: RunState) -> Value:
    return or_else(state.ev.contexts[NEW_PARAMETERS], state.get(DEFAULT_DTYPE, FLOAT32))


def chosen_dtype(state: RunState, call: Call, default: Value | None = None) -> Value:
    fallback = default or default_dtype(state)
    return each(call.get(None, "dtype"), lambda dtype: fallback if is_none(dtype) else dtype)


@library.function("torch.set_default_dtype", "torch.set_default_tensor_type")
def _set_default_dtype(state: RunState, call: Call, name: str) -> None:
    state.note(DEFAULT_DTYPE, call.get(0) if name.endswith("dtype") else UNKNOWN)


@library.function("torch.autocast", "torch.amp.autocast", "torch.cuda.amp.autocast")
def _autocast(state: RunState, call: Call, name: str) -> Value:
    legacy = "cuda" in name
    given = call.get(1, "dtype")
    dtype = each(given, lambda dtype: Const(DType.fp16) if is_none(dtype) else dtype)
    dtype = citing(dtype, Reason("autocast is on", call.span), first=True)
    enabled = call.get(0 if legacy else 2, "enabled", FALSE if constant(given) is DType.fp32 else TRUE)
    setting = pick(enabled, dtype, NONE)
    state.note(keys.AUTOCAST, setting)
    return Setting(AUTOCAST, setting)


@dataclass(slots=True, eq=False)
class _CastingInputs(Decorated):
    """`custom_fwd(cast_inputs=...)`. Its manager holds the dtype."""

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        def cast(value: Value) -> Value:
            if not isinstance(value, Tensor) or constant(value.dtype) is DType.integer:
                return value
            return value.like(pick(ev.contexts[AUTOCAST], self.manager, value.dtype))

        arguments = [each(argument, cast) for argument in call.args]
        with ev.within(AUTOCAST, NONE):
            return ev.call(self.function, call.with_args(arguments))


@library.function("torch:custom_fwd")
def _custom_forward(state: RunState, call: Call, name: str) -> Value:
    dtype = call.get(None, "cast_inputs")
    return UNKNOWN if is_none(dtype) else Native(lambda decorating: _CastingInputs(decorating.get(0), dtype))


class _AutogradFunction(Modelled):
    """Its forward pass is followed for the dtypes. Its backward pass is not, so the need for a gradient is lost."""

    def class_attribute(self, name: str) -> Value | None:
        return Native(self._apply) if name == "apply" and self.overrides("forward") else None

    def _apply(self, call: Call) -> Value:
        ev, context = self.ev, [] if self.overrides("setup_context") else [Instance(self.ev)]
        ev.lost_calls += 1
        with ev.within(NO_GRAD, TRUE):
            output = ev.call_method(self.cls or UNKNOWN, "forward", call.with_args([*context, *call.args]))
        return each(output, self._detached)

    def _detached(self, output: Value) -> Value:
        if isinstance(output, Items):
            return replace(output, items=tuple(each(item, self._detached) for item in output.items))
        return Tensor(self.state, output.dtype, UNKNOWN) if isinstance(output, Tensor) else output


@library.class_("torch.autograd.Function", "torch.autograd.function.Function")
def _autograd_function(state: RunState, name: str) -> Modelled:
    return _AutogradFunction(state, name)


@library.function(r"^apex\.(amp\.initialize|fp16_utils\.\w+)$")
def _apex(state: RunState, call: Call, name: str) -> Value:
    return state.ev.not_followed(call, "apex casts the model")


@library.function("torch.set_autocast_enabled")
def _set_autocast(state: RunState, call: Call, name: str) -> None:
    state.ev.hold(AUTOCAST, Unknown("autocast is switched by hand"))


@library.function("torch.is_autocast_enabled")
def _autocast_enabled(state: RunState, call: Call, name: str) -> Value:
    return truthy(state.ev.contexts[AUTOCAST])


@library.function("torch.get_autocast_gpu_dtype", "torch.get_autocast_dtype")
def _autocast_dtype(state: RunState, call: Call, name: str) -> Value:
    return each(state.ev.contexts[AUTOCAST], lambda dtype: Const(DType.fp16) if dtype.truth() is False else dtype)


@library.function("torch.no_grad", "torch.inference_mode", "torch.enable_grad", "torch.set_grad_enabled")
def _gradients(state: RunState, call: Call, name: str) -> Value:
    off = negation(call.get(0, "mode")) if name.endswith("enabled") else Const(not name.endswith("enable_grad"))
    if name.endswith("inference_mode") and not isinstance(call.get(0), Function):
        off = truthy(call.get(0, "mode", TRUE))
    setting = Setting(NO_GRAD, citing(off, Reason("this turns autograd off", call.span), first=True))
    if name.endswith("enabled"):
        state.note(GRADIENTS_SWITCHED, TRUE)  # It needs no `with`.
    return setting.invoke(state.ev, call) if isinstance(call.get(0), Function) else setting


@library.function("torch.is_grad_enabled")
def _grad_enabled(state: RunState, call: Call, name: str) -> Value:
    return negation(state.ev.contexts[NO_GRAD])


@library.function("torch.jit.script")
def _script(state: RunState, call: Call, name: str) -> Value:
    if not isinstance(call.get(0), Function) or constant(state.ev.environment["PYTORCH_JIT"]) == "0":
        return call.get(0)
    reason = Reason("under autocast, TorchScript does this function's arithmetic in float32", call.span)
    return Decorated(call.get(0), Setting(SCRIPTED, Const(True, (reason,))))


@library.function("torch.compile")
def _compile(state: RunState, call: Call, name: str) -> Value:
    return call.get(0, "model", UNKNOWN)


@library.function("torch.cuda.is_available", "torch.distributed.is_available")
def _has_gpu(state: RunState, call: Call, name: str) -> Value:
    return TRUE


@library.function("torch.jit.is_scripting", "torch.jit.is_tracing", "torch.backends.mps.is_available")
def _not_so(state: RunState, call: Call, name: str) -> Value:
    return FALSE


@library.function("torch.cuda.device_count")
def _device_count(state: RunState, call: Call, name: str) -> Value:
    visible = state.plan.launch.visible_gpus if state.plan.launch else None
    if visible and visible.known:
        return Const(visible.value, visible.reasons)
    return Unknown("it depends on how many GPUs the machine has", exists=True)


@library.function("torch.cuda.get_device_capability", "torch.cuda.is_bf16_supported")
def _capability(state: RunState, call: Call, name: str) -> Value:
    gpu = state.plan.gpu.value
    if gpu and gpu.capability and name.endswith("capability"):
        return from_plain(gpu.capability, state.plan.gpu.reasons)
    # For an older card the answer depends on whether torch counts emulation.
    if gpu and gpu.capability and gpu.capability >= (8, 0):
        return Const(True, state.plan.gpu.reasons)
    return Unknown("it depends on the GPU; name it with --gpu", exists=True)


@library.function("torch.device", "torch.cuda.current_device", "torch.finfo")
def _device(state: RunState, call: Call, name: str) -> Value:
    if name != "torch.finfo":
        state.note(keys.CALL.of(("device", call.site)), call)
    return NUMBER


@library.function(r"^torch\.(empty|zeros|ones|full|rand|randn|eye|linspace)$")
def _create(state: RunState, call: Call, name: str) -> Value:
    shape = call.get(0, "size")
    is_scalar = isinstance(shape, Items | List) and state.ev.elements(shape).truth() is False
    return _leaf(state, SCALAR if is_scalar else chosen_dtype(state, call), call)


@library.function(r"^torch\.\w+_like$")
def _create_like(state: RunState, call: Call, name: str) -> Value:
    return _leaf(state, chosen_dtype(state, call, dtype_of(call.get(0))), call)


@library.function("torch.randint", "torch.randperm", "torch.LongTensor")
def _create_integers(state: RunState, call: Call, name: str) -> Value:
    return Tensor(state, INTEGER)


@library.function("torch.arange", "torch.tensor", "torch.as_tensor", "torch.from_numpy")
def _create_from_data(state: RunState, call: Call, name: str) -> Value:
    if name.endswith("arange"):
        return _leaf(state, chosen_dtype(state, call, UNKNOWN), call)
    return _leaf(state, SCALAR if isinstance(call.get(0), Const) else UNKNOWN, call)


@library.function("torch.autograd.Variable")
def _variable(state: RunState, call: Call, name: str) -> Value:
    is_leaf = call.get(None, "requires_grad").truth()
    return _leaf(state, dtype_of(call.get(0)), call) if is_leaf else state.ev.outside(call, name)


def _leaf(state: RunState, dtype: Value, call: Call) -> Tensor:
    tensor = Tensor(state, dtype)
    if "requires_grad" in call.keywords:
        tensor.require_grad(call.keywords["requires_grad"])
    return tensor


@library.function("einops.rearrange", "einops.repeat", "flash_attn:index_first_axis", "flash_attn:pad_input")
@library.function("transformers:repeat_kv", "transformers:rotate_half")
def _reshape(state: RunState, call: Call, name: str) -> Value:
    return result_of(state, dtype_of(call.get(0)), [call.get(0)])


@library.function("flash_attn:unpad_input")
def _unpad(state: RunState, call: Call, name: str) -> Value:
    return _Unpadded(_reshape(state, call, name))


@dataclass(slots=True, eq=False)
class _Unpadded(Value):
    """The tensor, then index data of which there is more or less by release."""

    tensor: Value

    def elements(self, ev: Evaluator) -> Items:
        return Items((self.tensor,), sampled=True)


@library.function("transformers:apply_rotary_pos_emb")
def _rotate(state: RunState, call: Call, name: str) -> Value:
    rotated = (call.get(0), call.get(1))
    return Items(
        tuple(each(x, lambda x: x.operate(state.ev, "Mult", call.get(2, default=UNKNOWN)) or UNKNOWN) for x in rotated)
    )


@library.function(r"^torch\.(nn\.functional\.)?(?!save$|load$|is_|set_|get_|manual_seed$)[a-z_]+(pool[123]d)?$")
def _operation(state: RunState, call: Call, name: str) -> Value:
    short = name.rpartition(".")[2]
    return judged(state, short, call, apply_function(state, short, call))
