"""`from_pretrained`: the config that it settles on, the dtype that it builds in, and what it does to the weights."""

from __future__ import annotations

from typing import NamedTuple

from trainlint.model import Cause, Crash, Doubt, Fact, ModelLoad, Reason, RejectedArgument
from trainlint.script.containers import List
from trainlint.script.convert import to_fact
from trainlint.script.functions import Function
from trainlint.script.objects import Class
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    OPEN,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    External,
    Obj,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    join,
    may_be_missing,
    options,
    or_else,
    reasons_of,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.copies import own_copy
from trainlint.stacks.core.logic import (
    all_of,
    by_default,
    citing,
    convert,
    doubted,
    labelled_if,
    negation,
    or_if_none,
    pick,
    test,
    truthy,
)
from trainlint.stacks.core.state import Loaded, RunState, library
from trainlint.stacks.deepspeed import zero
from trainlint.stacks.torch.dtypes import FLOAT32, LOADING, NEW_PARAMETERS, DType, as_dtype
from trainlint.stacks.torch.functions import default_dtype
from trainlint.stacks.torch.layers import PARTITIONING, Embedding, Linear, heads_of
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.step import ORIGIN
from trainlint.stacks.torch.tensors import Parameter
from trainlint.stacks.transformers import catalogue, checkpointing, model_types, tokenizers  # noqa: F401
from trainlint.stacks.transformers.config import (
    ModelConfig,
    Quantization,
    bitsandbytes_method,
    load_config,
    quantization_of,
)
from trainlint.stacks.transformers.identity import Identity
from trainlint.stacks.transformers.own_models import check_own_model
from trainlint.stacks.transformers.pretrained import MODEL_CLASS, STAND_IN, Pretrained

_ALWAYS_IN_CONFIG = frozenset({"use_cache", "attn_implementation", "_attn_implementation", "gradient_checkpointing"})
_READ_BY_THE_LOAD = frozenset({"dtype", "torch_dtype", "quantization_config", "config"})
_EVALUATING = join((FALSE, TRUE), "from_pretrained leaves the model in eval mode, and no train() call was found")
_ADDED_IN = {"use_flash_attention_2": "4.34", "attn_implementation": "4.36", "dtype": "4.56"}
_REMOVED_IN = {"use_flash_attention_2": "4.53", "load_in_4bit": "5.0", "load_in_8bit": "5.0"}


class Load(NamedTuple):
    """A model as it was loaded."""

    model: Module
    modules: list[Module]
    config: dict[object, Value]
    call: Call
    saved_dtype: Value
    dtype: Value


@library.function(rf"^{MODEL_CLASS}\.(from_pretrained|_?from_config)$")
def _load(state: RunState, call: Call, name: str) -> Value:
    cls, _, method = name.rpartition(".")
    return (from_pretrained if method == "from_pretrained" else from_config)(state, External(cls), call)


def from_config(state: RunState, cls: Value, call: Call) -> Value:
    given = call.get(0, "config")
    config = given if isinstance(given, ModelConfig) else load_config(state, Call([UNKNOWN]))
    _override(config, call, ("attn_implementation",))
    return _Load(state, cls, call, config).build(with_weights=False, config_given=True)


def from_pretrained(state: RunState, cls: Value, call: Call) -> Value:
    path = call.get(0, "pretrained_model_name_or_path")
    if (
        isinstance(path, List)
        and not (path.exposed or state.ev.handlers)
        and (listed := reasons_of(*path.contents.items))
    ):
        message = "`from_pretrained` takes one path or hub id, and is given a list"
        state.ev.crash(Crash("operation", "HFValidationError", message, listed, advice="give it one string"), call.site)
    given = call.keywords.get("config", NONE)
    config = given if isinstance(given, ModelConfig) else _saved_config(state, cls, call)
    if config is given:
        _override(config, call, ("attn_implementation",))
    else:
        _override(config, call, tuple(key for key in call.keywords if key in _ALWAYS_IN_CONFIG or key in config.slots))
        if not is_none(given):
            config.invalidate(state.ev, "the config that is passed in is not known")
    chosen = labelled_if("flash_attention_2", call.keywords.get("use_flash_attention_2", FALSE), MISSING)
    if chosen is not MISSING:
        config.assign(state.ev, "_attn_implementation", or_else(chosen, Const("sdpa")))
    load = _Load(state, cls, call, config)
    load.check_keywords(config_given=config is given)
    return load.build(with_weights=True, config_given=config is given)


def _saved_config(state: RunState, cls: Value, call: Call) -> ModelConfig:
    own = cls.member("config_class") if isinstance(cls, Class) else MISSING
    location = {key: value for key, value in call.keywords.items() if key in ("cache_dir", "subfolder", "revision")}
    name = call.get(0, "pretrained_model_name_or_path")
    return load_config(state, Call([name], location), own if isinstance(own, Class) else None)


