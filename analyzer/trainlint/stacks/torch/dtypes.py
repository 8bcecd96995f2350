"""Floating-point types and their promotion."""

from __future__ import annotations

from enum import Enum

from trainlint.model import Reason
from trainlint.script.values import Const, Either, Hidden, Unknown, Value, constant, doubt_of, each, reasons_of
from trainlint.stacks.core.state import RunState, library

AUTOCAST = Hidden("autocast's dtype, or None")
SCRIPTED = Hidden("the TorchScript function being run")
NO_GRAD = Hidden("whether gradients are off")
NEW_PARAMETERS = Hidden("the dtype that constructors default to")
LOADING = Hidden("from_pretrained is building the model")
COMPUTE = Hidden("the dtype to which a sharding engine casts parameters")
DEPTH = Hidden("how many modules' forward passes enclose this code")
FORWARD = Hidden("the outermost forward pass: how many `try` statements enclose it")
BLOCK = Hidden("the innermost checkpointed block")


class DType(Enum):
    fp32 = "float32"
    fp16 = "float16"
    bf16 = "bfloat16"
    integer = "int64"
    other = "uint8"

    def __str__(self) -> str:
        return f"torch.{self.value}"


HALF = (DType.fp16, DType.bf16)
FLOAT = (DType.fp32, *HALF)
INTEGER = Const(DType.integer)
FLOAT32 = Const(DType.fp32, (Reason("float32 is torch's default"),))

SCALAR = Unknown("a tensor with no dimensions does not widen what it is combined with")

_SPELLINGS = {
    **dict.fromkeys(("float32", "float", "fp32"), DType.fp32),
    **dict.fromkeys(("float16", "half", "fp16"), DType.fp16),
    **dict.fromkeys(("bfloat16", "bf16"), DType.bf16),
    **dict.fromkeys(("int64", "long", "int32", "int", "bool"), DType.integer),
    **dict.fromkeys(("uint8", "int8", "float64", "double", "float8_e4m3fn", "float8_e5m2"), DType.other),
}


@library.value(*(f"torch.{name}" for name in _SPELLINGS))
def _dtype(state: RunState, name: str) -> Value:
    span = state.ev.site.span if state.ev.site else None
    return Const(_SPELLINGS[name.rpartition(".")[2]], (Reason(f"{name} is chosen here", span),))


def named(name: str) -> DType | None:
    return _SPELLINGS.get(name.removeprefix("torch."))


def as_dtype(value: Value) -> Value:
    """A dtype given as an object or by name. Any other constant, such as "auto" or None, is left as it is."""

    def spell(option: Value) -> Value:
        if isinstance(option, Const) and isinstance(option.value, str) and (dtype := named(option.value)):
            return Const(dtype, option.reasons, option.literal)
        return option if isinstance(option, Const) else Unknown(doubt_of(option))

    return each(value, spell)


def promote(left: Value, right: Value) -> Value:
    if left is right:
        return left
    if isinstance(left, Either) or isinstance(right, Either):
        return each(left, lambda one: each(right, lambda other: promote(one, other)))
    for one, other in ((left, right), (right, left)):
        if one is SCALAR and constant(other) in FLOAT:
            return other
        if isinstance(one, Const) and one.value is DType.fp32:
            return one
        if isinstance(one, Const) and one.value is DType.integer:
            return other
    if not isinstance(left, Const) or not isinstance(right, Const):
        return Unknown(doubt_of(left, right))
    if left.value is right.value:
        return left
    if {left.value, right.value} == set(HALF):
        return Const(DType.fp32, (*reasons_of(left, right), Reason("float16 combined with bfloat16 gives float32")))
    return Unknown()
