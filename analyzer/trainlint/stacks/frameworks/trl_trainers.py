"""TRL as a library: its configs, its helpers, and what its trainers do to a model and an adapter."""

from __future__ import annotations

from trainlint.knowledge.releases import FIXED_DEEPSPEED
from trainlint.script.containers import Dict, get_or_none
from trainlint.script.expressions import spread_keywords
from trainlint.script.objects import Instance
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
    Value,
    each,
    is_none,
    reasons_of,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.keywords import check_keywords
from trainlint.stacks.core.logic import (
    all_of,
    any_of,
    by_default,
    doubted,
    labelled_if,
    negation,
    only_if,
    pick,
    test,
    truthy,
)
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.deepspeed import zero
from trainlint.stacks.frameworks import framework, releases, unsloth
from trainlint.stacks.peft.adapters import adapter_config
from trainlint.stacks.peft.wrapping import PeftModel, get_peft_model, prepare_for_kbit
from trainlint.stacks.torch.checkpoint import refuse
from trainlint.stacks.torch.dtypes import DType
from trainlint.stacks.torch.modules import Module, unwrapped
from trainlint.stacks.torch.step import ADAPTER, backward
from trainlint.stacks.transformers import checkpointing, trainer_checks
from trainlint.stacks.transformers.arguments import ArgumentsObject, TrainingArguments
from trainlint.stacks.transformers.pretrained import Pretrained
from trainlint.stacks.transformers.trainer import Trainer

_METHODS = "SFT|DPO|GRPO|KTO|ORPO|CPO|BCO|GKD|Reward|RLOO|OnlineDPO|PRM|PPO"
_HOOK_ANY_MODEL = ("DPO", "KTO", "ORPO", "CPO", "BCO")
_LORA_FIELDS = {
    "r": "lora_r",
    "use_dora": "use_dora",
    "target_modules": "lora_target_modules",
    "modules_to_save": "lora_modules_to_save",
}


def _method_of(class_name: str) -> str:
    return class_name.rpartition(".")[2].removesuffix("Trainer").removesuffix("Config")


