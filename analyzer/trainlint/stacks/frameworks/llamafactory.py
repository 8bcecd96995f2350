"""LLaMA-Factory: hparams/parser.py, model/patcher.py, model/adapter.py and model/model_utils/."""

from __future__ import annotations

from trainlint.knowledge.tables import coverage, load
from trainlint.model import Cause, Doubt, IgnoredSetting, Reason, SetKey
from trainlint.script.containers import Dict, get_or_none
from trainlint.script.convert import from_plain
from trainlint.script.stdlib import command_line
from trainlint.script.values import (
    FALSE,
    NONE,
    UNKNOWN,
    Call,
    Const,
    Value,
    constant,
    each,
    is_none,
    reasons_of,
)
from trainlint.sources.documents import CONFIG_SUFFIXES, read_document
from trainlint.stacks.accelerate import distribution, fsdp
from trainlint.stacks.core import refusals
from trainlint.stacks.core.logic import (
    all_of,
    any_of,
    by_default,
    convert,
    doubted,
    labelled_if,
    negation,
    pick,
    test,
    truthy,
)
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.deepspeed import zero
from trainlint.stacks.frameworks import framework
from trainlint.stacks.frameworks.settings import FrameworkSettings
from trainlint.stacks.torch.distributed import is_distributed
from trainlint.stacks.torch.dtypes import HALF, DType
from trainlint.stacks.torch.modules import PART_FROZEN, Module
from trainlint.stacks.transformers import catalogue, checkpointing
from trainlint.stacks.transformers.arguments import TrainingArguments
from trainlint.stacks.transformers.config import load_config

TITLE = "LLaMA-Factory"
_OTHER_ENGINES = ("USE_V1", "USE_MCA", "USE_MEGATRON_BRIDGE", "USE_KT")
_OWN_OPTIMIZERS = ("use_galore", "use_apollo", "use_badam", "use_adam_mini", "use_muon", "loraplus_lr_ratio")
_FLASH = "flash_attention_2"
_ATTENTION = {"fa2": _FLASH, True: _FLASH, "fa3": "flash_attention_3", "sdpa": "sdpa", "disabled": "eager"}


@library.function("llamafactory:run_exp", "llmtuner:run_exp", "llamafactory:launch")
def _run_exp(state: RunState, call: Call, name: str) -> None:
    given = call.get(0, "args")
    state.ev.for_each(given, lambda settings: train(state, None if is_none(settings) else settings))


def train(state: RunState, given: Value | None = None) -> None:
    settings = FrameworkSettings(state, "llamafactory", ["llamafactory.train"], given)
    if _uses_other_engine(settings):
        return state.uncheck(f"this run uses one of {TITLE}'s other engines")
    lenient = _enabled(state, "ALLOW_EXTRA_ARGS") and settings.does("allows extra arguments").truth() is not False
    if not lenient:
        settings.reject_unknown()
    if settings.on("do_train").truth() is False and not _displaced_config(state).truth():
        return None
    if _enabled(state, "USE_RAY"):
        framework.forget_processes(state)
    args = _arguments(settings)
    _check(settings, args, lenient)
    _check_choices(settings)
    if constant(settings.get("stage")) == "ppo":
        return state.uncheck(f"the training loop of {TITLE}'s PPO stage is not followed")
    state.ev.for_each(_load(settings, args), lambda model: _tune(settings, args, model))
    framework.replicates_by_default(state)
    framework.groups_its_own_parameters(state, any_of(map(settings.on, _OWN_OPTIMIZERS)))
    return None


def _enabled(state: RunState, variable: str) -> bool:
    return str(constant(state.ev.environment[variable])).lower() in ("1", "true", "y")


def _uses_other_engine(settings: FrameworkSettings) -> bool:
    by_variable = any(_enabled(settings.state, name) for name in _OTHER_ENGINES)
    return by_variable or bool(settings.on("use_kt").truth()) or "tensor_model_parallel_size" in settings


def _method_is(settings: FrameworkSettings, *names: str) -> Value:
    return test(settings.get("finetuning_type"), names.__contains__)


def _sharded(state: RunState, args: TrainingArguments) -> Value:
    """Whether the weights are sharded as they load: transformers counts FSDP only with RAM-efficient loading."""

    def loads_in_shards(settings: Value) -> Value:
        if not isinstance(settings, fsdp.FsdpSettings):
            return truthy(settings)
        by_launcher = isinstance(distribution.fsdp_of_launch(state), fsdp.FsdpSettings)
        stated = settings.get("cpu_ram_efficient_loading")
        on = Const(by_launcher, settings.chosen) if is_none(stated) else settings.switch("cpu_ram_efficient_loading")
        return (
            on
            if by_launcher or not on.truth()
            else doubted(on, Doubt("it depends on the release of transformers", Cause.RELEASE))
        )

    return any_of((zero.known_to_transformers(state), each(args.fsdp, loads_in_shards)))


