"""The modules of a sketched architecture, and its forward pass."""

from __future__ import annotations

from functools import partial

from trainlint.knowledge.architectures import model_type_of_class
from trainlint.model import Cause, Doubt
from trainlint.script.evaluator import Evaluator
from trainlint.script.functions import Partial
from trainlint.script.objects import Record
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Items,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    join,
    options,
    present,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import all_of, any_of, citing, negation, pick, test, truthy
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.checkpoint import CACHE, UNSEEN
from trainlint.stacks.torch.dtypes import AUTOCAST, DType, promote
from trainlint.stacks.torch.flash import reach_kernel
from trainlint.stacks.torch.functions import default_dtype
from trainlint.stacks.torch.layers import Container, Layer, Linear
from trainlint.stacks.torch.modules import BODY_NAMES, Module, Part
from trainlint.stacks.torch.tensors import Tensor, dtype_of, grad_of, history_of, open_block, result_of
from trainlint.stacks.transformers import catalogue
from trainlint.stacks.transformers.config import use_cache
from trainlint.stacks.transformers.sketch import Architecture, new_layer
from trainlint.stacks.transformers.switching import FLAG, CheckpointingLayer, function_of

ENCODED = " encoder_hidden_states"
"""The keyword by which a sketch's layers get an encoder's output. The space keeps a script from passing it."""
_OWN_CLASSES = ("Attention", "DecoderLayer", "MLP")


class StockPart(Module):
    """A module of the sketch. It has more attributes in truth than it has here."""

    def __init__(self, state: RunState, base: str, architecture: Architecture | None = None) -> None:
        super().__init__(state, base)
        self.architecture = architecture or Architecture()
        self.named = architecture is None or architecture.layout is not None

    def fallback(self, name: str) -> Value:
        # Where the weights are tabled by name, any other attribute holds none of them, unless it is an accessor.
        is_apart = self.architecture.layout and not name.startswith(
            ("get_", "_", *BODY_NAMES, "base_", "decoder", "layer")
        )
        return join((UNKNOWN if is_apart else Part(self, name), MISSING), "the model's structure is not in the files")

    def is_instance(self, class_name: str) -> bool | None:
        if super().is_instance(class_name):
            return True
        if class_name.endswith(".GradientCheckpointingLayer") and self.base.endswith(_OWN_CLASSES[::2]):
            return False
        names_known = bool(self.architecture.class_prefix) and not self.cls and class_name.endswith(_OWN_CLASSES)
        return False if names_known or class_name.startswith(("torch.nn.", "bitsandbytes.", "peft.")) else None

    def forward(self, call: Call) -> Value:
        """The script may have patched this class's `forward`."""
        if self.overrides("forward") or "forward" in self.slots:
            return super().forward(call)
        bound = call.with_args([self, *call.args])
        return self.ev.for_each(
            self._patch(), lambda patch: self.call_forward(call) if patch is MISSING else self.ev.call(patch, bound)
        )

    def _patch(self) -> Value:
        known = self.architecture.class_prefix or self.cls
        wanted = f"{'.' if known else ''}{self.base.rpartition('.')[2]}.forward"
        name = next((name for name in self.ev.patches.slots if name.endswith(wanted)), None)
        if name is None or not self.base.endswith((*_OWN_CLASSES, "Model", "CausalLM")):
            return MISSING
        self.state.note(keys.PATCH_APPLIED.of(name), TRUE)
        patch = self.ev.patches[name]
        return patch if known else join((patch, MISSING), "the model's architecture is not known")

    def call_forward(self, call: Call) -> Value:
        return UNKNOWN


def _writes_cache(state: RunState, call: Call) -> None:
    if (block := open_block(state)) and block.use.kind == "wrapper":
        state.flag(CACHE.of(block.use), truthy(call.keywords.get("use_cache", FALSE)))


