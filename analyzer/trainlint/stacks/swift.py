"""ms-swift, read at 2.3 to 4.6: trainers/mixin.py, arguments/sft_args.py and the presets in config/."""

from __future__ import annotations

import re

from trainlint.knowledge.signatures import signature
from trainlint.model import Reason
from trainlint.script.containers import Dict, List, get_or_none
from trainlint.script.convert import from_fact, from_plain
from trainlint.script.values import (
    FALSE,
    NONE,
    TRUE,
    UNKNOWN,
    Const,
    Items,
    Value,
    constant,
    each,
    is_none,
    reasons_of,
)
from trainlint.stacks import framework, zero
from trainlint.stacks.framework import Settings
from trainlint.stacks.job import Job
from trainlint.stacks.logic import all_of, by_default, citing, convert, doubted, negation, pick, test, truthy
from trainlint.stacks.torch.checkpoint import FORCED_MODE, Mode
from trainlint.stacks.torch.distributed import is_distributed
from trainlint.stacks.torch.dtypes import DType, as_dtype
from trainlint.stacks.transformers import checkpointing
from trainlint.stacks.transformers.arguments import TrainingArguments

TITLE = "ms-swift"
_PRESET = re.compile(r"(?:default-)?zero([0-3])([_-]offload)?")
_ATTENTION = {"flash_attn": "flash_attention_2"}
_COMPUTED = (
    "gradient_accumulation_steps",
    "learning_rate",
    "weight_decay",
    "adam_beta2",
    "warmup_steps",
    "warmup_ratio",
    "max_grad_norm",
)


def train(job: Job) -> None:
    settings = Settings(job, "swift", TITLE, "ms-swift")
    launch = job.plan.launch
    if launch and job.since("ms-swift", "3.0").truth() is not False and not settings.on("ignore_args_error").truth():
        table = signature(f"swift.{launch.subcommand}", job.ev.process.versions)
        settings.values.slots.pop("ENV", None)
        settings.reject_unknown(f"swift.{launch.subcommand}", table.names if table else ())
    dtype = as_dtype(settings.first("torch_dtype", "dtype"))
    args = _arguments(settings, dtype)
    bits = convert(settings.first("quant_bits", "quantization_bit"), lambda bits: f"{bits}bit" if bits else None)
    method = convert(settings.get("quant_method"), lambda name: None if name == "bnb" else name)
    model = framework.load_model(
        job,
        settings.first("model", "model_id_or_path", "model_type", default=UNKNOWN),
        # Trainable fp16 weights are upcast, so only bf16 is followed.
        torch_dtype=each(dtype, lambda chosen: chosen if constant(chosen) is DType.bf16 else UNKNOWN),
        attn_implementation=convert(settings.get("attn_impl"), lambda name: _ATTENTION.get(name, name)),
        quantization_config=framework.quantization(job, pick(method, method, bits), UNKNOWN),
        trust_remote_code=TRUE,
        use_cache=FALSE,
    )
    framework.hook_input(job, model, TITLE)
    tuner = settings.first(
        "tuner_type", "train_type", "sft_type", default="full" if launch and launch.subcommand == "pt" else "lora"
    )
    cause = citing(
        TRUE, *(Reason("LoRA freezes the other weights", r.span) if r.span else r for r in reasons_of(tuner))
    )
    options = {"r": settings.get("lora_rank", 8), "use_dora": settings.on("use_dora")}
    is_full = test(tuner, lambda name: name == "full")
    tuned = job.ev.when(is_full, lambda: model, lambda: framework.add_lora(job, model, cause, **options))
    job.note(FORCED_MODE, _mode(settings, args))
    _check_launch(settings)
    framework.run_trainer(job, tuned, args)


