"""What autograd saves and what the backward pass adds, in bytes for each token.

Each term follows the operations in transformers 4.57.6 and peft 0.17.1. tests/memory/test_oracle.py holds the sums
against torch's own accounting.
"""

from __future__ import annotations

from typing import NamedTuple

from trainlint.memory.setup import Setup
from trainlint.memory.shape import MLP_ROLES

FP32 = 4
MASK = 1


class Layer(NamedTuple):
    input: float
    """All that checkpointing saves."""
    saved: float
    peak: float
    """While its own gradients are computed."""
    head_input: float
    """What the last norm and the head save."""


def layer(setup: Setup) -> Layer:
    shape = setup.shape
    # FSDP's mixed precision casts every weight for the forward pass.
    casts = setup.sharding.engine == "fsdp" and setup.autocast
    stream = 2 if casts else max(setup.embeddings, setup.norms if setup.quantized else 0)
    is_layer_norm = shape.row["norm"] == "layer"
    normed = FP32 if is_layer_norm and setup.autocast else stream if casts else max(stream, setup.norms)
    # bitsandbytes gives its result in the dtype of its input.
    projected = normed if setup.quantized else setup.compute
    kernel = 2 if setup.autocast or setup.attention == "flash" else projected
    norm = _norm(setup, stream)
    dropouts = MASK * shape.hidden * bool(shape.setting("hidden_dropout"))

    keys = shape.keys if setup.attention == "flash" or shape.setting("multi_query") else shape.queries
    attention = norm * shape.hidden + _inputs(setup, ("q", "k", "v"), normed) + kernel * (shape.queries + 2 * keys)
    attention += _norm(setup, projected) * (shape.queries + shape.keys) * shape.row.get("head_norms", False)
    if setup.attention == "eager":
        scores, scores_peak = (size * shape.heads * setup.length for size in _scores(setup, kernel))
        scores_peak += attention + kernel * 3 * shape.queries
        attention += scores + _inputs(setup, ("o",), kernel)
    else:
        scores_peak = 0
        attention += kernel * shape.queries + _inputs(setup, ("o",), kernel, is_saved=True)

    inner, activated = _activation(setup, projected)
    product = _inputs(setup, ("down",), activated, is_saved=shape.setting("hidden_act") == "relu")
    routed = 2 * projected * shape.hidden * (shape.experts > 1)
    mlp = shape.active_experts * (inner * shape.inner + _inputs(setup, ("gate", "up"), normed) + product + routed)
    saved = attention + mlp + 2 * dropouts + norm * shape.hidden * (shape.row["norms"] - 1)
    # The gradients of the MLP's product and of its factors replace the product. Experts take turns.
    gradients = ((3 if shape.gated else 2) * activated * shape.inner - product) * shape.active_experts / shape.experts
    peak = max(saved + max(gradients, _adapter_temporaries(setup)), scores_peak) + 2 * stream * shape.hidden
    head_input = (norm + setup.compute * _trains_head(setup)) * shape.hidden
    return Layer(stream * shape.hidden, saved, peak, head_input)


def _trains_head(setup: Setup) -> bool:
    return setup.trains_all or bool(setup.lora and setup.lora.saves_head)


def _norm(setup: Setup, given: int) -> int:
    """For each element. RMSNorm is written in Python, so it saves its upcast input, and its result for the weight."""
    kind = setup.shape.row["norm"]
    if kind == "layer":
        return FP32 if setup.autocast else given
    return given if setup.fused_norm else FP32 + setup.trains_all * (FP32 if kind == "fp32-rms" else given)


def _inputs(setup: Setup, roles: tuple[str, ...], given: int, is_saved: bool = False) -> float:
    """What the linear layers of these roles save of their common input. Each one that casts it has its own copy."""
    lora, linears = setup.lora, [linear for linear in setup.shape.linears if linear.role in roles]
    learning = linears if setup.trains_all else [linear for linear in linears if lora and linear in lora.targets]
    if not learning:
        return 0
    used = setup.compute if setup.autocast or not lora else lora.dtype
    drops = bool(lora and lora.dropout)
    copies = len(learning) if drops or used != given else not is_saved
    total: float = (copies * used + drops * len(learning) * MASK) * linears[0].inputs
    if lora:
        total += len(learning) * lora.rank * used
        # DoRA scales both the layer's own result and the adapter's.
        total += lora.dora * sum(linear.outputs * (used + (used if drops else given)) for linear in learning)
    return total


def _adapter_temporaries(setup: Setup) -> float:
    """The widest adapter's result is scaled and added in the adapter's own dtype."""
    lora = setup.lora
    if not lora or setup.autocast:
        return 0
    widths = (max(linear.inputs, linear.outputs) for linear in lora.targets if linear.role in MLP_ROLES)
    return 2 * lora.dtype * max(widths, default=0)


def _activation(setup: Setup, given: int) -> tuple[int, int]:
    """What the MLP saves for each inner element, and the dtype of its product."""
    if setup.shape.gated:
        return (2 if setup.fused_mlp else 3) * given, given
    if setup.shape.setting("hidden_act") == "gelu_new":  # Written in Python, with a power that autocast widens.
        return (given + 3 * FP32, FP32) if setup.autocast else (4 * given, given)
    return given, given


def _scores(setup: Setup, given: int) -> tuple[int, int]:
    """What eager attention saves of each score, and holds at its peak."""
    softmax = FP32 if setup.autocast or setup.shape.row["fp32_softmax"] else given
    drops = bool(setup.shape.setting("attention_dropout"))
    saved = softmax + drops * MASK + given * (drops or softmax != given)
    # CUDA's softmax multiplies its result by the gradient first. Only from float16 does it skip a float32 copy.
    last = given if setup.half == "fp16" else softmax
    return saved, max(3 * softmax + last, saved + 2 * given)


def logits(setup: Setup) -> tuple[float, float]:
    """At the peaks of the loss's forward and backward passes."""
    if not setup.has_head or setup.fused_loss:
        return 0, 0
    shape, given = setup.shape, setup.compute
    upcast = FP32 if setup.fp32_logits or setup.autocast else given
    capped = given * bool(shape.setting("final_logit_softcapping"))
    forward = given * (given != upcast) + (2 + setup.shifts_a_copy) * upcast
    # The log-probabilities, their gradient, and the gradient of the logits.
    backward = 3 * upcast + setup.kept_logits
    return (forward + capped) * shape.vocabulary, (backward + capped) * shape.vocabulary
