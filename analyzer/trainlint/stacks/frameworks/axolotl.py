"""Axolotl: cli/config.py, utils/config/, utils/schemas/, core/builders/ and loaders/."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from trainlint.model import Reason
from trainlint.script.containers import Dict, List, get_or_none
from trainlint.script.values import (
    FALSE,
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
    reasons_of,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import (
    all_of,
    any_of,
    by_default,
    citing,
    convert,
    doubted,
    labelled_if,
    negation,
    pick,
    test,
    truthy,
)
from trainlint.stacks.core.state import RunState
from trainlint.stacks.deepspeed import zero
from trainlint.stacks.frameworks import framework
from trainlint.stacks.frameworks.settings import FrameworkSettings
from trainlint.stacks.frameworks.trl_trainers import TrlTrainer
from trainlint.stacks.torch.distributed import world_size
from trainlint.stacks.torch.dtypes import DType
from trainlint.stacks.torch.wrappers import wrap_layers
from trainlint.stacks.transformers import checkpointing
from trainlint.stacks.transformers.arguments import TrainingArguments
from trainlint.stacks.transformers.config import load_config

TITLE = "Axolotl"
FIRST_BF16_CARD = (8, 0)
FIRST_TORCH_TO_EMULATE_BF16 = "2.3"
_OWN_GROUPS = ("loraplus_lr_ratio", "embedding_lr", "embedding_lr_scale", "lr_groups")
_PASSED_IF_SET = ("max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon")
_TRL_METHODS = {
    "dpo": "DPO",
    "ipo": "DPO",
    "grpo": "GRPO",
    "gdpo": "GRPO",
    "kto": "KTO",
    "orpo": "ORPO",
    "simpo": "CPO",
}
_GEMMA_4 = re.compile(r"gemma-?4(?!b)", re.IGNORECASE)


def train(state: RunState) -> None:
    settings = FrameworkSettings(state, "axolotl")
    if "sweep" in settings:
        return state.uncheck("a sweep changes the settings for each of its runs")
    if settings.on("use_ray").truth():
        framework.forget_processes(state)
    if settings.does("overrides the launcher's precision").truth():
        state.ev.write(state.ev.environment, "ACCELERATE_MIXED_PRECISION", by_default("no", f"{TITLE}'s own setting"))
    with _without_default_config(state):
        return _train(settings)


@contextmanager
def _without_default_config(state: RunState) -> Iterator[None]:
    """Axolotl needs no accelerate config, so one that is not in the files only casts doubt on the strategy."""
    launcher, chosen = state.accelerate, state.setting("distributed_type")
    if isinstance(chosen, Unknown):
        variable = "ACCELERATE_MIXED_PRECISION"
        state.ev.write(
            state.ev.environment, variable, or_else(state.ev.environment[variable], state.setting("mixed_precision"))
        )
        state.revise(accelerate=None)
    try:
        yield
    finally:
        state.revise(accelerate=launcher)
    if isinstance(chosen, Unknown):
        for fact in (keys.GRAD_SCALER, keys.SHARDING):
            if constant(state[fact]) in (True, "ddp", "none"):
                state.note(fact, doubted(state[fact], "accelerate's default config may choose DeepSpeed or FSDP"))


def _train(settings: FrameworkSettings) -> None:
    state = settings.state
    state.note(keys.feature("patched-no-sync"), settings.does("patches no_sync"))
    method = _TRL_METHODS.get(constant(settings.get("rl")))
    args = _arguments(settings, method)
    _check(settings)
    model = _load(settings, args)
    framework.hook_input(state, model, TITLE)
    _wrap_for_offloading(settings, model)
    if settings.on("unfrozen_parameters").truth():
        framework.freeze_part(model, settings.cited("unfrozen_parameters"))
    adapter, widens = settings.get("adapter"), settings.get("peft_autocast_adapter_dtype")
    options = {"r": settings.get("lora_r", UNKNOWN), "use_dora": settings.on("peft_use_dora")}
    tuned = state.ev.when(adapter, lambda: framework.add_lora(state, model, adapter, widens, **options), lambda: model)
    framework.run_trainer(state, tuned, args, TrlTrainer(state, f"trl.{method}Trainer") if method else None)
    framework.replicates_by_default(state)
    framework.groups_its_own_parameters(state, any_of(map(settings.on, _OWN_GROUPS)))


def _check(settings: FrameworkSettings) -> None:
    is_fsdp2 = all_of(test(_fsdp_version(settings), lambda version: str(version) == "2"), settings.get("fsdp_config"))
    settings.check_refusals(
        {
            "fsdp2": is_fsdp2,
            "several_processes": test(world_size(settings.state), lambda count: count > 1),
            "quantized": any_of(map(settings.on, ("load_in_4bit", "load_in_8bit"))),
        }
    )


def _offloads(settings: FrameworkSettings) -> Value:
    """Whether activations are offloaded in place of the trainer's checkpointing."""
    old_spelling = test(settings.get("gradient_checkpointing"), ("offload", "offload_disk").__contains__)
    return any_of(
        (
            test(settings.get("activation_offloading"), lambda how: how and how != "hidden_states"),
            all_of(old_spelling, settings.does("offloads in place of checkpointing")),
        )
    )


