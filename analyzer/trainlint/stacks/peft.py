"""peft: adapters freeze the model, and k-bit preparation upcasts it."""

from __future__ import annotations

import re

from trainlint.model import Reason
from trainlint.script.containers import Dict, List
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
    or_else,
)
from trainlint.stacks.job import Job, library
from trainlint.stacks.keywords import check_keywords
from trainlint.stacks.logic import all_of, any_of, by_default, citing, doubted, negation, pick, test, truthy
from trainlint.stacks.step import ADAPTER
from trainlint.stacks.torch.distributed import PEFT_WRAP_POLICY
from trainlint.stacks.torch.dtypes import DType
from trainlint.stacks.torch.layers import DORA, Embedding, Linear
from trainlint.stacks.torch.modules import OUTPUT_NEEDS_GRAD, Module, Wrapper
from trainlint.stacks.torch.optim import raw_owner, save_raw
from trainlint.stacks.torch.tensors import Parameter
from trainlint.stacks.transformers import checkpointing
from trainlint.stacks.transformers.pretrained import Pretrained

_EMBEDDING_NAME = re.compile(r"embed|wte")
_HEADS = ("lm_head", "score")


class AdapterConfig(Record):
    complete = False
    job: Job
    reasons: tuple[Reason, ...] = ()

    def call___init__(self, call: Call) -> None:
        super().call___init__(call)
        self.reasons = self.ev.because("the adapter is configured here", call.span)
        check_keywords(self.job, f"peft.{self.class_name}", call)

    def option(self, name: str, default: Value = NONE) -> Value:
        return or_else(self.as_dict().lookup(name), default)

    @property
    def is_lora(self) -> bool:
        return self.base.endswith(".LoraConfig")


@library.class_(r"^peft\.(.*\.)?(?!Peft|LoftQ|Eva)[A-Z]\w*Config$")
def adapter_config(job: Job, name: str) -> AdapterConfig:
    config = AdapterConfig(job.ev, name)
    config.job = job
    return config


@library.value(r"^peft\.(.*\.)?TaskType\.\w+$")
def _task_type(job: Job, name: str) -> Value:
    return Const(name.rpartition(".")[2])


class PeftModel(Wrapper):
    holds = "base_model"

    def call_get_base_model(self, call: Call) -> Value:
        return self.ev.attribute(self.inner, "model")

    def call_merge_and_unload(self, call: Call) -> Value:
        return Unknown("the adapter is merged into the model", exists=True)

    def call_print_trainable_parameters(self, call: Call) -> None:
        pass

    def call_save_pretrained(self, call: Call) -> None:
        weights = call.get(None, "state_dict")
        save_raw(self.job, self if is_none(weights) else raw_owner(weights), "save_pretrained", call)

    def is_instance(self, class_name: str) -> bool | None:
        return class_name.endswith((".Module", ".PeftModel")) or (None if ".Peft" in class_name else False)


class _Tuner(Wrapper):
    holds = "model"


@library.function("peft:get_peft_model")
def get_peft_model(job: Job, call: Call, name: str = "") -> Value:
    def wrap(model: Value) -> Value:
        wrapper = PeftModel(job, "peft.PeftModel").wrap(_Tuner(job, "peft.LoraModel").wrap(model))
        if isinstance(model, Pretrained):
            hooks = all_of(checkpointing.is_on(model), test(model.quantization, lambda method: method == "none"))
            job.ev.when(hooks, lambda: model.hook_input(by_default(True, "peft hooks the embedding's output")))
        job.ev.for_each(call.get(1, "peft_config"), lambda config: add_adapter(job, wrapper, config, call))
        return wrapper

    return job.ev.for_each(call.get(0, "model"), wrap)


@library.function(r"^peft\.(.*\.)?PeftModel\w*\.from_pretrained$")
def _from_pretrained(job: Job, call: Call, name: str) -> Value:
    saved = adapter_config(job, "peft.LoraConfig")
    saved.slots.update(
        use_dora=UNKNOWN, r=UNKNOWN, modules_to_save=UNKNOWN, trainable=call.get(3, "is_trainable", FALSE)
    )
    return get_peft_model(job, Call([call.get(0, "model"), saved], call.keywords, call.site))


def add_adapter(job: Job, model: Module, config: Value, call: Call) -> None:
    ev = job.ev
    if not isinstance(config, AdapterConfig):
        config = adapter_config(job, "peft.UnknownConfig")
    cause = (*(ev.because("the adapter freezes the other weights", call.span) if call.span else ()), *config.reasons)
    frozen = Const(False, cause[:3])
    for parameter in model.parameters():
        ev.write(parameter, "requires_grad", frozen)
    dora = truthy(config.option("use_dora", FALSE))
    upcast = all_of(job.since("peft", "0.11.2"), truthy(call.get(None, "autocast_adapter_dtype", TRUE)))
    widened = Const(DType.fp32, (Reason("peft makes the adapters float32", call.span), *config.reasons[:1]))
    for layer in _targets(model, config):
        weight = layer["weight"]
        base_dtype = (
            widened
            if getattr(weight, "quantized", False)
            else weight["dtype"]
            if isinstance(weight, Parameter)
            else UNKNOWN
        )
        adapter = Parameter(job, pick(upcast, widened, base_dtype), "adapter")
        adapter.slots["requires_grad"] = truthy(config.option("trainable", TRUE))
        ev.write(layer, "lora_A.default.weight", adapter)
        ev.write(layer, DORA, dora)
    _unfreeze(job, model, config)
    facts = Record(ev)
    kind = pick(
        dora,
        citing(Const("dora", (), getattr(dora, "literal", None)), *getattr(dora, "reasons", ()), *cause),
        Const("lora", cause),
    )
    facts.slots.update(
        adapter=kind
        if config.is_lora
        else Const("other", cause)
        if "Unknown" not in config.base
        else doubted(Const("lora", cause), "the adapter's config is not known"),
        adapter_rank=config.option("r", by_default(8, "LoRA's default rank")),
        adapter_call=Const(call.span),
    )
    ev.write(model, ADAPTER, facts)


