"""peft: adapters freeze the model, and k-bit preparation upcasts it."""

from __future__ import annotations

from trainlint.model import RejectedArgument
from trainlint.script.containers import Dict, get_or_none
from trainlint.script.convert import to_fact
from trainlint.script.values import (
    FALSE,
    NONE,
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    External,
    Unknown,
    Value,
    doubt_of,
    each,
    is_none,
    options,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.copies import own_copy
from trainlint.stacks.core.logic import all_of, by_default, negation, or_if_none, pick, test, truthy
from trainlint.stacks.core.state import Loaded, RunState, library
from trainlint.stacks.peft.adapters import adapter_config, add_adapter
from trainlint.stacks.peft.checks import check_saved_adapter
from trainlint.stacks.torch.dtypes import DType
from trainlint.stacks.torch.modules import Module, Wrapper, without_engine
from trainlint.stacks.torch.optim import save_pretrained
from trainlint.stacks.torch.wrappers import PEFT_WRAP_POLICY
from trainlint.stacks.transformers import checkpointing
from trainlint.stacks.transformers.pretrained import Pretrained
from trainlint.stacks.transformers.trainer_checks import WITHOUT_ADAPTER


@library.value(r"^peft\.(.*\.)?(TaskType|PeftType)\.\w+$")
def _task_type(state: RunState, name: str) -> Value:
    return Const(name.rpartition(".")[2])


class PeftModel(Wrapper):
    holds = "base_model"

    def call_get_base_model(self, call: Call) -> Value:
        return self.ev.attribute(self.inner, "model")

    def call_merge_and_unload(self, call: Call) -> Value:
        is_export = self.state[keys.TRAINS].truth()
        return self.call_get_base_model(call) if is_export else Unknown("the adapter is merged in", exists=True)

    def call_print_trainable_parameters(self, call: Call) -> None:
        pass

    def call_save_pretrained(self, call: Call) -> None:
        self.state.note(WITHOUT_ADAPTER, NONE)
        save_pretrained(self, call, only_adapter=True)

    def is_instance(self, class_name: str) -> bool | None:
        return class_name.endswith((".Module", ".PeftModel")) or (None if ".Peft" in class_name else False)


class _Tuner(Wrapper):
    holds = "model"


@library.function("peft:get_peft_model")
def get_peft_model(state: RunState, call: Call, name: str = "") -> Value:
    def wrap(model: Value) -> Value:
        wrapper = PeftModel(state, "peft.PeftModel").wrap(_Tuner(state, "peft.LoraModel").wrap(model))
        if isinstance(model, Pretrained):
            hooks = all_of(checkpointing.is_on(model), test(model.quantization, lambda method: method == "none"))
            state.ev.when(hooks, lambda: model.hook_input(by_default(True, "peft hooks the embedding's output")))
        state.ev.for_each(call.get(1, "peft_config"), lambda config: add_adapter(state, wrapper, config, call))
        return wrapper

    return state.ev.for_each(call.get(0, "model"), wrap)


@library.function(r"^peft\.(.*\.)?PeftModel\w*\.from_pretrained$")
def _from_pretrained(state: RunState, call: Call, name: str) -> Value:
    check_saved_adapter(state, call)
    saved = adapter_config(state, "peft.LoraConfig")
    saved.slots.update(
        use_dora=UNKNOWN, r=UNKNOWN, modules_to_save=UNKNOWN, trainable=call.get(3, "is_trainable", FALSE)
    )
    return get_peft_model(state, Call([call.get(0, "model"), saved], call.keywords, call.site))


@library.function(r"^peft\.(.*\.)?AutoPeftModel\w*\.from_pretrained$")
def _with_its_base(state: RunState, call: Call, name: str) -> Value:
    task = name.split(".")[-2].removeprefix("AutoPeftModel")
    base_model = Unknown("the adapter's config names the base model", exists=True)
    base = state.ev.call(External(f"transformers.AutoModel{task}.from_pretrained"), call.with_args([base_model]))
    return _from_pretrained(state, call.with_args([base]), name)


@library.function(r"^trl\.(.*\.)?AutoModel\w+WithValueHead\.from_pretrained$")
def _with_value_head(state: RunState, call: Call, name: str) -> Value:
    """Only the load is followed."""
    if not any(isinstance(option, Module) for option in options(call.get(0))):
        auto_class = name.split(".")[-2].removesuffix("WithValueHead")
        state.trace.retract(Loaded, state.ev.call(External(f"transformers.{auto_class}.from_pretrained"), call))
    return SOMETHING


@library.function("peft:prepare_model_for_kbit_training", "peft:prepare_model_for_int8_training")
def prepare_for_kbit(state: RunState, call: Call, name: str = "") -> Value:
    for keyword, since in ((checkpointing.KWARGS, "0.6"), (checkpointing.NEW_KWARGS, "0.22")):
        is_older = negation(state.since("peft", since))
        if is_older.truth() and (span := call.keyword_span(keyword)) and not own_copy(state.ev.process, "peft"):
            receiver, advice = f"{name.rpartition('.')[2]}()", f"install peft {since} or later"
            state.attempt(RejectedArgument(keyword, span, receiver, to_fact(is_older, bool), advice=advice), span)
    state.ev.for_each(
        call.get(0, "model"), lambda model: _prepare(state, model, call) if isinstance(model, Module) else None
    )
    return call.get(0, "model")


def _prepare(state: RunState, model: Module, call: Call) -> None:
    ev = state.ev
    model.require_grad(FALSE, "k-bit preparation freezes the weights", call)
    method = model.quantization if isinstance(model, Pretrained) else UNKNOWN
    upcasts = test(method, lambda name: name in ("none", "4bit", "8bit"))
    widened = Const(DType.fp32, ev.because("k-bit preparation makes the embedding and norms float32", call.span))
    for parameter in model.parameters():
        parameter.cast(pick(upcasts, widened, parameter["dtype"]))
    wanted = call.get(1, "use_gradient_checkpointing", TRUE)
    ev.when(
        all_of(truthy(wanted), test(method, lambda name: name != "none")),
        lambda: _enable_checkpointing(state, model, call),
    )


def _enable_checkpointing(state: RunState, model: Module, call: Call) -> None:
    keyword = checkpointing.NEW_KWARGS if checkpointing.NEW_KWARGS in call.keywords else checkpointing.KWARGS
    given = call.get(2, keyword)
    newest = TRUE if keyword == checkpointing.NEW_KWARGS else state.since("peft", "0.22")
    kwargs = or_if_none(given, pick(newest, NONE, Dict()))
    switch = state.here(True, "k-bit preparation turns checkpointing on", call.span)
    request = checkpointing.Request(switch, call.span, (keyword, "use_reentrant"), insists=True)
    hooks = truthy(or_if_none(get_or_none(given, "use_reentrant"), negation(newest)))
    if isinstance(model, Pretrained) and hooks.truth() is not False:
        cause = state.here(True, "k-bit preparation hooks the embedding", call.span)
        model.hook_input(cause if hooks.truth() else Unknown(doubt_of(hooks)))
    checkpointing.enable_for(state, model, kwargs, request)


@library.function("accelerate:is_peft_model", "transformers:_is_peft_model")
def _is_peft_model(state: RunState, call: Call, name: str) -> Value:
    models = without_engine(call.get(0, "model"))
    return each(models, lambda model: Const(isinstance(model, PeftModel)) if isinstance(model, Module) else UNKNOWN)


@library.function("peft:get_peft_model_state_dict")
def _adapter_weights(state: RunState, call: Call, name: str) -> Value:
    given = call.get(1, "state_dict")
    return state.ev.call_method(call.get(0, "model"), "state_dict", Call()) if is_none(given) else given


@library.function("peft:fsdp_auto_wrap_policy")
def _wrap_policy(state: RunState, call: Call, name: str) -> Value:
    return PEFT_WRAP_POLICY


@library.function("peft:cast_mixed_precision_params")
def _cast_trainable(state: RunState, call: Call, name: str) -> None:
    model = call.get(0, "model")
    for parameter in model.parameters() if isinstance(model, Module) else ():
        parameter.cast(pick(parameter.grad, state.here(DType.fp32, "cast here", call.span), call.get(1, "dtype")))