class Attention(StockPart):
    def call_forward(self, call: Call) -> Value:
        _writes_cache(self.state, call)
        chosen = self.ev.attribute(self.architecture.config, "_attn_implementation")
        flash = test(chosen, lambda name: "flash" in str(name))
        if any(option.truth() for option in options(flash)):
            self.ev.when(flash, partial(self._flash, call.get(0)))
        return UNKNOWN

    def _flash(self, hidden: Value) -> None:
        projection = next(module for module in self.modules() if isinstance(module, Linear))
        autocast = truthy(self.ev.contexts[AUTOCAST])
        is_fp32 = test(projection.output_dtype(dtype_of(hidden)), lambda dtype: dtype is DType.fp32)
        if self.architecture.scripted_rotary:
            fp32 = any_of((citing(autocast, *self.architecture.scripted_rotary, first=True), is_fp32))
        elif any(parameter.quantized for parameter in projection.parameters()):
            fp32 = FALSE
        else:
            # transformers casts float32 inputs to autocast's dtype, or else to that of the unquantized weights.
            fp32 = all_of(is_fp32, negation(autocast))
        reach_kernel(self.state, None, fp32)


class DecoderLayer(CheckpointingLayer, StockPart):
    traced = False
    """Whether its attention is evaluated. The layers are alike, so the first speaks for all."""
    sketched = False

    @property
    def exists(self) -> Value:
        """In the sketch of a layout that is not tabled, the body's flag stands for whichever the real model has."""
        return self.state.since("transformers", "4.52") if self.architecture.layout or not self.sketched else FALSE

    def call___init__(self, call: Call) -> None:
        """The project builds a stock layer itself."""
        layout = catalogue.layout(model_type_of_class(self.base.rpartition(".")[2]))
        prefix = self.base.rpartition(".")[2].removesuffix("DecoderLayer")
        self.architecture, self.named = Architecture(layout, prefix, call.get(0, "config")), layout is not None
        self.build()

    def build(self) -> DecoderLayer:
        state, architecture = self.state, self.architecture
        self.slots[architecture.attention] = Attention(state, architecture.class_named("Attention"), architecture)
        _add_layers(self, architecture, architecture.names["weights"])
        return self

    def call_forward(self, call: Call) -> Value:
        _writes_cache(self.state, call)
        hidden, parameters = call.get(0, "hidden_states"), self.parameters()
        if self.traced:
            norm = next(parameter for parameter in parameters if parameter.kind == "norm")
            normed = Tensor(self.state, promote(dtype_of(hidden), norm.dtype), UNKNOWN)
            self.ev.call(
                self[self.architecture.attention],
                Call([normed], {"use_cache": call.keywords.get("use_cache", FALSE)}, more_keywords=True),
            )
        return result_of(self.state, dtype_of(hidden), [hidden, *parameters])


def build_body(body: Module, architecture: Architecture, depth: int) -> None:
    state, names = body.state, architecture.names
    layers = tuple(
        DecoderLayer(state, architecture.class_named("DecoderLayer"), architecture).build() for _ in range(depth)
    )
    layers[0].traced = True
    for layer in layers:
        layer.sketched = True
        if layer.exists.truth() is not False:
            layer.slots[FLAG] = FALSE
    _add_layers(body, architecture, names["inputs"], is_input=True)
    holder, name = _holder(body, architecture, names["layers"])
    holder.slots[name] = Container(state, "torch.nn.ModuleList").fill(Items(layers))
    _add_layers(body, architecture, names["outputs"])
    body.slots[FLAG] = FALSE


def _add_layers(root: Module, architecture: Architecture, paths: list[str], is_input: bool = False) -> None:
    for path in paths:
        holder, name = _holder(root, architecture, path)
        holder.slots[name] = new_layer(root.state, architecture, name, is_input)


def _holder(root: Module, architecture: Architecture, path: str) -> tuple[Module, str]:
    """The module that holds the last name of a dotted path, made if need be."""
    *parents, name = path.split(".")
    for parent in parents:
        if parent not in root.slots:
            suffix = "MLP" if parent == "mlp" else "Part"
            root.slots[parent] = StockPart(root.state, architecture.class_named(suffix), architecture)
        child = root[parent]
        if not isinstance(child, Module):
            break
        root = child
    return root, name


