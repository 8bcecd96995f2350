"""ms-swift: arguments/, trainers/mixin.py, pipelines/train/tuner.py and the presets in config/."""

from __future__ import annotations

import re
from math import prod

from trainlint.knowledge.signatures import signature
from trainlint.knowledge.tables import load
from trainlint.model import Reason, Version
from trainlint.model.versions import release
from trainlint.script.containers import Dict, get_or_none
from trainlint.script.convert import from_fact, from_plain
from trainlint.script.objects import Instance, Record, Slot
from trainlint.script.process import VERSIONS
from trainlint.script.stdlib.files import read_settings
from trainlint.script.values import (
    FALSE,
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Unknown,
    Value,
    constant,
    doubt_of,
    each,
    is_none,
    reasons_of,
)
from trainlint.stacks.core.logic import (
    all_of,
    any_of,
    by_default,
    citing,
    convert,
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
from trainlint.stacks.frameworks import framework
from trainlint.stacks.frameworks.settings import FrameworkSettings
from trainlint.stacks.torch.checkpoint import FORCED_MODE, Mode
from trainlint.stacks.torch.distributed import is_distributed, world_size
from trainlint.stacks.torch.dtypes import DType, as_dtype
from trainlint.stacks.transformers import checkpointing
from trainlint.stacks.transformers.arguments import TrainingArguments
from trainlint.stacks.transformers.config import load_config

LIBRARY = "ms-swift"
_ATTENTION = {"flash_attn": "flash_attention_2", True: "flash_attention_2", False: "eager"}
_COMPUTED = ("gradient_accumulation_steps", "learning_rate", "warmup_steps", "warmup_ratio")
_OWN_DEFAULTS = ("weight_decay", "adam_beta2", "max_grad_norm")
_OWN_OPTIMIZERS = ("optimizer", "use_galore", "lorap_lr_ratio", "vit_lr", "aligner_lr")
_FREEZING = ("freeze_parameters", "freeze_parameters_ratio", "freeze_parameters_regex")
_FSDP2_PRESET = {"fsdp_config": {"fsdp_version": 2, "activation_checkpointing": True}}


class PythonArguments(Record):
    """One of its argument classes, as a script builds it."""

    complete = False
    given = Slot(Call())

    def call___init__(self, call: Call) -> None:
        super().call___init__(call)
        self.given = call

    @property
    def settings(self) -> Value:
        if self.cls:
            return Unknown("the project's subclass has names and defaults of its own")
        written = self.as_dict()
        written.place = self.given.site
        written.key_spans = {name: span for name in self.given.keywords if (span := self.given.keyword_span(name))}
        return written


@library.class_(r"^swift\.(.*\.)?(Sft|Train|RLHF|Pt|Pretrain)Arguments$")
def _python_arguments(state: RunState, name: str) -> Instance:
    return PythonArguments(state.ev, name)


@library.function("swift:sft_main", "swift:pt_main", "swift:pretrain_main", "swift:rlhf_main")
def _main(state: RunState, call: Call, name: str) -> None:
    command = name.rpartition(".")[2].removesuffix("_main").replace("pretrain", "pt")

    def run(given: Value) -> None:
        train(
            state, command, given.settings if isinstance(given, PythonArguments) else None if is_none(given) else given
        )

    state.ev.for_each(call.get(0, "args"), run)


def train(state: RunState, command: str | None = None, given: Value | None = None) -> None:
    command = command or (state.plan.launch.subcommand if state.plan.launch else None)
    settings = FrameworkSettings(state, LIBRARY, [f"swift.{command}"] if command else [], given)
    settings.values.slots.pop("ENV", None)
    if command and not settings.on("ignore_args_error").truth():
        settings.reject_unknown()
    _narrow_release(settings)
    if settings.on("use_ray").truth():
        framework.forget_processes(state)
    _check(settings)
    name = settings.first("model", "model_id_or_path", "model_type", default=UNKNOWN)
    dtype = _dtype(settings, name)
    args = _arguments(settings, dtype)
    usual = pick(settings.does("version 2"), Const("full"), Const("lora")) if command == "pt" else "lora"
    tuner = settings.first("tuner_type", "train_type", "sft_type", default=usual)
    is_full = test(tuner, lambda kind: kind == "full")
    model = _load(settings, name, _loaded_dtype(settings, dtype, args), is_full)
    framework.hook_input(state, model, LIBRARY)
    tuned = state.ev.when(is_full, lambda: _freeze_part(settings, model), lambda: _add_adapter(settings, model, tuner))
    if not settings.does("version 2").truth():
        state.note(FORCED_MODE, _mode(settings, args))
    framework.run_trainer(state, tuned, args)
    own_groups = any_of((settings.does("has no empty parameter group"), *map(settings.on, _OWN_OPTIMIZERS)))
    framework.groups_its_own_parameters(state, own_groups)


def _check(settings: FrameworkSettings) -> None:
    state = settings.state
    shares = constant(state.ev.environment["SWIFT_SINGLE_DEVICE_MODE"]) == "1"
    settings.check_refusals(
        {
            "several_gpus_each": FALSE if shares else framework.gpus_each(state, lambda share: share >= 2),
            "gpus_left_over": FALSE if shares else framework.gpus_each(state, lambda share: share > 1 and share % 1),
            "generations_left_over": _generations_left_over(settings),
            "yaml_comes_first": test(settings.leading_config, lambda path: path and not path.endswith(".json")),
        }
    )


def _generations_left_over(settings: FrameworkSettings) -> Value:
    """Whether GRPO's groups fail to fill a generation batch. Before 3.4 that batch is smaller, and divides this one."""
    one_step = Const(1) if settings.does("accumulates one step for GRPO").truth() else UNKNOWN
    steps = settings.first("steps_per_generation", "gradient_accumulation_steps", default=one_step)
    factors = [settings.get("per_device_train_batch_size", 1), steps, world_size(settings.state)]
    factors = [settings.get("generation_batch_size")] if "generation_batch_size" in settings else factors
    generations = settings.get("num_generations", 8)
    count, *sizes = numbers = [constant(value) for value in (generations, *factors)]
    if "sequence_parallel_size" in settings or not all(isinstance(number, int) and number > 0 for number in numbers):
        return UNKNOWN
    sums = Reason(f"the generation batch is {prod(sizes)}, and each prompt has {count} generations")
    fails = Const(prod(sizes) % count != 0, (*reasons_of(generations)[:1], sums, *reasons_of(*factors)))
    launch = settings.state.plan.launch
    by_hand = launch and launch.nodes.value != 1 and not launch.slurm and "generation_batch_size" not in settings
    return doubted(fails, "the other nodes may start another number of processes") if by_hand else fails


def _freeze_part(settings: FrameworkSettings, model: Value) -> Value:
    if (freezes := any_of(map(settings.cited, _FREEZING))).truth():
        framework.freeze_part(model, freezes)
    return model


def _narrow_release(settings: FrameworkSettings) -> None:
    """Where nothing pins ms-swift, a flag that only some releases take tells which it is."""
    process = settings.state.ev.process
    flags = load("frameworks")[LIBRARY]["flags"]
    flag = next((flag for flag in flags if flag in settings), None)
    if flag and not (process.versions[LIBRARY].low or process.versions[LIBRARY].high):
        since, before = flags[flag].get("since"), flags[flag].get("before")
        text = f">={since}" if since else f"<{before}"
        bounds = (release(bound) if bound else None for bound in (since, before))
        narrowed = Version(LIBRARY, next(bounds), next(bounds), text, Reason(f"as `{flag}` shows"))
        settings.state.ev.write(process.changes, VERSIONS, Const(process.versions.replacing(narrowed)))


def _dtype(settings: FrameworkSettings, name: Value) -> Value:
    stated = settings.first("torch_dtype", "dtype")
    if constant(stated) not in (None, "auto", "AUTO"):
        return as_dtype(stated)
    saved = _saved_dtype(settings, name)
    by_flags = labelled_if(DType.bf16, settings.on("bf16"), labelled_if(DType.fp16, settings.on("fp16"), saved))
    follows_flags = all_of(Const(_flagged(settings)), settings.does("dtype overrides the precision flags"))
    return only_if(follows_flags, by_flags, saved)


def _loaded_dtype(settings: FrameworkSettings, dtype: Value, args: TrainingArguments) -> Value:
    """With both flags on the run stops before the load, so bf16 weights meet fp16 only where bf16 is turned off."""
    if args.value("fp16").truth() and not ("bf16" in settings and args.value("bf16").truth() is False):
        return each(dtype, lambda chosen: UNKNOWN if constant(chosen) is DType.bf16 else chosen)
    return dtype


def _saved_dtype(settings: FrameworkSettings, name: Value) -> Value:
    saved = load_config(settings.state, Call([name])).setting("torch_dtype")
    for row in load("frameworks")[LIBRARY]["saved dtypes"]:
        if is_none(saved) and re.fullmatch(row["model"], str(constant(name)).lower()):
            saved = as_dtype(Const(row["dtype"]))
    if is_none(saved) or settings.does("version 2").truth():
        return doubted(by_default(DType.bf16, f"{LIBRARY} follows the model's dtype"), "the model's dtype decides")
    named = (Reason(f"{LIBRARY} follows this model's dtype", reason.span) for reason in reasons_of(name)[:1])
    return citing(saved, *named, first=True)


def _flagged(settings: FrameworkSettings) -> bool:
    return any(settings.on(half).truth() for half in ("fp16", "bf16"))


def _precision(settings: FrameworkSettings, dtype: Value) -> dict[str, Value]:
    """bfloat16 weights give bf16, and any others fp16."""
    # These flags are not spelt out where the dtype is, so no fix may rewrite them there.
    is_bf16 = each(
        dtype, lambda chosen: Const(chosen.value is DType.bf16, chosen.reasons) if isinstance(chosen, Const) else chosen
    )
    overridden = settings.does("dtype overrides the precision flags")

    def flag(half: str, derived: Value) -> Value:
        if derived.truth() is None:
            # Beside a flag that is on, only a dtype that is known is evidence for the other half type.
            return settings.on(half) if half in settings or _flagged(settings) else derived
        return pick(overridden, derived, settings.on(half)) if half in settings else derived

    return {"bf16": flag("bf16", is_bf16), "fp16": flag("fp16", negation(is_bf16))}


def _arguments(settings: FrameworkSettings, dtype: Value) -> TrainingArguments:
    state, named = settings.state, settings.get("deepspeed")
    table = signature(next(iter(settings.tables), "swift.sft"), state.ev.process.versions)
    is_preset = (
        settings.does("deepspeed preset", str(constant(named))).truth() is not False and not state.plan.deepspeed
    )
    fields = {
        **{name: settings.get(name, UNKNOWN) for name in _COMPUTED},
        **{name: settings.get(name, from_fact(table.default(name)) if table else UNKNOWN) for name in _OWN_DEFAULTS},
        **_precision(settings, dtype),
        "deepspeed": _preset(named) if is_preset else named,
        "per_device_train_batch_size": settings.first("per_device_train_batch_size", "batch_size", default=1),
        "gradient_checkpointing": settings.on("gradient_checkpointing"),
        "ddp_find_unused_parameters": settings.get("ddp_find_unused_parameters", _find_unused(settings)),
    }
    if settings.does("version 2").truth() and checkpointing.KWARGS not in settings:
        # Its patch only changes torch's default, by the kind of model, and some transformers releases override that.
        fields[checkpointing.KWARGS] = UNKNOWN
    args = TrainingArguments(state)
    if all(fields[half].truth() is None for half in ("bf16", "fp16")):
        args.precision_without_flags = Unknown(doubt_of(dtype))  # one of the two is on
    settings.fill(args, True, **fields | _fsdp(settings))
    if is_preset:
        args.config = zero.amended(args.config, generated=True)
    return args


def _find_unused(settings: FrameworkSettings) -> Value:
    own = citing(negation(settings.on("gradient_checkpointing")), Reason(f"{LIBRARY} 2's default"))
    return only_if(settings.does("version 2"), own, NONE)


def _preset(named: Value) -> Value:
    """A DeepSpeed preset's settings, as far as the rules look at them."""
    name = str(constant(named))
    stage = int(name.partition("zero")[2][0])
    block = Dict([("stage", Const(stage, reasons_of(named)))])
    block.slots["offload_optimizer"] = from_plain({"device": "cpu" if name.endswith("offload") else "none"})
    if stage == 3:
        sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
        block.slots.update(dict.fromkeys(sizes, Const("auto")), stage3_gather_16bit_weights_on_model_save=TRUE)
    batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    halves = [(half, from_plain({"enabled": "auto"})) for half in ("fp16", "bf16")]
    return Dict([*((key, Const("auto")) for key in batch), *halves, ("zero_optimization", block)])


def _fsdp(settings: FrameworkSettings) -> dict[str, Value]:
    """The trainer's arguments that `--fsdp` stands for, where it names a preset or a config."""
    named = settings.get("fsdp")
    if settings.does("fsdp names a config").truth() is False:
        return {}
    if constant(named) == "fsdp2":
        named = from_plain(_FSDP2_PRESET, reasons_of(named))
    elif str(constant(named)).endswith(".json"):
        named = read_settings(settings.state.ev, named, "json", "FSDP config")
    elif not isinstance(named, Dict):
        return {}
    block = get_or_none(named, "fsdp_config")
    if isinstance(block, Dict):
        block.slots.setdefault("fsdp_version", by_default(2, f"{LIBRARY}'s default"))
    yields = truthy(get_or_none(block, "activation_checkpointing"))
    return {
        "fsdp": Const("full_shard auto_wrap", reasons_of(settings.get("fsdp"))),
        "fsdp_config": block,
        "gradient_checkpointing": all_of(settings.on("gradient_checkpointing"), negation(yields)),
    }


def _load(settings: FrameworkSettings, name: Value, dtype: Value, is_full: Value) -> Value:
    bits = convert(settings.first("quant_bits", "quantization_bit"), lambda bits: f"{bits}bit" if bits else None)
    # Version 2 takes `quantization_bit` alone to mean bitsandbytes.
    method = settings.get("quant_method", "bnb" if "quantization_bit" in settings else None)
    method = each(method, lambda given: bits if constant(given) == "bnb" else given)
    widens = all_of(is_full, settings.does("version 2"), test(dtype, lambda chosen: chosen is DType.fp16))
    keywords = {
        "torch_dtype": only_if(widens, by_default(DType.fp32, f"{LIBRARY} 2 tunes float32 weights under fp16"), dtype),
        "attn_implementation": convert(
            settings.first("attn_impl", "use_flash_attn"), lambda kind: _ATTENTION.get(kind, kind)
        ),
        "quantization_config": framework.quantization(settings.state, method, settings.get("bnb_4bit_quant_storage")),
        "device_map": settings.get("device_map"),
        "trust_remote_code": TRUE,
        "use_cache": FALSE,
    }
    return framework.load_model(settings.state, Call([name], keywords))


def _add_adapter(settings: FrameworkSettings, model: Value, tuner: Value) -> Value:
    options = {"r": settings.get("lora_rank"), "use_dora": settings.on("use_dora")}
    # Whether peft undoes `lora_dtype` depends on both releases, and the other tuners are not peft's LoRA.
    is_plain = constant(tuner) == "lora" and not any(name in settings for name in ("lora_dtype", "use_swift_lora"))
    tuned = framework.add_lora(settings.state, model, tuner, NONE if is_plain else UNKNOWN, **options)
    master = by_default(DType.fp32, f"{LIBRARY} makes trainable fp16 weights float32")

    def widen(dtype: Value) -> Value:
        return master if constant(dtype) is DType.fp16 else dtype

    framework.cast(model, lambda weight: each(weight["dtype"], widen) if weight.grad.truth() else None)
    return tuned


def _mode(settings: FrameworkSettings, args: TrainingArguments) -> Mode:
    """From version 3 it patches torch's checkpoint, so that this mode beats even a model's own literal."""
    state = settings.state
    plain_ddp = all_of(is_distributed(state), negation(args.deepspeed), negation(args.fsdp))
    newer = settings.does("non-reentrant under DDP")
    reentrant = pick(plain_ddp, only_if(negation(newer), TRUE, FALSE), TRUE)
    default = each(reentrant, lambda mode: state.default(mode.value, LIBRARY) if isinstance(mode, Const) else mode)
    given = get_or_none(args.value(checkpointing.KWARGS), "use_reentrant")
    mode = each(given, lambda value: default if is_none(value) else truthy(value))
    return Mode(mode, not is_none(given), settings.place, (checkpointing.KWARGS, "use_reentrant"))