def _override(config: ModelConfig, call: Call, keys: tuple[str, ...]) -> None:
    for key in keys:
        value = call.keywords.get(key, NONE)
        if key not in _READ_BY_THE_LOAD and not is_none(value):
            kept = config.ev.attribute(config, "_attn_implementation" if key == "attn_implementation" else key)
            config.assign(config.ev, key, or_if_none(or_else(value, NONE), kept))


def _tie(model: Module) -> None:
    embedding = next((module["weight"] for module in model.modules() if isinstance(module, Embedding)), None)
    for weight in (head["weight"] for head in heads_of(model) if head.role == "lm_head"):
        if isinstance(weight, Parameter) and isinstance(embedding, Parameter):
            weight.twin = embedding


class _Load:
    def __init__(self, state: RunState, cls: Value, call: Call, config: ModelConfig) -> None:
        self.state, self.ev, self.call, self.config = state, state.ev, call, config
        self.identity = Identity(state, cls, call, config)
        self.requested = as_dtype(call.get(None, "dtype" if "dtype" in call.keywords else "torch_dtype"))
        self.saved = config["torch_dtype"]
        self.quantization = self._quantization()
        self.quantized = test(self.quantization, lambda method: method != "none")

    def build(self, with_weights: bool, config_given: bool) -> Value:
        state, ev = self.state, self.ev
        dtype = self._dtype(with_weights)
        # Before 4.50 the dtype that is asked for is not written to a config object that is passed in.
        if isinstance(constant(self.requested), DType) and (
            not config_given or state.since("transformers", "4.50").truth()
        ):
            self.config.assign(ev, "torch_dtype", self.requested)
        shardable = pick(state.since("transformers", "4.39"), negation(self.quantized), TRUE)
        partitions = all_of(zero.known_to_transformers(state), shardable)
        shards = zero.partition_on_load(state, partitions)
        if with_weights:
            self._record()
        code = self.identity.code()
        model_type = model_types.stock_type(self.identity)
        model_types.check_auto_class(state, self.identity, model_type)
        with (
            ev.within(NEW_PARAMETERS, dtype),
            ev.within(PARTITIONING, shards if partitions.truth() else ev.contexts[PARTITIONING]),
            ev.within(STAND_IN, Const(code.sketch)),
            ev.within(LOADING, Const(with_weights)),
        ):
            model = ev.call(code.cls, Call([self.config], self._constructor_keywords(code.cls), self.call.site))
        if isinstance(model, Pretrained):
            model.stock_type = model_type
        if isinstance(model, Module):
            if code.own_mode is not MISSING:
                model.slots[checkpointing.OWN_MODE] = code.own_mode
            self._finish(model, dtype, pick(ev.contexts[PARTITIONING], TRUE, partitions))
            check_own_model(model, self.config, with_weights, partitions)
            if with_weights:
                model.set_training(_EVALUATING)
        state.trace.record(Loaded(model), model)
        return model

    def _constructor_keywords(self, cls: Value) -> dict[str, Value]:
        constructor = cls.member("__init__") if isinstance(cls, Class) else MISSING
        taken = constructor.parameters() if isinstance(constructor, Function) else {}
        return {key: value for key, value in self.call.keywords.items() if key in taken and key != "config"}

    def _dtype(self, with_weights: bool) -> Value:
        state, span = self.state, self.call.span
        saved = or_if_none(self.ev.attribute(self.config, "torch_dtype"), UNKNOWN)
        if isinstance(saved, Unknown) and (usual := catalogue.find("saved", self.identity.text)):
            reasons = (Reason("the model keeps the dtype it was saved in", span), *reasons_of(self.identity.name))
            saved = doubted(
                as_dtype(Const(usual.row["dtype"], reasons)),
                Doubt("only the model's name tells its saved dtype", Cause.INFERRED),
            )
        by_release = state.ev.process.versions["transformers"].cited("loads float32 by default")
        full: Value = Const(DType.fp32, (Reason("no dtype is given, so the weights are float32", span), by_release))
        full = full if default_dtype(state) is FLOAT32 else default_dtype(state)
        half = Const(DType.fp16, (Reason("a quantized model's other weights default to float16", span),))
        default = pick(
            state.since("transformers", "5.0"), saved, pick(self.quantized, half, full) if with_weights else full
        )
        return each(or_if_none(self.requested, default), lambda dtype: saved if constant(dtype) == "auto" else dtype)

    def _quantization(self) -> Value:
        call, identity = self.call, self.identity
        bare = bitsandbytes_method(call, call.get(None, "load_in_8bit", FALSE))
        configured = quantization_of(call.get(None, "quantization_config"), self.config.setting("quantization_config"))
        none: Value = by_default("none", "no quantization is chosen")
        if not self.config.folder and (suggested := catalogue.suggested_quantization(identity.text)):
            by_name = Const(suggested, reasons_of(identity.name))
            none = doubted(by_name, Doubt("only the model's name says that it is quantized", Cause.INFERRED))
        return or_if_none(or_if_none(configured, bare), none)

    def _record(self) -> None:
        call = self.call
        load = ModelLoad(
            call.span,
            Fact(),
            to_fact(zero.known_to_transformers(self.state), bool),
            to_fact(each(call.get(None, "device_map"), self._is_set), bool),
            to_fact(truthy(call.get(None, "low_cpu_mem_usage")), bool),
            to_fact(self.quantized, bool),
        )
        self.state.attempt(load, call.span)

    def _is_set(self, device_map: Value) -> Value:
        if isinstance(device_map, Const):
            return Const(device_map.value is not None, device_map.reasons, device_map.literal)
        if isinstance(device_map, Unknown) and not device_map.exists:
            return device_map
        return Const(True, (Reason("device_map is set here", self.call.keyword_span("device_map")),))

    def check_keywords(self, config_given: bool) -> None:
        """A keyword that nothing takes reaches the model's constructor, which has no place for it."""
        identity = self.identity
        is_stock = not identity.is_auto or identity.stock or self.config.folder
        may_be_custom = "auto_map" in self.config.slots or not (
            is_stock or is_none(self.call.get(None, "trust_remote_code"))
        )
        if isinstance(identity.cls, Class) or may_be_custom or own_copy(self.ev.process, "transformers"):
            return
        unwanted = {key: self.state.since("transformers", release) for key, release in _REMOVED_IN.items()}
        for key, release in _ADDED_IN.items():
            if (too_old := negation(self.state.since("transformers", release))).truth():
                unwanted[key] = too_old if key != "dtype" else doubted(too_old, "the model's config may have a `dtype`")
        unwanted["use_cache"] = Const(config_given and bool(is_stock))
        for key, rejected in unwanted.items():
            # A keyword with no line is a framework's own, which spells it as its release of transformers needs.
            span = self.call.keyword_span(key)
            if span and options(rejected)[0].truth() and not may_be_missing(self.call.keywords.get(key, MISSING)):
                argument = RejectedArgument(key, span, "from_pretrained", to_fact(rejected, bool), "transformers")
                self.state.attempt(argument, span)

    def _finish(self, model: Module, dtype: Value, zero_init: Value) -> None:
        if isinstance(model, Pretrained):
            model.quantization = self.quantization
        if self.quantized.truth() is not False:
            self._quantize(model)
        if self.identity.may_tie_embeddings:
            _tie(model)
        model.slots[ORIGIN] = origin = Obj()
        origin.slots = self.identity.facts() | {
            keys.MODEL_ZERO_INIT: zero_init,
            keys.MODEL_QUANTIZATION: self.quantization,
            keys.MODEL_IS_SPREAD: test(self.call.get(None, "device_map"), lambda name: name in ("auto", "balanced")),
            keys.MODEL_QUANT_STORAGE: self._storage(),
            keys.MODEL_ATTENTION: self.config.setting(
                "_attn_implementation", by_default("default", "transformers chooses it")
            ),
        }
        if self.state.plan.estimates_memory and (self.config.folder or OPEN not in self.config.slots):
            origin.slots[keys.MODEL_LOAD] = Const(
                Load(model, model.modules(), dict(self.config.slots), self.call, self.saved, dtype)
            )
        switch = self.config.setting("gradient_checkpointing", FALSE)
        if switch.truth():
            checkpointing.enable_for(self.state, model, NONE, checkpointing.Request(truthy(switch), None))

    def _quantize(self, model: Module) -> None:
        frozen = citing(negation(self.quantized), Reason("quantized weights are frozen", self.call.span))
        heads = heads_of(model)
        for module in model.modules():
            for _, weight in module.own_parameters() if isinstance(module, Linear) and module not in heads else ():
                weight.quantized = bool(self.quantized.truth())
                weight.slots.update(requires_grad=frozen, dtype=weight["dtype"] if weight.quantized else UNKNOWN)

    def _storage(self) -> Value:
        given = self.call.get(None, "quantization_config")
        storage = or_else(given["bnb_4bit_quant_storage"], NONE) if isinstance(given, Quantization) else UNKNOWN
        dtype = as_dtype(or_if_none(storage, by_default(DType.other, "bitsandbytes' default")))
        return convert(dtype, lambda plain: "uint8" if plain is DType.other else getattr(plain, "name", plain))
