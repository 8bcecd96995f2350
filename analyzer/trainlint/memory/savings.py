"""The smallest changes to a run that make it fit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import combinations, product
from typing import Literal, NamedTuple

from trainlint.memory.estimate import Estimate, gib
from trainlint.memory.facts import whole
from trainlint.memory.host import Host, host_of
from trainlint.memory.reading import DOUBLY_QUANTIZED_SCALES
from trainlint.memory.setup import Lora, Optimizer, Setup, Sharding
from trainlint.model import Truth

MAX_TOGETHER = 4
MAX_FULLNESS = 0.95
"""A way must leave room for the estimate's own error."""
Kind = Literal["batch", "checkpointing", "loss", "stage", "offload", "optimizer", "adapter", "weights", "gpus"]


class Saving(NamedTuple):
    kind: Kind
    """Two of one kind do not go together."""
    value: int
    title: str
    apply: Callable[[Setup], Setup]


class Way(NamedTuple):
    savings: tuple[Saving, ...]
    estimate: Estimate

    @property
    def title(self) -> str:
        found = self.estimate
        # A framework chooses the mode itself.
        mode = found.setup.checkpointing if found.reading.run.framework in (None, "trl") else "gradient"
        changes = " and ".join(saving.title.format(mode=mode) for saving in self.savings)
        host = self.host
        return f"{changes} (needs {gib(found.needed)}{f', and {gib(host.offloaded)} on each host' if host else ''})"

    @property
    def host(self) -> Host | None:
        """Only where the way moves something there."""
        return host_of(self.estimate) if any(saving.kind == "offload" for saving in self.savings) else None

    @property
    def fits(self) -> bool:
        found = self.estimate
        has_room = found.capacity is None or found.needed <= found.capacity * MAX_FULLNESS
        setup, before = found.setup, found.reading.setup
        # Quantized weights need a setup of their own to be partitioned.
        is_awkward = _partitions_quantized(setup) and not _partitions_quantized(before)
        is_idle = setup.sharding.stage > before.sharding.stage and setup.sharding.ranks == 1 and not self.host
        return has_room and not (is_awkward or is_idle) and (not (host := self.host) or host._replace(loading=0).fits)


def ways_to_fit(found: Estimate) -> Iterator[Way]:
    """Fewest changes first, and among as many, those that alter the training least. No way contains another."""
    by_kind: dict[Kind, list[Saving]] = {}
    for saving in savings_of(found):
        by_kind.setdefault(saving.kind, []).append(saving)
    enough: list[set[Kind]] = []
    for count in range(1, MAX_TOGETHER + 1):
        for kinds in combinations(by_kind, count):
            if not any(earlier <= set(kinds) for earlier in enough):
                ways = (together(found, *chosen) for chosen in product(*(by_kind[kind] for kind in kinds)))
                if way := next((way for way in ways if way.fits), None):
                    enough.append(set(kinds))
                    yield way


def together(found: Estimate, *savings: Saving) -> Way:
    setup = found.setup
    for saving in savings:
        setup = saving.apply(setup)
    if setup.checkpointing and not found.setup.checkpointing:
        # DDP needs the other mode, but frozen weights under ZeRO-3 need this one, and old releases have no other.
        is_old = found.reading.run.versions["transformers"].below("4.35") is Truth.YES
        if is_old or (setup.lora and (setup.sharding.engine, setup.sharding.stage) == ("zero", 3)):
            setup = setup._replace(checkpointing="reentrant")
    return Way(savings, Estimate(found.reading, setup))


