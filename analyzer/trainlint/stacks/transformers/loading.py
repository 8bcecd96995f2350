"""`from_pretrained`: which class is built, in which dtype, and what the load does to it."""

from __future__ import annotations

import dataclasses
import os
from pathlib import PurePath

from trainlint.knowledge.architectures import model_type_of_class
from trainlint.model import Fact, ModelLoad, Reason, RejectedArgument
from trainlint.script.convert import to_fact
from trainlint.script.objects import Class, Record
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    External,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    options,
    or_else,
    reasons_of,
)
from trainlint.stacks import zero
from trainlint.stacks.job import Job, library
from trainlint.stacks.logic import all_of, by_default, citing, convert, doubted, negation, pick, test, truthy
from trainlint.stacks.step import ORIGIN
from trainlint.stacks.torch.checkpoint import Mode
from trainlint.stacks.torch.dtypes import NEW_PARAMETERS, DType, as_dtype
from trainlint.stacks.torch.layers import PARTITIONING, Linear
from trainlint.stacks.torch.modules import LOADING, Module
from trainlint.stacks.transformers import catalogue, checkpointing
from trainlint.stacks.transformers.config import (
    ModelConfig,
    Quantization,
    bitsandbytes_method,
    load_config,
    quantization_of,
    remote_class,
)
from trainlint.stacks.transformers.pretrained import MODEL_CLASS, STAND_IN, Pretrained, split_class_name
from trainlint.stacks.transformers.stock import Architecture

_CONFIG_OVERRIDES = ("use_cache", "attn_implementation", "_attn_implementation", "num_labels", "pre_seq_len")
_REMOVED = {"use_flash_attention_2": "4.53", "load_in_4bit": "5.0", "load_in_8bit": "5.0"}
_PREFIXES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gemma": "Gemma",
    "gemma2": "Gemma2",
}


@dataclasses.dataclass(frozen=True)
class StandIn:
    reason: Reason


@library.function(rf"^{MODEL_CLASS}\.(from_pretrained|_?from_config)$")
def _load(job: Job, call: Call, name: str) -> Value:
    cls, _, method = name.rpartition(".")
    return (from_pretrained if method == "from_pretrained" else from_config)(job, External(cls), call)


def from_config(job: Job, cls: Value, call: Call) -> Value:
    config = call.get(0, "config")
    return _Load(
        job, cls, call, config if isinstance(config, ModelConfig) else load_config(job, Call([UNKNOWN]))
    ).build(False)


def from_pretrained(job: Job, cls: Value, call: Call) -> Value:
    given = call.get(None, "config") if "config" in call.keywords else NONE
    if isinstance(given, ModelConfig):
        config = given
        overrides = {key: call.keywords[key] for key in ("attn_implementation",) if key in call.keywords}
    else:
        own = cls.member("config_class") if isinstance(cls, Class) else MISSING
        location: dict[str, Value] = {
            key: call.keywords[key] for key in ("cache_dir", "subfolder") if key in call.keywords
        }
        name = call.get(0, "pretrained_model_name_or_path")
        config = load_config(job, Call([name], location), own if isinstance(own, Class) else None)
        overrides = {key: call.keywords[key] for key in _CONFIG_OVERRIDES if key in call.keywords}
    for key, value in overrides.items():
        if not is_none(value):
            config.assign(job.ev, key, each(value, lambda v, key=key: config.fallback(f"_{key}") if is_none(v) else v))  # type: ignore[misc]
    flag = call.keywords.get("use_flash_attention_2", FALSE)
    if flag.truth() is not False:
        chosen = convert(truthy(flag), lambda on: "flash_attention_2" if on else "sdpa")
        config.assign(job.ev, "_attn_implementation", chosen)
    load = _Load(job, cls, call, config)
    load.check_keywords(config_given=isinstance(given, ModelConfig))
    return load.build(True, config_given=isinstance(given, ModelConfig))


