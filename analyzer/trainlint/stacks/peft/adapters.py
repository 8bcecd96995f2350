"""peft's adapter configs, and what adding an adapter does to a model's weights."""

from __future__ import annotations

import re

from trainlint.model import Cause, Doubt, Reason
from trainlint.script.containers import List
from trainlint.script.expressions import spread_keywords
from trainlint.script.objects import Record
from trainlint.script.values import (
    FALSE,
    NONE,
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Items,
    Obj,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    or_else,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.keywords import check_keywords
from trainlint.stacks.core.logic import all_of, any_of, by_default, citing, doubted, labelled_if, pick, test, truthy
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.peft.checks import check_adapter, check_config
from trainlint.stacks.torch.dtypes import DType
from trainlint.stacks.torch.layers import DORA, Embedding, Layer, Linear, heads_of
from trainlint.stacks.torch.modules import OUTPUT_NEEDS_GRAD, Module
from trainlint.stacks.torch.step import ADAPTER
from trainlint.stacks.torch.tensors import Parameter
from trainlint.stacks.torch.wrappers import FORWARDS_ATTRIBUTES

_UNKNOWN_CONFIG = "peft.UnknownConfig"
_TYPES = {"LoraConfig": "LORA", "PrefixTuningConfig": "PREFIX_TUNING", "PromptTuningConfig": "PROMPT_TUNING"}
_HEAD_NAME = re.compile(r"lm_head|score|classifier")
_EMBEDDING_NAME = re.compile(r"embed|wte")


class AdapterConfig(Record):
    complete = False
    state: RunState
    reasons: tuple[Reason, ...] = ()

    def call___init__(self, call: Call) -> None:
        super().call___init__(call)
        self.reasons = self.ev.because("the adapter is configured here", call.span)
        check_keywords(self.state, f"peft.{self.class_name}", call)
        check_config(self, call)

    def option(self, name: str, default: Value = NONE) -> Value:
        return or_else(self.as_dict().lookup(name), default)

    def get_peft_type(self) -> Value:
        return Const(_TYPES[self.class_name]) if self.class_name in _TYPES else UNKNOWN

    @property
    def is_lora(self) -> bool:
        return self.base.endswith(".LoraConfig")


@library.class_(r"^peft\.(.*\.)?(?!Peft|LoftQ|Eva|Auto|BitsAndBytes|Generation|GPTQ)[A-Z]\w*Config$")
def adapter_config(state: RunState, name: str) -> AdapterConfig:
    config = AdapterConfig(state.ev, name)
    config.state = state
    return config


@library.function("peft:get_peft_config")
def _config_from_dict(state: RunState, call: Call, name: str) -> Value:
    given = Call(site=call.site)
    spread_keywords(state.ev, given, call.get(0, "config_dict"))
    kind = constant(given.keywords.get("peft_type", UNKNOWN))
    classes = [cls for cls, peft_type in _TYPES.items() if peft_type == kind]
    return adapter_config(state, f"peft.{classes[0]}").construct(given) if classes else SOMETHING


def add_adapter(state: RunState, model: Module, config: Value, call: Call) -> None:
    ev = state.ev
    if not isinstance(config, AdapterConfig):
        config = adapter_config(state, _UNKNOWN_CONFIG)
    check_adapter(state, model, config, call)
    cause = (*(ev.because("the adapter freezes the other weights", call.span) if call.span else ()), *config.reasons)
    frozen = Const(False, cause[:3])
    for parameter in model.parameters():
        ev.write(parameter, "requires_grad", frozen)
    _inject(state, model, config, call)
    _unfreeze(state, model, config)
    state.note(keys.CALL.of(("adapter", call.site)), call.with_args([config]))
    facts = Obj()
    rank = config.option("r", by_default(8, "LoRA's default rank"))
    facts.slots = {
        keys.MODEL_ADAPTER: _kind(config, cause),
        keys.MODEL_ADAPTER_RANK: rank,
        keys.MODEL_ADAPTER_CALL: Const(call.span),
    }
    ev.write(model, ADAPTER, facts)


@library.function("peft:inject_adapter_in_model")
def _inject_in_place(state: RunState, call: Call, name: str) -> Value:
    def inject(model: Value) -> None:
        if isinstance(model, Module):
            add_adapter(
                state, model, call.get(0, "peft_config"), Call([], {"autocast_adapter_dtype": UNKNOWN}, call.site)
            )

    state.ev.for_each(call.get(1, "model"), inject)
    return call.get(1, "model")


def _kind(config: AdapterConfig, cause: tuple[Reason, ...]) -> Value:
    if config.base == _UNKNOWN_CONFIG:
        return doubted(Const("lora", cause), "the adapter's config is not known")
    if not config.is_lora:
        return Const("other", cause)
    return citing(labelled_if("dora", config.option("use_dora", FALSE), Const("lora")), *cause)


def _inject(state: RunState, model: Module, config: AdapterConfig, call: Call) -> None:
    # 0.11.2.dev0 already behaves as 0.12.0 does.
    upcast = all_of(state.since("peft", "0.11.2"), truthy(call.get(None, "autocast_adapter_dtype", TRUE)))
    widened = Const(DType.fp32, (Reason("peft makes the adapters float32", call.span), *config.reasons[:1]))
    dora, trainable = truthy(config.option("use_dora", FALSE)), truthy(config.option("trainable", TRUE))
    for layer in _targets(model, config):
        weight = layer["weight"]
        if not isinstance(weight, Parameter):
            continue
        adapter = Parameter(state, widened if weight.quantized else pick(upcast, widened, weight["dtype"]), "adapter")
        adapter.slots["requires_grad"] = trainable
        state.ev.write(layer, "lora_A.default", _holding(state, adapter))
        state.ev.write(layer, DORA, dora)


def _holding(state: RunState, weight: Value) -> Layer:
    """A module of peft's making, so that a script can find it by name."""
    layer = Layer(state, "torch.nn.Linear")
    layer.slots["weight"] = weight
    return layer


def _names(state: RunState, listed: Value) -> list[str] | None:
    """The strings of a list that is fully known."""
    if is_none(listed):
        return []
    contents = state.ev.elements(listed) if isinstance(listed, List | Items) else Items(sampled=True)
    names = [constant(item) for item in contents.items]
    return names if contents.exact and all(isinstance(name, str) for name in names) else None


def _matching(model: Module, name: str) -> list[Module]:
    """The modules of this name. Where the model's own names are not known, an embedding or head goes by its role."""
    modules = model.walk()
    named = [module for path, module, _ in modules if f".{constant(path)}".endswith(f".{name}")]
    if named or all(module.named for _, module, _ in modules):
        return named
    if _EMBEDDING_NAME.search(name):
        return [*[module for _, module, _ in modules if isinstance(module, Embedding)][:1]]
    return [*heads_of(model)] if _HEAD_NAME.search(name) else []


def _targets(model: Module, config: AdapterConfig) -> list[Module]:
    """The layers that get an adapter. Where the list cannot be matched, every linear layer but the head does."""
    if "Prompt" in config.base or "Prefix" in config.base:
        return []
    names = _names(model.state, config.option("target_modules")) or []
    listed = [module for name in names for module in _matching(model, name)]
    heads = heads_of(model)
    if any(isinstance(module, Linear) and module not in heads for module in listed):
        return listed
    return [*listed, *(module for module in model.modules() if isinstance(module, Linear) and module not in heads)]


def _embedding_targeted(config: AdapterConfig) -> Value:
    """By a pattern, or by a value that is not known. A computed list is taken to name linear layers."""

    def targeted(targets: Value) -> Value:
        if isinstance(targets, Unknown):
            return doubted(
                FALSE, Doubt("the adapter's targets are not known, and may include the embedding", Cause.INFERRED)
            )
        return Const(isinstance(constant(targets), str) and bool(_EMBEDDING_NAME.search(constant(targets))))

    return each(config.option("target_modules"), targeted)


def _unfreeze(state: RunState, model: Module, config: AdapterConfig) -> None:
    """`modules_to_save`, a classifier's head and `bias` stay trainable."""
    names = _names(state, config.option("modules_to_save"))
    matches = [_matching(model, name) for name in names or ()]
    classifies = str(constant(config.option("task_type"))).endswith("_CLS")
    heads = [head for head in heads_of(model) if classifies and head.role == "classifier"]
    trainable = Const(True, tuple(Reason("these modules are trained whole", r.span) for r in config.reasons[:1]))
    wrapped = Const(True, tuple(Reason("peft wraps the modules that train whole", r.span) for r in config.reasons[:1]))
    for module in [*heads, *(module for found in matches for module in found)]:
        for parameter in module.parameters():
            state.ev.write(parameter, "requires_grad", trainable)
        if isinstance(module["weight"], Parameter):
            state.ev.write(module, "modules_to_save.default", _holding(state, module["weight"]))
        state.ev.write(module, FORWARDS_ATTRIBUTES, all_of(wrapped, state.since("peft", "0.14")))
    biases = test(config.option("bias", Const("none")), lambda bias: bias != "none")
    unseen = names is None or not all(matches) or not config.is_lora
    state.note(keys.MODEL_TRAINS_BIAS, any_of((biases, UNKNOWN if unseen or classifies else FALSE)))
    if (targets := _embedding_targeted(config)).truth() is not False:
        for module in model.modules():
            if isinstance(module, Embedding):
                state.ev.write(module, OUTPUT_NEEDS_GRAD, any_of((module[OUTPUT_NEEDS_GRAD], targets)))
    if unseen or biases.truth() is not False or not is_none(config.option("trainable_token_indices")):
        doubt = Unknown("the adapter may train something ahead of the blocks")
        for module in model.modules():
            if isinstance(module, Embedding):
                state.ev.write(module, OUTPUT_NEEDS_GRAD, any_of((module[OUTPUT_NEEDS_GRAD], doubt)))
