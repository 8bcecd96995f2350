"""LLaMA-Factory, read at 0.8.1 to 0.9.5: hparams/parser.py, model/model_utils/ and model/adapter.py."""

from __future__ import annotations

from trainlint.knowledge.signatures import signature
from trainlint.model import IgnoredSetting, Reason, SetKey
from trainlint.script.containers import Dict, get_or_none
from trainlint.script.stdlib.files import parse_json_text
from trainlint.script.values import FALSE, NONE, UNKNOWN, Call, Const, Value, constant, each, is_none, reasons_of
from trainlint.stacks import framework, fsdp, zero
from trainlint.stacks.framework import Settings
from trainlint.stacks.job import Job, library
from trainlint.stacks.logic import all_of, any_of, by_default, citing, convert, negation, pick, test, truthy
from trainlint.stacks.torch.distributed import is_distributed
from trainlint.stacks.torch.dtypes import DType
from trainlint.stacks.torch.modules import PART_FROZEN, Module
from trainlint.stacks.transformers import checkpointing
from trainlint.stacks.transformers.arguments import TrainingArguments

TITLE = "LLaMA-Factory"
_OTHER_ENGINES = ("USE_V1", "USE_MCA", "USE_MEGATRON_BRIDGE", "USE_KT")
_ATTENTION = {
    "fa2": "flash_attention_2",
    True: "flash_attention_2",
    "fa3": "flash_attention_3",
    "sdpa": "sdpa",
    "disabled": "eager",
}


@library.function("llamafactory:run_exp", "llmtuner:run_exp", "llamafactory:launch")
def _run_exp(job: Job, call: Call, name: str) -> None:
    if call.args or call.keywords:
        job.uncheck(f"{TITLE} is given its settings from Python", call.span)
    else:
        train(job)


def train(job: Job) -> None:
    settings = Settings(job, "llamafactory", TITLE)
    other_engine = any(constant(job.ev.environment[name]) not in (None, "0") for name in _OTHER_ENGINES)
    if other_engine or settings.on("use_kt").truth() or "tensor_model_parallel_size" in settings:
        return job.uncheck(f"this run uses one of {TITLE}'s other engines")
    if constant(job.ev.environment["ALLOW_EXTRA_ARGS"]) in (None, "0"):
        table = signature("llamafactory.train", job.ev.process.versions)
        settings.reject_unknown("llamafactory.train", table.names if table else ())
    if settings.on("do_train").truth() is False:
        return None
    method = settings.get("finetuning_type", "lora")
    args = _arguments(settings, method)
    model = _load(settings, args)
    _check(settings, args)
    job.ev.for_each(model, lambda option: _tune(settings, args, option, method))
    return None


def _arguments(settings: Settings, method: Value) -> TrainingArguments:
    is_lora = test(method, lambda name: name == "lora")
    unset = pick(is_lora, by_default(False, f"{TITLE}'s default for LoRA"), NONE)
    kwargs = settings.get(checkpointing.KWARGS)
    kwargs = parse_json_text(kwargs) if isinstance(constant(kwargs), str) else kwargs
    checkpointing.remember_choice(settings.job, get_or_none(kwargs, "use_reentrant"))
    reentrant = Dict([("use_reentrant", by_default(True, f"{TITLE}'s default"))])
    return settings.arguments(
        inherit=True,
        ddp_find_unused_parameters=settings.get("ddp_find_unused_parameters", unset),
        gradient_checkpointing=settings.on("gradient_checkpointing"),
        gradient_checkpointing_kwargs=reentrant if is_none(kwargs) else kwargs,
    )


def _load(settings: Settings, args: TrainingArguments) -> Value:
    job = settings.job
    compute = pick(settings.on("pure_bf16"), Const(DType.bf16, reasons_of(settings.get("pure_bf16"))), args.precision)
    chosen = each(compute, lambda dtype: Const("auto") if constant(dtype) is DType.fp32 else dtype)
    sharded = any_of((zero.known_to_transformers(job), truthy(args.fsdp)))
    bits = convert(settings.get("quantization_bit"), lambda bits: bits and f"{bits}bit")
    other = convert(
        settings.get("quantization_method"), lambda name: None if name in (None, "bnb", "bitsandbytes") else name
    )
    return framework.load_model(
        job,
        settings.get("model_name_or_path", UNKNOWN),
        torch_dtype=pick(job.since("llamafactory", "0.9.4"), Const("auto"), pick(sharded, UNKNOWN, chosen)),
        attn_implementation=convert(settings.get("flash_attn"), _ATTENTION.get),
        quantization_config=framework.quantization(
            job, pick(all_of(truthy(bits), truthy(other)), other, bits), compute
        ),
        trust_remote_code=settings.get("trust_remote_code", negation(job.since("llamafactory", "0.9.2"))),
        cache_dir=settings.get("cache_dir"),
        use_cache=FALSE,
    )


