"""torch's own layers and containers."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Literal

from trainlint.model import Reason
from trainlint.script.containers import Dict, List, Slice, index_items
from trainlint.script.evaluator import Evaluator
from trainlint.script.objects import Slot
from trainlint.script.values import (
    MISSING,
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Hidden,
    Items,
    Site,
    Value,
    constant,
    or_else,
    reasons_of,
)
from trainlint.stacks.core.logic import pick, truthy
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.dtypes import AUTOCAST, LOADING, DType, promote
from trainlint.stacks.torch.functions import chosen_dtype
from trainlint.stacks.torch.losses import FUNCTIONS, OUTPUT, judged
from trainlint.stacks.torch.modules import Module, Wrapper
from trainlint.stacks.torch.tensors import NUMBER, Parameter, Tensor, autocast_or, dtype_of, result_of

PARTITIONING = Hidden("the dtype of the shards, inside zero.Init")
DORA = Hidden("the layer has a DoRA adapter")
_LAYERS = Hidden("a container's modules")
_RANDOM = re.compile(r"\.(Linear|Embedding|Conv\w+|LSTM|GRU)$")

Kind = Literal["linear", "norm", "adapter", "other"]


def new_parameter(state: RunState, dtype: Value, kind: Kind) -> Parameter:
    shards = state.ev.contexts[PARTITIONING]
    parameter = Parameter(state, or_else(shards, dtype), kind)
    parameter.partitioned = shards is not MISSING
    return parameter


@library.function("torch:Parameter")
def _parameter(state: RunState, call: Call, name: str) -> Value:
    parameter = new_parameter(state, dtype_of(call.get(0, "data")), "other")
    parameter.slots["requires_grad"] = truthy(call.get(1, "requires_grad", TRUE))
    return parameter


class Layer(Module):
    """A layer with weights, whose output dtype is not modelled."""

    kind: Kind = "other"

    def call___init__(self, call: Call) -> None:
        self.add_weight(chosen_dtype(self.state, call))
        self._note_random(call)

    def _note_random(self, call: Call) -> None:
        weight = self["weight"]
        if isinstance(weight, Parameter) and _RANDOM.search(self.base) and self.ev.contexts[LOADING] is MISSING:
            weight.span = call.span if call.written and not self.cls else None

    def add_weight(self, dtype: Value) -> Layer:
        self.slots["weight"] = new_parameter(self.state, dtype, self.kind)
        return self

    @property
    def weight_dtype(self) -> Value:
        return dtype_of(self["weight"])

    site: Site | None = None
    has_run = False
    """On any path. Like a mark of what was missed, it only takes a finding away, and is never undone."""

    def construct(self, call: Call) -> Value:
        self.site = call.site
        return super().construct(call)

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        self.has_run = True
        return super().invoke(ev, call)

    def output_dtype(self, given: Value) -> Value:
        return UNKNOWN

    def call_forward(self, call: Call) -> Value:
        inputs = [*call.args, *call.keywords.values(), *self.parameters()]
        output = self._used(result_of(self.state, self.output_dtype(dtype_of(call.get(0, "input"))), inputs))
        return judged(self.state, FUNCTIONS.get(self.base.rpartition(".")[2], ""), call, output)

    def _used(self, output: Tensor) -> Tensor:
        """A gradient for these weights has to pass through all that comes after."""
        if output.grad.truth() is not False:
            output.depend_on(frozenset(self.parameters()))
            if isinstance(weight := self["weight"], Parameter) and weight.span:
                uses = (one for one in (output, weight[OUTPUT]) if isinstance(one, Tensor))
                self.ev.write(weight, OUTPUT, min(uses, key=lambda one: len(one.history)))
        return output

    def fallback(self, name: str) -> Value:
        return NUMBER if name.endswith(("_features", "_dim", "num_embeddings")) else super().fallback(name)


class Activation(Layer):
    def call___init__(self, call: Call) -> None:
        pass

    def output_dtype(self, given: Value) -> Value:
        return given


class Loss(Activation):
    reduction = Slot[Value](NONE)

    def call___init__(self, call: Call) -> None:
        self.reduction = UNKNOWN if call.args[1:] else call.get(None, "reduction")

    def call_forward(self, call: Call) -> Value:
        return super().call_forward(replace(call, keywords={**call.keywords, "reduction": self.reduction}))

    def output_dtype(self, given: Value) -> Value:
        return UNKNOWN


class Linear(Layer):
    kind = "linear"
    role = ""
    """ "lm_head" or "classifier", for the head of a stock model."""

    def call___init__(self, call: Call) -> None:
        self.add_weight(chosen_dtype(self.state, Call([], {"dtype": call.get(4, "dtype")})))
        self._note_random(call)

    def output_dtype(self, given: Value) -> Value:
        weight = self["weight"]
        if not isinstance(weight, Parameter) or not weight.quantized:
            return autocast_or(self.state, self.weight_dtype)
        # bitsandbytes returns its input's dtype whatever autocast says, and peft does not cast DoRA's result back.
        reasons = (*reasons_of(self[DORA]), Reason("DoRA's float32 magnitude widens a quantized layer's output"))
        widened = pick(self.ev.contexts[AUTOCAST], Const(DType.fp32, reasons), given)
        return pick(self[DORA], widened, given)

    def is_instance(self, class_name: str) -> bool | None:
        weight, short = self["weight"], class_name.rpartition(".")[2]
        if short in ("LoraLayer", "BaseTunerLayer"):
            return any(parameter.kind == "adapter" for parameter in self.parameters())
        if class_name.startswith("bitsandbytes."):
            return isinstance(weight, Parameter) and weight.quantized
        return super().is_instance(class_name)


def is_head(name: str, module: Value) -> bool:
    return isinstance(module, Linear) and (bool(module.role) or name in ("lm_head", "output_layer", "score"))


def heads_of(model: Module) -> list[Linear]:
    children = (child for module in model.modules() for child in module.children())
    return [child for name, child in children if isinstance(child, Linear) and is_head(name, child)]


class Embedding(Layer):
    def call_forward(self, call: Call) -> Value:
        return self._used(result_of(self.state, self.weight_dtype, self.parameters()))


class LayerNorm(Layer):
    kind = "norm"

    def output_dtype(self, given: Value) -> Value:
        widened = Const(DType.fp32, (Reason("autocast runs LayerNorm in float32"),))
        return pick(self.ev.contexts[AUTOCAST], widened, given)


class RmsNorm(Layer):
    """transformers' kind: the weight times the input."""

    kind = "norm"

    def output_dtype(self, given: Value) -> Value:
        return promote(given, self.weight_dtype)


