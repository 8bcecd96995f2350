"""Axolotl, read at 0.4 to 0.19: cli/config.py, utils/config/, core/builders/base.py and loaders/model.py."""

from __future__ import annotations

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
    Value,
    constant,
    each,
    reasons_of,
)
from trainlint.stacks import framework
from trainlint.stacks.framework import Settings
from trainlint.stacks.job import Job
from trainlint.stacks.logic import all_of, by_default, citing, convert, doubted, pick, test, truthy
from trainlint.stacks.torch.dtypes import DType
from trainlint.stacks.torch.modules import Module, Part
from trainlint.stacks.transformers import checkpointing
from trainlint.stacks.transformers.arguments import TrainingArguments
from trainlint.stacks.transformers.config import load_config

TITLE = "Axolotl"
_PASSED_ON = (
    "learning_rate",
    "weight_decay",
    "max_grad_norm",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "warmup_steps",
)


def train(job: Job) -> None:
    settings = Settings(job, "axolotl", TITLE)
    args = _arguments(settings)
    adapter = settings.get("adapter")
    model = _load(settings, args)
    framework.hook_input(job, model, TITLE)
    if "unfrozen_parameters" in settings and isinstance(model, Module):
        Part(model).assign(job.ev, "requires_grad", FALSE)
    cause = citing(TRUE, *(Reason("LoRA freezes the other weights", reason.span) for reason in reasons_of(adapter)))
    options = {"r": settings.get("lora_r", UNKNOWN), "use_dora": settings.on("peft_use_dora")}
    tuned = job.ev.when(adapter, lambda: framework.add_lora(job, model, cause, **options), lambda: model)
    _check(settings, args)
    framework.run_trainer(job, tuned, args)


def _bf16(settings: Settings) -> Value:
    """ "auto", the default, means bf16 on a card that has it."""
    stated, gpu = settings.get("bf16", "auto"), settings.job.plan.gpu.value
    if constant(stated) != "auto":
        return settings.on("bf16")
    if settings.on("fp16").truth() or (gpu and gpu.capability and gpu.capability < (8, 0)):
        return Const(False, reasons_of(stated))
    chosen = Const(True, reasons_of(stated))
    return chosen if gpu else doubted(chosen, "`bf16: auto` gives fp16 on a card without bf16")


def _arguments(settings: Settings) -> TrainingArguments:
    bf16 = _bf16(settings)
    falls_back = constant(settings.get("bf16", "auto")) == "auto" and bf16.truth() is False
    block = settings.get("fsdp_config")
    if isinstance(block, Dict) and "fsdp_version" in settings:
        block.slots["fsdp_version"] = settings.get("fsdp_version")
    chosen = (
        List(Items((citing(Const("full_shard"), Reason("FSDP is configured here", block.span)),)))
        if isinstance(block, Dict)
        else NONE
    )
    offloads = settings.get("activation_offloading")
    switch = test(settings.get("gradient_checkpointing", False), bool)
    return settings.arguments(
        inherit=False,
        bf16=bf16,
        fp16=settings.on("fp16", falls_back),
        tf32=each(settings.get("tf32"), lambda value: NONE if constant(value) == "auto" else value),
        per_device_train_batch_size=settings.get("micro_batch_size", UNKNOWN),
        gradient_accumulation_steps=settings.get("gradient_accumulation_steps", UNKNOWN),
        deepspeed=settings.get("deepspeed"),
        fsdp=settings.get("fsdp", chosen),
        fsdp_config=block,
        ddp_find_unused_parameters=settings.get("ddp_find_unused_parameters", False),
        gradient_checkpointing=pick(test(offloads, lambda value: value is True), FALSE, switch),
        gradient_checkpointing_kwargs=_checkpointing_kwargs(settings),
        optim=settings.get("optimizer", UNKNOWN),
        **dict.fromkeys(("warmup_ratio", "max_steps"), UNKNOWN),
        **{name: settings.get(name, UNKNOWN) for name in _PASSED_ON},
    )


def _checkpointing_kwargs(settings: Settings) -> Value:
    name = str(constant(settings.get("base_model"))).lower()
    if "gemma-4" in name or "gemma4" in name or constant(settings.get("activation_offloading")) == "hidden_states":
        return UNKNOWN
    if checkpointing.KWARGS in settings:
        return settings.get(checkpointing.KWARGS)
    # Preference tuning is non-reentrant in 0.19; the first release to make it so was not read.
    by_method = pick(settings.job.since("axolotl", "0.19"), by_default(False, f"{TITLE}'s default"), UNKNOWN)
    reentrant = (
        by_method if "rl" in settings else by_default("unfrozen_parameters" not in settings, f"{TITLE}'s default")
    )
    return Dict([("use_reentrant", reentrant)])


def _load(settings: Settings, args: TrainingArguments) -> Value:
    job, name = settings.job, settings.get("base_model", UNKNOWN)
    bits = pick(settings.on("load_in_4bit"), convert(settings.on("load_in_4bit"), lambda _: "4bit"), NONE)
    bits = pick(settings.on("load_in_8bit"), convert(settings.on("load_in_8bit"), lambda _: "8bit"), bits)
    flash = convert(settings.on("flash_attention"), lambda on: "flash_attention_2" if on else None)
    # Which weights it upcasts under fp16 differs by release, so only bf16 is followed.
    dtype = each(args.precision, lambda half: half if constant(half) is DType.bf16 else UNKNOWN)
    extra = settings.get("model_kwargs")
    call = Call([name], dict(extra.slots) if isinstance(extra, Dict) else {})
    call.keyword_spans.update(
        {str(key): span for key, span in extra.key_spans.items()} if isinstance(extra, Dict) else {}
    )
    call.keywords.update(
        config=load_config(job, Call([name], {"use_cache": FALSE})),
        torch_dtype=dtype,
        attn_implementation=settings.get("attn_implementation", flash),
        quantization_config=framework.quantization(job, bits, Const(DType.bf16)),
        trust_remote_code=settings.on("trust_remote_code"),
    )
    return framework.load_with(job, call)


def _check(settings: Settings, args: TrainingArguments) -> None:
    reentrant = truthy(get_or_none(settings.get(checkpointing.KWARGS), "use_reentrant"))
    partly_frozen = all_of(reentrant, truthy(settings.get("unfrozen_parameters")))
    error = "ValueError: `use_reentrant` must be false when used with partially frozen model."
    what = "reentrant checkpointing with `unfrozen_parameters`"
    settings.refuse("conflict", what, error, "set `use_reentrant` to false", partly_frozen)
