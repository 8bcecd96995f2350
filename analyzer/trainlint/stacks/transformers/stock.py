"""A sketch of transformers' own architectures: an embedding, a stack of layers and a final norm."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from trainlint.model import Reason
from trainlint.script.evaluator import Evaluator
from trainlint.script.objects import Record
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    UNKNOWN,
    Call,
    Items,
    Value,
    constant,
    each,
    is_none,
    join,
    options,
    present,
)
from trainlint.sources.workspace import Unreadable
from trainlint.stacks.job import Job, library
from trainlint.stacks.logic import all_of, any_of, citing, negation, test
from trainlint.stacks.torch.checkpoint import WRAPPED, Mode, run_wrapped
from trainlint.stacks.torch.dtypes import AUTOCAST, DType, promote
from trainlint.stacks.torch.flash import reach_kernel
from trainlint.stacks.torch.functions import default_dtype
from trainlint.stacks.torch.layers import Container, Embedding, Layer, Linear, RmsNorm
from trainlint.stacks.torch.modules import Module, Part
from trainlint.stacks.torch.tensors import Tensor, dtype_of, result_of
from trainlint.stacks.transformers.config import use_cache

USUAL_DEPTH = 32
MAX_DEPTH = 128

_PICKS_LAYERS = re.compile(rb"layers[\[.]|\.layers\b|split\(.\..\)|\\d")

_UNNAMED_LAYOUT: dict[str, Any] = {
    "body": " body",
    "embedding": " embedding",
    "layers": " layers",
    "final_norm": " norm",
    "attention": " attention",
    "linears": [" attention. projection", " mlp. projection"],
    "norms": [" norm"],
}
"""For architectures whose module names are not tabled. The spaces keep a script's attributes from matching."""


@dataclass(frozen=True)
class Architecture:
    layout: dict[str, Any] | None
    class_prefix: str
    """Such as "Llama"; empty where it is not known."""
    config: Value
    scripted_rotary: tuple[Reason, ...] = ()
    """Set for a stand-in whose real code hands a TorchScript rotary's output to flash-attn."""

    @property
    def names(self) -> dict[str, Any]:
        return self.layout or _UNNAMED_LAYOUT


class StockPart(Module):
    """A module of the sketch. It has more attributes in truth than it has here."""

    def __init__(self, job: Job, base: str, architecture: Architecture | None = None) -> None:
        super().__init__(job, base)
        self.architecture = architecture or Architecture(None, "", UNKNOWN)
        self.named = self.architecture.layout is not None or architecture is None

    def fallback(self, name: str) -> Value:
        return join((Part(self, name), MISSING), "the model's structure is not in the files")

    def is_instance(self, class_name: str) -> bool | None:
        known = self.architecture.class_prefix and class_name.endswith(("Attention", "DecoderLayer", "MLP"))
        found = super().is_instance(class_name)
        return (
            False
            if class_name.startswith(("torch.nn.", "bitsandbytes.", "peft.")) and not found
            else found or (False if known and not self.cls else found)
        )

    def call_forward(self, call: Call) -> Value:
        return UNKNOWN


class Attention(StockPart):
    def forward(self, call: Call) -> Value:
        """The script's own patch of the attention, where there is one."""
        prefix = self.architecture.class_prefix
        patched = [
            key for key in self.ev.patches.slots if prefix and f".{prefix}" in key and key.endswith("Attention.forward")
        ]
        patch = self.ev.patches[patched[0]] if patched else MISSING
        own = self["forward"]
        if own is not MISSING:
            return self.ev.for_each(
                own, lambda function: self._stock(call) if function is MISSING else self.ev.call(function, call)
            )
        bound = call.with_args([self, *call.args])
        return self.ev.for_each(
            patch, lambda function: self._stock(call) if function is MISSING else self.ev.call(function, bound)
        )

    def _stock(self, call: Call) -> Value:
        chosen = self.ev.attribute(self.architecture.config, "_attn_implementation")
        flash = test(chosen, lambda name: "flash" in str(name))
        if any(option.truth() for option in options(flash)):
            self.ev.when(flash, partial(self._flash, call.get(0)))
        return UNKNOWN

    def _flash(self, hidden: Value) -> None:
        projection = next(module for module in self.modules() if isinstance(module, Linear))
        autocast = self.ev.contexts[AUTOCAST]
        is_fp32 = test(projection.output_dtype(dtype_of(hidden)), lambda dtype: dtype is DType.fp32)
        if self.architecture.scripted_rotary:
            widened = citing(
                test(autocast, bool) if autocast is not MISSING else FALSE,
                *self.architecture.scripted_rotary,
                first=True,
            )
            reach_kernel(self.job, None, any_of((widened, is_fp32)))
            return
        # transformers casts float32 inputs to autocast's dtype, or else to that of the unquantized weights.
        quantized = any(parameter.quantized for parameter in projection.parameters())
        reach_kernel(self.job, None, FALSE if quantized else all_of(is_fp32, negation(autocast)))


