"""TRL, read at 0.7 to 1.20: its configs, its trainers' handling of peft, and the `trl` command."""

from __future__ import annotations

from trainlint.script.containers import Dict, get_or_none
from trainlint.script.expressions import spread_keywords
from trainlint.script.objects import Instance
from trainlint.script.stdlib.files import read_settings
from trainlint.script.values import (
    FALSE,
    NONE,
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    External,
    Items,
    Value,
    each,
    is_none,
    reasons_of,
)
from trainlint.stacks import framework, zero
from trainlint.stacks.job import Job, library
from trainlint.stacks.logic import all_of, any_of, negation, pick, test, truthy
from trainlint.stacks.peft import PeftModel, adapter_config, get_peft_model, prepare_for_kbit
from trainlint.stacks.step import ADAPTER
from trainlint.stacks.torch.dtypes import DType
from trainlint.stacks.torch.modules import Module, unwrapped
from trainlint.stacks.transformers import checkpointing
from trainlint.stacks.transformers.arguments import Arguments, TrainingArguments
from trainlint.stacks.transformers.parser import HfArgumentParser
from trainlint.stacks.transformers.pretrained import Pretrained
from trainlint.stacks.transformers.trainer import Trainer

_METHODS = "SFT|DPO|GRPO|KTO|ORPO|CPO|BCO|GKD|Reward|RLOO|OnlineDPO|PRM"
_FORCES_REENTRANT = {"SFT": "0.28", "DPO": "1.9", "GRPO": "1.9"}
_PREPARES_KBIT_BEFORE = {"DPO": "0.29"}
_COMMANDS = {"reward": "Reward"}


class TrlTrainer(Trainer):
    @property
    def method(self) -> str:
        return self.base.rpartition(".")[2].removesuffix("Trainer")

    def default_arguments(self) -> Value:
        return TrainingArguments(self.job, f"trl.{self.method}Config").construct(Call())

    def prepare_model(self, model: Value) -> Value:
        ev, job = self.ev, self.job
        if self.method == "Reward" and job.since("trl", "0.24").truth() is False:
            self.forward_passes = 2
        model = ev.for_each(model, lambda given: self._load(given) if isinstance(given, Const) else given)
        config = self.given.get(None, "peft_config")
        model = ev.when(config, lambda: self._add_adapter(model, config), lambda: model)
        # SFTTrainer long hooked the input only of a model that it wrapped itself.
        hooks = truthy(config) if self.method == "SFT" and job.since("trl", "0.20").truth() is False else TRUE
        checkpoints = truthy(self.arguments.value("gradient_checkpointing"))
        ev.for_each(model, lambda option: self._hook(option, all_of(hooks, checkpoints)))
        return model

    def _hook(self, model: Value, when: Value) -> None:
        if isinstance(model, PeftModel) or self.method == "DPO":
            self.ev.when(when, lambda: framework.hook_input(self.job, unwrapped(model), "TRL"))

    def _load(self, name: Value) -> Value:
        call = Call([name], site=self.given.site)
        kwargs = self.given.keywords.get("model_init_kwargs") or self.arguments.value("model_init_kwargs")
        if not is_none(kwargs):
            spread_keywords(self.ev, call, kwargs)
        if "quantization_config" in self.given.keywords:
            call.keywords["quantization_config"] = self.given.keywords["quantization_config"]
        if not call.keywords.keys() & {"dtype", "torch_dtype"} and self.job.since("trl", "0.26").truth() is not False:
            call.keywords["dtype"] = pick(self.job.since("trl", "0.27"), self.job.default(DType.fp32, "trl"), UNKNOWN)
        return framework.load_with(self.job, call)

    def _add_adapter(self, model: Value, config: Value) -> Value:
        job, args = self.job, self.arguments
        quantized = (
            test(model.quantization, lambda name: name in ("4bit", "8bit")) if isinstance(model, Pretrained) else FALSE
        )
        sharded = any_of((zero.known_to_transformers(job), truthy(args.fsdp)))
        old = negation(job.since("trl", _PREPARES_KBIT_BEFORE.get(self.method, "0.26")))
        options: dict[str, Value] = {"use_gradient_checkpointing": FALSE}
        self.ev.when(
            all_of(quantized, old, negation(sharded)),
            lambda: prepare_for_kbit(job, Call([model], options, self.given.site)),
        )
        # From 1.7 it keeps the adapters in the base's dtype under ZeRO-3; quantized models get bf16 ones throughout.
        widens = pick(any_of((quantized, all_of(sharded, job.since("trl", "1.6")))), UNKNOWN, TRUE)
        wrapped = get_peft_model(job, Call([model, config], {"autocast_adapter_dtype": widens}, self.given.site))
        job.ev.for_each(wrapped, _forget_adapter_call)
        if quantized.truth() and isinstance(wrapped, Module):
            # It casts norms, embeddings and adapters again, each release in its own way.
            for parameter in wrapped.parameters():
                parameter.cast(UNKNOWN)
        return wrapped

    def checkpointing_kwargs(self, args: TrainingArguments) -> Value:
        job, given = self.job, super().checkpointing_kwargs(args)
        stated = get_or_none(given, "use_reentrant")
        checkpointing.remember_choice(job, stated)
        is_peft = each(
            self["model"], lambda model: Const(isinstance(model, PeftModel)) if isinstance(model, Module) else UNKNOWN
        )
        fixed = all_of(job.since("trl", "1.18"), job.since("deepspeed", "0.19.3"))
        release = (
            job.since("trl", _FORCES_REENTRANT[self.method])
            if self.method in _FORCES_REENTRANT
            else pick(job.since("trl", "1.9"), UNKNOWN, FALSE)
        )
        forced = all_of(is_peft, zero.known_to_transformers(job), release, negation(fixed))
        if is_none(stated):
            newer = Dict([("use_reentrant", job.default(False, "trl"))])
            given = pick(job.since("trl", "0.27"), newer, given)
        return pick(
            forced,
            Dict([("use_reentrant", job.default(True, "trl", "reentrant for peft under ZeRO-3, by default"))]),
            given,
        )


