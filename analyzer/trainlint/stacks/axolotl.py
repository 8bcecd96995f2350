"""Axolotl: cli/config.py, utils/config/, utils/schemas/, core/builders/ and loaders/."""

from __future__ import annotations

import re

from trainlint.model import Reason
from trainlint.script.containers import Dict, List, get_or_none
from trainlint.script.values import FALSE, NONE, UNKNOWN, Call, Const, Items, Value, constant, is_none, reasons_of
from trainlint.stacks import framework
from trainlint.stacks.job import Job
from trainlint.stacks.logic import (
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
from trainlint.stacks.settings import Settings
from trainlint.stacks.torch.distributed import world_size
from trainlint.stacks.torch.dtypes import DType
from trainlint.stacks.torch.modules import Module, Part
from trainlint.stacks.transformers import checkpointing
from trainlint.stacks.transformers.arguments import TrainingArguments
from trainlint.stacks.transformers.config import load_config
from trainlint.stacks.trl_trainers import TrlTrainer

TITLE = "Axolotl"
FIRST_BF16_CARD = (8, 0)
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


def train(job: Job) -> None:
    settings = Settings(job, "axolotl")
    args = _arguments(settings)
    is_fsdp2 = all_of(test(_fsdp_version(settings), lambda version: str(version) == "2"), settings.get("fsdp_config"))
    settings.check_refusals({"fsdp2": is_fsdp2, "several_processes": test(world_size(job), lambda count: count > 1)})
    model = _load(settings, args)
    framework.hook_input(job, model, TITLE)
    if "unfrozen_parameters" in settings and isinstance(model, Module):
        Part(model).assign(job.ev, "requires_grad", FALSE)
    adapter = settings.get("adapter")
    options = {"r": settings.get("lora_r", UNKNOWN), "use_dora": settings.on("peft_use_dora")}
    tuned = job.ev.when(adapter, lambda: framework.add_lora(job, model, adapter, **options), lambda: model)
    method = _TRL_METHODS.get(constant(settings.get("rl")))
    framework.run_trainer(job, tuned, args, TrlTrainer(job, f"trl.{method}Trainer") if method else None)


def _arguments(settings: Settings) -> TrainingArguments:
    offloads = test(settings.get("activation_offloading"), lambda how: how and how != "hidden_states")
    fields = {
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
        "gradient_checkpointing": pick(offloads, FALSE, settings.on("gradient_checkpointing")),
        checkpointing.KWARGS: _checkpointing_kwargs(settings),
    }
    args = TrainingArguments(settings.job)
    settings.fill(args, False, **fields)
    return args


def _precision(settings: Settings) -> dict[str, Value]:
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


def _card_has_bf16(settings: Settings) -> Value:
    """What `bf16: auto` comes to."""
    gpu = settings.job.plan.gpu.value
    if gpu and gpu.capability:
        return Const(gpu.capability >= FIRST_BF16_CARD)
    if constant(settings.get("tf32")) is True or "flash" in str(constant(_attention(settings))):
        return by_default(True, "tf32 and flash attention run only on cards that have bf16")
    return doubted(Const(True), "`bf16: auto` gives fp16 on a card without bf16")


def _fsdp_version(settings: Settings) -> Value:
    inner = (settings.get(f"fsdp_config.{key}") for key in ("fsdp_version", "version"))
    return settings.get("fsdp_version", next((value for value in inner if not is_none(value)), 1))


def _fsdp(settings: Settings) -> dict[str, Value]:
    block = settings.get("fsdp_config")
    implied: Value = NONE
    if isinstance(block, Dict) and block.truth():
        block.slots["fsdp_version"] = _fsdp_version(settings)
        if settings.does("fsdp_config alone selects FSDP").truth() is not False:
            implied = List(Items((Const("full_shard", (Reason("FSDP is configured here", block.span),)),)))
    return {"fsdp": settings.get("fsdp", implied), "fsdp_config": block}


def _is_gemma_4(settings: Settings) -> bool:
    named = _GEMMA_4.search(str(constant(settings.get("base_model"))))
    return bool(named) and settings.does("special-cases Gemma 4").truth() is not False


def _find_unused(settings: Settings) -> Value:
    if settings.does("reads ddp_find_unused_parameters").truth() is False:
        return by_default(False, f"this {TITLE} always passes false")
    decides_itself = _is_gemma_4(settings) and "ddp_find_unused_parameters" not in settings
    return UNKNOWN if decides_itself else settings.on("ddp_find_unused_parameters")


def _checkpointing_kwargs(settings: Settings) -> Value:
    given = settings.get(checkpointing.KWARGS)
    if _is_gemma_4(settings):
        return Dict([("use_reentrant", by_default(False, f"{TITLE}'s choice for Gemma 4"))])
    if constant(settings.get("ebft.mode")) == "strided" and constant(_attention(settings)) == "flex_attention":
        return Dict([("use_reentrant", by_default(True, f"{TITLE}'s choice for strided EBFT"))])
    offloads = constant(settings.get("activation_offloading")) == "hidden_states"
    if checkpointing.KWARGS in settings and not (offloads and is_none(get_or_none(given, "use_reentrant"))):
        return given
    tunes_preferences = "rl" in settings and settings.does("non-reentrant for rl").truth() is not False
    reentrant = by_default(
        not (offloads or tunes_preferences or "unfrozen_parameters" in settings), f"{TITLE}'s default"
    )
    return UNKNOWN if settings.doubt else Dict([("use_reentrant", reentrant)])


def _attention(settings: Settings) -> Value:
    flex = labelled_if("flex_attention", settings.on("flex_attention"), NONE)
    return settings.get("attn_implementation", labelled_if("flash_attention_2", settings.on("flash_attention"), flex))


def _weights_dtype(settings: Settings, args: TrainingArguments) -> Value:
    # An adapter's dtype on fp16 weights depends on peft's release and on Axolotl's later casts, which are not followed.
    fp16 = pick(truthy(settings.get("adapter")), UNKNOWN, Const(DType.fp16, reasons_of(args.value("fp16"))))
    unset = pick(any_of(map(settings.on, ("float16", "load_in_8bit"))), UNKNOWN, args.precision)
    return labelled_if(DType.bf16, args.value("bf16"), pick(args.value("fp16"), fp16, unset))


def _load(settings: Settings, args: TrainingArguments) -> Value:
    job, name = settings.job, settings.get("base_model", UNKNOWN)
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
        config=load_config(job, Call([name], {**entries, "use_cache": FALSE})),
        torch_dtype=_weights_dtype(settings, args),
        attn_implementation=_attention(settings),
        quantization_config=framework.quantization(job, method, Const(DType.bf16)),
        trust_remote_code=settings.on("trust_remote_code"),
    )
    return framework.load_model(job, call)