def _arguments(settings: FrameworkSettings) -> TrainingArguments:
    method = settings.get("finetuning_type")
    # It turns DDP's search off for LoRA alone, so OFT gets Trainer's default for a peft model.
    by_method = {"lora": by_default(False, f"{TITLE}'s default for LoRA"), "oft": Const(True, reasons_of(method))}
    unset = by_method.get(method.value, NONE) if isinstance(method, Const) else UNKNOWN
    args = TrainingArguments(settings.state)
    settings.fill(args, ddp_find_unused_parameters=settings.get("ddp_find_unused_parameters", unset))
    kwargs = args.value(checkpointing.KWARGS)
    checkpointing.remember_choice(settings.state, get_or_none(kwargs, "use_reentrant"))
    if is_none(kwargs):
        # Trainer enables checkpointing again, through the patched method if there is one.
        patched = Dict([("use_reentrant", by_default(True, f"{TITLE}'s default"))])
        args.slots[checkpointing.KWARGS] = pick(settings.on("disable_gradient_checkpointing"), kwargs, patched)
    return args


def _check(settings: FrameworkSettings, args: TrainingArguments, lenient: bool) -> None:
    state = settings.state
    flags = [word for word in settings.overrides if command_line.is_flag(word) and not lenient]
    assignments = [word for word in settings.overrides if not command_line.is_flag(word)]
    settings.check_refusals(
        {
            "zero3": zero.known_to_transformers(state),
            "sharded": _sharded(state, args),
            "distributed": is_distributed(state),
            "several_gpus_each": framework.gpus_each(state, lambda share: share >= 2),
            "mixed_precision": any_of(map(settings.on, ("fp16", "bf16"))),
            "prequantized": _prequantized(settings),
            "flag_after_config": flags[0] if flags else FALSE,
            "displaced_config": _displaced_config(state),
            "override": assignments[0] if assignments else FALSE,
        }
    )


def _check_choices(settings: FrameworkSettings) -> None:
    conditions = {"template_takes": _template_takes(settings), "has_images": _has_images(settings)}
    refusals.check(settings.state, "llamafactory.train", lambda name: conditions.get(name) or settings.get(name), None)


def _template_takes(settings: FrameworkSettings) -> Value:
    """Forks add templates, so only a pinned release is judged. A script may register its own, too."""
    state = settings.state
    version = state.ev.process.versions["llamafactory"]
    if not version.exact or version.text not in load("templates")["releases"] or state.ev.importer.files:
        return UNKNOWN
    timeline = load("templates")["templates"].get(constant(settings.get("template")), {})
    return Const(coverage("templates", version).values(timeline)[-1] or "nothing")


def _has_images(settings: FrameworkSettings) -> Value:
    process, names = settings.state.ev.process, settings.get("dataset")
    path = process.resolve(f"{constant(settings.get('dataset_dir', 'data'))}/dataset_info.json")
    root = read_document(process.workspace, path).root if path and process.workspace.is_file(path) else None
    if not root or "tokenized_path" in settings:
        return UNKNOWN
    return test(names, lambda text: any(root.get(one.strip(), "columns", "images") for one in str(text).split(",")))


def _displaced_config(state: RunState) -> Value:
    """It reads a config only from the first argument, which is where some launchers put the local rank."""
    rank, config, *_ = (*command_line.words(state.ev).items, NONE, NONE)
    displaced = str(constant(rank)).startswith(("--local_rank=", "--local-rank=")) and str(constant(config)).endswith(
        CONFIG_SUFFIXES
    )
    return Const(displaced, reasons_of(config, rank))


def _prequantized(settings: FrameworkSettings) -> Value:
    """Whether the checkpoint is quantized in a way that is not undone while loading."""
    name = settings.get("model_name_or_path", UNKNOWN)
    config = load_config(settings.state, Call([name], {"cache_dir": settings.get("cache_dir")}))
    evidence = Const(True, reasons_of(name))
    if config.folder:
        method = get_or_none(config.setting("quantization_config"), "quant_method")
        return all_of(evidence, test(method, lambda name: name not in (None, "mxfp4", "fp8")))
    named = catalogue.suggested_quantization(str(constant(name)))
    return (
        doubted(evidence, Doubt("only the model's name says that it is quantized", Cause.INFERRED)) if named else FALSE
    )