def _generations(settings: FrameworkSettings) -> dict[str, Value]:
    """GRPO's arguments, which come from the `trl` block."""
    given = {name: settings.get(f"trl.{name}") for name in ("num_generations", "generation_batch_size")}
    if any(name in settings for name in ("context_parallel_size", "sequence_parallel_degree")):
        return dict.fromkeys(given, UNKNOWN)
    return {name: value for name, value in given.items() if not is_none(value)}


def _arguments(settings: FrameworkSettings, method: str | None) -> TrainingArguments:
    fields = {
        **(_generations(settings) if method == "GRPO" else {}),
        **_precision(settings),
        **_fsdp(settings),
        **{name: settings.get(name) for name in _PASSED_IF_SET if name in settings},
        **{name: settings.get(name, UNKNOWN) for name in ("gradient_accumulation_steps", "learning_rate")},
        **dict.fromkeys(("warmup_ratio", "max_steps"), UNKNOWN),
        "per_device_train_batch_size": settings.get("micro_batch_size", UNKNOWN),
        "warmup_steps": convert(settings.get("warmup_steps", UNKNOWN), lambda steps: 2 if steps == 1 else steps),
        "weight_decay": settings.get("weight_decay", UNKNOWN),
        "optim": settings.get("optimizer", UNKNOWN),
        "deepspeed": settings.get("deepspeed"),
        "ddp_find_unused_parameters": _find_unused(settings),
        "gradient_checkpointing": pick(_offloads(settings), FALSE, settings.on("gradient_checkpointing")),
        checkpointing.KWARGS: _checkpointing_kwargs(settings),
    }
    args = TrainingArguments(settings.state, "trl.GRPOConfig" if method == "GRPO" else "transformers.TrainingArguments")
    settings.fill(args, False, **fields)
    return args


def _precision(settings: FrameworkSettings) -> dict[str, Value]:
    stated, tf32 = settings.get("bf16"), test(settings.get("tf32"), lambda value: value is True)
    if "bf16" in settings.values.slots and constant(settings.values["bf16"]) in (None, "full"):
        return {"bf16": UNKNOWN, "fp16": settings.on("fp16"), "tf32": tf32}
    if constant(stated) != "auto":
        bf16 = any_of((settings.on("bf16"), settings.on("bfloat16")))
        return {"bf16": bf16, "fp16": all_of(settings.on("fp16"), negation(stated)), "tf32": tf32}
    if settings.on("fp16").truth():
        return {"bf16": FALSE, "fp16": settings.on("fp16"), "tf32": tf32}
    bf16 = citing(_card_has_bf16(settings), *reasons_of(stated), first=True)
    return {
        "bf16": bf16,
        "fp16": settings.get("fp16", negation(bf16) if bf16.truth() is False else FALSE),
        "tf32": tf32,
    }