def _forget_adapter_call(model: Value) -> None:
    """The call is the trainer's, which takes none of `get_peft_model`'s keywords."""
    if isinstance(model, Module) and isinstance(facts := model[ADAPTER], Instance):
        facts.slots["adapter_call"] = NONE


@library.class_(rf"^trl\.(.*\.)?({_METHODS})Trainer$")
def _trainer(job: Job, name: str) -> Instance:
    return TrlTrainer(job, name)


@library.class_(rf"^trl\.(.*\.)?({_METHODS})Config$")
def _config(job: Job, name: str) -> Instance:
    return TrainingArguments(job, name)


@library.class_("trl:ModelConfig", "trl:ScriptArguments")
def _plain_arguments(job: Job, name: str) -> Instance:
    return Arguments(job, name)


@library.function("trl:get_peft_config")
def _peft_config(job: Job, call: Call, name: str = "") -> Value:
    ev, args = job.ev, call.get(0, "model_args")
    wanted = ev.attribute(args, "use_peft")
    config = adapter_config(job, "peft.LoraConfig")
    config.reasons = reasons_of(wanted)
    fields = {
        "r": "lora_r",
        "use_dora": "use_dora",
        "target_modules": "lora_target_modules",
        "modules_to_save": "lora_modules_to_save",
    }
    config.slots.update((option, ev.attribute(args, field)) for option, field in fields.items())
    return pick(wanted, config, NONE)


@library.function("trl:get_quantization_config")
def _quantization_config(job: Job, call: Call, name: str = "") -> Value:
    method: Value = NONE
    for bits in ("8bit", "4bit"):
        flag = truthy(job.ev.attribute(call.get(0, "model_args"), f"load_in_{bits}"))
        method = pick(flag, Const(bits, reasons_of(flag)), method)
    return framework.quantization(job, method, UNKNOWN)


@library.function("trl:get_kbit_device_map")
def _device_map(job: Job, call: Call, name: str) -> Value:
    return Dict([("", Const(0))], call.site)


@library.function("trl:setup_chat_format", "trl:clone_chat_template")
def _chat_format(job: Job, call: Call, name: str) -> Value:
    return Items((call.get(0, "model"), SOMETHING, *([SOMETHING] if "clone" in name else [])))


def train(job: Job) -> None:
    """`trl sft` and its kin, or a lone recipe, which some project's own script may read."""
    job.use_framework("trl")
    ev, launch = job.ev, job.plan.launch
    recipe = None if launch else read_settings(ev, Const(job.plan.file))
    method = _COMMANDS.get(launch.subcommand or "", (launch.subcommand or "").upper()) if launch else _method_of(recipe)
    parser = HfArgumentParser(job, "trl.TrlParser")
    parser.construct(Call([Items((External(f"trl.{method}Config"), External("trl.ModelConfig")))]))
    # The scripts take dataset options besides, which the tables do not list.
    parser.escape(ev)
    parsed = parser.with_config(recipe, Items(), Call()) if recipe else parser.call_parse_args_and_config(Call())
    args, model_args = ev.elements(parsed).items[:2]
    dtype = next(
        (
            model_args[key]
            for key in ("dtype", "torch_dtype")
            if isinstance(model_args, Arguments) and key in model_args.slots
        ),
        UNKNOWN,
    )
    model = framework.load_model(
        job,
        ev.attribute(model_args, "model_name_or_path"),
        torch_dtype=dtype,
        attn_implementation=ev.attribute(model_args, "attn_implementation"),
        trust_remote_code=ev.attribute(model_args, "trust_remote_code"),
        quantization_config=_quantization_config(job, Call([model_args])),
        use_cache=FALSE,
    )
    keywords = {"model": model, "args": args, "peft_config": _peft_config(job, Call([model_args]))}
    ev.call_method(ev.call(External(f"trl.{method}Trainer"), Call([], keywords)), "train", Call())


def _method_of(recipe: Value | None) -> str:
    keys = {key for key, _ in recipe.entries()} if isinstance(recipe, Dict) else set()
    return "GRPO" if "num_generations" in keys else "DPO" if "beta" in keys else "SFT"