def savings_of(found: Estimate) -> Iterator[Saving]:
    """Within a kind, the mildest first."""
    setup, reading = found.setup, found.reading
    batch = whole(reading.batch.value) if setup.tokens else 0
    for smaller in [size for size in range(min(batch, 1024) - 1, 0, -1) if batch % size == 0]:
        yield _smaller_batch(batch, smaller, reading.run.driver.value == "trainer")
    if not setup.checkpointing:
        yield Saving("checkpointing", 1, "turn {mode} checkpointing on", _checkpointed)
    if setup.has_head and setup.tokens and not setup.fused_loss and reading.takes_liger:
        liger = "install and use Liger's kernels"
        yield Saving("loss", 1, liger, lambda old: old._replace(fused_loss=True, fused_norm=True, fused_mlp=True))
    yield from _by_sharding(found)
    if setup.optimizer.copies == 2 and setup.sharding.engine in ("none", "ddp"):
        yield Saving("optimizer", 8, "use 8-bit AdamW", lambda old: old._replace(optimizer=Optimizer(bytes=2)))
    if setup.lora and not setup.quantized:
        if setup.linears > 2:
            yield Saving("weights", 16, "load the model in half precision", _halved)
        yield Saving("weights", 4, "load the model in 4 bits", _quantized if reading.run.framework else _prepared)
    if setup.trains_all:
        yield Saving("adapter", 16, "train a LoRA adapter on half-precision weights", _adapted)
        yield Saving("adapter", 4, "train a LoRA adapter on 4-bit weights", lambda old: _prepared(_adapted(old)))


def _smaller_batch(batch: int, smaller: int, skips_sync: bool) -> Saving:
    def apply(old: Setup) -> Setup:
        sharding = old.sharding._replace(skips_sync=skips_sync and old.sharding.engine == "fsdp")
        return old._replace(batch=old.batch * smaller // batch, accumulates=True, sharding=sharding)

    return Saving("batch", smaller, f"use a micro-batch of {smaller} with {batch // smaller}x the accumulation", apply)


def _by_sharding(found: Estimate) -> Iterator[Saving]:
    sharding, processes = found.setup.sharding, found.reading.run.processes.value or 0

    def changed(kind: Kind, value: int, title: str, change: Callable[[Sharding], Sharding]) -> Saving:
        return Saving(kind, value, title, lambda old: old._replace(sharding=change(old.sharding)))

    def to_stage(stage: int) -> Saving:
        if sharding.engine == "zero":
            return changed(
                "stage", stage, f"use ZeRO stage {stage}", lambda old: old._replace(stage=stage, ranks=processes)
            )
        return Saving("stage", stage, f"shard with ZeRO stage {stage}", lambda old: _under_zero(old, stage, processes))

    def to_gpus(count: int) -> Saving:
        return changed("gpus", count, f"use {count} GPUs", lambda old: old._replace(ranks=count if old.stage else 1))

    def offloading(value: int, title: str, weights: bool) -> Saving:
        def change(old: Sharding) -> Sharding:
            is_able = old.stage == 3 or old.engine == "fsdp" if weights else old.engine == "zero" and old.stage
            return old._replace(offloads_optimizer=True, offloads_weights=weights) if is_able else old

        return changed("offload", value, title, change)

    # More GPUs and offload change nothing unless something shards, which a higher stage may bring.
    if processes and sharding.engine != "fsdp":
        yield from (to_stage(stage) for stage in (2, 3) if stage > sharding.stage)
    if processes and (sharding.ranks == processes or not sharding.stage):
        yield from (to_gpus(processes * factor) for factor in (2, 4, 8) if factor < 8 or processes == 1)
    if not sharding.offloads_optimizer:
        yield offloading(1, "offload the optimizer to the CPU", weights=False)
    if not sharding.offloads_weights:
        yield offloading(2, "offload the weights and the optimizer to the CPU", weights=True)


def _partitions_quantized(setup: Setup) -> bool:
    return bool(setup.quantized) and (setup.sharding.stage == 3 or setup.sharding.engine == "fsdp")


def _under_zero(old: Setup, stage: int, ranks: int) -> Setup:
    return _halved(old)._replace(sharding=Sharding("zero", ranks, stage), autocast=False)


def _checkpointed(old: Setup) -> Setup:
    return old._replace(checkpointing="non-reentrant")


def _halved(old: Setup) -> Setup:
    return old._replace(linears=2, embeddings=2, norms=2)


def _quantized(old: Setup) -> Setup:
    return old._replace(quantized=0.5, scales=DOUBLY_QUANTIZED_SCALES)


def _prepared(old: Setup) -> Setup:
    """As peft's k-bit preparation leaves it."""
    return _quantized(old if old.sharding.stage else old._replace(embeddings=4, norms=4))


def _adapted(old: Setup) -> Setup:
    return _halved(old)._replace(trains_all=False, lora=Lora(16, tuple(old.shape.linears)), has_reference=False)
