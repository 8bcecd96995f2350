"""How FSDP splits a model into units, and what it refuses to put in one.

Read in distributed/fsdp of torch 1.12.0 to 2.16.0.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trainlint.model import Change, Reason, Sharder
from trainlint.script.values import (
    FALSE,
    MISSING,
    TRUE,
    UNKNOWN,
    Call,
    Native,
    Obj,
    Value,
    constant,
    is_none,
    now,
    options,
    reasons_of,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.copies import code_has
from trainlint.stacks.core.logic import all_of, any_of, convert, doubted, negation
from trainlint.stacks.core.state import RunState
from trainlint.stacks.torch.dtypes import DType, named
from trainlint.stacks.torch.layers import Embedding, Layer
from trainlint.stacks.torch.modules import OUTPUT_NEEDS_GRAD, SHARDED, Module
from trainlint.stacks.torch.shards import GATHERS, OWNER, REPLACED, Unit, report
from trainlint.stacks.torch.step import ORIGIN
from trainlint.stacks.torch.tensors import Parameter, grad_of
from trainlint.stacks.torch.wrappers import Choice

_LARGE_UNIT = 1_000_000
"""From this `min_num_params`, an adapter, a norm or a head is unlikely to be a unit of its own."""

_HAS_WEIGHTS = re.compile(r"Linear|Embedding|Conv|(Layer|Batch|Group|RMS)Norm|LSTM|GRU|RNN|Attention|Transformer")
"""The sketch gives a weight to every one of torch's layers that it does not know."""
_DTYPE_NAMES = {DType.fp32: "float32", DType.fp16: "float16", DType.bf16: "bfloat16", DType.integer: "integer"}


class Wrapping(NamedTuple):
    """What FSDP is told."""

    sharder: Sharder
    reasons: tuple[Reason, ...]
    is_unit: Choice
    """Where it is not known, a module is taken to be a unit: that can only hide a fault."""
    by_size: bool = False
    """The policy wraps only large modules, whose sizes are not known."""
    shards: Value = TRUE
    keeps_parameters: Value = UNKNOWN
    """`use_orig_params`."""
    to_keep_parameters: tuple[Change, ...] = ()
    ignored: Sequence[Parameter] = ()
    repoints: Value = FALSE
    """A library points the optimizer at the new parameters."""
    is_split: Value = TRUE


def is_large(min_num_params: Value) -> bool:
    """torch's default is a hundred million."""
    return is_none(min_num_params) or (
        isinstance(size := constant(min_num_params), int | float) and size >= _LARGE_UNIT
    )


def leaves_shards(state: RunState, strategies: Iterable[str]) -> Value:
    """Whether FSDP1 holds only shards after a backward pass. A strategy is given by name, or by accelerate's number."""
    names = {name.rpartition(".")[2].upper() for name in strategies}
    if names & {"NO_SHARD", "3"}:
        return FALSE
    keeps_whole = names & {"SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2", "HYBRID_SHARD_ZERO2", "2", "5"}
    is_unsynced = keeps_whole and code_has(state.ev, r"no_sync|accumulate\(")
    return doubted(TRUE, "a step without synchronisation leaves them whole") if is_unsynced else TRUE


def split(root: Module, wrapping: Wrapping) -> list[tuple[Module, Value, list[Parameter]]]:
    """Each unit, the root's last: its module, whether it really is one, and the weights that no other has taken."""
    units: list[tuple[Module, Value, list[Parameter]]] = []
    seen: set[Value] = set(wrapping.ignored)

    def visit(module: Module) -> list[Parameter]:
        seen.add(module)
        module.ev.write(module, SHARDED, TRUE)
        # One that is there on some paths only is left out.
        inner = [child for _, child in module.children() if isinstance(child, Module)]
        weights = [weight for child in inner if child not in seen for weight in visit(child)]
        own = [child for _, child in module.children() if isinstance(child, Parameter) and child not in seen]
        seen.update(own)
        if not isinstance(module, Layer) or _HAS_WEIGHTS.search(module.base) or not module.base.startswith("torch.nn"):
            weights += [weight for weight in own if not _is_taken(weight)]
        chosen = TRUE if module is root else wrapping.is_unit(module) if weights else FALSE
        if chosen.truth() is False:
            return weights
        units.append((module, chosen, weights))
        return []

    visit(root)
    return units


def _is_taken(weight: Parameter) -> bool:
    return any(isinstance(unit, Unit) and unit.sharder.startswith("fsdp") for unit in options(weight[OWNER]))


