"""The steps that the config-driven frameworks share: load a model, add an adapter, and run a Trainer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from trainlint.model import Cause, Doubt, Fact, Reason
from trainlint.script.convert import from_fact
from trainlint.script.values import (
    NONE,
    UNKNOWN,
    Call,
    Const,
    External,
    Unknown,
    Value,
    each,
    is_none,
    join,
    reasons_of,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import by_default, doubted, pick, test
from trainlint.stacks.core.state import RunState
from trainlint.stacks.deepspeed import zero
from trainlint.stacks.peft.adapters import adapter_config
from trainlint.stacks.peft.wrapping import get_peft_model
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.tensors import Parameter
from trainlint.stacks.transformers.config import Quantization
from trainlint.stacks.transformers.loading import from_pretrained
from trainlint.stacks.transformers.pretrained import Pretrained
from trainlint.stacks.transformers.trainer import Trainer


def load_model(state: RunState, call: Call) -> Value:
    return from_pretrained(state, External("transformers.AutoModelForCausalLM"), call)


def quantization(state: RunState, method: Value, storage: Value = NONE) -> Value:
    """The `quantization_config` for "4bit", "8bit", another method's name, or None."""

    def config(option: Value) -> Value:
        if not isinstance(option, Const) or option.value is None:
            return option
        built = Quantization(state)
        built.method, built.slots["bnb_4bit_quant_storage"] = option, storage
        return built

    return each(method, config)


def add_lora(state: RunState, model: Value, setting: Value, widens: Value = NONE, **options: Value) -> Value:
    """`setting` is the one that chose the adapter. `widens` is peft's `autocast_adapter_dtype`, where it is given."""
    config = adapter_config(state, "peft.LoraConfig")
    config.slots.update(options)
    config.reasons = tuple(
        Reason("LoRA freezes the other weights", reason.span) if reason.span else reason
        for reason in reasons_of(setting)
    )
    return get_peft_model(state, Call([model, config], {} if is_none(widens) else {"autocast_adapter_dtype": widens}))


def cast(model: Value, dtype: Callable[[Parameter], Value | None]) -> None:
    """Cast each parameter for which `dtype` gives one."""
    for parameter in model.parameters() if isinstance(model, Module) else ():
        if chosen := dtype(parameter):
            parameter.cast(chosen)


def freeze_part(model: Value, setting: Value) -> None:
    """A setting freezes weights by name, and which of the sketch's those are is not known."""
    for parameter in model.parameters() if isinstance(model, Module) else ():
        frozen = Const(False, tuple(Reason("this freezes some weights", reason.span) for reason in reasons_of(setting)))
        parameter.set_trainable(
            join((frozen, parameter.grad), Doubt("it depends on the weights' names", Cause.INFERRED))
        )


def hook_input(state: RunState, model: Value, title: str) -> None:
    cause = by_default(True, f"{title} makes the blocks' inputs need a gradient")
    state.ev.for_each(model, lambda option: option.hook_input(cause) if isinstance(option, Pretrained) else None)


def forget_processes(state: RunState, why: str = "Ray starts the workers") -> None:
    """Something other than the launch command decides how many processes train."""
    if launch := state.plan.launch:
        count: Fact[int] = Fact.unknown(why)
        launch = replace(launch, distributed=Fact.unknown(why), processes=count, local_processes=count)
        state.revise(plan=replace(state.plan, launch=launch))


def gpus_each(state: RunState, predicate: Callable[[float], object]) -> Value:
    """A test of the GPUs for each process. The other launchers choose the visible GPUs anew."""
    launch = state.plan.launch
    processes = launch and (1 if launch.distributed.value is False else launch.local_processes.value)
    if not launch or not processes or launch.launcher not in ("python", "torchrun"):
        return UNKNOWN
    return test(from_fact(launch.visible_gpus), lambda count: predicate(count / processes))


def run_trainer(state: RunState, model: Value, args: Value, trainer: Trainer | None = None) -> None:
    trainer = trainer or Trainer(state, "transformers.Trainer")
    trainer.slots.update(model=model, args=args)
    trainer.call_train(Call())


def replicates_by_default(state: RunState) -> None:
    """For a framework that starts one process on each GPU: with no other strategy in view, that is DDP or none."""
    if isinstance(sharding := state[keys.SHARDING], Unknown) and not state.get(zero.KNOWN_TO_TRANSFORMERS).truth():
        usual = join((by_default("ddp", "it starts one process on each GPU"), Const("none")), sharding.why)
        state.note(keys.SHARDING, doubted(usual, sharding.why))


def groups_its_own_parameters(state: RunState, when: Value) -> None:
    """Trainer's own group of undecayed weights, which may be empty, is then not used."""
    key = keys.MODEL_TRAINS_UNDECAYED
    state.note(key, pick(when, Unknown("the framework groups the parameters itself"), state.get(key, UNKNOWN)))
