"""FSDP as accelerate sets it up, from its own config or from a trainer's `fsdp_config`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainlint.model import Reason
from trainlint.script.containers import List, get_or_none
from trainlint.script.convert import from_node
from trainlint.script.evaluator import Evaluator
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    UNKNOWN,
    Const,
    Items,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    options,
    reasons_of,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import all_of, by_default, citing, convert, pick, test
from trainlint.stacks.core.state import Modelled, RunState
from trainlint.stacks.torch.checkpoint import UNSEEN
from trainlint.stacks.torch.distributed import PEFT_WRAP_POLICY
from trainlint.stacks.torch.dtypes import HALF, DType
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.step import ADAPTER
from trainlint.stacks.torch.wrappers import is_stock_layer, share_root_unit, wrap_layers

if TYPE_CHECKING:
    from trainlint.stacks.accelerate.distribution import Strategy


_PLUGIN_FIELD = Key[object]("what the script assigns to this field of the FSDP plugin")
FIRST_VERSION = Const(1)


@dataclass(frozen=True, eq=False)
class FsdpSettings(Value):
    state: RunState
    block: Value
    """The `fsdp_config` mapping."""
    chosen: tuple[Reason, ...] = ()
    default_version: Value = FIRST_VERSION
    launcher: FsdpSettings | None = None
    """The launcher's settings, which a trainer's own add to."""
    auto_wraps: bool = True

    @staticmethod
    def of_launch(state: RunState) -> FsdpSettings:
        node = state.accelerate.get("fsdp_config") if state.accelerate else None
        block = from_node(node) if node else UNKNOWN if state.accelerate and state.accelerate.open else NONE
        return FsdpSettings(state, block, reasons_of(state.setting("distributed_type")))

    def get(self, name: str) -> Value:
        """The `fsdp_` prefix is optional."""
        found = get_or_none(self.block, f"fsdp_{name}")
        found = found if isinstance(found, Const | List) and not is_none(found) else get_or_none(self.block, name)
        return self.launcher.get(name) if self.launcher and is_none(found) else found

    def switch(self, name: str) -> Value:
        return test(self.get(name), lambda value: str(value).lower() in ("true", "1"))


class Plugin(Modelled):
    """`accelerator.state.fsdp_plugin`, through which a script changes the launcher's settings."""

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        self.state.note(_PLUGIN_FIELD.of(name), value)


def shard(state: RunState, model: Value, settings: FsdpSettings, strategy: Strategy) -> Value:
    """Note what FSDP does to the run, and give the dtype that it computes in."""
    version = each(settings.get("version"), lambda given: settings.default_version if is_none(given) else given)
    sharding = citing(convert(version, lambda number: "fsdp2" if str(number) == "2" else "fsdp1"), *settings.chosen)
    compute = convert(strategy.precision, lambda dtype: dtype if dtype in HALF else None)
    state.note(keys.SHARDING, sharding)
    state.note(keys.GRAD_SCALER, FALSE)
    state.note(keys.FSDP_PARAM_DTYPE, compute)
    state.note(keys.FSDP_WRAP_CLASSES, _wrap_classes(state, settings))
    modules = [option for option in options(model) if isinstance(option, Module)]
    by_trainer = strategy.loader == "trainer" and any(module.find(ADAPTER) is not MISSING for module in modules)
    wraps = by_default(True, "Trainer gives a peft model peft's wrap policy, which makes each adapter a unit")
    state.note(
        keys.FSDP_WRAPS_ADAPTERS, pick(state.since("transformers", "4.39"), wraps, FALSE) if by_trainer else UNKNOWN
    )
    _apply_changes(state)
    upcasts = all_of(state.since("accelerate", "0.30"), test(compute, bool))
    master = by_default(DType.fp32, "accelerate upcasts the trainable weights under FSDP's mixed precision")
    for parameter in (parameter for module in modules for parameter in module.parameters()):
        if parameter.grad.truth() is not False and constant(parameter["dtype"]) is not DType.fp32:
            parameter.cast(pick(upcasts, master, parameter["dtype"]))
    checkpoints = state.get(_PLUGIN_FIELD.of("activation_checkpointing"), settings.switch("activation_checkpointing"))
    state.note(keys.FSDP_ACTIVATION_CHECKPOINTING, checkpoints)
    classes = constant(state[keys.FSDP_WRAP_CLASSES]) or _unsplit_classes(state, model)
    if constant(sharding) != "fsdp2" and not by_trainer:
        share_root_unit(state, model, lambda module: Const(is_stock_layer(module) or module.class_name in classes))
    if checkpoints.truth():
        wrap_layers(state, model, checkpoints, classes)
    elif checkpoints.truth() is None:
        state.note(UNSEEN, checkpoints)
    return compute


def _unsplit_classes(state: RunState, model: Value) -> list[str]:
    """What accelerate wraps where its config names no class."""
    listed = state.ev.elements(state.ev.find_attribute(model, "_no_split_modules"))
    return [constant(name) for name in listed.items]


def _apply_changes(state: RunState) -> None:
    changed = Unknown("the script changes FSDP's settings")
    policy = state[_PLUGIN_FIELD.of("auto_wrap_policy")]
    if policy == PEFT_WRAP_POLICY:
        state.note(keys.FSDP_WRAPS_ADAPTERS, by_default(True, "the script gives FSDP peft's wrap policy"))
    elif policy is not MISSING or state[_PLUGIN_FIELD.of("transformer_cls_names_to_wrap")] is not MISSING:
        state.note(keys.FSDP_WRAP_CLASSES, changed)
    if state[_PLUGIN_FIELD.of("mixed_precision_policy")] is not MISSING:
        state.note(keys.FSDP_PARAM_DTYPE, changed)


def _wrap_classes(state: RunState, settings: FsdpSettings) -> Value:
    policy = constant(settings.get("auto_wrap_policy"))
    named = settings.get("transformer_layer_cls_to_wrap")
    if is_none(named) or not settings.auto_wraps or str(policy).upper() in ("NO_WRAP", "SIZE_BASED_WRAP"):
        return Const(())
    listed = state.ev.elements(named) if isinstance(named, List) else Items((named,))
    if not listed.exact or not all(isinstance(constant(item), str) for item in listed.items):
        return UNKNOWN
    names = tuple(name.strip() for item in listed.items for name in constant(item).split(","))
    only = listed.items[0] if len(listed.items) == 1 else NONE
    return Const(names, reasons_of(*listed.items), only.literal if isinstance(only, Const) else None)
