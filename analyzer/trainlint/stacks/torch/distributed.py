"""Process groups, DDP and FSDP. The script is evaluated as rank 0 sees it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from trainlint.model import Reason
from trainlint.script.containers import List
from trainlint.script.convert import from_fact
from trainlint.script.evaluator import Evaluator
from trainlint.script.functions import Partial
from trainlint.script.objects import Record
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    External,
    Items,
    Native,
    Unknown,
    Value,
    each,
    is_none,
    options,
)
from trainlint.stacks.core.job import Job, library
from trainlint.stacks.core.logic import all_of, by_default, citing, pick, test, truthy
from trainlint.stacks.torch.dtypes import AUTOCAST, COMPUTE, HALF, DType
from trainlint.stacks.torch.modules import AROUND, Module, Wrapper
from trainlint.stacks.torch.tensors import Tensor, dtype_of

BYPASSES_DDP = "the model is wrapped, but no forward pass has gone through the wrapper"
PEFT_WRAP_POLICY = External("peft.fsdp_auto_wrap_policy")


def world_size(job: Job) -> Value:
    launch = job.plan.launch
    if launch:
        return from_fact(launch.processes)
    return job.setting("num_processes") if job.accelerate else Unknown("no launch command was found", exists=True)


def is_distributed(job: Job) -> Value:
    if job.plan.launch:
        return from_fact(job.plan.launch.distributed)
    if job.accelerate:
        return test(job.setting("distributed_type", default="NO"), lambda kind: kind not in ("NO", False))
    if job.plan.entry.path.endswith(".ipynb") and not job.plan.deepspeed:
        return job.state("spawned", by_default(False, "a notebook is one process"))
    return Unknown("no launch command was found")


@library.function("torch.distributed.get_world_size", "deepspeed:get_world_size")
def _world_size(job: Job, call: Call, name: str) -> Value:
    return world_size(job)


@library.function("torch.distributed.get_rank", "deepspeed:get_rank", "deepspeed:get_local_rank")
def _rank(job: Job, call: Call, name: str) -> Value:
    return Const(0)


@library.function("torch.distributed.is_initialized")
def _initialized(job: Job, call: Call, name: str) -> Value:
    return job.state("process-group", FALSE if is_distributed(job).truth() is False else UNKNOWN)


@library.function("torch.distributed.init_process_group")
def _init_process_group(job: Job, call: Call, name: str) -> None:
    job.note("process-group", TRUE)
    job.note(("feature", "gloo"), test(call.get(0, "backend"), lambda backend: backend == "gloo"))
    explicit = len(call.args) > 1 or call.more_keywords or call.keywords.keys() & {"rank", "store", "init_method"}
    if not explicit and not job.ev.handlers and job.ev.environment["RANK"] is NONE:
        job.note(("feature", "process-group"), job.here(True, "this reads the rank variables", call.span))


def forget_ranks(job: Job, also_known: bool = False) -> None:
    """Something other than the launcher may set the rank variables."""
    for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        if also_known or job.ev.environment[variable] is NONE:
            job.ev.write(job.ev.environment, variable, UNKNOWN)


@library.function(r"^(?!torch\.)\w+\.(.*\.)?(init|setup)_(dist|ddp|process)\w*$", r"^(submitit|idr_torch)\.")
def _foreign_start(job: Job, call: Call, name: str) -> Value:
    forget_ranks(job)
    return job.ev.outside(call, name)


@library.function("torch.multiprocessing.spawn", "accelerate:notebook_launcher")
def _spawn(job: Job, call: Call, name: str) -> None:
    arguments = job.ev.elements(call.get(1, "args", Items()))
    rank = [Const(0)] if name.startswith("torch") else []
    job.note("spawned", Unknown("the script starts its own processes"))
    forget_ranks(job, also_known=True)
    job.ev.call(call.get(0, "fn"), Call([*rank, *arguments.items], site=call.site, more_args=not arguments.exact))


class Engine(Wrapper):
    """A model as a distributed or mixed-precision wrapper runs it."""

    autocast: Value = MISSING
    compute: Value = MISSING

    def call_forward(self, call: Call) -> Value:
        self.job.note(BYPASSES_DDP, FALSE)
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
        self.job.note("ddp.static_graph", self.job.here(True, "the graph is static", call.span))


def use_ddp(job: Job, find_unused: Value, static_graph: Value = FALSE) -> None:
    job.note("ddp.find_unused", truthy(find_unused))
    job.note("ddp.static_graph", truthy(static_graph))


@library.function("torch:DistributedDataParallel")
def _ddp(job: Job, call: Call, name: str) -> Value:
    job.note("sharding", job.here("ddp", "the model is wrapped in DDP", call.span))
    use_ddp(job, call.get(None, "find_unused_parameters", FALSE), call.get(None, "static_graph", FALSE))
    job.note(BYPASSES_DDP, TRUE)
    return Engine(job, name).wrap(call.get(0, "module"))


@library.function("torch:DataParallel")
def _data_parallel(job: Job, call: Call, name: str) -> Value:
    return Engine(job, name).wrap(call.get(0, "module"))


@library.function("torch:convert_sync_batchnorm")
def _same_model(job: Job, call: Call, name: str) -> Value:
    return call.get(0, "module")


@library.function("torch:MixedPrecision", "torch:MixedPrecisionPolicy")
def _policy(job: Job, call: Call, name: str) -> Value:
    policy = Record(job.ev, name)
    policy.slots.update(param_dtype=call.get(0, "param_dtype"), output_dtype=call.get(None, "output_dtype"))
    return policy


def _policy_field(job: Job, policy: Value, name: str) -> Value:
    return each(policy, lambda option: NONE if is_none(option) else job.ev.attribute(option, name))


@library.function("torch:FullyShardedDataParallel")
def _fsdp1(job: Job, call: Call, name: str) -> Value:
    engine = Engine(job, name)
    engine.compute = _policy_field(job, call.get(None, "mixed_precision"), "param_dtype")
    policy = call.get(None, "auto_wrap_policy")
    job.note("sharding", job.here("fsdp1", "the model is wrapped in FSDP", call.span))
    job.note("fsdp.param_dtype", engine.compute)
    job.note("fsdp.wraps_adapters", each(policy, lambda option: _wraps_adapters(job, option, call)))
    return engine.wrap(call.get(0, "module"))


def _wraps_adapters(job: Job, policy: Value, call: Call) -> Value:
    if policy == PEFT_WRAP_POLICY:
        return job.here(True, "peft's wrap policy makes each adapter a unit", call.span)
    function = policy.function if isinstance(policy, Partial) else policy
    by_layer = isinstance(function, External) and function.name.endswith("transformer_auto_wrap_policy")
    return FALSE if by_layer or is_none(policy) else UNKNOWN


@dataclass(slots=True, eq=False)
class _Unit(Value):
    """What FSDP2 does around a sharded module's forward pass."""

    job: Job
    compute: Value
    output: Value

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        module, *arguments = call.args
        assert isinstance(module, Module)
        casts = test(self.compute, lambda dtype: dtype in HALF)
        block = self.job.blocks[-1] if self.job.blocks else None
        if block and module in block.modules and arguments:
            is_fp32 = test(dtype_of(arguments[0]), lambda dtype: dtype is DType.fp32)
            self.job.flag((block.use, "recast_inputs"), all_of(is_fp32, casts))
        arguments = [_recast(argument, pick(casts, self.compute, NONE)) for argument in arguments]
        with ev.within(COMPUTE, pick(casts, self.compute, ev.contexts[COMPUTE])):
            return _recast(module.forward(call.with_args(arguments)), self.output)


def _recast(value: Value, dtype: Value) -> Value:
    if not isinstance(value, Tensor) or is_none(dtype) or test(value.dtype, lambda d: d is DType.integer).truth():
        return value
    return value.like(each(dtype, lambda option: value.dtype if is_none(option) else option))


@library.function("torch:fully_shard")
def _fsdp2(job: Job, call: Call, name: str) -> Value:
    policy, reason = call.get(None, "mp_policy"), Reason("FSDP2 shards this module", call.span)
    compute = citing(_policy_field(job, policy, "param_dtype"), reason)
    job.note("sharding", Const("fsdp2", (reason,)))
    job.note("fsdp.param_dtype", compute)
    job.note("fsdp.wraps_adapters", FALSE)
    given = call.get(0, "module")
    for module in job.ev.elements(given).items if isinstance(given, List) else options(given):
        if isinstance(module, Module):
            job.ev.write(module, AROUND, _Unit(job, compute, _policy_field(job, policy, "output_dtype")))
    return call.get(0, "module")
