"""The tensors on one GPU at each moment of a step, and the largest of those moments."""

from __future__ import annotations

from typing import NamedTuple

from trainlint.memory import activations
from trainlint.memory.activations import FP32
from trainlint.memory.setup import Setup

LIGER_CHUNKS = 3
"""A fused loss works on chunks of logits about as large as the hidden states, and holds their gradient."""


class Moment(NamedTuple):
    name: str
    weights: float
    gradients: float
    optimizer: float
    activations: float = 0
    logits: float = 0

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.logits


class Weights:
    """Counts and bytes of the whole model, before any sharding."""

    def __init__(self, setup: Setup) -> None:
        shape, lora = setup.shape, setup.lora
        self.head = shape.embedding * setup.has_head
        self.outer = shape.embedding + shape.positions + self.head * (not shape.tied)
        inner = shape.layers * shape.layer_weights
        self.count = inner + self.outer
        self.scales = inner * setup.scales
        self.bytes = inner * (setup.quantized or setup.linears) + self.outer * setup.embeddings
        self.trainable = self.count * setup.trains_all
        self.trainable_bytes = self.bytes * setup.trains_all
        self.outer_trainable = self.outer * setup.trains_all
        self.largest = max(shape.embedding, *(linear.size for linear in shape.linears)) * setup.trains_all
        if lora:
            sizes = (lora.rank * (one.inputs + one.outputs) * one.copies for one in lora.targets)
            adapters = shape.layers * sum(sizes)
            self.outer_trainable = shape.embedding * lora.saves_embedding + self.head * lora.saves_head
            self.largest = min(shape.embedding, self.outer_trainable)
            self.trainable = adapters + self.outer_trainable
            self.trainable_bytes = adapters * lora.dtype + self.outer_trainable * setup.embeddings
            self.bytes += self.trainable_bytes
        self.dtype = self.trainable_bytes / (self.trainable or 1)
        """The mean over those that train."""


def resident(setup: Setup) -> Moment:
    """What is certainly there when the optimizer steps, whatever the data."""
    weights, sharding, optimizer = Weights(setup), setup.sharding, setup.optimizer
    is_zero, is_fsdp = sharding.engine == "zero", sharding.engine == "fsdp"

    def share(stage: int, is_offloaded: bool) -> float:
        return 0 if is_offloaded else 1 / sharding.ranks if is_fsdp or sharding.stage >= stage else 1

    # DeepSpeed steps a float32 copy of the weights.
    state = (FP32 * (weights.dtype < FP32) + FP32 * optimizer.copies) if is_zero else weights.dtype * optimizer.copies
    return Moment(
        "the optimizer's step",
        weights.bytes * (1 + setup.has_reference) * share(3, sharding.offloads_weights) + weights.scales,
        weights.trainable_bytes * share(2, sharding.offloads_optimizer and sharding.stage >= 2),
        weights.trainable * (state + optimizer.bytes) * share(1, sharding.offloads_optimizer),
    )


