"""Calls that start the training processes from inside the script: torch's, accelerate's and Ray Train's."""

from __future__ import annotations

from trainlint.model import Reason
from trainlint.script.containers import Dict
from trainlint.script.functions import Function
from trainlint.script.objects import Instance, Record
from trainlint.script.values import (
    FALSE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    External,
    Items,
    Value,
    constant,
    each,
    is_none,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import citing, convert, doubted, test
from trainlint.stacks.core.state import Modelled, RunState, library
from trainlint.stacks.torch.distributed import SPAWNED, forget_ranks, is_distributed, rank, world_size


def _start(state: RunState, count: Value, call: Call) -> None:
    is_launched = is_distributed(state).truth() is not False
    state.note(SPAWNED, citing(count, Reason("the script starts its processes here", call.span)))
    forget_ranks(state, also_known=is_launched)


def _start_group(state: RunState, count: Value, call: Call, starter: str) -> None:
    """The processes get the rank variables, as under torchrun."""
    _start(state, count, call)
    state.note(keys.feature("starts-workers"), state.here(True, f"{starter} starts the processes", call.span))
    for name, value in (("RANK", rank(state)), ("LOCAL_RANK", rank(state, True)), ("WORLD_SIZE", state[SPAWNED])):
        state.ev.write(state.ev.environment, name, convert(value, str))


def _enter(state: RunState, function: Value, first: list[Value], call: Call) -> None:
    rest = state.ev.elements(call.get(1, "args", Items()))
    state.ev.call(function, Call([*first, *rest.items], site=call.site, more_args=not rest.exact))


@library.function(r"^torch\.multiprocessing\.(spawn\.)?(spawn|start_processes)$")
def _spawn(state: RunState, call: Call, name: str) -> None:
    """The world size is settled when the processes say it, in WORLD_SIZE or to `init_process_group`."""
    _start(state, doubted(call.get(2, "nprocs", Const(1)), "other machines may start processes too"), call)
    _enter(state, call.get(0, "fn"), [rank(state, is_local=True)], call)


@library.function("accelerate:notebook_launcher")
def _notebook_launcher(state: RunState, call: Call, name: str) -> None:
    """launchers.py of accelerate 1.10.1. For one process it only calls the function."""
    local, nodes = call.get(2, "num_processes"), constant(call.get(7, "num_nodes", Const(1)))
    if type(constant(local)) is not int or type(nodes) is not int:
        _start(state, UNKNOWN, call)
    elif constant(local) > 1:
        _start_group(state, convert(local, lambda count: count * nodes), call, "notebook_launcher")
    _enter(state, call.get(0, "function"), [], call)


class _RayTrainer(Modelled):
    """train/torch/config.py and train/_internal/utils.py of Ray 2.50.1."""

    def call___init__(self, call: Call) -> None:
        self.ev.write(self, "_loop", call.get(0, "train_loop_per_worker"))
        for name in ("train_loop_config", "scaling_config"):
            self.ev.write(self, name, call.get(None, name))

    def call_fit(self, call: Call) -> Value:
        ev, loop = self.ev, self["_loop"]
        count = each(self["scaling_config"], lambda one: Const(1) if is_none(one) else ev.attribute(one, "num_workers"))
        _start_group(self.state, count, call, "Ray Train")
        self.state.note(keys.PROCESS_GROUP, TRUE)
        config = each(self["train_loop_config"], lambda given: Dict() if is_none(given) else given)
        takes_config = not isinstance(loop, Function) or None in loop.parameters().values()
        ev.call(loop, Call([config] if takes_config else [], site=call.site))
        return UNKNOWN


@library.class_("ray:TorchTrainer")
def _ray_trainer(state: RunState, name: str) -> Instance:
    return _RayTrainer(state, name)


@library.function("ray:ScalingConfig")
def _scaling_config(state: RunState, call: Call, name: str) -> Value:
    config = Record(state.ev, name)
    config.slots.update(call.keywords, num_workers=UNKNOWN if call.args else call.get(None, "num_workers", Const(1)))
    config.complete = False
    return config


@library.function("ray:prepare_trainer", "ray:prepare_data_loader", "ray:prepare_optimizer")
def _prepared(state: RunState, call: Call, name: str) -> Value:
    return next(iter((*call.args, *call.keywords.values())), UNKNOWN)


@library.function("ray:prepare_model")
def _prepare_model(state: RunState, call: Call, name: str) -> Value:
    """train/torch/train_loop_utils.py of Ray 2.50.1 wraps the model only where there are several workers."""
    ev, model, strategy = state.ev, call.get(0, "model"), call.get(2, "parallel_strategy", Const("ddp"))
    if not isinstance(strategy, Const):
        return UNKNOWN
    given = call.get(3, "parallel_strategy_kwargs")
    keywords = {str(key): value for key, value in given.entries()} if isinstance(given, Dict) else {}
    is_open = given.open if isinstance(given, Dict) else not is_none(given)
    wrapper = "DistributedDataParallel" if strategy.value == "ddp" else "FullyShardedDataParallel"
    wrapping = Call([model], keywords, call.site, more_keywords=is_open)
    is_wrapped = test(world_size(state), lambda count: count > 1) if strategy.value else FALSE
    return ev.when(is_wrapped, lambda: ev.call(External(f"torch.{wrapper}"), wrapping), lambda: model)


@library.function("ray:get_context")
def _ray_context(state: RunState, call: Call, name: str) -> Value:
    return External("ray.train.TrainContext")


@library.function("ray:get_world_rank", "ray:get_local_rank", "ray:get_world_size")
def _ray_rank(state: RunState, call: Call, name: str) -> Value:
    return world_size(state) if name.endswith("size") else rank(state, is_local="local" in name)