class DecoderLayer(StockPart):
    traced = False
    """Whether its attention is evaluated. The layers are alike, so the first speaks for all."""

    def call_forward(self, call: Call) -> Value:
        hidden, names = call.get(0, "hidden_states"), self.architecture.names
        norm = self[names["norms"][0]]
        dtype = promote(dtype_of(hidden), norm.weight_dtype) if isinstance(norm, Layer) else UNKNOWN
        if self.traced:
            self.ev.call(self[names["attention"]], Call([Tensor(self.job, dtype, UNKNOWN)], {}, None, False, True))
        return result_of(self.job, dtype_of(hidden), [hidden, *self.parameters()])


def build_body(body: Module, architecture: Architecture, depth: int) -> None:
    """Give `body` the modules of a decoder."""
    job, names, dtype = body.job, architecture.names, default_dtype(body.job)
    prefix = f"transformers.{architecture.class_prefix}"
    layers = []
    for index in range(depth):
        layer = DecoderLayer(job, f"{prefix}DecoderLayer", architecture)
        layer.traced = index == 0
        for path in names["linears"]:
            group, name = path.split(".")
            if group not in layer.slots:
                is_attention = group == names["attention"]
                kind, suffix = (Attention, "Attention") if is_attention else (StockPart, "MLP")
                layer.slots[group] = kind(job, prefix + suffix, architecture)
            holder = layer[group]
            assert isinstance(holder, Module)
            holder.slots[name] = Linear(job, "torch.nn.Linear").add_weight(dtype)
        layer.slots.update((name, RmsNorm(job, f"{prefix}RMSNorm").add_weight(dtype)) for name in names["norms"])
        layers.append(layer)
    body.slots[names["embedding"]] = Embedding(job, "torch.nn.Embedding").add_weight(dtype)
    body.slots[names["layers"]] = Container(job, "torch.nn.ModuleList").fill(Items(tuple(layers)))
    body.slots[names["final_norm"]] = RmsNorm(job, f"{prefix}RMSNorm").add_weight(dtype)
    body.slots["gradient_checkpointing"] = FALSE


def run_body(body: Module, architecture: Architecture, call: Call) -> Value:
    """The last hidden state."""
    ev, names = body.ev, architecture.names
    given = call.get(None, "inputs_embeds") if "inputs_embeds" in call.keywords else NONE
    embed = partial(ev.call, body[names["embedding"]], Call([call.get(0, "input_ids")]))
    hidden = each(given, lambda embeds: embed() if is_none(embeds) else embeds)
    if not isinstance(hidden, Tensor):
        hidden = Tensor(body.job, dtype_of(hidden), UNKNOWN)
    cache = call.keywords.get("use_cache", NONE)
    cache = each(cache, lambda value: use_cache(architecture.config) if is_none(value) else value)

    def through_layers(run: Value) -> Value:
        state: Value = hidden
        for layer in ev.elements(body[names["layers"]]).items:
            state = ev.call(run, Call([present(layer), state], {} if run is not plainly else {"use_cache": cache}))
        return state

    plainly = _Plainly(body)
    checkpointed = all_of(body["gradient_checkpointing"], ev.attribute(body, "training"))
    checkpointer = present(body["_gradient_checkpointing_func"])
    state = ev.when(checkpointed, lambda: through_layers(checkpointer), lambda: through_layers(plainly))
    return ev.call(body[names["final_norm"]], Call([state]))


@dataclass(slots=True, eq=False)
class _Plainly(Value):
    """Calls a layer without the model's own checkpointing, but through any wrapper that was applied to the layers."""

    body: Module

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        layer, inner = call.get(0), call.with_args(call.args[1:])

        def run(wrapped: Value) -> Value:
            if isinstance(wrapped, Items) and isinstance(mode := wrapped.items[0], Mode):
                return run_wrapped(self.body.job, mode, layer, inner, wrapped.items[1])
            return ev.call(layer, inner)

        return ev.for_each(self.body[WRAPPED], run)


class Output(Record):
    """A `ModelOutput`: its fields by name, key or position."""

    complete = False

    def item(self, ev: Evaluator, key: Value) -> Value:
        index = constant(key)
        values = [value for name, value in self.slots.items() if isinstance(name, str) and not is_none(value)]
        if isinstance(index, str):
            return ev.attribute(self, index)
        return values[0] if index == 0 and values else UNKNOWN


@library.class_(r"^transformers\..*Output\w*$")
def _output(job: Job, name: str) -> Output:
    return Output(job.ev, name)


def output_of(job: Job, **fields: Value) -> Output:
    output = Output(job.ev, "transformers.ModelOutput")
    output.slots.update(fields)
    return output


def _picks_layers(job: Job, path: str) -> bool:
    try:
        return _PICKS_LAYERS.search(job.ev.process.workspace.read_bytes(path)) is not None
    except Unreadable:
        return False


def depth_of(job: Job, architecture: Architecture) -> int:
    """How many layers to sketch: all of them only where a script may pick some by number."""
    if job.framework or not architecture.layout or not any(_picks_layers(job, path) for path in job.ev.importer.files):
        return 2
    count = constant(job.ev.attribute(architecture.config, "num_hidden_layers"))
    return count if isinstance(count, int) and 0 < count <= MAX_DEPTH else USUAL_DEPTH