def _card_has_bf16(settings: FrameworkSettings) -> Value:
    """What `bf16: auto` comes to."""
    state, gpu = settings.state, settings.state.plan.gpu.value
    emulates = state.since("torch", FIRST_TORCH_TO_EMULATE_BF16)
    if emulates.truth() or settings.does("needs a torch that emulates bf16").truth():
        return by_default(True, "this torch offers bf16 on every card")
    if gpu and gpu.capability:
        return TRUE if gpu.capability >= FIRST_BF16_CARD else truthy(emulates)
    if constant(settings.get("tf32")) is True or "flash" in str(constant(_attention(settings))):
        return by_default(True, "tf32 and flash attention run only on cards that have bf16")
    return doubted(Const(True), "`bf16: auto` gives fp16 on a card without bf16")


def _fsdp_version(settings: FrameworkSettings) -> Value:
    inner = (settings.get(f"fsdp_config.{key}") for key in ("fsdp_version", "version"))
    first, second = (by_default(number, f"{TITLE}'s default") for number in (1, 2))
    usual = second if settings.does("has only FSDP2").truth() else first
    return settings.get("fsdp_version", next((value for value in inner if not is_none(value)), usual))


def _fsdp(settings: FrameworkSettings) -> dict[str, Value]:
    block = settings.get("fsdp_config")
    implied: Value = NONE
    if isinstance(block, Dict) and block.truth():
        block.slots["fsdp_version"] = _fsdp_version(settings)
        if settings.does("fsdp_config alone selects FSDP").truth() is not False:
            implied = List(Items((Const("full_shard", (Reason("FSDP is configured here", block.span),)),)))
    return {"fsdp": settings.get("fsdp", implied), "fsdp_config": block}


def _is_gemma_4(settings: FrameworkSettings) -> bool:
    named = _GEMMA_4.search(str(constant(settings.get("base_model"))))
    return bool(named) and settings.does("special-cases Gemma 4").truth() is not False


def _find_unused(settings: FrameworkSettings) -> Value:
    if "rl" in settings:
        # Only the builder for supervised runs passes it on. With QLoRA, Axolotl's own refusal names that fault.
        is_trls = constant(settings.get("rl")) in _TRL_METHODS
        return NONE if is_trls and constant(settings.get("adapter")) != "qlora" else UNKNOWN
    if settings.does("reads ddp_find_unused_parameters").truth() is False:
        return by_default(False, f"this {TITLE} always passes false")
    decides_itself = _is_gemma_4(settings) and "ddp_find_unused_parameters" not in settings
    return UNKNOWN if decides_itself else settings.on("ddp_find_unused_parameters")


def _checkpointing_kwargs(settings: FrameworkSettings) -> Value:
    given = settings.get(checkpointing.KWARGS)
    # Unknown keys do not raise, so a mode that is written outside the kwargs is lost in silence.
    for written in (get_or_none(given, "use_reentrant"), settings.get("use_reentrant")):
        checkpointing.remember_choice(settings.state, written)
    is_mixlora = constant(settings.get("adapter")) == "mixlora" and settings.does("special-cases MixLoRA").truth()
    if _is_gemma_4(settings) or is_mixlora:
        return Dict([("use_reentrant", by_default(False, f"{TITLE}'s choice for this model"))])
    if constant(settings.get("ebft.mode")) == "strided" and constant(_attention(settings)) == "flex_attention":
        return Dict([("use_reentrant", by_default(True, f"{TITLE}'s choice for strided EBFT"))])
    offloads = constant(settings.get("activation_offloading")) == "hidden_states"
    is_open = is_none(get_or_none(given, "use_reentrant")) and not settings.doubt
    if is_open and not (offloads or "rl" in settings or "unfrozen_parameters" in settings):
        mode = pick(settings.does("reentrant only under ZeRO-3"), _asks_for_zero3(settings), TRUE)
        filled = given.copy(settings.state.ev) if isinstance(given, Dict) else Dict()
        filled.slots["use_reentrant"] = citing(mode, Reason(f"{TITLE}'s default"))
        return filled
    if checkpointing.KWARGS in settings and not (offloads and is_none(get_or_none(given, "use_reentrant"))):
        return given
    if (
        "unfrozen_parameters" in settings
        and "rl" not in settings
        and settings.does("leaves the mode to transformers").truth()
    ):
        return NONE
    return UNKNOWN if settings.doubt else Dict([("use_reentrant", by_default(False, f"{TITLE}'s default"))])