def _names(job: Job, listed: Value) -> list[str] | None:
    """The strings of a list that is fully known."""
    if is_none(listed):
        return []
    contents = job.ev.elements(listed) if isinstance(listed, List | Items) else Items(rough=True)
    names = [constant(item) for item in contents.items]
    return names if contents.exact and all(isinstance(name, str) for name in names) else None


def _matching(model: Module, names: list[str]) -> list[Module]:
    found = []
    for path, module, _ in model.walk():
        text = constant(path)
        by_name = text is not None and any(text == name or text.endswith(f".{name}") for name in names)
        by_role = isinstance(module, Embedding) and any(map(_EMBEDDING_NAME.search, names)) and text is None
        heads = [
            head for name in _HEADS if name in names and isinstance(head := module[name], Module) and not module.named
        ]
        found += [module] if by_name or by_role else heads
    return found


def _targets(model: Module, config: AdapterConfig) -> list[Module]:
    """The layers that get an adapter. Where the list cannot be matched, every linear layer but the head does."""
    if (not config.is_lora and "Prompt" in config.base) or "Prefix" in config.base:
        return []
    listed = _matching(model, _names(model.job, config.option("target_modules")) or [])
    if any(isinstance(module, Linear) for module in listed) and all(module.named for module in model.modules()):
        return listed
    heads = [module[name] for module in model.modules() for name in _HEADS]
    return [*listed, *(module for module in model.modules() if isinstance(module, Linear) and module not in heads)]


def _unfreeze(job: Job, model: Module, config: AdapterConfig) -> None:
    saved = config.option("modules_to_save")
    names = _names(job, saved)
    classifies = str(constant(config.option("task_type"))).endswith("_CLS")
    trainable = Const(
        True, tuple(Reason("these modules are trained whole", reason.span) for reason in config.reasons[:1])
    )
    for module in _matching(model, [*(names or ()), *(["score"] if classifies else [])]):
        for parameter in module.parameters():
            job.ev.write(parameter, "requires_grad", trainable)
    if names is None or not config.is_lora or not is_none(config.option("trainable_token_indices")):
        for module in model.modules():
            if isinstance(module, Embedding):
                hooked = any_of((module[OUTPUT_NEEDS_GRAD], Unknown("the adapter may train the embedding")))
                job.ev.write(module, OUTPUT_NEEDS_GRAD, hooked)
    whole = UNKNOWN if names is None else FALSE
    job.note(
        "model.trains_bias",
        any_of(
            (
                test(config.option("bias", Const("none")), lambda bias: bias != "none"),
                whole,
                Const(classifies and not model.named),
            )
        ),
    )


@library.function("peft:prepare_model_for_kbit_training", "peft:prepare_model_for_int8_training")
def prepare_for_kbit(job: Job, call: Call, name: str = "") -> Value:
    job.ev.for_each(
        call.get(0, "model"), lambda model: _prepare(job, model, call) if isinstance(model, Module) else None
    )
    return call.get(0, "model")


def _prepare(job: Job, model: Module, call: Call) -> None:
    ev = job.ev
    model.require_grad(FALSE, "k-bit preparation freezes the weights", call)
    method = model.quantization if isinstance(model, Pretrained) else UNKNOWN
    upcasts = test(method, lambda name: name in ("none", "4bit", "8bit"))
    widened = Const(DType.fp32, ev.because("k-bit preparation makes the embedding and norms float32", call.span))
    for parameter in model.parameters():
        parameter.cast(pick(upcasts, widened, parameter["dtype"]))
    wanted = call.get(1, "use_gradient_checkpointing", TRUE)
    ev.when(
        all_of(truthy(wanted), test(method, lambda name: name != "none")),
        lambda: _enable_checkpointing(job, model, call),
    )


def _enable_checkpointing(job: Job, model: Module, call: Call) -> None:
    given = call.get(2, checkpointing.KWARGS)
    newest = job.since("peft", "0.22")
    kwargs = each(given, lambda value: pick(newest, NONE, Dict()) if is_none(value) else value)
    request = checkpointing.Request(job.here(True, "k-bit preparation turns checkpointing on", call.span), call.span)
    stated = each(
        given,
        lambda value: (
            value.lookup("use_reentrant") if isinstance(value, Dict) else MISSING if is_none(value) else UNKNOWN
        ),
    )
    hooks = truthy(or_else(stated, negation(newest)))
    if isinstance(model, Pretrained):
        job.ev.when(hooks, lambda: model.hook_input(job.here(True, "k-bit preparation hooks the embedding", call.span)))
    checkpointing.enable_for(job, model, kwargs, request)


@library.function("peft:fsdp_auto_wrap_policy")
def _wrap_policy(job: Job, call: Call, name: str) -> Value:
    return PEFT_WRAP_POLICY


@library.function("peft:cast_mixed_precision_params")
def _cast_trainable(job: Job, call: Call, name: str) -> None:
    model = call.get(0, "model")
    for parameter in model.parameters() if isinstance(model, Module) else ():
        parameter.cast(pick(parameter.grad, job.here(DType.fp32, "cast here", call.span), call.get(1, "dtype")))
