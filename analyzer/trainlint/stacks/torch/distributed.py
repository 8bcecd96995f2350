"""Process groups, DDP and FSDP."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from trainlint.model import Cause, Doubt
from trainlint.model.launch import RANK_VARIABLES
from trainlint.script.convert import from_fact
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Native,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    options,
    reasons_of,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import by_default, citing, convert, test, truthy
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.dtypes import AUTOCAST, COMPUTE
from trainlint.stacks.torch.modules import AROUND, Module, Wrapper

BYPASSES_DDP = Key("the model is wrapped, but no forward pass has gone through the wrapper", bool)
SPAWNED = Key("how many processes the script has started by itself", int)
_NO_LAUNCH = Doubt("no launch command was found", Cause.SURROUNDINGS)


def rank(state: RunState, is_local: bool = False) -> Const:
    process = state.ev.process
    return Const(process.local_rank if is_local else process.rank)


def is_first(state: RunState, is_local: bool = False) -> Const:
    return FALSE if rank(state, is_local).value else TRUE


def world_size(state: RunState) -> Value:
    count = state.get(SPAWNED, _launched_count(state))
    is_unsettled = state[SPAWNED] is not MISSING and not isinstance(count, Const)
    if is_unsettled and str(constant(told := state.ev.environment["WORLD_SIZE"])).isdecimal():
        count = convert(told, int)
    return Const(2) if state.ev.process.has_peer and not isinstance(count, Const) else count


def _launched_count(state: RunState) -> Value:
    launch = state.plan.launch
    if launch:
        return from_fact(launch.processes)
    return state.setting("num_processes") if state.accelerate else Unknown(_NO_LAUNCH, exists=True)


def is_distributed(state: RunState) -> Value:
    if state.ev.process.has_peer:
        return TRUE
    if state[SPAWNED] is not MISSING:
        has_rank = constant(state.ev.environment["LOCAL_RANK"]) is not None
        return citing(TRUE, *reasons_of(state[SPAWNED])) if has_rank else Unknown("the script starts its own processes")
    if state.plan.launch:
        return from_fact(state.plan.launch.distributed)
    if state.accelerate:
        return test(state.setting("distributed_type", default="NO"), lambda kind: kind not in ("NO", False))
    if state.plan.entry.path.endswith(".ipynb") and not state.plan.deepspeed:
        return by_default(False, "a notebook is one process")
    return Unknown(_NO_LAUNCH)


@library.function("torch.distributed.get_world_size", "deepspeed:get_world_size")
def _world_size(state: RunState, call: Call, name: str) -> Value:
    return world_size(state)


@library.function("torch.distributed.get_rank", "deepspeed:get_rank", "deepspeed:get_local_rank")
def _rank(state: RunState, call: Call, name: str) -> Value:
    if not is_none(call.get(0, "group")) and state.ev.process.rank:
        return Unknown("it depends on the process group", exists=True)
    return rank(state, is_local="local" in name)


@library.function("torch.distributed.is_initialized")
def _initialized(state: RunState, call: Call, name: str) -> Value:
    return state.get(keys.PROCESS_GROUP, FALSE if is_distributed(state).truth() is False else UNKNOWN)


@library.function("torch.distributed.init_process_group")
def _init_process_group(state: RunState, call: Call, name: str) -> None:
    state.note(keys.PROCESS_GROUP, TRUE)
    state.note(keys.feature("gloo"), test(call.get(0, "backend"), lambda backend: backend == "gloo"))
    if state[SPAWNED] is not MISSING and not is_none(size := call.get(None, "world_size")):
        state.note(SPAWNED, size)
    explicit = len(call.args) > 1 or call.more_keywords or call.keywords.keys() & {"rank", "store", "init_method"}
    if not explicit and not state.ev.handlers and state.ev.environment["RANK"] is NONE:
        state.note(keys.feature("process-group"), state.here(True, "this reads the rank variables", call.span))


def forget_ranks(state: RunState, also_known: bool = False) -> None:
    """Something other than the launcher may set the rank variables."""
    for variable in RANK_VARIABLES:
        if also_known or state.ev.environment[variable] is NONE:
            state.ev.write(state.ev.environment, variable, UNKNOWN)


@library.function(r"^(?!torch\.)\w+\.(.*\.)?(init|setup)_(dist|ddp|process)\w*$", r"^(submitit|idr_torch)\.")
def _foreign_start(state: RunState, call: Call, name: str) -> Value:
    forget_ranks(state)
    return state.ev.outside(call, name)


class Engine(Wrapper):
    """A model as a distributed or mixed-precision wrapper runs it."""

    autocast: Value = MISSING
    compute: Value = MISSING

    def call_forward(self, call: Call) -> Value:
        self.state.note(BYPASSES_DDP, FALSE)
        with self._precision():
            return self.ev.call(self.inner, call)

    @contextmanager
    def _precision(self) -> Iterator[None]:
        ev = self.ev
        autocast = ev.contexts[AUTOCAST] if self.autocast is MISSING else self.autocast
        compute = each(self.compute, lambda dtype: MISSING if is_none(dtype) else dtype)
        with ev.within(AUTOCAST, autocast), ev.within(COMPUTE, compute):
            yield

    def wrap_in_place(self, model: Value) -> Wrapper:
        """accelerate and DeepSpeed change the model itself, so its precision holds when it is called directly too."""

        def forward(module: Module, call: Call) -> Value:
            with self._precision():
                return module.forward(call.with_args(call.args[1:]))

        for module in options(model):
            if isinstance(module, Module) and AROUND not in module.slots:
                self.ev.write(module, AROUND, Native(partial(forward, module)))
        return self.wrap(model)

    def call__set_static_graph(self, call: Call) -> None:
        self.state.note(keys.DDP_STATIC_GRAPH, self.state.here(True, "the graph is static", call.span))


def use_ddp(state: RunState, find_unused: Value, static_graph: Value = FALSE) -> None:
    state.note(keys.DDP_FIND_UNUSED, truthy(find_unused))
    state.note(keys.DDP_STATIC_GRAPH, truthy(static_graph))


class _Replicated(Engine):
    """DDP and DataParallel, unlike the sharding wrappers, pass no attribute on to the model."""

    never_has = dict.fromkeys(
        ("config", "generate", "save_pretrained", "push_to_hub", "gradient_checkpointing_enable", "merge_and_unload"),
        "reach the model through the wrapper's `.module`",
    )


@library.function("torch:DistributedDataParallel")
def _ddp(state: RunState, call: Call, name: str) -> Value:
    state.note(keys.SHARDING, state.here("ddp", "the model is wrapped in DDP", call.span))
    use_ddp(state, call.get(None, "find_unused_parameters", FALSE), call.get(None, "static_graph", FALSE))
    state.note(BYPASSES_DDP, TRUE)
    return _Replicated(state, name).wrap(call.get(0, "module"))


@library.function("torch:DataParallel")
def _data_parallel(state: RunState, call: Call, name: str) -> Value:
    return _Replicated(state, name).wrap(call.get(0, "module"))


@library.function("torch:convert_sync_batchnorm")
def _same_model(state: RunState, call: Call, name: str) -> Value:
    return call.get(0, "module")