class TrlTrainer(Trainer):
    def does(self, change: str) -> Value:
        return releases.does(self.state, "trl", change, _method_of(self.base))

    def default_arguments(self) -> Value:
        return TrainingArguments(self.state, f"trl.{_method_of(self.base)}Config").construct(Call())

    def prepare_model(self, model: Value) -> Value:
        ev = self.ev
        self._check(model)
        if self.does("runs the model twice").truth():
            self.forward_passes = 2
        model = ev.for_each(model, lambda given: self._load(given) if isinstance(given, Const) else given)
        config = self.given.get(None, "peft_config")
        model = ev.when(config, lambda: self._add_adapter(model, config), lambda: model)
        ev.for_each(model, self._cast_adapters)
        hooks = truthy(config) if self.does("hooks only models that it wraps").truth() else TRUE
        if not self.does("hooks no input").truth():
            when = all_of(hooks, truthy(self.arguments.value("gradient_checkpointing")))
            ev.for_each(model, lambda option: self._hook(option, when))
        return model

    def _check(self, model: Value) -> None:
        dataset = self.given.get(None, "train_dataset")
        bases = dataset.cls.outside_bases if isinstance(dataset, Instance) and dataset.cls else None
        conditions: dict[str, Value] = {
            "is_peft": Const(isinstance(model, PeftModel)) if isinstance(model, Module | Const) else UNKNOWN,
            "own_reference": Const(isinstance(model, Module) and self.given.get(None, "ref_model") is model),
            # It finds a format by itself only in a `datasets.Dataset`.
            "own_dataset": Const(bases is not None and all(base.startswith("torch.") for base in bases)),
        }
        trainer_checks.check(self, "trl.Trainer", self.given, **conditions)

    def _cast_adapters(self, model: Value) -> None:
        inner = unwrapped(model)
        if not isinstance(inner, Pretrained):
            return
        quantized = test(inner.quantization, lambda name: name in ("4bit", "8bit"))
        always = negation(releases.does(self.state, "trl", "casts adapters only under bf16"))
        asked = any_of((always, truthy(self.arguments.value("bf16"))))
        casts = all_of(quantized, self.does("casts a quantized model's adapters to bf16"), asked)
        bf16 = self.state.here(DType.bf16, "the trainer casts a quantized model's adapters to bf16", self.span, casts)
        framework.cast(model, lambda weight: only_if(casts, bf16, weight["dtype"]) if weight.grad.truth() else None)

    def _hook(self, model: Value, when: Value) -> None:
        if isinstance(model, PeftModel) or _method_of(self.base) in _HOOK_ANY_MODEL:
            self.ev.when(when, lambda: framework.hook_input(self.state, unwrapped(model), "TRL"))

    def _load(self, name: Value) -> Value:
        call = Call([name], site=self.given.site)
        kwargs = self.given.keywords.get("model_init_kwargs") or self.arguments.value("model_init_kwargs")
        if not is_none(kwargs):
            spread_keywords(self.ev, call, kwargs)
        if "quantization_config" in self.given.keywords:
            call.keywords["quantization_config"] = self.given.keywords["quantization_config"]
        if not call.keywords.keys() & {"dtype", "torch_dtype"} and not call.more_keywords:
            earlier = only_if(self.does("loads the saved dtype"), Const("auto"), NONE)
            call.keywords["dtype"] = pick(self.does("loads float32"), self.state.default(DType.fp32, "trl"), earlier)
        return framework.load_model(self.state, call)

    def _add_adapter(self, model: Value, config: Value) -> Value:
        state, site = self.state, self.given.site
        method = model.quantization if isinstance(model, Pretrained) else Const("none")
        quantized, zero3 = test(method, lambda name: name in ("4bit", "8bit")), zero.known_to_transformers(state)
        sharded = any_of((zero3, truthy(self.arguments.fsdp)))
        prepares = all_of(quantized, self.does("prepares for k-bit training"), negation(sharded))
        self.ev.when(
            prepares, lambda: prepare_for_kbit(state, Call([model], {"use_gradient_checkpointing": FALSE}, site))
        )
        # The real call is told whether to checkpoint, and then hooks the input. The trainer settles the mode later.
        hooks = all_of(prepares, truthy(self.arguments.value("gradient_checkpointing")))
        self.ev.when(hooks, lambda: framework.hook_input(state, model, "TRL"))
        stay_half = all_of(zero3, self.does("keeps adapters in half precision under ZeRO-3"))
        widens = pick(quantized, UNKNOWN, negation(stay_half))
        wrapped = get_peft_model(state, Call([model, config], {"autocast_adapter_dtype": widens}, site))
        state.ev.for_each(wrapped, _forget_adapter_call)
        if quantized.truth():
            # It casts norms, embeddings and adapters again, each release in its own way.
            framework.cast(wrapped, lambda _: UNKNOWN)
        return wrapped

    def checkpointing_kwargs(self, args: TrainingArguments) -> Value:
        state, given = self.state, super().checkpointing_kwargs(args)
        stated = get_or_none(given, "use_reentrant")
        selective: Value = FALSE
        if self.does("checkpoints selectively").truth() is not False:
            selective = truthy(get_or_none(given, "selective"))
            given = checkpointing.without_keys(state, given, "selective")
        if not selective.truth():
            checkpointing.remember_choice(state, stated)
        # On transformers 5 it leaves the kwargs as they are, and any without the key mean reentrant.
        if is_none(stated) and (is_none(given) or not state.since("transformers", "5.0").truth()):
            newer = releases.does(state, "trl", "non-reentrant by default")
            given = pick(newer, Dict([("use_reentrant", state.default(False, "trl"))]), given)
        is_peft = each(self["model"], lambda m: Const(isinstance(m, PeftModel)) if isinstance(m, Module) else UNKNOWN)
        fixed = all_of(
            releases.does(state, "trl", "trusts a fixed DeepSpeed"), state.since("deepspeed", FIXED_DEEPSPEED)
        )
        release = self.does("forces reentrant for peft under ZeRO-3")
        forced = all_of(is_peft, zero.known_to_transformers(state), release, negation(fixed))
        reentrant = state.default(True, "trl", "reentrant for peft under ZeRO-3, by default")
        self._refuse_selective(selective, truthy(args.value("gradient_checkpointing")), truthy(stated), forced)
        given = pick(forced, Dict([("use_reentrant", reentrant)]), given)
        return pick(selective, Dict([("use_reentrant", by_default(False, "selective checkpointing always is"))]), given)

    def _refuse_selective(self, selective: Value, is_on: Value, reentrant: Value, forced: Value) -> None:
        for what, when, error, advice in (
            (
                "without checkpointing",
                negation(is_on),
                "requires `gradient_checkpointing=True`.",
                "turn checkpointing on",
            ),
            (
                "in the reentrant mode",
                all_of(is_on, reentrant),
                "requires non-reentrant gradient checkpointing.",
                "set `use_reentrant` to false",
            ),
            (
                "for peft under ZeRO-3",
                all_of(is_on, forced),
                "is not supported with PEFT + DeepSpeed ZeRO-3",
                f"drop `selective`, or install TRL 1.20 and DeepSpeed {FIXED_DEEPSPEED} or later",
            ),
        ):
            raised = f"ValueError: `gradient_checkpointing_kwargs={{'selective': True}}` {error}"
            applies = all_of(selective, when, self.state.at_least("trl", "1.15"))
            refuse(self.state, f"TRL refuses selective checkpointing {what}", raised, advice, applies)