def _load(settings: FrameworkSettings, args: TrainingArguments) -> Value:
    state = settings.state
    compute = labelled_if(DType.bf16, settings.on("pure_bf16"), args.precision)
    # With no precision, the card and the checkpoint choose between the two half types.
    half = each(compute, lambda dtype: dtype if constant(dtype) in HALF else UNKNOWN)
    bits = convert(settings.get("quantization_bit"), lambda bits: f"{bits}bit" if bits else None)
    other = test(settings.get("quantization_method"), lambda name: name not in (None, "bnb", "bitsandbytes"))
    method = pick(all_of(truthy(bits), other), settings.get("quantization_method"), bits)
    computed = pick(all_of(_sharded(state, args), negation(bits)), UNKNOWN, half)
    keywords = {
        "torch_dtype": pick(settings.does("loads the saved dtype"), Const("auto"), computed),
        "attn_implementation": convert(settings.get("flash_attn"), _ATTENTION.get),
        "quantization_config": framework.quantization(state, method, half),
        "trust_remote_code": pick(
            negation(settings.does("asks before trusting remote code")), Const(True), settings.on("trust_remote_code")
        ),
        "cache_dir": settings.get("cache_dir"),
        "use_cache": FALSE,
    }
    return framework.load_model(state, Call([settings.get("model_name_or_path", UNKNOWN)], keywords))


def _tune(settings: FrameworkSettings, args: TrainingArguments, model: Value) -> None:
    state, ev = settings.state, settings.state.ev
    upcast = settings.on("upcast_layernorm")
    widened = Const(DType.fp32, reasons_of(upcast))
    framework.cast(model, lambda weight: pick(upcast, widened, weight["dtype"]) if weight.kind == "norm" else None)
    if isinstance(model, Module):
        wanted = negation(settings.on("disable_gradient_checkpointing"))
        ev.when(wanted, lambda: _enable_checkpointing(settings, model))
        if wanted.truth() is not False:
            framework.hook_input(state, model, TITLE)
        # Wholly frozen layers are left out of checkpointing, so `freeze` puts no frozen weight inside a block.
        ev.write(model, PART_FROZEN, _method_is(settings, "freeze"))
    tuned = ev.when(_method_is(settings, "lora", "oft"), lambda: _add_adapter(settings, model), lambda: model)
    partitioned = all_of(zero.known_to_transformers(state), negation(settings.get("quantization_bit")))
    stays = any_of((settings.on("pure_bf16"), settings.on("use_badam"), partitioned))
    master = by_default(DType.fp32, f"{TITLE} makes the trainable weights float32")
    framework.cast(model, lambda weight: None if weight.grad.truth() is False else pick(stays, weight["dtype"], master))
    framework.run_trainer(state, tuned, args)


def _add_adapter(settings: FrameworkSettings, model: Value) -> Value:
    saved = settings.get("additional_target")
    if isinstance(text := constant(saved), str):
        saved = from_plain([name.strip() for name in text.split(",")])
    options = {"r": settings.get("lora_rank"), "use_dora": settings.on("use_dora"), "modules_to_save": saved}
    if "adapter_name_or_path" in settings and not settings.on("create_new_adapter").truth():
        options = dict.fromkeys(options, UNKNOWN)
    return framework.add_lora(settings.state, model, settings.get("finetuning_type"), **options)


def _reentrant(settings: FrameworkSettings) -> Value:
    if settings.on("use_unsloth").truth() or settings.on("use_unsloth_gc").truth():
        return UNKNOWN
    # It reads the variables that `accelerate launch` sets, and not the trainer's `fsdp_config`.
    launcher = distribution.fsdp_of_launch(settings.state)
    is_fsdp2 = isinstance(launcher, fsdp.FsdpSettings) and str(constant(launcher.get("version"))) == "2"
    forced = settings.does("non-reentrant under FSDP2") if is_fsdp2 else FALSE
    return pick(forced, by_default(False, f"{TITLE}'s choice under FSDP2"), settings.on("use_reentrant_gc"))


def _enable_checkpointing(settings: FrameworkSettings, model: Module) -> None:
    state = settings.state
    switch = by_default(True, f"{TITLE} turns checkpointing on by default")
    stated = settings.get("gradient_checkpointing")
    if constant(stated) is False and settings.place and (written := reasons_of(stated)):
        change = SetKey(settings.place, ("disable_gradient_checkpointing",), True)
        off = Reason("checkpointing is switched off", written[0].span)
        state.trace.record(IgnoredSetting(off, switch.reasons, (change,)))
    # It replaces the model's enable method, so a model's own override of that has no say.
    model.store({"gradient_checkpointing_enable": checkpointing.stock_enable(model)})
    request = checkpointing.Request(switch, settings.place, ("use_reentrant_gc",))
    checkpointing.enable_for(state, model, Dict([("use_reentrant", _reentrant(settings))]), request)
