"""Turns what an evaluation noted into the plain `Run` that rules read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from trainlint.launch.makers import may_be_made
from trainlint.launch.paths import missing_file
from trainlint.model import (
    Arguments,
    Cast,
    Ddp,
    DeepSpeed,
    DeepSpeedConfig,
    Fact,
    FlashUse,
    Fsdp,
    InsertLine,
    MissingFile,
    Model,
    ModelLoad,
    Problem,
    Refusal,
    RejectedArgument,
    Run,
    Save,
)
from trainlint.script.convert import to_fact
from trainlint.script.process import AbsentConfig, Rejection
from trainlint.script.values import MISSING, NONE, OPEN, Unknown, constant, options, present
from trainlint.stacks.core.job import Job
from trainlint.stacks.core.keywords import check_names
from trainlint.stacks.deepspeed import zero
from trainlint.stacks.run.checkpoint_summary import summarise
from trainlint.stacks.run.features import features_of
from trainlint.stacks.torch.distributed import is_distributed, world_size
from trainlint.stacks.torch.dtypes import float_name
from trainlint.stacks.torch.flash import KernelCall
from trainlint.stacks.torch.optim import PATCHED_SCALER
from trainlint.stacks.torch.step import describe
from trainlint.stacks.transformers.arguments import Arguments as ArgumentsObject
from trainlint.stacks.transformers.identity import StandIn

T = TypeVar("T")

_COMPUTED_DEFAULTS = ("bf16", "fp16", "gradient_checkpointing", "gradient_checkpointing_kwargs", "deepspeed", "fsdp")
NOT_REACHED = "no training step was found"


def assemble(job: Job) -> Run:
    steps = job.ev.step_limit - job.ev.steps_left
    _settle(job)
    plan, launch, ev = job.plan, job.plan.launch, job.ev
    return Run(
        entry=plan.entry,
        launch=launch,
        versions=ev.process.versions,
        gpu=plan.gpu,
        framework=job.framework,
        trains=_trains(job),
        driver=_fact(job, "driver"),
        trainer=_fact(job, "trainer"),
        arguments=_arguments(job),
        accelerate=job.accelerate,
        distributed=to_fact(is_distributed(job), bool),
        processes=to_fact(job.state("processes", world_size(job)), int),
        sharding=_fact(job, "sharding"),
        precision=_fact(job, "precision", float_name),
        grad_scaler=_fact(job, "grad_scaler", bool),
        optimizer=_fact(job, "optimizer"),
        loss_has_grad=_fact(job, "loss_has_grad", bool),
        model=_model(job),
        loads=tuple(_load(job, load, reached) for load, reached in job.records(ModelLoad)),
        checkpointing=summarise(job),
        flash_calls=tuple(
            FlashUse(call.span, reached, _fact(job, ("fp32", call.span), bool))
            for call, reached in job.records(KernelCall)
        ),
        flash_fp32=job.evidenced(_fact(job, "flash_fp32", bool)),
        deepspeed=_deepspeed(job),
        fsdp=Fsdp(
            _fact(job, "fsdp.param_dtype", lambda dtype: dtype and float_name(dtype)),
            _fact(job, "fsdp.wraps_adapters", bool),
            _fact(job, "fsdp.wrap_classes", tuple),
            _fact(job, "fsdp.activation_checkpointing", bool),
        ),
        ddp=Ddp(_fact(job, "ddp.find_unused", bool), _fact(job, "ddp.static_graph", bool)),
        features=features_of(job),
        rejected=tuple(
            replace(item, rejected=_given(item.rejected, reached)) for item, reached in job.records(RejectedArgument)
        ),
        refusals=tuple(replace(item, applies=_given(item.applies, reached)) for item, reached in job.records(Refusal)),
        missing=tuple(_unless_made(job, file) for file in (*(launch.missing if launch else ()), *_missing(job))),
        unreadable=(*(launch.unreadable if launch else ()), *(item for item, got in job.records(Problem) if got.known)),
        unchecked=tuple(dict.fromkeys(_unchecked(job))),
        code=tuple(ev.importer.files),
        complete=job.complete,
        stand_ins=tuple(stand_in.reason for stand_in, _ in job.records(StandIn)),
        out_of_steps=steps > ev.step_limit,
        steps=steps,
    )


def _settle(job: Job) -> None:
    """Fill in what can be told of a run whose training step was not found."""
    job.ev.steps_left = max(job.ev.steps_left, 10_000)
    # A data or reporting script's own flags are none of our business.
    is_job = job.loaded or job.facts["trains"] is not MISSING or is_distributed(job).truth()
    for rejection, reached in list(job.records(Rejection)) if is_job else ():
        check_names(
            job,
            (),
            rejection.name.lstrip("-").replace("-", "_"),
            replace(rejection, certain=rejection.certain and reached.known),
        )
    if job.facts[PATCHED_SCALER] is not MISSING or any("GradScaler." in name for name in job.ev.patches.slots):
        job.note("grad_scaler", Unknown("the script patches the gradient scaler"))
    if job.facts["model"] is MISSING and job.loaded:
        describe(job, job.loaded[-1])
    if job.facts["driver"] is MISSING or (job.plan.deepspeed and constant(job.facts["driver"]) == "torch"):
        known = job.state(zero.KNOWN_TO_TRANSFORMERS, NONE)
        config = zero.read(job, NONE, "json") if job.plan.deepspeed else known
        if isinstance(config, zero.Config):
            job.note("sharding", config.sharding)
            if job.plan.deepspeed:
                zero.hand_to(job, replace(config, parser=None), "trainer")


def _fact(job: Job, key: object, convert: Callable[[Any], Any] = lambda plain: plain) -> Fact[Any]:
    value = job.facts[key]
    if value is MISSING:
        return Fact.unknown(NOT_REACHED if job.facts["trains"] is MISSING else "the files do not say")
    return to_fact(value, convert)


def _given(fact: Fact[T], reached: Fact[bool]) -> Fact[T]:
    """A fact about something that may not happen."""
    return fact if reached.known else replace(fact, open=True, why_unknown=fact.why_unknown or reached.why_unknown)


def _trains(job: Job) -> Fact[bool]:
    if job.facts["trains"] is MISSING and not job.finished:
        return Fact.unknown("the script was not followed to its end")
    return to_fact(job.state("trains"), bool)


def _load(job: Job, load: ModelLoad, reached: Fact[bool]) -> ModelLoad:
    device_map, low_memory = job.evidenced(load.device_map), job.evidenced(load.low_cpu_mem_usage)
    return replace(load, reached=reached, device_map=device_map, low_cpu_mem_usage=low_memory)


def _arguments(job: Job) -> Arguments:
    values: dict[str, Fact[object]] = {}
    args = constant(options(present(job.facts["arguments"]))[0])
    for key in job.facts.slots:
        if isinstance(key, tuple) and key[0] == "argument":
            values[key[1]] = _fact(job, key)
    if not isinstance(args, ArgumentsObject):
        return Arguments(values)
    table = args.table
    # Most fields keep the table's default, which is a fact already.
    untouched = OPEN not in args.slots
    for name in table.names if table else ():
        values[name] = table.default(name) if table and untouched else to_fact(args.value(name))
    for name in (*_COMPUTED_DEFAULTS, *(str(name) for name, _ in args.as_dict().entries())):
        values[name] = to_fact(args.value(name))
    return Arguments(values, args.place)


def _model(job: Job) -> Model:
    def fact(name: str, convert: Callable[[Any], Any] = lambda plain: plain) -> Fact[Any]:
        if job.facts[f"model.{name}"] is MISSING and job.facts["model"] is not MISSING:
            return Fact.unknown("the model is not known from the files")
        return _fact(job, f"model.{name}", convert)

    handle = constant(job.facts["model.handle"])
    return Model(
        name=fact("name", str),
        model_type=fact("model_type", str),
        own_classes=fact("own_classes"),
        stock=fact("stock"),
        hidden_size=fact("hidden_size", int),
        head_size=fact("head_size", int),
        has_config=fact("has_config"),
        dtype=fact("dtype", float_name),
        adapter=fact("adapter"),
        adapter_dtype=fact("adapter_dtype", float_name),
        adapter_rank=fact("adapter_rank", int),
        adapter_call=constant(job.facts["model.adapter_call"]),
        quantization=job.evidenced(fact("quantization", str)),
        quant_storage=fact("quant_storage", str),
        attention=fact("attention", str),
        frozen=fact("frozen", bool),
        trainable_fp16=job.evidenced(fact("trainable_fp16", bool)),
        trainable_bf16=job.evidenced(fact("trainable_bf16", bool)),
        trains_undecayed=fact("trains_undecayed", bool),
        to_input_grads=(InsertLine(handle[0], f"{handle[1]}.enable_input_require_grads()", "before"),)
        if handle
        else (),
    )


def _deepspeed(job: Job) -> DeepSpeed:
    configs = [replace(config, used=_given(config.used, reached)) for config, reached in job.records(DeepSpeedConfig)]
    return DeepSpeed(
        tuple(sorted(configs, key=lambda config: config.loader != "zero.Init")),
        _fact(job, "zero_init", bool),
        _fact(job, "shard_dtype", float_name),
        tuple(replace(cast, reached=reached) for cast, reached in job.records(Cast)),
        tuple(replace(save, reached=reached) for save, reached in job.records(Save)),
    )


def _missing(job: Job) -> Iterator[MissingFile]:
    process, launch = job.ev.process, job.plan.launch
    for absent, reached in job.records(AbsentConfig):
        named = _given(to_fact(absent.named, str), reached)
        if not launch or not launch.cwd_known:
            named = replace(named, open=True, why_unknown="the working directory is not known")
        if found := missing_file(process.workspace, absent.path, named, absent.role, process.root, process.cwd):
            yield found


def _unless_made(job: Job, file: MissingFile) -> MissingFile:
    process, launch = job.ev.process, job.plan.launch
    script = launch.span.path if launch else None
    if not may_be_made(process.workspace, file.path, process.root, process.cwd, script, job.ev.importer.files):
        return file
    return replace(file, named=replace(file.named, open=True, why_unknown="an earlier step may make it"))


def _unchecked(job: Job) -> Iterator[Problem]:
    yield from job.plan.launch.unchecked if job.plan.launch else ()
    yield from job.ev.unchecked
    yield from (problem for problem, reached in job.records(Problem) if not reached.known)