def shard(state: RunState, model: Value, wrapping: Wrapping, wrapper: Module | None = None) -> None:
    """FSDP2 hooks the modules themselves. FSDP1's root unit is gathered by its `wrapper` alone."""
    if not isinstance(model, Module):
        return
    ev, units = state.ev, split(model, wrapping)
    replaces = convert(
        negation(any_of((wrapping.keeps_parameters, wrapping.repoints))), lambda replaced: replaced and now()
    )
    for module, chosen, weights in units:
        # FSDP1's inner wrappers are not in the tree, so a call that goes around one is not seen.
        is_seen = chosen.truth() and (wrapper is None or module is model)
        unit = Unit(state, wrapping.sharder, wrapping.reasons, wrapping.shards if is_seen else FALSE)
        unit.take(weights)
        unit.covers, unit.is_split = module.parameters(), wrapping.is_split
        ev.write(wrapper if wrapper and module is model else module, GATHERS, unit)
        for weight in weights:
            ev.write(weight, REPLACED, replaces)
    if wrapper:
        outside = [one for module, chosen, weights in units if module is model or not chosen.truth() for one in weights]
        _share_gradient(model, outside)
        if wrapping.by_size:
            _check_flat(unit, model, outside, wrapping, doubted(TRUE, "it depends on the sizes of the modules"))
        for *_, weights in units:
            _check_flat(unit, model, weights, wrapping, TRUE)


def _share_gradient(model: Module, weights: list[Parameter]) -> None:
    """A flat parameter needs a gradient if any of its weights does."""
    trains = any_of(weight.grad for weight in weights)
    for module in model.modules() if trains.truth() is not False else ():
        if isinstance(module, Embedding) and module["weight"] in weights and not grad_of(module["weight"]).truth():
            model.ev.write(module, OUTPUT_NEEDS_GRAD, any_of((module[OUTPUT_NEEDS_GRAD], trains)))


def _check_flat(unit: Unit, model: Module, weights: list[Parameter], wrapping: Wrapping, together: Value) -> None:
    """FSDP1 makes one tensor of a unit's weights."""
    state = unit.state
    _check_dtypes(unit, model, weights, together)
    # Freezing a head freezes the embedding that it is tied to.
    tied = {weight.twin for weight in model.parameters() if not weight.grad.truth()}
    frozen = next((weight for weight in weights if weight.grad.truth() is False), None)
    trained = next((weight for weight in weights if weight.grad.truth() and weight not in tied), None)
    if frozen and trained:
        is_refused = any_of((negation(wrapping.keeps_parameters), negation(state.since("torch", "2.1"))))
        changes = () if wrapping.keeps_parameters.truth() else wrapping.to_keep_parameters
        names = f"{_name(model, frozen)} is frozen and {_name(model, trained)} is not"
        causes = (*reasons_of(is_refused)[:1], *reasons_of(frozen.grad))
        report(state, "frozen", unit, all_of(is_refused, together), *causes, detail=names, changes=changes)


def _check_dtypes(unit: Unit, model: Module, weights: Sequence[Parameter], when: Value) -> None:
    kinds = {constant(dtype): (weight, dtype) for weight in weights[::-1] if (dtype := _stored(weight, model))}
    held = [kinds[kind] for kind in _DTYPE_NAMES if kind in kinds][-2:]
    if len(held) > 1:
        names = " and ".join(f"{_name(model, weight)} is {_DTYPE_NAMES[constant(dtype)]}" for weight, dtype in held)
        causes = reasons_of(*(dtype for _, dtype in held[::-1]))
        report(unit.state, "dtypes", unit, when, *causes, detail=names)


def _stored(weight: Parameter, model: Module) -> Value:
    """bitsandbytes packs 4-bit weights into tensors of the dtype that it is told to."""
    if not weight.quantized:
        return weight["dtype"]
    origin = model.find(ORIGIN)
    if not isinstance(origin, Obj) or constant(origin[keys.MODEL_QUANTIZATION]) != "4bit":
        return UNKNOWN
    return convert(origin[keys.MODEL_QUANT_STORAGE], lambda name: DType.integer if name == "uint8" else named(name))


def check_at_first_call(module: Module) -> None:
    """FSDP2 wants one dtype in a unit: from torch 2.8, only among the weights that train."""
    unit, state = module[GATHERS], module.state

    def check(call: Call) -> None:
        if isinstance(unit, Unit) and state[keys.TRAINS] is MISSING:
            counts_frozen = state.since("torch", "2.8").truth() is False
            weights = [one for one in unit.weights if isinstance(one, Parameter) and not one.quantized]
            _check_dtypes(unit, module, [one for one in weights if counts_frozen or one.grad.truth()], TRUE)

    module.call_register_forward_pre_hook(Call([Native(check)]))


def _name(model: Module, weight: Parameter) -> str:
    """Of the layer that holds it."""
    held = ((path, name) for path, module, _ in model.walk() for name, one in module.own_parameters() if one is weight)
    path, name = next(held, (UNKNOWN, ""))
    if constant(path) is None:
        return "an adapter" if weight.kind == "adapter" else "a pretrained weight"
    return "`" + f"{constant(path)}.{name}".removesuffix(".weight").lstrip(".") + "`"
