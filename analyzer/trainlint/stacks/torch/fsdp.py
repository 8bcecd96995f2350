"""FSDP as a script applies it: the FSDP1 wrapper, and FSDP2's `fully_shard`."""

from __future__ import annotations

from dataclasses import dataclass

from trainlint.model import Reason, SetKey, SetValue
from trainlint.script.containers import List
from trainlint.script.evaluator import Evaluator
from trainlint.script.functions import Partial
from trainlint.script.objects import Record
from trainlint.script.values import (
    FALSE,
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    External,
    Hidden,
    Native,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    options,
    or_else,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import all_of, by_default, citing, doubted, pick, test, truthy
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch import checkpoint, shards, units
from trainlint.stacks.torch.distributed import Engine
from trainlint.stacks.torch.dtypes import COMPUTE, HALF, DType
from trainlint.stacks.torch.functions import Setting
from trainlint.stacks.torch.modules import AROUND, HOOKS, Module
from trainlint.stacks.torch.tensors import Parameter, Tensor, dtype_of, open_block
from trainlint.stacks.torch.wrappers import PEFT_WRAP_POLICY, chosen_by

_BY_SIZE = External("torch.distributed.fsdp.wrap.size_based_auto_wrap_policy")
_STATE_DICT_TYPE = Hidden("the kind of state dict that FSDP1 gives, inside `state_dict_type`")
_SPLITTING = Unknown("it depends on the device mesh", exists=True)
_IN_UNIT = Hidden("inside the forward pass of a module that FSDP2 has sharded")
_SET_STATE_DICT_TYPE = Key[object]("the kind that `set_state_dict_type` has chosen")


@library.function("torch:MixedPrecision", "torch:MixedPrecisionPolicy")
def _policy(state: RunState, call: Call, name: str) -> Value:
    policy = Record(state.ev, name)
    policy.slots.update(param_dtype=call.get(0, "param_dtype"), output_dtype=call.get(None, "output_dtype"))
    return policy


def _policy_field(state: RunState, policy: Value, name: str) -> Value:
    return each(policy, lambda option: NONE if is_none(option) else state.ev.attribute(option, name))


class Flattened(Engine):
    """FSDP1's root. It gathers its own unit when it is called, and hands other methods on to the bare model."""

    def call_state_dict(self, call: Call) -> Value:
        if isinstance(unit := self[shards.GATHERS], shards.Unit):
            unit.leave()
        kind = or_else(self.ev.contexts[_STATE_DICT_TYPE], self.state[_SET_STATE_DICT_TYPE])
        is_partial = isinstance(kind, External) and kind.name.endswith((".LOCAL_STATE_DICT", ".SHARDED_STATE_DICT"))
        return self.ev.call_method(self.inner, "state_dict", call) if is_partial else super().call_state_dict(call)

    def call_forward(self, call: Call) -> Value:
        shards.gather(self)
        return super().call_forward(call)

    def call_summon_full_params(self, call: Call) -> Value:
        return Setting(shards.GATHERED, TRUE)

    def call_state_dict_type(self, call: Call) -> Value:
        return Setting(_STATE_DICT_TYPE, call.get(1, "state_dict_type"))

    def call_set_state_dict_type(self, call: Call) -> None:
        self.state.note(_SET_STATE_DICT_TYPE, call.get(1, "state_dict_type"))


@library.function(r"^torch\..*\.FullyShardedDataParallel\.(summon_full_params|(set_)?state_dict_type)$")
def _static_method(state: RunState, call: Call, name: str) -> Value:
    return state.ev.call_method(Flattened(state, name), name.rpartition(".")[2], call)


@library.function("torch:FullyShardedDataParallel")
def _fsdp1(state: RunState, call: Call, name: str) -> Value:
    engine = Flattened(state, name)
    engine.compute = _policy_field(state, call.get(None, "mixed_precision"), "param_dtype")
    policy = call.get(None, "auto_wrap_policy")
    state.note(keys.SHARDING, state.here("fsdp1", "the model is wrapped in FSDP", call.span))
    state.note(keys.FSDP_PARAM_DTYPE, engine.compute)
    state.note(keys.FSDP_WRAPS_ADAPTERS, each(policy, lambda option: _wraps_adapters(state, option, call)))
    ignored = _ignored(state, call, "ignored_modules", "ignored_states", "ignored_parameters")
    if ignored is not None:
        keeps = call.get(None, "use_orig_params", by_default(False, "`use_orig_params` is off by default"))
        literal = keeps.literal if isinstance(keeps, Const) else None
        by_size = isinstance(policy, Partial) and policy.function == _BY_SIZE
        strategy = each(call.get(2, "sharding_strategy"), lambda given: _shards(state, given))
        wrapping = units.Wrapping(
            "fsdp1",
            (Reason("FSDP shards the model here", call.span),),
            (lambda _: FALSE) if is_none(policy) else (lambda _: UNKNOWN) if by_size else chosen_by(state, policy),
            isinstance(policy, Partial) and by_size and units.is_large(policy.bound.get(None, "min_num_params")),
            all_of(strategy, _splits(call, "process_group", "device_mesh")),
            truthy(keeps),
            (SetValue(literal, True),)
            if literal
            else (SetKey(call.span, ("use_orig_params",), True),)
            if call.span
            else (),
            ignored,
        )
        units.shard(state, call.get(0, "module"), wrapping, engine)
    return engine.wrap(call.get(0, "module"))


def _shards(state: RunState, strategy: Value) -> Value:
    if isinstance(strategy, External):
        return units.leaves_shards(state, [strategy.name])
    return TRUE if is_none(strategy) else doubted(TRUE, "the sharding strategy is not known")


def _splits(call: Call, *keywords: str) -> Value:
    is_sure = all(is_none(given := call.get(None, name)) or given is _SPLITTING for name in keywords)
    return TRUE if is_sure else doubted(TRUE, "the group that it is sharded over may have one rank")


def _ignored(state: RunState, call: Call, *keywords: str) -> list[Parameter] | None:
    """The weights that FSDP is told to leave alone; None where they are not known."""
    listed = [state.ev.elements(given) for name in keywords if not is_none(given := call.get(None, name))]
    items = [item for one in listed for item in one.items]
    if not all(one.exact for one in listed) or not all(isinstance(item, Module | Parameter) for item in items):
        return None
    held = [weight for item in items if isinstance(item, Module) for weight in item.parameters()]
    return held + [item for item in items if isinstance(item, Parameter)]


def _wraps_adapters(state: RunState, policy: Value, call: Call) -> Value:
    if policy == PEFT_WRAP_POLICY:
        return state.here(True, "peft's wrap policy makes each adapter a unit", call.span)
    function = policy.function if isinstance(policy, Partial) else policy
    by_layer = isinstance(function, External) and function.name.endswith("transformer_auto_wrap_policy")
    return FALSE if by_layer or is_none(policy) else UNKNOWN


@dataclass(slots=True, eq=False)
class _Unit(Value):
    """What FSDP2 does around a sharded module's forward pass."""

    state: RunState
    compute: Value
    output: Value
    reshards: bool
    """After its forward pass, unless it is the root."""

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        module, *arguments = call.args
        assert isinstance(module, Module)
        casts = test(self.compute, lambda dtype: dtype in HALF)
        block = open_block(self.state)
        if block and module in block.modules and arguments:
            is_fp32 = test(dtype_of(arguments[0]), lambda dtype: dtype is DType.fp32)
            self.state.flag(checkpoint.RECAST_INPUTS.of(block.use), all_of(is_fp32, casts))
        arguments = [_recast(argument, pick(casts, self.compute, NONE)) for argument in arguments]
        with ev.within(COMPUTE, pick(casts, self.compute, ev.contexts[COMPUTE])), ev.within(_IN_UNIT, TRUE):
            output = _recast(module.forward(call.with_args(arguments)), self.output)
        is_done = self.reshards and ev.contexts[_IN_UNIT] is TRUE and HOOKS not in module.slots
        if is_done and isinstance(unit := module[shards.GATHERS], shards.Unit):
            unit.leave()
        return output


def _recast(value: Value, dtype: Value) -> Value:
    if not isinstance(value, Tensor) or is_none(dtype) or test(value.dtype, lambda d: d is DType.integer).truth():
        return value
    return value.like(each(dtype, lambda option: value.dtype if is_none(option) else option))


@library.function("torch:fully_shard")
def _fsdp2(state: RunState, call: Call, name: str) -> Value:
    policy, reason = call.get(None, "mp_policy"), Reason("FSDP2 shards this module", call.span)
    compute = citing(_policy_field(state, policy, "param_dtype"), reason)
    state.note(keys.SHARDING, Const("fsdp2", (reason,)))
    state.note(keys.FSDP_PARAM_DTYPE, compute)
    state.note(keys.FSDP_WRAPS_ADAPTERS, FALSE)
    given, is_split = call.get(0, "module"), _splits(call, "mesh")
    reshards = constant(call.get(None, "reshard_after_forward", TRUE)) is True and isinstance(given, Module)
    for module in state.ev.elements(given).items if isinstance(given, List) else options(given):
        if isinstance(module, Module):
            around = _Unit(state, compute, _policy_field(state, policy, "output_dtype"), reshards)
            state.ev.write(module, AROUND, around)
            if (ignored := _ignored(state, call, "ignored_params")) is not None:
                wrapping = units.Wrapping("fsdp2", (reason,), lambda _: FALSE, keeps_parameters=FALSE, ignored=ignored)
                # The modules of a list are gathered together, by whichever is called first.
                units.shard(state, module, wrapping._replace(shards=Const(module is given), is_split=is_split))
                units.check_at_first_call(module)
    return call.get(0, "module")


@library.function("torch:init_device_mesh")
def _mesh(state: RunState, call: Call, name: str) -> Value:
    """A mesh of one dimension spans every rank, and one of two shards along the second."""
    shape = state.ev.elements(call.get(1, "mesh_shape"))
    is_wide = len(shape.items) == 2 and isinstance(size := constant(shape.items[1]), int) and size > 1
    return _SPLITTING if shape.exact and (len(shape.items) == 1 or is_wide) else state.ev.outside(call, name)


@library.function("torch:register_fsdp_forward_method")
def _register_method(state: RunState, call: Call, name: str) -> None:
    module, method = call.get(0, "module"), constant(call.get(1, "method_name"))
    if isinstance(module, Module) and isinstance(method, str):
        plain = state.ev.attribute(module, method)

        def gathering(given: Call) -> Value:
            shards.gather(module)
            return state.ev.call(plain, given)

        state.ev.write(module, method, Native(gathering))
    else:
        module.escape(state.ev)