class OwnLoopTrainer(Trainer):
    """PPO, and the early RLOO: they take Trainer's arguments, but build an `Accelerator` and a loop of their own."""

    def call___init__(self, call: Call) -> None:
        check_keywords(self.state, self.key, call)
        self.span = call.span
        self.store({"args": call.get(0, "config" if "config" in call.keywords else "args"), "model": UNKNOWN})

    def call_train(self, call: Call) -> Value:
        state = self.state
        state.note(keys.DRIVER, state.here("accelerate", "the trainer's own loop", self.span))
        state.note(keys.TRAINER, state.here(self.base.rpartition(".")[2], "the trainer", self.span))
        state.note(keys.ARGUMENTS, Const(self.arguments.copy()))
        state.note(keys.CHECKPOINTING_ASKED, UNKNOWN)
        # Only the arguments' own config is certainly the one that its `Accelerator` meets.
        if isinstance(config := self.arguments.deepspeed, zero.Config):
            why = "the trainer's own loop is not followed"
            state.note(keys.SHARDING, doubted(config.sharding, why) if config.from_accelerate else config.sharding)
        state.uncheck("this trainer's own training loop is not followed", self.span)
        return backward(state, UNKNOWN, Call(site=call.site))


def _forget_adapter_call(model: Value) -> None:
    """The call is the trainer's, which takes none of `get_peft_model`'s keywords."""
    if isinstance(model, Module) and isinstance(facts := model[ADAPTER], Obj):
        model.ev.write(facts, keys.MODEL_ADAPTER_CALL, NONE)


def _predates_trainer(state: RunState, name: str) -> bool:
    """The first PPO classes have nothing to do with transformers' Trainer."""
    return _method_of(name) == "PPO" and not releases.does(state, "trl", "has its own loop", "PPO").truth()


@library.class_(rf"^trl\.(.*\.)?({_METHODS})Trainer$")
def _trainer(state: RunState, name: str) -> Instance | None:
    own_loop = releases.does(state, "trl", "has its own loop", _method_of(name)).truth()
    return None if _predates_trainer(state, name) else (OwnLoopTrainer if own_loop else TrlTrainer)(state, name)


@library.class_(rf"^trl\.(.*\.)?({_METHODS})Config$")
def _config(state: RunState, name: str) -> Instance | None:
    kind = unsloth.Config if "unsloth" in state.ev.process.imported else TrainingArguments
    return None if _predates_trainer(state, name) else kind(state, name)


@library.class_("trl:ModelConfig", "trl:ScriptArguments")
def _plain_arguments(state: RunState, name: str) -> Instance:
    return ArgumentsObject(state, name)


@library.function("trl:get_peft_config")
def peft_config(state: RunState, call: Call, name: str = "") -> Value:
    ev, args = state.ev, call.get(0, "model_args")
    wanted = ev.attribute(args, "use_peft")
    config = adapter_config(state, "peft.LoraConfig")
    config.reasons = reasons_of(wanted)
    config.slots.update((option, ev.attribute(args, field)) for option, field in _LORA_FIELDS.items())
    return pick(wanted, config, NONE)


@library.function("trl:get_quantization_config")
def quantization_config(state: RunState, call: Call, name: str = "") -> Value:
    method: Value = NONE
    for bits in ("8bit", "4bit"):
        method = labelled_if(bits, state.ev.attribute(call.get(0, "model_args"), f"load_in_{bits}"), method)
    return framework.quantization(state, method, UNKNOWN)


@library.function("trl:get_kbit_device_map")
def _device_map(state: RunState, call: Call, name: str) -> Value:
    return Dict([("", Const(0))], call.site)


@library.function("trl:setup_chat_format", "trl:clone_chat_template")
def _chat_format(state: RunState, call: Call, name: str) -> Value:
    return Items((call.get(0, "model"), SOMETHING, *([SOMETHING] if "clone" in name else [])))