def moments(setup: Setup) -> list[Moment]:
    shape, sharding, tokens = setup.shape, setup.sharding, setup.tokens
    base, weights, layer = resident(setup), Weights(setup), activations.layer(setup)
    gathered, buffers = _engine_buffers(setup, weights)
    held = base.gradients * (setup.accumulates or (sharding.engine == "zero" and sharding.stage == 3))
    if sharding.skips_sync:
        held = weights.trainable * setup.compute

    def during(name: str, gradients: float, saved: float, logits: float = 0, copies: float = 0) -> Moment:
        return Moment(name, base.weights + gathered + copies, gradients + buffers, base.optimizer, saved, logits)

    each = layer.input if setup.checkpointing else layer.saved
    earlier, working = tokens * each * (shape.layers - 1), tokens * (layer.peak + each * bool(setup.checkpointing))
    saved = earlier + tokens * (each + layer.head_input)
    if setup.checkpointing == "reentrant" and setup.lora and sharding.engine == "fsdp":
        working += tokens * each * shape.layers  # Its hooks on frozen units then hold a second hidden state of each.
    forward, backward = (tokens * size for size in activations.logits(setup))
    kept = tokens * shape.vocabulary * setup.kept_logits * (backward > 0)
    cached, for_backward, for_layer = _weight_copies(setup, weights)

    # A new gradient is whole, and in the dtype that it was computed in, until it is added or sharded.
    fresh = setup.compute if sharding.engine == "fsdp" else weights.dtype
    head = weights.head * fresh * (setup.trains_all or bool(setup.lora and setup.lora.saves_head))
    one_layer = (weights.trainable - weights.outer_trainable) / shape.layers * fresh
    embedding = shape.embedding * fresh * (setup.trains_all or bool(setup.lora and setup.lora.saves_embedding))
    is_whole = sharding.engine in ("none", "ddp") and not held
    every = max(held, base.gradients)
    head_logits = tokens * (shape.hidden * LIGER_CHUNKS if setup.fused_loss else shape.vocabulary) * setup.compute
    return [
        during("the loss", held, saved, forward, max(cached, for_backward)),
        during("the loss's backward pass", held, saved, backward, for_backward),
        during("the head's backward pass", held + head, saved, kept + head_logits * setup.has_head, for_backward),
        during("the last layer's backward pass", held + head * (not held), earlier + working, kept, for_layer),
        during(
            "the first layer's backward pass",
            every - embedding * (is_whole and not shape.tied) + one_layer * (not is_whole),
            working,
            kept,
        ),
        during(
            "the end of the backward pass", every + embedding * (2 if shape.tied and head else not is_whole), 0, kept
        ),
        base._replace(
            gradients=base.gradients + buffers * (sharding.engine != "fsdp"),
            optimizer=base.optimizer + _step(setup, weights),
            logits=kept,
        ),
    ]


def _weight_copies(setup: Setup, weights: Weights) -> tuple[float, float, float]:
    """Copies in the dtype of computation: in autocast's cache, saved for the backward pass, and in a layer's use."""
    shape, lora = setup.shape, setup.lora
    casts = setup.autocast and setup.sharding.engine != "fsdp"
    head = 2 * weights.head * (casts and setup.embeddings == FP32)
    layer: float = 2 * shape.layer_weights * (casts and setup.linears == FP32 and not setup.quantized)
    cached = head + layer * shape.layers * setup.trains_all
    largest = max(linear.size for linear in shape.linears)
    passing: float = largest * (2 + setup.compute * (setup.compute != 2)) * bool(setup.quantized)
    if lora and lora.dora:
        # It multiplies out the adapter, from an identity matrix.
        passing += max((lora.dtype * (3 * one.size + one.inputs**2) for one in lora.targets), default=0)
    layers = layer * (1 if setup.checkpointing else shape.layers)
    return cached, head + layers * (not setup.checkpointing), layers + passing


def _engine_buffers(setup: Setup, weights: Weights) -> tuple[float, float]:
    """The gathered weights, and the buffers for gradients, during the forward and backward passes."""
    shape, sharding, dtype = setup.shape, setup.sharding, setup.compute
    layer = shape.layer_weights * (setup.quantized or dtype)
    if sharding.engine == "ddp":
        return 0, weights.trainable_bytes
    if sharding.engine == "fsdp":
        # The root's unit stays gathered, and the next layer is fetched while this one runs.
        layers = 2 if sharding.stage == 3 else shape.layers
        return weights.outer * dtype + layers * layer, weights.outer_trainable * dtype
    if sharding.engine == "zero" and sharding.stage == 3:
        live = min(sharding.gathered, weights.count) * (setup.quantized or dtype)
        return max(live, layer, shape.embedding * dtype), sharding.buckets * dtype
    return 0, sharding.buckets * dtype * (sharding.engine == "zero")


def _step(setup: Setup, weights: Weights) -> float:
    """The optimizer's temporaries."""
    sharding, temporary = setup.sharding, setup.optimizer.temporary
    if sharding.offloads_optimizer:
        return 0
    count = weights.trainable / (sharding.ranks if sharding.stage else 1)
    if sharding.engine == "zero":
        # The gradients are upcast: all at once, or under stage 3 one sub-group at a time.
        count = min(count, sharding.sub_group) if sharding.stage == 3 else count
        return count * FP32 * (1 + bool(temporary))
    return weights.dtype * {"all": count, "one": 2 * min(weights.largest, count), "": 0}[temporary]


def peak(setup: Setup) -> Moment:
    return max(moments(setup), key=lambda moment: moment.total)