def _at(body: Module, path: str) -> Value:
    found: Value = body
    for name in path.split("."):
        found = body.ev.attribute(found, name)
    return found


def run_body(body: Module, architecture: Architecture, call: Call) -> Value:
    """The last hidden state."""
    ev, names = body.ev, architecture.names
    cache = each(call.keywords.get("use_cache", NONE), lambda v: use_cache(architecture.config) if is_none(v) else v)
    hidden = _embed(body, architecture, call)
    shared = {ENCODED: call.keywords[ENCODED]} if ENCODED in call.keywords else {}

    def through_layers(function: Value | None) -> Value:
        current: Value = hidden
        for layer in map(present, ev.elements(_at(body, names["layers"])).items):
            if function:
                output = ev.call(function, Call([Partial(layer, Call([], shared)) if shared else layer, current]))
            else:
                output = ev.call(layer, Call([current], keywords | shared))
            # A patched layer may return a tuple that starts with the hidden state.
            current = each(output, lambda result: ev.item(result, Const(0)) if isinstance(result, Items) else result)
        return current

    is_on = all_of(body[FLAG], ev.attribute(body, "training"))
    keywords = {"use_cache": pick(is_on, FALSE, cache)}
    by_layers = architecture.layout and body.state.since("transformers", "4.52").truth()
    current = ev.when(
        FALSE if by_layers else is_on, lambda: through_layers(function_of(body)), lambda: through_layers(None)
    )
    for path in names["outputs"]:
        current = ev.call(_at(body, path), Call([current]))
    return current


def _embed(body: Module, architecture: Architecture, call: Call) -> Tensor:
    ev = body.ev
    tokens, *others = (_at(body, path) for path in architecture.names["inputs"])
    given = call.keywords.get("inputs_embeds", NONE)
    embedded = ev.for_each(given, lambda embeds: ev.call(tokens, Call([UNKNOWN])) if is_none(embeds) else embeds)
    # Learned positions, or a norm, pass a gradient on even where the token embedding is frozen.
    grad = any_of(ev.attribute(ev.attribute(other, "weight"), "requires_grad") for other in others)
    may_be_frozen = any(option.truth() is False for option in options(grad_of(embedded)))
    if not architecture.layout and may_be_frozen and grad.truth() is not False:
        grad = join((grad, FALSE), Doubt("the model may have trainable weights ahead of its blocks", Cause.INFERRED))
    grad = any_of((grad_of(embedded), grad))
    return Tensor(body.state, dtype_of(embedded), grad, history_of(embedded))


class Output(Record):
    """A `ModelOutput`: its fields by name, key or position."""

    complete = False

    def item(self, ev: Evaluator, key: Value) -> Value:
        index = constant(key)
        values = [value for name, value in self.slots.items() if isinstance(name, str) and not is_none(value)]
        if isinstance(index, str):
            return ev.attribute(self, index)
        return values[index] if index in (0, 1) and index < len(values) else UNKNOWN


@library.class_(r"^transformers\..*Output\w*$")
def _output(state: RunState, name: str) -> Output:
    return Output(state.ev, name)


def output_of(state: RunState, **fields: Value) -> Output:
    output = Output(state.ev, "transformers.ModelOutput")
    output.slots.update(fields)
    return output


class Foreign(StockPart):
    """A model from a library whose architectures are not sketched. One layer stands for all of its weights."""

    def call_forward(self, call: Call) -> Value:
        return result_of(self.state, UNKNOWN, [*call.args, *self.parameters()])

    def call_set_grad_checkpointing(self, call: Call) -> None:
        self.state.note(UNSEEN, Unknown("the library's own checkpointing is not followed"))


@library.function("timm.create_model", "torch.hub.load", r"^torchvision\.models\.(?!get_|list_)[a-z]\w*\d\w*$")
def _foreign(state: RunState, call: Call, name: str) -> Value:
    model = Foreign(state, name, Architecture())
    weights = Layer(state, name)
    model.slots[" weights"] = weights.add_weight(default_dtype(state))
    return model
