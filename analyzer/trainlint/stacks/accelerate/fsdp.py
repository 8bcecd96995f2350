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
from trainlint.stacks.core.job import Job, Modelled
from trainlint.stacks.core.logic import all_of, by_default, citing, convert, pick, test
from trainlint.stacks.torch.checkpoint import Mode, wrap_layers
from trainlint.stacks.torch.distributed import PEFT_WRAP_POLICY
from trainlint.stacks.torch.dtypes import HALF, DType
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.step import ADAPTER

if TYPE_CHECKING:
    from trainlint.stacks.accelerate.distribution import Strategy


FIRST_VERSION = Const(1)


@dataclass(frozen=True, eq=False)
class Settings(Value):
    job: Job
    block: Value
    """The `fsdp_config` mapping."""
    chosen: tuple[Reason, ...] = ()
    default_version: Value = FIRST_VERSION
    launcher: Settings | None = None
    """The launcher's settings, which a trainer's own add to."""
    auto_wraps: bool = True

    @staticmethod
    def of_launch(job: Job) -> Settings:
        node = job.accelerate.get("fsdp_config") if job.accelerate else None
        block = from_node(node) if node else UNKNOWN if job.accelerate and job.accelerate.open else NONE
        return Settings(job, block, reasons_of(job.setting("distributed_type")))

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
        self.job.note(("fsdp plugin", name), value)


def shard(job: Job, model: Value, settings: Settings, strategy: Strategy) -> Value:
    """Note what FSDP does to the run, and give the dtype that it computes in."""
    version = each(settings.get("version"), lambda given: settings.default_version if is_none(given) else given)
    sharding = citing(convert(version, lambda number: "fsdp2" if str(number) == "2" else "fsdp1"), *settings.chosen)
    compute = convert(strategy.precision, lambda dtype: dtype if dtype in HALF else None)
    job.note("sharding", sharding)
    job.note("grad_scaler", FALSE)
    job.note("fsdp.param_dtype", compute)
    job.note("fsdp.wrap_classes", _wrap_classes(job, settings))
    modules = [option for option in options(model) if isinstance(option, Module)]
    by_trainer = strategy.loader == "trainer" and any(module.find(ADAPTER) is not MISSING for module in modules)
    wraps = by_default(True, "Trainer gives a peft model peft's wrap policy, which makes each adapter a unit")
    job.note("fsdp.wraps_adapters", pick(job.since("transformers", "4.39"), wraps, FALSE) if by_trainer else UNKNOWN)
    _apply_changes(job)
    upcasts = all_of(job.since("accelerate", "0.30"), test(compute, bool))
    master = by_default(DType.fp32, "accelerate upcasts the trainable weights under FSDP's mixed precision")
    for parameter in (parameter for module in modules for parameter in module.parameters()):
        if parameter.grad.truth() is not False and constant(parameter["dtype"]) is not DType.fp32:
            parameter.cast(pick(upcasts, master, parameter["dtype"]))
    checkpoints = job.state(("fsdp plugin", "activation_checkpointing"), settings.switch("activation_checkpointing"))
    job.note("fsdp.activation_checkpointing", checkpoints)
    if checkpoints.truth():
        wrap_layers(job, model, Mode(by_default(False, "FSDP's checkpointing is non-reentrant")), checkpoints)
    return compute


def _apply_changes(job: Job) -> None:
    changed = Unknown("the script changes FSDP's settings")
    policy = job.facts["fsdp plugin", "auto_wrap_policy"]
    if policy == PEFT_WRAP_POLICY:
        job.note("fsdp.wraps_adapters", by_default(True, "the script gives FSDP peft's wrap policy"))
    elif policy is not MISSING or job.facts["fsdp plugin", "transformer_cls_names_to_wrap"] is not MISSING:
        job.note("fsdp.wrap_classes", changed)
    if job.facts["fsdp plugin", "mixed_precision_policy"] is not MISSING:
        job.note("fsdp.param_dtype", changed)


def _wrap_classes(job: Job, settings: Settings) -> Value:
    policy = constant(settings.get("auto_wrap_policy"))
    named = settings.get("transformer_layer_cls_to_wrap")
    if is_none(named) or not settings.auto_wraps or str(policy).upper() in ("NO_WRAP", "SIZE_BASED_WRAP"):
        return Const(())
    listed = job.ev.elements(named) if isinstance(named, List) else Items((named,))
    if not listed.exact or not all(isinstance(constant(item), str) for item in listed.items):
        return UNKNOWN
    names = tuple(name.strip() for item in listed.items for name in constant(item).split(","))
    only = listed.items[0] if len(listed.items) == 1 else NONE
    return Const(names, reasons_of(*listed.items), only.literal if isinstance(only, Const) else None)
