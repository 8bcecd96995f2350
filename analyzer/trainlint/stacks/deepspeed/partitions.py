"""What ZeRO-3 partitions, and which of it an engine's hooks gather."""

from __future__ import annotations

import ast
import re
from typing import Any

from trainlint.knowledge.tables import covering, load
from trainlint.model import Reason, SetKey
from trainlint.script.containers import Dict
from trainlint.script.values import FALSE, MISSING, TRUE, Call, Const, Native, Obj, Value, constant, options, reasons_of
from trainlint.stacks.core import keys
from trainlint.stacks.core.copies import code_has
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import any_of, test
from trainlint.stacks.core.state import RunState
from trainlint.stacks.deepspeed import zero
from trainlint.stacks.deepspeed.checkpointing import HAS_LEAVES
from trainlint.stacks.torch import shards
from trainlint.stacks.torch.layers import Container, Mapping
from trainlint.stacks.torch.modules import Module, unwrapped
from trainlint.stacks.torch.step import ORIGIN

DEFAULT_LEAVES = ("mixtral", "qwen2_moe", "qwen3_moe")
"""Read in runtime/zero/leaf_module_config.py of DeepSpeed 0.18.0, which adds it, and 0.20.4."""
_DISTRIBUTIONS = {"swift": "ms-swift"}
_DEPTH_OF_BLOCK = Key[object]("how many undecided branches and loops were around the block of experts that runs")


def hook(state: RunState, model: Value, config: zero.Config) -> None:
    """An engine is started. At any stage it is taken to look after what `zero.Init` has partitioned."""
    if isinstance(init := state[shards.INIT], shards.Unit) and not isinstance(unwrapped(model), Module):
        init.trust()
    is_stage_3 = test(config.sharding, lambda sharding: sharding == "zero3")
    for module in (option for option in options(model) if isinstance(option, Module)):
        module.escape(state.ev)
        if is_stage_3.truth():
            reasons = tuple(
                Reason("ZeRO stage 3 partitions the weights", one.span) for one in reasons_of(is_stage_3)[:1]
            )
            unit = shards.Unit(state, "zero3", reasons)
            unit.take(module.parameters())
            _check_experts(unit, module, config)


def _check_experts(unit: shards.Unit, model: Module, config: zero.Config) -> None:
    state = unit.state
    blocks = [module for module in model.modules() if module.cls and isinstance(module["experts"], Container | Mapping)]
    model_type = origin[keys.MODEL_TYPE] if isinstance(origin := model.find(ORIGIN), Obj) else MISSING
    name = next((constant(option) for option in options(model_type) if isinstance(option, Const)), None)
    stock = _latest(state, "transformers", load("model_traits"), "skips idle experts", name)
    if not (blocks or stock) or _has_leaves(state, config):
        return
    for block in blocks:
        _watch(unit, block, config)
    is_covered = name in DEFAULT_LEAVES and state.since("deepspeed", "0.18").truth() is not False
    if framework := _DISTRIBUTIONS.get(state.framework or "", state.framework):
        marked = load("model_traits").get(framework)
        is_covered |= bool(marked and _latest(state, framework, marked, "leaves", name))
    if stock and not is_covered and not blocks and "unsloth" not in state.ev.process.imported:
        pin = state.ev.process.versions["transformers"].cited("calls only the experts that get tokens")
        loaded = (Reason("this model is a mixture of experts", reason.span) for reason in reasons_of(model_type))
        _report(unit, str(stock), test(model_type, lambda one: one == name), config, *unit.reasons, *loaded, pin)


def _latest(state: RunState, library: str, table: dict[str, Any], column: str, name: str | None) -> object:
    """What the table says of the newest release that the run may have."""
    if name not in table[column]:
        return None
    return covering(table["releases"], state.ev.process.versions[library]).values(table[column][name])[-1]


def _has_leaves(state: RunState, config: zero.Config) -> bool:
    """Whoever names a leaf module is taken to name the right one."""
    by_config = (config.get("zero_optimization", key) for key in ("leaf_module", "stage3_module_granularity_threshold"))
    by_launch = state.setting("deepspeed_config", "deepspeed_moe_layer_cls_names")
    named = any_of((state[HAS_LEAVES], *by_config, TRUE if constant(by_launch) else FALSE))
    return named.truth() is not False or code_has(state.ev, "z3_leaf|transformer_moe_cls_names")


def _watch(unit: shards.Unit, block: Module, config: zero.Config) -> None:
    """The project's own block skips an expert if it calls it under a test, or in a loop over the chosen ones."""
    state, ev = unit.state, unit.state.ev

    def enter(call: Call) -> None:
        state.note(_DEPTH_OF_BLOCK, Const((len(ev.paths.conditions), len(ev.paths.waiting), len(ev.loops))))

    def run_expert(call: Call) -> None:
        if depths := constant(state[_DEPTH_OF_BLOCK]):
            loops = [ast.unparse(loop.node.iter) for loop in ev.loops[depths[2] :] if isinstance(loop.node, ast.For)]
            is_tested = len(ev.paths.conditions) > depths[0] or len(ev.paths.waiting) > depths[1]
            if is_tested or any(not re.search(r"range\(|experts", chosen) for chosen in loops):
                called = Reason("an expert is called only if it gets tokens", ev.site and ev.site.span)
                _report(unit, block.class_name, TRUE, config, called)

    experts = block["experts"]
    assert isinstance(experts, Module)
    block.call_register_forward_pre_hook(Call([Native(enter)]))
    for expert in (one for _, child in experts.children() for one in options(child) if isinstance(one, Module)):
        expert.call_register_forward_pre_hook(Call([Native(run_expert)]))


def _report(unit: shards.Unit, block: str, when: Value, config: zero.Config, *causes: Reason) -> None:
    place = config.settings.span if isinstance(config.settings, Dict) and not config.generated else None
    has_key = unit.state.since("deepspeed", "0.18").truth()
    changes = (SetKey(place, ("zero_optimization", "leaf_module", "classes"), [block]),) if place and has_key else ()
    shards.report(unit.state, "idle-experts", unit, when, *causes, detail=block, changes=changes, identity=block)
