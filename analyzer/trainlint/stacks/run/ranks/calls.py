"""Which calls are collective: the rows of `collectives.json`, and the conditions that they name."""

from __future__ import annotations

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

from trainlint.knowledge.tables import load
from trainlint.model import DeepSpeedConfig
from trainlint.script.convert import from_fact
from trainlint.script.objects import Record
from trainlint.script.values import (
    FALSE,
    MISSING,
    TRUE,
    Call,
    Const,
    External,
    Unknown,
    Value,
    constant,
    is_none,
    options,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import all_of, doubted, negation, test, truthy
from trainlint.stacks.core.state import RunState
from trainlint.stacks.frameworks.lightning import Driver
from trainlint.stacks.run.ranks.screening import has_buffers
from trainlint.stacks.torch.distributed import Engine
from trainlint.stacks.torch.modules import AROUND, Module, without_engine
from trainlint.stacks.torch.shards import GATHERED
from trainlint.stacks.torch.step import TRAINED
from trainlint.stacks.transformers.trainer import Trainer

BUFFERS = "broadcast of buffers"
WRAPS = "DDP's start"
SYNCS_BUFFERS = "DDP's next forward pass broadcasts the buffers"
_GROUP_POSITIONS = {"barrier": 0, "monitored_barrier": 0, "all_to_all_single": 4} | dict.fromkeys(
    ("reduce", "gather", "gather_object", "scatter", "scatter_object_list", "reduce_scatter", "reduce_scatter_tensor"),
    3,
)


class Use(NamedTuple):
    state: RunState
    owner: Value
    name: str
    call: Call
    seen: set[str]
    """The outside names that the program has mentioned, and the keywords that it has set to false."""


def is_listed(name: str) -> bool:
    return name in _rows()


def operation_of(use: Use) -> tuple[str, Value] | None:
    """The operation that this call makes on every rank, and whether it does. None without evidence that it does."""
    for row in _rows().get(use.name, ()):
        if any(fnmatchcase(kind, pattern) for kind in _kinds(use.owner) for pattern in row["on"].split("|")):
            holds = _is_sharded(use, row["under"]) if "under" in row else TRUE
            if "since" in row:
                holds = all_of(holds, use.state.at_least(*row["since"]))
            if "if" in row and holds.truth() is not False:
                holds = all_of(holds, _CONDITIONS[row["if"]](use))
            if any(option.truth() for option in options(holds)):
                return row["calls"][use.name], holds
    return None


@cache
def _rows() -> dict[str, list[dict[str, Any]]]:
    rows = load("collectives")
    return {name: [other for other in rows if name in other["calls"]] for row in rows for name in row["calls"]}


def _kinds(owner: Value) -> list[str]:
    """What a row's `on` can name: an outside module, or the class of our model of a library's object."""
    if isinstance(owner, External):
        return [owner.name]
    if isinstance(owner, Record):
        return ["Strategy"] if owner.base.startswith("lightning.") else []
    return [kind.__name__ for kind in type(owner).__mro__]


def sharding_of(state: RunState, module: Module) -> Value:
    """How this module is spread over the ranks. A second model, such as a teacher, is not."""
    if module.base.endswith("DataParallel"):
        kinds = {"DistributedDataParallel": "ddp", "FullyShardedDataParallel": "fsdp1"}
        return Const(kinds.get(module.base.rpartition(".")[2], "none"))
    sharding, inner = state.get(keys.SHARDING, Const("none")), options(without_engine(module))
    trained = {part for root in options(state[TRAINED]) if isinstance(root, Module) for part in root.modules()}
    if isinstance(module, Engine):
        return sharding if not trained or trained.intersection(inner) else Const("none")
    is_hooked = module in trained or (not trained and AROUND in module.slots)
    return sharding if is_hooked and constant(sharding) != "ddp" else Const("none")


def _is_sharded(use: Use, kinds: list[str]) -> Value:
    state = use.state
    sharding = sharding_of(state, use.owner) if isinstance(use.owner, Module) else state[keys.SHARDING]
    holds = test(sharding, kinds.__contains__)
    settings = (state.setting("fsdp_config", f"fsdp_{name}") for name in ("sharding_strategy", "reshard_after_forward"))
    if "NO_SHARD" in (*use.seen, *map(constant, settings)):
        return doubted(holds, "FSDP may be told not to shard")
    has_groups = use.seen & {"new_group", "new_subgroups"} or state[keys.feature("model-parallel")] is not MISSING
    return doubted(holds, "the model may be spread over some of the ranks only") if has_groups else holds


def _zero_setting(state: RunState, name: str, default: object) -> Value:
    configs = state.trace.of(DeepSpeedConfig)
    return from_fact(configs[-1].root.fact("zero_optimization", name, default=default)) if configs else Unknown()


def _whole_group(use: Use) -> Value:
    is_primitive = isinstance(use.owner, External) and use.owner.name in ("torch.distributed", "deepspeed.comm")
    group = (
        use.call.get(_GROUP_POSITIONS.get(use.name, 2), "group")
        if is_primitive
        else use.call.get(None, "process_group")
    )
    is_world = is_none(group) or (isinstance(group, External) and group.name.endswith(".WORLD"))
    return Const(is_world and use.call.get(None, "no_dist").truth() is False and not use.call.more_args)


def _asks_for_all(use: Use) -> Value:
    return Const("full_state_dict=True" in use.seen and "options" in use.call.keywords)


def _is_partitioned(use: Use) -> Value:
    state = use.state
    if state.ev.contexts[GATHERED].truth() or use.call.get(None, "enabled", TRUE).truth() is False:
        return FALSE
    if constant(state[keys.SHARDING]) != "zero3":
        return Const(isinstance(use.owner, Engine) or constant(state[keys.SHARDING]) == "fsdp2")
    is_whole_model = isinstance(use.owner, Module) and use.owner.children() and state[keys.MODEL_STOCK].truth()
    if is_whole_model or constant(_zero_setting(state, "stage3_param_persistence_threshold", None)) == 0:
        return TRUE
    return doubted(TRUE, "ZeRO-3 keeps small weights whole")


def _syncs_buffers(use: Use) -> Value:
    """Only the first forward pass after one with gradients does."""
    model, state = without_engine(use.owner), use.state
    is_off = any(word.endswith(("_buffers=False", "running_stats=False")) for word in use.seen)
    if is_off or SYNCS_BUFFERS not in use.seen or not (isinstance(model, Module) and has_buffers(model)):
        return FALSE
    is_seen = not state[keys.MODEL_STOCK].truth() or constant(state[keys.MODEL_TYPE]) == "llama"
    return TRUE if is_seen else doubted(TRUE, "the model may have no buffers")


def _reads_shards(use: Use) -> Value:
    is_given = use.name == "save_pretrained" and (use.call.more_keywords or "state_dict" in use.call.keywords)
    if is_given or use.seen & {"LOCAL_STATE_DICT", "summon_full_params"}:
        return FALSE
    return TRUE if isinstance(use.owner, Engine) else doubted(TRUE, "this part of the model may hold no unit of FSDP")


def _gathers_on_save(use: Use) -> Value:
    if constant(use.state[keys.SHARDING]) != "zero3":
        return TRUE
    return truthy(_zero_setting(use.state, "stage3_gather_16bit_weights_on_model_save", False))


def _saves_whole(use: Use) -> Value:
    """Without ZeRO-3's flag Trainer writes a DeepSpeed checkpoint, which is collective too."""
    sharding = constant(use.state[keys.SHARDING])
    kind = constant(use.state.setting("fsdp_config", "fsdp_state_dict_type"))
    if sharding == "zero3" or kind or "FULL_STATE_DICT" in use.seen:
        return Const(sharding == "zero3" or kind == "FULL_STATE_DICT" or "FULL_STATE_DICT" in use.seen)
    return doubted(TRUE, "Trainer gathers only for FSDP's FULL_STATE_DICT")


def _wraps_model(use: Use) -> Value:
    """A frozen model is left unwrapped."""
    models = (given for given in use.call.args if isinstance(given, Module))
    learns = any(weight.grad.truth() for model in models for weight in model.parameters())
    return Const(learns and use.call.get(None, "evaluation_mode").truth() is False)


def _has_stock_loop(use: Use) -> Value:
    assert isinstance(use.owner, Trainer)
    is_own = any(map(use.owner.overrides, ("evaluation_loop", "prediction_loop", "_nested_gather")))
    return doubted(TRUE, "the trainer has an evaluation loop of its own") if is_own else TRUE


def _spans_ranks(use: Use) -> Value:
    """A second trainer with one device is the usual way to test on rank 0."""
    assert isinstance(use.owner, Driver)
    several = test(use.owner.get_world_size(), lambda count: count > 1)
    return Const(several.truth() is not False)


def _syncs_log(use: Use) -> Value:
    return all_of(truthy(use.call.get(None, "sync_dist")), negation(use.call.get(None, "rank_zero_only")))


_CONDITIONS: dict[str, Callable[[Use], Value]] = {
    condition.__name__[1:]: condition
    for condition in (
        *(_whole_group, _asks_for_all, _is_partitioned, _syncs_buffers, _reads_shards),
        *(_gathers_on_save, _saves_whole, _wraps_model, _has_stock_loop, _spans_ranks, _syncs_log),
    )
}
