"""Gathers what decides a run's memory, for a model whose sizes are in the files.

| Setting | Meaning |
|---|---|
| `model_class` | Such as "AutoModelForCausalLM" |
| `saved_dtype`, `loaded_dtype` | The checkpoint's, and the one that the model is built in |
| `linear_dtype`, `norm_dtype` | Those of the weights in the step |
| `device_map`, `max_memory` | "one", "spread" or "cpu"; whether the script limits what the map may put on a GPU |
| `trains_all`, `optimizes_all` | Whether each weight gets a gradient, and each trainable one is in the optimizer |
| `optimizer`, `fused`, `foreach` | The class of the script's own, and its options |
| `batch`, `length`, `pads`, `packs` | The micro-batch, the longest sample, and how samples reach that length |
| `padded_data` | The trainer's data comes straight from a map that pads it, and nothing of the project's comes after |
| `lora_targets`, `lora_dropout`, `lora_saved`, `double_quant` | As in peft and bitsandbytes |
| `fused_loss`, `fused_norm`, `fused_mlp` | Whether such kernels as Liger's are in use |
| `own_attention` | The script replaces a library's attention |
| `method` | What a framework trains by, such as "sft" or "dpo" |
| `prepared` | TRL prepares the model for k-bit training |
| `keeps_outputs` | The script's own loop holds the model's outputs through the backward pass |
| `visible_gpus` | The value of `CUDA_VISIBLE_DEVICES`, which the script may set itself |
| `count_is_default` | The launch script takes the number of GPUs or nodes from a variable, if that is set |
| `other_models` | How many more models are loaded |
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from trainlint.knowledge.signatures import signature
from trainlint.knowledge.tables import load
from trainlint.model import Event, Node
from trainlint.model.workload import Workload
from trainlint.script.containers import Dict, List, get_or_none
from trainlint.script.convert import from_fact, to_fact, to_node
from trainlint.script.objects import Instance
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    OPEN,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    options,
    or_else,
    present,
)
from trainlint.sources.workspace import Unreadable
from trainlint.stacks.core import keys
from trainlint.stacks.core.copies import code_has
from trainlint.stacks.core.logic import all_of, any_of, convert, or_if_none, test, truthy
from trainlint.stacks.core.state import RunState
from trainlint.stacks.frameworks.settings import FrameworkSettings
from trainlint.stacks.frameworks.trl_trainers import TrlTrainer
from trainlint.stacks.peft.adapters import AdapterConfig
from trainlint.stacks.torch.feeding import TOKENIZED_BY, Tokenized
from trainlint.stacks.torch.modules import Module, unwrapped
from trainlint.stacks.torch.step import TRAINED, Optimizes
from trainlint.stacks.transformers.config import Quantization
from trainlint.stacks.transformers.loading import Load
from trainlint.stacks.transformers.pretrained import OWN_ADAPTER

Settings = dict[str, Value]

_DTYPES = ("saved_dtype", "loaded_dtype", "linear_dtype", "norm_dtype")
_SURGERY = (
    r"\.(layers?|h|num_hidden_layers|n_layer)(\[[^\n=]*\])? *=[^=]|\bdel +\w+\.|\.(layers?|h)\.pop\b|set_submodule"
    r"|\.quantize\(|resize_token_embeddings\(\s*\d|register_post_accumulate_grad_hook|\.cpu_offload *="
)
_DEFAULT_COUNT = rb"(?i)\$\{(\d|\w*(NODE|WORLD|GPU|PROC|DEVICES)\w*):?[-=]"
_OWN_STEP = ("train", "_inner_training_loop", "training_step", "_wrap_model", "create_accelerator_and_postprocess")
_ONLY_READS = r"^(builtins|logging|wandb|liger_kernel)\.|DataCollator|Callback|\.pipeline$|state_dict|save"
_LIBRARY_CODE = r"(transformers|peft|trl|accelerate|deepspeed|bitsandbytes|torch\.(nn|optim|distributed))\."


def workload_of(state: RunState) -> Workload:
    loaded, model = constant(present(state[keys.MODEL_LOAD])), options(present(state[TRAINED]))[0]
    if not isinstance(loaded, Load) or not isinstance(model, Module):
        return Workload(Node({}), unmodelled=("one of several models",))
    given = constant(present(state[keys.FRAMEWORK_SETTINGS]))
    settings = _of_model(state, loaded, model) | _of_loop(state) | _of_data(state) | _of_kernels(state)
    settings["own_attention"] = Const(any("attention" in name.lower() for name in state.ev.patches.slots))
    if isinstance(given, FrameworkSettings):
        settings |= _of_framework(given)
    facts = {name: to_fact(value, keys.float_name if name in _DTYPES else _frozen) for name, value in settings.items()}
    unmodelled = tuple(dict.fromkeys(_unmodelled(state, loaded, given)))
    return Workload(_config(loaded), facts, unmodelled, tuple(_doubts(state, loaded, model)))


def _frozen(plain: object) -> object:
    return tuple(plain) if isinstance(plain, list | tuple | set | frozenset) else plain


def _config(loaded: Load) -> Node:
    entries = {
        name: to_node(value)
        for name, value in loaded.config.items()
        if isinstance(name, str) and (name == "quantization_config" or not isinstance(value, Dict | List))
    }
    return Node(entries, open=OPEN in loaded.config)


def _calls(state: RunState, kind: str) -> list[Call]:
    noted = (present(state[keys.CALL.of(subject)]) for subject in state.subjects(keys.CALL) if subject[0] == kind)
    return [call for call in noted if isinstance(call, Call)]


def _one_of(state: RunState, values: list[Value]) -> Value:
    return state.merged(values) if values else NONE


def _of_model(state: RunState, loaded: Load, model: Module) -> Settings:
    call, parameters = loaded.call, model.parameters()
    quantization = call.get(None, "quantization_config")
    doubled = (
        get_or_none(quantization.as_dict(), "bnb_4bit_use_double_quant")
        if isinstance(quantization, Quantization)
        else NONE
    )
    stepped = {one for built in state.trace.of(Optimizes) for one in built.parameters}
    stock = [
        base for base in (loaded.model.base, *(loaded.model.cls.outside_bases if loaded.model.cls else ())) if base
    ]
    settings: Settings = {
        "model_class": Const(loaded.model.class_name if loaded.model.cls else stock[0].rpartition(".")[2]),
        "loaded_dtype": loaded.dtype,
        "saved_dtype": loaded.saved_dtype,
        **{
            f"{kind}_dtype": _one_of(state, [p["dtype"] for p in parameters if p.kind == kind])
            for kind in ("linear", "norm")
        },
        "device_map": each(call.get(None, "device_map"), _placement),
        "max_memory": truthy(call.get(None, "max_memory")),
        "double_quant": doubled,
        "trains_all": all_of(*(parameter.grad for parameter in parameters)),
        "optimizes_all": Const(all(one in stepped or one.twin in stepped for one in parameters)),
        "other_models": Const(len(state.loaded) - 1),
    }
    for adapter in (added.args[0] for added in _calls(state, "adapter")):
        if isinstance(adapter, AdapterConfig):
            names = {"lora_targets": "target_modules", "lora_dropout": "lora_dropout", "lora_saved": "modules_to_save"}
            settings |= {name: adapter.option(option) for name, option in names.items()}
    return settings


def _placement(device_map: Value) -> Value:
    if isinstance(device_map, Dict):
        whole = [key for key, _ in device_map.entries()] == [""] and not device_map.open
        return Const("cpu" if constant(device_map[""]) == "cpu" else "one") if whole else UNKNOWN
    spread = ("auto", "balanced", "balanced_low_0", "sequential")
    return convert(device_map, lambda to: to if to in (None, "cpu") else "spread" if to in spread else "one")


def _of_loop(state: RunState) -> Settings:
    optimizers, loaders = _calls(state, "optimizer"), _calls(state, "loader")
    shuffled = [call for call in loaders if call.get(2, "shuffle").truth()] or loaders[:1]
    sizes = [call.get(1, "batch_size", UNKNOWN if "batch_sampler" in call.keywords else Const(1)) for call in shuffled]
    settings = {
        "optimizer": _one_of(state, [call.args[0] for call in optimizers]),
        **{name: _one_of(state, [call.get(None, name) for call in optimizers]) for name in ("fused", "foreach")},
        "batch": _one_of(state, sizes),
        "visible_gpus": or_else(state.ev.environment["CUDA_VISIBLE_DEVICES"], NONE),
        "count_is_default": Const(_counts_by_default(state)),
    }
    if not (trainers := _calls(state, "trainer")):
        return settings | {"keeps_outputs": Const(not code_has(state.ev, r"\)(\.loss\b|\[0\])"))}
    trainer = trainers[0].args[0]
    if not is_none(trainers[0].get(None, "optimizer_cls_and_kwargs")):
        settings["optimizer"] = UNKNOWN
    prepares = trainer.does("prepares for k-bit training") if isinstance(trainer, TrlTrainer) else FALSE
    return settings | {"batch": NONE, "prepared": all_of(prepares, truthy(trainers[0].get(None, "peft_config")))}


def _counts_by_default(state: RunState) -> bool:
    with suppress(Unreadable):
        return bool(re.search(_DEFAULT_COUNT, state.ev.process.workspace.read_bytes(state.plan.entry.path)))
    return False


def _of_data(state: RunState) -> Settings:
    """A trainer's own data set says most, then any call of a tokenizer, and last the tokenizer's own limit."""
    given = next(iter(_calls(state, "trainer")), Call())
    mapped: Sequence[Event[Tokenized]] = constant(state[TOKENIZED_BY.of(given.get(None, "train_dataset"))]) or ()
    calls = [event.what for event in mapped] or state.trace.of(Tokenized)
    calls += [
        Tokenized(call.get(None, "max_length"), test(call.get(None, "padding"), lambda how: how == "max_length"))
        for name, call in state.ev.outside_calls.items()
        if ".DataCollator" in name
    ]
    calls = [call for call in calls if constant(call.length)] or [call for call in calls if not is_none(call.length)]
    limits = [call.get(None, "model_max_length") for call in _calls(state, "tokenizer")]
    lengths = [call.length for call in calls if not isinstance(call.length, Unknown)] or limits
    collator = given.get(None, "data_collator")
    is_stock = isinstance(given.get(0), Instance) and not getattr(given.get(0), "cls", None)
    is_plain = is_none(collator) or (isinstance(collator, Unknown) and "transformers.DataCollator" in collator.why)
    is_padded = len(mapped) == 1 and mapped[0].reached.known and "compute_loss_func" not in given.keywords
    settings = {
        "length": _one_of(state, [length for length in lengths if not is_none(length)]),
        "pads": all_of(*(call.pads for call in calls)) if calls else NONE,
        "padded_data": Const(is_stock and is_plain and is_padded and "Flattening" not in getattr(collator, "why", "")),
    }
    # TRL's trainers took these themselves before they had a config.
    own = {"length": "max_seq_length" if "max_seq_length" in given.keywords else "max_length", "packs": "packing"}
    return settings | {name: given.keywords[key] for name, key in own.items() if key in given.keywords}


def _of_kernels(state: RunState) -> Settings:
    for name, call in state.ev.outside_calls.items():
        if name.startswith("liger_kernel.") and "apply_liger_kernel" in name:
            options = {"fused_loss": "fused_linear_cross_entropy", "fused_norm": "rms_norm", "fused_mlp": "swiglu"}
            return {setting: call.get(None, option, TRUE) for setting, option in options.items()}
    return {"fused_loss": Const(any(name.startswith("cut_cross_entropy.") for name in state.ev.outside_calls))}


def _of_framework(given: FrameworkSettings) -> Settings:
    versions = given.state.ev.process.versions
    tables = [table for key in given.tables if (table := signature(key, versions))]
    settings: Settings = {}
    for setting, (names, default) in load("memory")["frameworks"][given.library].items():
        tabled = (from_fact(table.default(name)) for name in names for table in tables if name in table.names)
        usual = or_if_none(next(tabled, NONE), Const(default))
        settings[setting] = given.first(*names, default=usual)
    if given.library == "axolotl":
        plugins = str(to_fact(given.get("plugins")).value)
        settings["fused_loss"] = any_of((given.on("liger_fused_linear_cross_entropy"), Const("CutCross" in plugins)))
        settings["fused_loss"] = any_of((settings["fused_loss"], given.on("chunked_cross_entropy")))
        settings["lora_targets"] = (
            Const("all-linear") if given.on("lora_target_linear").truth() else settings["lora_targets"]
        )
    return settings


def _unmodelled(state: RunState, loaded: Load, given: object) -> Iterator[str]:
    table = load("memory")["unmodelled"]
    entries = [*loaded.call.keywords.items(), *(given.values.entries() if isinstance(given, FrameworkSettings) else ())]
    adapters = [added.args[0] for added in _calls(state, "adapter")]
    for args in (*map(constant, options(state[keys.ARGUMENTS])), *adapters):
        entries += args.as_dict().entries() if isinstance(args, Instance) else ()
    for name, value in entries:
        is_on = any(one.truth() and constant(one) not in ("False", "false", "1") for one in options(value))
        is_single = type(constant(value)) is int and constant(value) == 1 and not str(name).startswith("layers")
        if is_on and not is_single and re.search(table["settings"], str(name)):
            yield f"`{name}`"
        elif name == "plugins" and isinstance(plugins := to_fact(or_else(value, NONE)).value, list):
            yield from (f"the plugin {one}" for one in plugins if not re.search(table["except plugins"], str(one)))
    if loaded.model[OWN_ADAPTER] is not MISSING and not adapters:
        yield "`load_adapter`"
    yield from (name for name in state.ev.outside_calls if re.search(table["calls"], name))
    yield from (package for package in table["packages"] if package in state.ev.process.imported)


def _doubts(state: RunState, loaded: Load, model: Module) -> Iterator[str]:
    ev, modules = state.ev, set(model.modules())
    if state[TRAINED] is not model or not isinstance(state[keys.MODEL_LOAD], Const):
        yield "which model trains is decided at run time"
    if any(module.cls for module in modules):
        yield "the model has code of its own"
    elif unwrapped(model) is not loaded.model or not modules.issuperset(loaded.modules) or code_has(ev, _SURGERY):
        yield "the script changes the model"
    elif any(OPEN in module.slots for module in modules) or any(
        _takes(name, call, modules) for name, call in ev.outside_calls.items()
    ):
        yield "code that is not followed gets the model"
    trainers = (call.args[0] for call in _calls(state, "trainer"))
    if any(isinstance(one, Instance) and any(map(one.overrides, _OWN_STEP)) for one in trainers):
        yield "the trainer has a step of its own"
    if any(re.match(_LIBRARY_CODE, name) for name in ev.patches.slots):
        yield "the script patches a library"
    harmless = load("memory")["harmless packages"]
    used = dict.fromkeys((*ev.process.imported, *(name.partition(".")[0] for name in ev.outside_calls)))
    imported = [package for package in used if package not in sys.stdlib_module_names]
    if unknown := [package for package in imported if package not in harmless and not ev.importer.locate(package)]:
        yield f"{unknown[0]} is used, and may change the model"
    if state.plan.launch and any(path.endswith("/config.json") for path in state.plan.launch.written):
        yield "the launch script edits a config.json"
    moved = [module for module in state.subjects(keys.MOVED) if module in modules and _goes_to_gpu(state, module)]
    if any(unwrapped(module) is not loaded.model for module in moved):
        yield "the script places parts of the model itself"
    is_placed = (
        moved or loaded.call.get(None, "device_map").truth() or constant(state[keys.MODEL_QUANTIZATION]) != "none"
    )
    if not is_placed and constant(state[keys.DRIVER]) == "torch" and state[keys.FSDP_PARAM_DTYPE] is MISSING:
        yield "nothing is seen to put the model on the GPU"


def _goes_to_gpu(state: RunState, module: object) -> bool:
    """A device that is not known is one of those that the script builds, or else a GPU."""
    device = state[keys.MOVED.of(module)]
    built = [call.get(0) for call in _calls(state, "device")] if isinstance(device, Unknown) else []
    return device is not MISSING and any(constant(one) not in ("cpu", "mps", "meta") for one in built or [device])


def _takes(name: str, call: Call, modules: set[Module]) -> bool:
    given = (option for argument in (*call.args, *call.keywords.values()) for option in options(argument))
    return not re.search(_ONLY_READS, name) and any(
        isinstance(one, Module) and not modules.isdisjoint(one.modules()) for one in given
    )
