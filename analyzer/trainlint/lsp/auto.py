"""What an "auto" in a DeepSpeed config becomes, after `HfTrainerDeepSpeedConfig` in transformers 4.57.6."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainlint.model import DeepSpeedConfig, Fact, Reason, Run


@dataclass(frozen=True)
class Formula:
    wording: str
    inputs: tuple[str, ...]
    """The trainer's arguments, "processes" or "hidden_size"."""
    compute: Callable[..., object] = lambda value: value


def _argument(name: str) -> Formula:
    return Formula(f"the trainer's `{name}`", (name,))


def _switch(half: str) -> Formula:
    names = (half, f"{half}_full_eval")
    return Formula(f"the trainer's `{half}` or `{half}_full_eval`", names, lambda *values: any(values))


_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps", "processes")
FORMULAS = {
    "train_micro_batch_size_per_gpu": _argument("per_device_train_batch_size"),
    "gradient_accumulation_steps": _argument("gradient_accumulation_steps"),
    "train_batch_size": Formula("batch size times accumulation times processes", _BATCH, lambda *n: math.prod(n)),
    "gradient_clipping": _argument("max_grad_norm"),
    "fp16.enabled": _switch("fp16"),
    "bf16.enabled": _switch("bf16"),
    "optimizer.params.lr": _argument("learning_rate"),
    "optimizer.params.betas": Formula("the trainer's Adam betas", ("adam_beta1", "adam_beta2"), lambda *b: list(b)),
    "optimizer.params.eps": _argument("adam_epsilon"),
    "optimizer.params.weight_decay": _argument("weight_decay"),
    "scheduler.params.warmup_min_lr": Formula("a constant", (), lambda: 0),
    "scheduler.params.warmup_max_lr": _argument("learning_rate"),
    # Where these are not positive, the value depends on the size of the data set.
    "scheduler.params.total_num_steps": Formula("the number of steps", ("max_steps",), lambda n: n if n > 0 else None),
    "scheduler.params.warmup_num_steps": Formula("the warm-up", ("warmup_steps",), lambda n: n if n >= 1 else None),
    "zero_optimization.reduce_bucket_size": Formula("the hidden size squared", ("hidden_size",), lambda n: n * n),
    "zero_optimization.stage3_prefetch_bucket_size": Formula(
        "0.9 times the hidden size squared, rounded down", ("hidden_size",), lambda n: int(0.9 * n * n)
    ),
    "zero_optimization.stage3_param_persistence_threshold": Formula(
        "10 times the hidden size", ("hidden_size",), lambda n: 10 * n
    ),
}


def filled(run: Run, config: DeepSpeedConfig, key: str) -> Fact[object]:
    """The value of the dotted `key`, which the config gives as "auto"."""
    if config.loader not in ("trainer", "accelerate"):
        return Fact.of("auto", Reason("nothing fills it in: only transformers' Trainer and accelerate do"))
    formula = FORMULAS.get(key)
    if formula is None or (config.loader == "accelerate" and formula.inputs != ("hidden_size",)):
        return Fact.unknown("it is left to accelerate, when training starts")
    if "stage3_" in key and config.root.fact("zero_optimization", "stage").value in (None, 0, 1, 2):
        return Fact.unknown("it has no effect below ZeRO stage 3")
    others: dict[str, Fact[Any]] = {"processes": run.processes, "hidden_size": run.model.hidden_size}
    inputs = {name: others.get(name) or run.arguments[name] for name in formula.inputs}
    reasons = [Reason(f'"auto" stands for {formula.wording}')]
    for name, fact in inputs.items():
        reasons += fact.labelled(f"{name} is {fact.value}")[:1] if fact.known else ()
    for name, fact in inputs.items():
        if not fact.known:
            return Fact.unknown(fact.why_unknown or f"{name} is not known", *reasons)
    try:
        value = formula.compute(*(fact.value for fact in inputs.values()))
    except TypeError:
        return Fact.unknown("an argument is not a number", *reasons)
    return Fact.unknown("it depends on the data set", *reasons) if value is None else Fact.of(value, *reasons)