def _arguments(settings: Settings, dtype: Value) -> TrainingArguments:
    saved = doubted(by_default(DType.bf16, f"{TITLE} follows the model's dtype"), "the model's dtype decides")
    half = each(dtype, lambda chosen: saved if constant(chosen) in (None, "auto", "AUTO") else chosen)
    bf16 = settings.on("bf16") if "bf16" in settings else test(half, lambda chosen: chosen is DType.bf16)
    fp16 = (
        settings.on("fp16")
        if "fp16" in settings
        else FALSE
        if "bf16" in settings
        else test(half, lambda chosen: chosen is not DType.bf16)
    )
    sharded: dict[str, Value] = {}
    if "fsdp" in settings:
        preset = constant(settings.get("fsdp")) == "fsdp2"
        block = from_plain({"fsdp_version": 2}, reasons_of(settings.get("fsdp"))) if preset else UNKNOWN
        sharded = {"fsdp": List(Items((settings.get("fsdp"),))), "fsdp_config": block}
    args = settings.arguments(
        inherit=True,
        bf16=bf16,
        fp16=fp16,
        deepspeed=_deepspeed(settings.get("deepspeed")),
        per_device_train_batch_size=settings.first("per_device_train_batch_size", "batch_size", default=1),
        gradient_checkpointing=settings.on("gradient_checkpointing", True),
        ddp_find_unused_parameters=settings.get(
            "ddp_find_unused_parameters", pick(settings.job.since("ms-swift", "3.0"), NONE, UNKNOWN)
        ),
        **{name: settings.get(name, UNKNOWN) for name in _COMPUTED},
        **sharded,
    )
    args.config = zero.amended(
        args.config, generated=_PRESET.fullmatch(str(constant(settings.get("deepspeed")))) is not None
    )
    return args


def _deepspeed(named: Value) -> Value:
    """A preset's settings, as far as the rules look at them; anything else as it is."""
    preset = _PRESET.fullmatch(str(constant(named)))
    if not preset:
        return named
    batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    block: dict[str, object] = {"offload_optimizer": {"device": "cpu" if preset[2] else "none"}}
    if preset[1] == "3":
        sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
        block |= {**dict.fromkeys(sizes, "auto"), "stage3_gather_16bit_weights_on_model_save": True}
    halves = {half: {"enabled": "auto"} for half in ("fp16", "bf16")}
    settings = from_plain({**dict.fromkeys(batch, "auto"), **halves, "zero_optimization": block})
    stages = get_or_none(settings, "zero_optimization")
    assert isinstance(stages, Dict)
    stages.slots["stage"] = Const(int(preset[1]), reasons_of(named))
    return settings


def _mode(settings: Settings, args: TrainingArguments) -> Mode:
    """It patches torch's checkpoint, so this mode beats even a model's own literal."""
    job = settings.job
    plain_ddp = all_of(is_distributed(job), negation(args.deepspeed), negation(args.fsdp))
    newest = convert(negation(plain_ddp), bool)
    by_release = pick(job.since("ms-swift", "3.6"), newest, pick(job.since("ms-swift", "3.0"), TRUE, FALSE))
    default = each(
        by_release, lambda mode: job.default(constant(mode), "ms-swift") if isinstance(mode, Const) else mode
    )
    given = get_or_none(args.value(checkpointing.KWARGS), "use_reentrant")
    mode = each(given, lambda value: default if is_none(value) else truthy(value))
    return Mode(mode, not is_none(given), settings.place, (checkpointing.KWARGS, "use_reentrant"))


def _check_launch(settings: Settings) -> None:
    launch = settings.job.plan.launch
    if launch:
        several = test(from_fact(launch.visible_gpus), lambda count: count > 1)
        split = all_of(truthy(settings.get("deepspeed")), several, negation(is_distributed(settings.job)))
        error = "ValueError: DeepSpeed is not compatible with `device_map`."
        advice = "export `NPROC_PER_NODE` as the number of GPUs"
        settings.refuse("launch", "DeepSpeed in one process that sees several GPUs", error, advice, split)
