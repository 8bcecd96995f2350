"""FSDP as accelerate sets it up, from its own config or from a trainer's `fsdp_config`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trainlint.model import Reason, SetValue
from trainlint.script.containers import List, get_or_none
from trainlint.script.convert import from_node
from trainlint.script.evaluator import Evaluator
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    TRUE,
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
from trainlint.stacks.core.logic import all_of, by_default, citing, convert, negation, pick, test
from trainlint.stacks.core.state import Modelled, RunState
from trainlint.stacks.torch import units
from trainlint.stacks.torch.checkpoint import UNSEEN
from trainlint.stacks.torch.distributed import Engine
from trainlint.stacks.torch.dtypes import HALF, DType
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.step import ADAPTER
from trainlint.stacks.torch.wrappers import PEFT_WRAP_POLICY, Choice, named_classes, with_adapters, wrap_layers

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
    modes: tuple[str, ...] = ()
    """The words of a trainer's `fsdp`."""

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


def shard(state: RunState, model: Value, settings: FsdpSettings, strategy: Strategy, engine: Engine) -> Value:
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
    classes = constant(state[keys.FSDP_WRAP_CLASSES]) or _unsplit_classes(state, model)
    if isinstance(sharding, Const) and (wrapping := _wrapping(settings, sharding, classes)):
        if by_trainer and state.since("transformers", "4.39").truth() is not False:
            wrapping = wrapping._replace(is_unit=with_adapters(named_classes(classes)), by_size=False)
        units.shard(state, model, wrapping, engine if sharding.value == "fsdp1" else None)
    upcasts = all_of(state.since("accelerate", "0.30"), test(compute, bool))
    master = by_default(DType.fp32, "accelerate upcasts the trainable weights under FSDP's mixed precision")
    for parameter in (parameter for module in modules for parameter in module.parameters()):
        if parameter.grad.truth() is not False and constant(parameter["dtype"]) is not DType.fp32:
            parameter.cast(pick(upcasts, master, parameter["dtype"]))
    checkpoints = state.get(_PLUGIN_FIELD.of("activation_checkpointing"), settings.switch("activation_checkpointing"))
    state.note(keys.FSDP_ACTIVATION_CHECKPOINTING, checkpoints)
    if checkpoints.truth():
        wrap_layers(state, model, checkpoints, classes)
    elif checkpoints.truth() is None:
        state.note(UNSEEN, checkpoints)
    return compute


def _wrapping(settings: FsdpSettings, sharding: Const, classes: Sequence[str]) -> units.Wrapping | None:
    """None where some weights may be left out, or XLA shards them. Read in accelerate 0.19 to 1.16."""
    state = settings.state
    changed = set(state.subjects(_PLUGIN_FIELD))
    if not is_none(settings.get("ignored_modules")) or "ignored_modules" in changed or settings.get("xla").truth():
        return None
    reasons = tuple(Reason("FSDP shards the model", reason.span) for reason in sharding.reasons if reason.span)
    blocks = named_classes(classes if all(isinstance(name, str) for name in classes) else None)
    if sharding.value == "fsdp2":
        # From 1.14 it also shards the embedding and the head by themselves. It repoints the optimizer.
        is_older = state.since("accelerate", "1.14").truth() is False
        return units.Wrapping("fsdp2", reasons, blocks, shards=Const(is_older), repoints=TRUE)
    policy, size = str(constant(settings.get("auto_wrap_policy"))).upper(), settings.get("min_num_params")
    by_size = policy == "SIZE_BASED_WRAP" or (bool(settings.modes) and size.truth() is not False)
    is_whole = not settings.auto_wraps or (policy == "NO_WRAP" and not settings.modes)
    is_unit: Choice = (lambda _: FALSE) if is_whole else (lambda _: UNKNOWN) if by_size else blocks
    if state[_PLUGIN_FIELD.of("auto_wrap_policy")] == PEFT_WRAP_POLICY:
        is_unit, by_size = with_adapters(blocks), False
    elif changed & {"auto_wrap_policy", "transformer_cls_names_to_wrap", "min_num_params"} or state.framework not in (
        None,
        "trl",
    ):
        is_unit, by_size = (lambda _: UNKNOWN), False
    strategies = [
        *settings.modes,
        *(str(constant(settings.get(key))) for key in ("sharding_strategy", "reshard_after_forward")),
    ]
    # Before 0.22, `unwrap_model` leaves FSDP's wrapper on.
    unwraps = settings.modes or state.since("accelerate", "0.22").truth() is not False
    shards = units.leaves_shards(state, strategies) if unwraps and "sharding_strategy" not in changed else FALSE
    keeps = state.get(_PLUGIN_FIELD.of("use_orig_params"), _keeps_parameters(settings))
    edit = (SetValue(keeps.literal, True),) if isinstance(keeps, Const) and keeps.literal else ()
    repoints = negation(state.since("accelerate", "0.25"))
    return units.Wrapping(
        "fsdp1",
        reasons,
        is_unit,
        by_size and not is_whole and units.is_large(size),
        shards,
        keeps,
        edit,
        repoints=repoints,
    )


def _keeps_parameters(settings: FsdpSettings) -> Value:
    """A trainer's own `fsdp` overrides the launcher's setting, with its default if need be."""
    own = replace(settings, launcher=None)
    if not is_none(own.get("use_orig_params")):
        return own.switch("use_orig_params")
    library, release = ("transformers", "4.36") if settings.modes else ("accelerate", "0.25")
    is_older = settings.state.since(library, release).truth() is False
    return settings.state.default(False, library, "off by default") if is_older and not settings.launcher else UNKNOWN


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