def _asks_for_zero3(settings: FrameworkSettings) -> Value:
    """By its own key or by the variable that accelerate sets, which a `deepspeed_config_file` does not."""
    state = settings.state
    config = zero.read(state, settings.get("deepspeed"), "json")
    stage = each(config, lambda one: one.sharding if isinstance(one, zero.Config) else one)
    stages = (stage, state.setting("deepspeed_config", "zero_stage"))
    asked = any_of(test(one, lambda name: str(name) in ("zero3", "3")) for one in stages)
    return each(asked, lambda one: Const(one.value) if isinstance(one, Const) else one)


def _wrap_for_offloading(settings: FrameworkSettings, model: Value) -> None:
    spared = all_of(truthy(settings.get("adapter")), settings.does("offloads adapters without a wrapper"))
    # Before 0.18, the other ways to offload leave the layers as they are.
    is_plain = test(settings.get("activation_offloading"), lambda how: how is True)
    is_wrapped = any_of((is_plain, settings.does("offloads adapters without a wrapper")))
    wraps = all_of(_offloads(settings), is_wrapped, negation(spared))
    settings.state.ev.when(wraps, lambda: wrap_layers(settings.state, model, _offloads(settings)))


def _attention(settings: FrameworkSettings) -> Value:
    flex = labelled_if("flex_attention", settings.on("flex_attention"), NONE)
    return settings.get("attn_implementation", labelled_if("flash_attention_2", settings.on("flash_attention"), flex))


def _weights_dtype(settings: FrameworkSettings, args: TrainingArguments) -> Value:
    # An adapter's dtype on fp16 weights depends on peft's release and on Axolotl's later casts, which are not followed.
    fp16 = pick(truthy(settings.get("adapter")), UNKNOWN, Const(DType.fp16, reasons_of(args.value("fp16"))))
    unset = pick(any_of(map(settings.on, ("float16", "load_in_8bit"))), UNKNOWN, args.precision)
    return labelled_if(DType.bf16, args.value("bf16"), pick(args.value("fp16"), fp16, unset))


def _load(settings: FrameworkSettings, args: TrainingArguments) -> Value:
    state, name = settings.state, settings.get("base_model", UNKNOWN)
    method: Value = NONE
    for key, label in (("gptq", "gptq"), ("load_in_4bit", "4bit"), ("load_in_8bit", "8bit")):
        method = labelled_if(label, settings.on(key), method)
    call = Call([name])
    extra = settings.first("model_kwargs", "overrides_of_model_kwargs")
    if isinstance(extra, Dict) and settings.does("reads model_kwargs").truth() is not False:
        call.keywords.update((str(key), value) for key, value in extra.entries())
        call.keyword_spans.update((str(key), span) for key, span in extra.key_spans.items())
    changes = settings.first("model_config", "overrides_of_model_config")
    entries = {str(key): value for key, value in changes.entries()} if isinstance(changes, Dict) else {}
    call.keywords.update(
        config=load_config(state, Call([name], {**entries, "use_cache": FALSE})),
        torch_dtype=_weights_dtype(settings, args),
        attn_implementation=_attention(settings),
        quantization_config=framework.quantization(state, method, Const(DType.bf16)),
        trust_remote_code=settings.on("trust_remote_code"),
    )
    return framework.load_model(state, call)
