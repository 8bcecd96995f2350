"""What peft refuses of an adapter for a given model: the conditions that the table's rows name."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainlint.knowledge.tables import load
from trainlint.model import Reason
from trainlint.script.containers import List
from trainlint.script.values import FALSE, MISSING, NONE, UNKNOWN, Call, Const, Items, Value, constant, reasons_of
from trainlint.stacks.core import refusals
from trainlint.stacks.core.logic import citing
from trainlint.stacks.core.state import RunState
from trainlint.stacks.torch.modules import Module, unwrapped
from trainlint.stacks.transformers.pretrained import OWN_ADAPTER, Pretrained, split_class_name
from trainlint.stacks.transformers.trainer_checks import WITHOUT_ADAPTER, WRAPPED

if TYPE_CHECKING:
    from trainlint.stacks.peft.adapters import AdapterConfig

_DEFAULTS = {"bias": Const("none"), "r": Const(8)}
# transformers 5 builds some heads in shared classes.
_HEADS = ("lm_head", "score", "classifier", "qa_outputs")
_GENERATES = "prepare_inputs_for_generation"
_PATH = re.compile(r"([\w.]*\.)?[A-Za-z]\w*")
_PLAIN_NAMES = re.compile(r"\w+_proj|\w+(,\s*\w+)+")


@dataclass(frozen=True)
class _Configured:
    """An event: a LoRA config is built, and no model has been given any yet."""

    config: AdapterConfig


def unapplied_adapter(state: RunState) -> Value:
    """Whether a config reaches no model, although a loaded one is frozen as if for it."""
    for event in state.trace.events(_Configured):
        config = event.what.config
        models = [model for model in state.loaded if isinstance(model, Pretrained)]
        is_bare = all(model[OWN_ADAPTER] is MISSING and model[WRAPPED] is MISSING for model in models)
        is_frozen = any(all(weight.grad.truth() is False for weight in model.parameters()) for model in models)
        if event.reached.known and not config.exposed and is_bare and is_frozen and state.complete:
            return Const(True, config.reasons)
    return FALSE


def check_config(config: AdapterConfig, call: Call) -> None:
    if config.is_lora and not config.cls and not call.args:
        config.state.trace.record(_Configured(config), "adapter")
        refusals.check(config.state, "peft.LoraConfig", config.option, call.site)


def check_adapter(state: RunState, adapted: Module, config: AdapterConfig, call: Call) -> None:
    model = unwrapped(adapted)
    state.trace.retract(_Configured, "adapter")
    if isinstance(model, Pretrained):
        state.ev.write(model, WRAPPED, state.here(True, "peft wraps the model here", call.span))
    if not config.is_lora or config.cls or state.framework not in (None, "trl"):
        return
    is_stock = isinstance(model, Pretrained) and not model.cls
    names = load("model_types")["modules"].get(constant(model.stock_type)) if isinstance(model, Pretrained) else None
    conditions: dict[str, Value] = {"cannot_generate": UNKNOWN, "absent_targets": UNKNOWN, "linear_layers": UNKNOWN}
    if isinstance(model, Pretrained) and is_stock and names:
        conditions = {
            # Only peft's wrapper reads the task type.
            "cannot_generate": FALSE if adapted is model else _cannot_generate(state, model),
            "absent_targets": _absent_targets(model, config, " ".join(names.values()).split()),
            "linear_layers": Const(", ".join(one for one in names["linear"].split() if one not in _HEADS)),
        }

    def lookup(name: str) -> Value:
        return conditions.get(name) or citing(config.option(name, _DEFAULTS.get(name, NONE)), *config.reasons[:1])

    refusals.check(state, "peft.get_peft_model", lookup, call.site)


def _cannot_generate(state: RunState, model: Pretrained) -> Value:
    """Up to transformers 4.51 every model inherits the method."""
    prefix, task = split_class_name(model.base)
    # `MarianMTModel` and `GPT2DoubleHeadsModel` are named like bodies, and yet generate.
    is_body = task == "Model" and prefix in ("Auto", *model.architecture.names.get("types", {}).values())
    is_given = any(str(name).endswith(_GENERATES) for name in (*model.slots, *state.ev.patches.slots))
    lacks = (is_body or task.endswith("Classification")) and not is_given
    return state.since("transformers", "4.52") if lacks else FALSE


def _absent_targets(model: Pretrained, config: AdapterConfig, tabled: list[str]) -> Value:
    """peft is content if any one target matches. A string is a pattern for the whole path, which a bare name is not."""
    targets = config.option("target_modules")
    if any(config.option(name).truth() is not False for name in ("target_parameters", "trainable_token_indices")):
        return UNKNOWN
    reasons: tuple[Reason, ...] = (*config.reasons[:1], *reasons_of(targets, model.stock_type))
    if isinstance(text := constant(targets), str):
        return Const(text, reasons) if _PLAIN_NAMES.fullmatch(text) and not model.state.framework else UNKNOWN
    listed = model.ev.elements(targets) if isinstance(targets, List | Items) else Items(sampled=True)
    names = [constant(item) for item in listed.items]
    if not listed.exact or not all(isinstance(name, str) and _PATH.fullmatch(name) for name in names):
        return UNKNOWN
    present = {*tabled, *_HEADS, "model", *(str(constant(path)) for path, _, _ in model.walk())}
    ends = tuple(name.rpartition(".")[2] for name in names)
    # Before peft 0.6 a target only had to end the module's name.
    by_ending = model.state.since("peft", "0.6").truth() is False
    found = any(one.endswith(ends) if by_ending else one.rpartition(".")[2] in ends for one in present)
    return FALSE if found else Const(", ".join(names), (*reasons, *reasons_of(*listed.items)))


def check_saved_adapter(state: RunState, call: Call) -> None:
    saved, folder = state[WITHOUT_ADAPTER], constant(call.get(1, "model_id"))
    if not isinstance(saved, Const) or not isinstance(folder, str) or saved.value != folder:
        return
    path = state.ev.process.resolve(f"{folder}/adapter_config.json")
    if path and not state.ev.process.workspace.is_file(path):
        advice = "give Trainer the model that `get_peft_model` returns"
        crash = refusals.crash("ValueError", f"Can't find 'adapter_config.json' at '{folder}'", saved.reasons, advice)
        state.ev.crash(crash, call.site)
