"""The steps that the config-driven frameworks share: load a model, add an adapter, and run a Trainer."""

from __future__ import annotations

from collections.abc import Callable

from trainlint.model import Reason
from trainlint.script.convert import from_fact
from trainlint.script.values import NONE, UNKNOWN, Call, Const, External, Value, each, reasons_of
from trainlint.stacks.job import Job
from trainlint.stacks.logic import by_default, test
from trainlint.stacks.peft import adapter_config, get_peft_model
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.tensors import Parameter
from trainlint.stacks.transformers.config import Quantization
from trainlint.stacks.transformers.loading import from_pretrained
from trainlint.stacks.transformers.pretrained import Pretrained
from trainlint.stacks.transformers.trainer import Trainer


def load_model(job: Job, call: Call) -> Value:
    return from_pretrained(job, External("transformers.AutoModelForCausalLM"), call)


def quantization(job: Job, method: Value, storage: Value = NONE) -> Value:
    """The `quantization_config` for "4bit", "8bit", another method's name, or None."""

    def config(option: Value) -> Value:
        if not isinstance(option, Const) or option.value is None:
            return option
        built = Quantization(job)
        built.method, built.slots["bnb_4bit_quant_storage"] = option, storage
        return built

    return each(method, config)


def add_lora(job: Job, model: Value, setting: Value, **options: Value) -> Value:
    """`setting` is the one that chose the adapter."""
    config = adapter_config(job, "peft.LoraConfig")
    config.slots.update(options)
    config.reasons = tuple(
        Reason("LoRA freezes the other weights", reason.span) if reason.span else reason
        for reason in reasons_of(setting)
    )
    return get_peft_model(job, Call([model, config]))


def cast(model: Value, dtype: Callable[[Parameter], Value | None]) -> None:
    """Cast each parameter for which `dtype` gives one."""
    for parameter in model.parameters() if isinstance(model, Module) else ():
        if chosen := dtype(parameter):
            parameter.cast(chosen)


def hook_input(job: Job, model: Value, title: str) -> None:
    cause = by_default(True, f"{title} makes the blocks' inputs need a gradient")
    job.ev.for_each(model, lambda option: option.hook_input(cause) if isinstance(option, Pretrained) else None)


def several_gpus_each(job: Job) -> Value:
    """Whether each process has two or more GPUs to itself. The other launchers choose the visible GPUs anew."""
    launch = job.plan.launch
    processes = launch and (1 if launch.distributed.value is False else launch.local_processes.value)
    if not launch or not processes or launch.launcher not in ("python", "torchrun"):
        return UNKNOWN
    return test(from_fact(launch.visible_gpus), lambda count: count // processes > 1)


def run_trainer(job: Job, model: Value, args: Value, trainer: Trainer | None = None) -> None:
    trainer = trainer or Trainer(job, "transformers.Trainer")
    trainer.slots.update(model=model, args=args)
    trainer.call_train(Call())
