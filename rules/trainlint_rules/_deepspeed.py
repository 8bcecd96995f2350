"""Readings of a DeepSpeed config that several rules share."""

from collections.abc import Callable, Iterator
from itertools import product
from math import isfinite
from typing import Any, TypeVar

from trainlint.model import Conditions, DeepSpeedConfig, Fact, Node, Reason, Run, Truth
from trainlint_rules._step import in_training

T = TypeVar("T")
Keys = tuple[str, ...]

GLOBAL_BATCH = "train_batch_size"
MICRO_BATCH = "train_micro_batch_size_per_gpu"
ACCUMULATION = "gradient_accumulation_steps"
ZERO = "zero_optimization"
TRAINER_MISMATCH = "Please correct the following DeepSpeed config values that mismatch TrainingArguments values"
THRESHOLD = "stage3_param_persistence_threshold"
DEFAULT_THRESHOLD = 100_000
AUTO_THRESHOLD_RANK = 10
"""The "auto" threshold is ten times the hidden size: the size of an adapter matrix of rank 10."""
MAX_ENTRIES = 5_000
"""YAML aliases can make a small file expand without bound."""


def using(config: DeepSpeedConfig, *lines: Reason) -> Conditions:
    conditions = Conditions()
    conditions.add(config.used.holds, lines, "whether the run uses this config")
    return conditions


def trains_with(run: Run, config: DeepSpeedConfig) -> Conditions:
    conditions = in_training(run)
    conditions.add(config.used.holds, unknown="whether the run uses this config")
    return conditions


def chosen(config: DeepSpeedConfig) -> tuple[Reason, ...]:
    """The lines that choose the config. They are cited last, so that the finding is anchored at the fault."""
    return config.used.labelled("the run uses this config")


def entries(root: Node) -> Iterator[tuple[Keys, Node]]:
    """Every entry of the nested mappings, outermost first."""
    found: list[tuple[Keys, Node]] = [((), root)]
    for keys, node in found:
        if len(found) < MAX_ENTRIES:
            found.extend(((*keys, key), child) for key, child in node.entries.items())
    return iter(found[1:])


def numeric(value: object) -> object:
    """YAML 1.1 reads `2e-4` as text, which its consumers convert."""
    if isinstance(value, (list, tuple)):
        return [numeric(item) for item in value]
    try:
        return float(value) if isinstance(value, str) and isfinite(float(value)) else value
    except ValueError:
        return value


def whole(fact: Fact[object]) -> int | None:
    """The value, if it is known and a whole number."""
    value = numeric(fact.value)
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole and isinstance(value, (int, float)) else None


def combined(function: Callable[..., T], *facts: Fact[Any]) -> Fact[T]:
    """`function` of the facts' values. Its reasons start with the first fact that has a line."""
    choices = Fact(
        tuple(product(*(fact.values for fact in facts))),
        any(fact.open for fact in facts),
        tuple(reason for fact in sorted(facts, key=lambda fact: fact.span is None) for reason in fact.reasons),
        next((fact.why_unknown for fact in facts if fact.why_unknown), ""),
    )
    return choices.map(lambda values: function(*values))


def spelling(config: DeepSpeedConfig, key: str, *older: str) -> str:
    """How the config writes a `stage3_` key, which DeepSpeed also takes without that prefix."""
    return next((name for name in (key, key.removeprefix("stage3_"), *older) if config.root.get(ZERO, name)), key)


def offloads_optimizer(config: DeepSpeedConfig) -> Fact[bool]:
    """By the `offload_optimizer` block, which is all that accelerate looks at."""
    return config.root.fact(ZERO, "offload_optimizer", "device").map(lambda device: device in ("cpu", "nvme"))


def has_block(config: DeepSpeedConfig, name: str) -> Truth:
    return config.root.fact(name).test(lambda block: block is not None)


def through_accelerate(run: Run, config: DeepSpeedConfig) -> Truth:
    """Whether accelerate prepares the engine, as it does for Trainer from transformers 4.30."""
    if config.loader == "trainer" and not config.from_accelerate:
        return run.versions["transformers"].at_least("4.30")
    return Truth.of(config.loader in ("trainer", "accelerate"))