class _Load:
    def __init__(self, job: Job, cls: Value, call: Call, config: ModelConfig) -> None:
        self.job, self.ev, self.cls, self.call, self.config = job, job.ev, cls, call, config
        given = call.get(0, "pretrained_model_name_or_path")
        self.name = config.name if isinstance(given, ModelConfig) else given
        text = constant(self.name)
        self.text = str(text) if isinstance(text, str | PurePath) else ""
        self.stock = catalogue.find("stock", self.text)
        self.quantization = self._quantization()

    def build(self, with_weights: bool, config_given: bool = True) -> Value:
        job, ev = self.job, self.ev
        dtype = self._dtype(with_weights)
        requested = as_dtype(self._requested_dtype())
        if isinstance(constant(requested), DType) and (not config_given or job.since("transformers", "4.50").truth()):
            self.config.assign(ev, "torch_dtype", requested)
        unquantized = test(self.quantization, lambda method: method == "none")
        partitions = all_of(zero.known_to_transformers(job), pick(job.since("transformers", "4.39"), unquantized, TRUE))
        shards = zero.partition_on_load(job, partitions)
        if with_weights:
            self._record(negation(unquantized))
        cls, architecture, own_mode = self._choose_class()
        with (
            ev.within(NEW_PARAMETERS, dtype),
            ev.within(PARTITIONING, shards if partitions.truth() else ev.contexts[PARTITIONING]),
            ev.within(STAND_IN, Const(architecture)),
            ev.within(LOADING, Const(with_weights)),
        ):
            model = ev.call(cls, Call([self.config], site=self.call.site))
        if isinstance(model, Module):
            self._finish(model, partitions, own_mode, with_weights)
        job.loaded.append(model)
        return model

    def _requested_dtype(self) -> Value:
        return self.call.get(None, "dtype" if "dtype" in self.call.keywords else "torch_dtype")

    def _dtype(self, with_weights: bool) -> Value:
        job = self.job
        saved = each(self.ev.attribute(self.config, "torch_dtype"), lambda dtype: UNKNOWN if is_none(dtype) else dtype)
        line = Reason("no dtype is given, so the weights are float32", self.call.span)
        full = Const(DType.fp32, (line, job.ev.process.versions["transformers"].cited("loads float32 by default")))
        half = Const(DType.fp16, (Reason("a quantized model's other weights default to float16", self.call.span),))
        before_5 = pick(test(self.quantization, lambda method: method != "none"), half, full)
        default = (
            pick(job.since("transformers", "5.0"), saved, before_5)
            if with_weights
            else doubted(full, "the config may choose the dtype")
        )

        def resolve(option: Value) -> Value:
            return default if is_none(option) else saved if constant(option) == "auto" else option

        return each(as_dtype(self._requested_dtype()), resolve)

    def _quantization(self) -> Value:
        call = self.call
        bare = bitsandbytes_method(call, call.get(None, "load_in_8bit", FALSE))
        configured = quantization_of(call.get(None, "quantization_config"), self.config.setting("quantization_config"))
        none: Value = by_default("none", "no quantization is chosen")
        if not self.config.folder and (suggested := catalogue.suggested_quantization(self.text)):
            none = doubted(Const(suggested, reasons_of(self.name)), "only the model's name says that it is quantized")
        return each(
            each(configured, lambda found: bare if is_none(found) else found),
            lambda found: none if is_none(found) else found,
        )

    def _record(self, quantized: Value) -> None:
        call = self.call
        device_map = each(call.get(None, "device_map"), lambda value: FALSE if is_none(value) else _is_set(value, call))
        load = ModelLoad(
            call.span,
            Fact(),
            to_fact(zero.known_to_transformers(self.job), bool),
            to_fact(device_map, bool),
            to_fact(truthy(call.get(None, "low_cpu_mem_usage")), bool),
            to_fact(quantized, bool),
        )
        self.job.attempt(load, call.span)

    def check_keywords(self, config_given: bool) -> None:
        """A keyword that nothing takes reaches the model's constructor, which has no place for it."""
        if isinstance(self.cls, Class) or "auto_map" in self.config.slots:
            return
        unwanted = {key: self.job.since("transformers", last) for key, last in _REMOVED.items()}
        unwanted["use_cache"] = Const(config_given and bool(self.stock or self.config.folder))
        for key, rejected in unwanted.items():
            if key in self.call.keywords and rejected.truth() and MISSING not in options(self.call.keywords[key]):
                span = self.call.keyword_span(key)
                fact = to_fact(rejected, bool)
                self.job.attempt(RejectedArgument(key, span, "from_pretrained", fact, "transformers"), span)

    def _choose_class(self) -> tuple[Value, Architecture, Value]:
        """The class to build; the sketch, if that is an Auto class; and the model's own checkpointing mode."""
        model_type = constant(self.config["model_type"]) or (self.stock.row["type"] if self.stock else None)
        sketch = Architecture(catalogue.layout(model_type), _PREFIXES.get(model_type or "", ""), self.config)
        if not isinstance(self.cls, External) or split_class_name(self.cls.name)[0] != "Auto":
            return self.cls, sketch, MISSING
        trusted = self.call.get(None, "trust_remote_code")
        remote = remote_class(self.job, self.config, self.cls.name.rpartition(".")[2])
        if isinstance(remote, Class) and (trusted.truth() is not False or not sketch.layout):
            return remote, sketch, MISSING
        custom = catalogue.find("custom", self.text)
        if custom and (not self.config.folder or remote is not MISSING):
            return self.cls, *self._stand_in(custom)
        may_be_custom = remote is not MISSING or (not self.config.folder and not self.stock and trusted.truth())
        if may_be_custom:
            self.job.uncheck(f"the code of the model {self.text or 'that it loads'} is not on disk", self.call.span)
        return self.cls, sketch, UNKNOWN if may_be_custom else MISSING

    def _stand_in(self, entry: catalogue.Entry) -> tuple[Architecture, Value]:
        title, reentrant = entry.row["title"], entry.row["reentrant"]
        span = next((reason.span for reason in reasons_of(self.name) if reason.span), self.call.span)
        note = f"the model's code is not on disk, so a table entry for {title} stands in for it"
        self.job.record(StandIn(Reason(note)))
        self.job.uncheck(note, span)
        how = "leaves out use_reentrant" if reentrant else "hard-codes use_reentrant=False"
        mode: Value = Const(
            reentrant, (Reason("this model's own code chooses the mode", span), Reason(f"{title}'s code {how}"))
        )
        mode = mode if entry.certain else doubted(mode, f"the model is only named like {title}")
        rotary = Reason(
            f"{title}'s TorchScript rotary gives float32 under autocast, and its flash call has no cast", span
        )
        scripted = (rotary,) if entry.row.get("scripted_rotary") and entry.certain else ()
        return Architecture(None, "", self.config, scripted), Mode(mode)

    def _finish(self, model: Module, partitions: Value, own_mode: Value, with_weights: bool) -> None:
        if own_mode is not MISSING:
            model.slots[checkpointing.OWN_MODE] = own_mode
        if isinstance(model, Pretrained):
            model.quantization = self.quantization
        quantized = test(self.quantization, lambda method: method != "none")
        if quantized.truth() is not False:
            self._quantize(model, quantized)
        model.slots[ORIGIN] = origin = Record(self.ev)
        origin.slots.update(self._facts(), zero_init=pick(self.ev.contexts[PARTITIONING], TRUE, partitions))
        switch = self.config.setting("gradient_checkpointing", FALSE)
        request = checkpointing.Request(truthy(switch), None)
        if switch.truth():
            checkpointing.enable_for(self.job, model, NONE, request)
        if with_weights:
            model.set_training(FALSE)

    def _quantize(self, model: Module, quantized: Value) -> None:
        frozen = citing(negation(quantized), Reason("quantized weights are frozen", self.call.span))
        for path, module, _ in model.walk():
            is_head = any(module is model[name] for name in ("lm_head", "score")) or "output_layer" in str(
                constant(path)
            )
            for _, weight in module.own_parameters() if isinstance(module, Linear) and not is_head else ():
                weight.quantized = bool(quantized.truth())
                weight.slots["requires_grad"] = frozen
                weight.slots["dtype"] = weight["dtype"] if weight.quantized else UNKNOWN

    def _facts(self) -> dict[str, Value]:
        config, stock = self.config, self.stock
        by_class = model_type_of_class(self.cls.name.rpartition(".")[2]) if isinstance(self.cls, External) else None
        model_type = or_else(config["model_type"], UNKNOWN)
        if by_class and "Auto" not in str(self.cls):
            model_type = Const(by_class, (Reason(f"the model is a {by_class}", self.call.span),))
        elif not config.folder and stock and stock.row["type"]:
            model_type = Const(stock.row["type"], reasons_of(self.name))
            model_type = model_type if stock.certain else doubted(model_type, "only its name says what the model is")
        hidden = config["hidden_size"]
        if not isinstance(hidden, Const):
            tabled = stock.hidden_size if stock and not config.folder else None
            hidden = (
                Const(tabled, reasons_of(self.name)) if tabled else Unknown("the model's config.json is not on disk")
            )
        given = self.call.get(None, "quantization_config")
        storage = given["bnb_4bit_quant_storage"] if isinstance(given, Quantization) else UNKNOWN
        storage = as_dtype(
            each(or_else(storage, NONE), lambda v: by_default(DType.other, "the default") if is_none(v) else v)
        )
        return {
            "name": convert(self.name, lambda name: os.fspath(name) if isinstance(name, PurePath) else name),
            "model_type": model_type,
            "hidden_size": hidden,
            "head_size": _head_size(config),
            "quantization": self.quantization,
            "quant_storage": convert(
                storage, lambda dtype: "uint8" if dtype is DType.other else getattr(dtype, "name", dtype)
            ),
            "attention": config.setting("_attn_implementation", by_default("default", "transformers chooses it")),
        }


def _is_set(value: Value, call: Call) -> Value:
    if isinstance(value, Unknown):
        return value
    if isinstance(value, Const):
        return Const(True, value.reasons, value.literal)
    return Const(True, (Reason("device_map is set here", call.keyword_span("device_map")),))


def _head_size(config: ModelConfig) -> Value:
    stated = next((config[key] for key in ("head_dim", "kv_channels") if constant(config[key])), None)
    width, heads = constant(config["hidden_size"]), constant(config["num_attention_heads"])
    divided = Const(width // heads) if isinstance(width, int) and isinstance(heads, int) and heads > 0 else UNKNOWN
    return stated or divided