class Container(Module):
    """`ModuleList` and `Sequential`."""

    def call___init__(self, call: Call) -> None:
        first = call.get(0, "modules", Items())
        if isinstance(first, Dict):
            self.fill(first.view(keys=False))
        elif self.base.endswith("Sequential"):
            self.fill(Items(tuple(call.args), call.more_args))
        else:
            self.fill(self.ev.elements(first))

    def fill(self, layers: Items) -> Container:
        self.slots[_LAYERS] = List(layers)
        return self

    @property
    def layers(self) -> List:
        layers = self.slots.get(_LAYERS) or self.slots.setdefault(_LAYERS, List(Items()))
        assert isinstance(layers, List)
        return layers

    def children(self) -> list[tuple[str, Value]]:
        contents = self.layers.contents
        # The last sample of a sampled stack stands for its real last layer.
        numbers = [*range(len(contents.items) - 1), (contents.length or len(contents.items)) - 1]
        return [*zip(map(str, numbers), contents.items, strict=False), *super().children()]

    def parts(self) -> list[Value]:
        return [*self.layers.contents.items, *super().parts()]

    def truth(self) -> bool | None:
        return self.layers.truth()

    def elements(self, ev: Evaluator) -> Items:
        return self.layers.contents

    def item(self, ev: Evaluator, key: Value) -> Value:
        found = index_items(ev, self.layers.contents, key)
        for layer in self.layers.contents.items if self.layers.contents.sampled else ():
            if isinstance(layer, Module):
                layer.stands_for_several = True
        return Container(self.state, self.base).fill(ev.elements(found)) if isinstance(key, Slice) else found

    def set_item(self, ev: Evaluator, key: Value, value: Value) -> None:
        old = self.layers.contents
        if old.sampled and isinstance(value, Wrapper):  # It takes the place of the sample that it holds.
            items = tuple(value if item is value.inner else item for item in old.items)
            return self.layers.replace(ev, Items(items, True, old.length))
        return self.layers.set_item(ev, key, value)

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        return self.set_item(ev, Const(int(name)), value) if name.isdecimal() else super().assign(ev, name, value)

    def call_append(self, call: Call) -> None:
        self.layers.extend(self.ev, Items((call.get(0),)))

    def call_extend(self, call: Call) -> None:
        self.layers.extend(self.ev, self.ev.elements(call.get(0)))

    def call_add_module(self, call: Call) -> None:
        name, module = str(constant(call.get(0, "name"))), call.get(1, "module")
        return self.assign(self.ev, name, module) if name in dict(self.children()) else self.call_append(Call([module]))

    call_register_module = call_add_module

    def call_forward(self, call: Call) -> Value:
        hidden = call.get(0, "input")
        for layer in self.layers.contents.items:
            hidden = self.ev.call(layer, Call([hidden], site=call.site))
        return hidden if self.layers.contents.items else UNKNOWN


class Mapping(Module):
    """`ModuleDict` and `ParameterDict`: the entries are its attributes."""

    def call___init__(self, call: Call) -> None:
        self.as_dict().update(self.ev, call.get(0))

    def item(self, ev: Evaluator, key: Value) -> Value:
        return self.as_dict().item(ev, key)

    def set_item(self, ev: Evaluator, key: Value, value: Value) -> None:
        self.as_dict().set_item(ev, key, value)

    def fallback(self, name: str) -> Value:
        return self.ev.find_attribute(self.as_dict(), name)

    def truth(self) -> bool | None:
        return None


@library.class_(r"^torch\.nn\.(modules\.\w+\.)?[A-Z]\w+$")
def _layer(state: RunState, name: str) -> Module:
    short = name.rpartition(".")[2]
    known: dict[str, type[Module]] = {
        "Linear": Linear,
        "Embedding": Embedding,
        "LayerNorm": LayerNorm,
        "ModuleList": Container,
        "Sequential": Container,
        "ParameterList": Container,
        "ModuleDict": Mapping,
        "ParameterDict": Mapping,
    }
    weightless = short.endswith(("ReLU", "GELU", "SiLU", "Tanh", "Sigmoid", "Dropout", "Identity", "Flatten"))
    kind = known.get(short, Loss if short.endswith("Loss") or "Pool" in short else Activation if weightless else Layer)
    return kind(state, name)


@library.function("torch.nn.utils.skip_init")
def _skip_init(state: RunState, call: Call, name: str) -> Value:
    return state.ev.call(call.get(0), call.with_args(call.args[1:]))