def _tune(settings: Settings, args: TrainingArguments, model: Value, method: Value) -> None:
    job, ev = settings.job, settings.job.ev
    if isinstance(model, Module):
        ev.when(
            settings.on("disable_gradient_checkpointing"),
            lambda: None,
            lambda: _enable_checkpointing(settings, args, model),
        )
    cause = citing(
        Const(True), *(Reason("LoRA freezes the other weights", r.span) if r.span else r for r in reasons_of(method))
    )
    options = {"r": settings.get("lora_rank", 8), "use_dora": settings.on("use_dora")}
    tuned = ev.when(
        test(method, lambda name: name in ("lora", "oft")),
        lambda: framework.add_lora(job, model, cause, **options),
        lambda: model,
    )
    if isinstance(model, Module):
        # Wholly frozen layers are left out of checkpointing, so `freeze` puts no frozen weight inside a block.
        ev.write(model, PART_FROZEN, test(method, lambda name: name == "freeze"))
        stays_half = any_of((settings.on("pure_bf16"), settings.on("use_badam"), zero.known_to_transformers(job)))
        master = by_default(DType.fp32, f"{TITLE} makes the trainable weights float32")
        for parameter in model.parameters():
            if parameter.grad.truth() is not False:
                parameter.cast(pick(stays_half, parameter["dtype"], master))
    framework.run_trainer(job, tuned, args)


def _enable_checkpointing(settings: Settings, args: TrainingArguments, model: Module) -> None:
    job = settings.job
    reentrant = settings.on("use_reentrant_gc", True)
    if isinstance(args.fsdp, fsdp.Settings) and str(constant(args.fsdp.get("version"))) == "2":
        reentrant = pick(
            job.since("llamafactory", "0.9.4"), by_default(False, f"{TITLE}'s choice under FSDP2"), reentrant
        )
    switch = by_default(True, f"{TITLE} turns checkpointing on by default")
    stated = settings.get("gradient_checkpointing")
    if constant(stated) is False and settings.place and (written := reasons_of(stated)):
        change = SetKey(settings.place, ("disable_gradient_checkpointing",), True)
        job.record(IgnoredSetting(Reason("checkpointing is switched off", written[0].span), switch.reasons, (change,)))
    # It replaces the model's enable method, so a model's own override of that has no say.
    model.slots["gradient_checkpointing_enable"] = checkpointing.stock_enable(model)
    request = checkpointing.Request(switch, settings.place, ("use_reentrant_gc",))
    checkpointing.enable_for(job, model, Dict([("use_reentrant", reentrant)]), request)
    framework.hook_input(job, model, TITLE)


def _check(settings: Settings, args: TrainingArguments) -> None:
    job = settings.job
    zero3, deepspeed = zero.known_to_transformers(job), truthy(settings.get("deepspeed"))
    for key, since in (("pure_bf16", "0.8.3"), ("predict_with_generate", "0.8.3"), ("use_unsloth", "0.7.0")):
        error = f"ValueError: `{key}` is incompatible with DeepSpeed ZeRO-3."
        settings.refuse(
            "conflict",
            f"`{key}` under ZeRO-3",
            error,
            f"drop `{key}`, or use ZeRO stage 2",
            all_of(settings.on(key), zero3, job.at_least("llamafactory", since)),
        )
    for key in ("use_galore", "use_apollo"):
        error = "ValueError: GaLore and APOLLO are incompatible with DeepSpeed yet."
        settings.refuse(
            "conflict",
            f"`{key}` with DeepSpeed",
            error,
            f"drop `{key}` or DeepSpeed",
            all_of(settings.on(key), deepspeed),
        )
    error = "ValueError: Please use `FORCE_TORCHRUN=1` to launch DeepSpeed training."
    alone = all_of(deepspeed, negation(is_distributed(job)))
    settings.refuse("launch", "DeepSpeed without a distributed launch", error, "set `FORCE_TORCHRUN=1`", alone)
    eight_bit = test(settings.get("quantization_bit"), lambda bits: bits == 8)
    error = "ValueError: Only 4-bit quantized model can use fsdp+qlora or auto device map."
    sharded = any_of((zero3, truthy(args.fsdp)))
    settings.refuse(
        "quantization",
        "8-bit weights under ZeRO-3 or FSDP",
        error,
        "set `quantization_bit` to 4",
        all_of(eight_bit, sharded),
    )
    full = test(settings.get("finetuning_type", "lora"), lambda name: name in ("full", "freeze"))
    error = "ValueError: Quantization is only compatible with the LoRA method."
    quantized = all_of(truthy(settings.get("quantization_bit")), full)
    settings.refuse(
        "conflict", "quantization without an adapter", error, "use LoRA, or drop `quantization_bit`", quantized
    )
