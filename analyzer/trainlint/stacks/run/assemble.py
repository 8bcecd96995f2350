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
from trainlint.stacks.core.keywords import check_names
from trainlint.stacks.core.state import RunState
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


def assemble(state: RunState) -> Run:
    steps = state.ev.step_limit - state.ev.steps_left
    _settle(state)
    plan, launch, ev = state.plan, state.plan.launch, state.ev
    return Run(
        entry=plan.entry,
        launch=launch,
        versions=ev.process.versions,
        gpu=plan.gpu,
        framework=state.framework,
        trains=_trains(state),
        driver=_fact(state, "driver"),
        trainer=_fact(state, "trainer"),
        arguments=_arguments(state),
        accelerate=state.accelerate,
        distributed=to_fact(is_distributed(state), bool),
        processes=to_fact(state.fact("processes", world_size(state)), int),
        sharding=_fact(state, "sharding"),
        precision=_fact(state, "precision", float_name),
        grad_scaler=_fact(state, "grad_scaler", bool),
        optimizer=_fact(state, "optimizer"),
        loss_has_grad=_fact(state, "loss_has_grad", bool),
        model=_model(state),
        loads=tuple(_load(state, load, reached) for load, reached in state.records(ModelLoad)),
        checkpointing=summarise(state),
        flash_calls=tuple(
            FlashUse(call.span, reached, _fact(state, ("fp32", call.span), bool))
            for call, reached in state.records(KernelCall)
        ),
        flash_fp32=state.evidenced(_fact(state, "flash_fp32", bool)),
        deepspeed=_deepspeed(state),
        fsdp=Fsdp(
            _fact(state, "fsdp.param_dtype", lambda dtype: dtype and float_name(dtype)),
            _fact(state, "fsdp.wraps_adapters", bool),
            _fact(state, "fsdp.wrap_classes", tuple),
            _fact(state, "fsdp.activation_checkpointing", bool),
        ),
        ddp=Ddp(_fact(state, "ddp.find_unused", bool), _fact(state, "ddp.static_graph", bool)),
        features=features_of(state),
        rejected=tuple(
            replace(item, rejected=_given(item.rejected, reached)) for item, reached in state.records(RejectedArgument)
        ),
        refusals=tuple(
            replace(item, applies=_given(item.applies, reached)) for item, reached in state.records(Refusal)
        ),
        missing=tuple(_unless_made(state, file) for file in (*(launch.missing if launch else ()), *_missing(state))),
        unreadable=(
            *(launch.unreadable if launch else ()),
            *(item for item, got in state.records(Problem) if got.known),
        ),
        unchecked=tuple(dict.fromkeys(_unchecked(state))),
        code=tuple(ev.importer.files),
        complete=state.complete,
        stand_ins=tuple(stand_in.reason for stand_in, _ in state.records(StandIn)),
        out_of_steps=steps > ev.step_limit,
        steps=steps,
    )


def _settle(state: RunState) -> None:
    """Fill in what can be told of a run whose training step was not found."""
    state.ev.steps_left = max(state.ev.steps_left, 10_000)
    # A data or reporting script's own flags are none of our business.
    is_job = state.loaded or state.facts["trains"] is not MISSING or is_distributed(state).truth()
    for rejection, reached in list(state.records(Rejection)) if is_job else ():
        check_names(
            state,
            (),
            rejection.name.lstrip("-").replace("-", "_"),
            replace(rejection, certain=rejection.certain and reached.known),
        )
    if state.facts[PATCHED_SCALER] is not MISSING or any("GradScaler." in name for name in state.ev.patches.slots):
        state.note("grad_scaler", Unknown("the script patches the gradient scaler"))
    if state.facts["model"] is MISSING and state.loaded:
        describe(state, state.loaded[-1])
    if state.facts["driver"] is MISSING or (state.plan.deepspeed and constant(state.facts["driver"]) == "torch"):
        known = state.fact(zero.KNOWN_TO_TRANSFORMERS, NONE)
        config = zero.read(state, NONE, "json") if state.plan.deepspeed else known
        if isinstance(config, zero.Config):
            state.note("sharding", config.sharding)
            if state.plan.deepspeed:
                zero.hand_to(state, replace(config, parser=None), "trainer")


def _fact(state: RunState, key: object, convert: Callable[[Any], Any] = lambda plain: plain) -> Fact[Any]:
    value = state.facts[key]
    if value is MISSING:
        return Fact.unknown(NOT_REACHED if state.facts["trains"] is MISSING else "the files do not say")
    return to_fact(value, convert)


def _given(fact: Fact[T], reached: Fact[bool]) -> Fact[T]:
    """A fact about something that may not happen."""
    return fact if reached.known else replace(fact, open=True, why_unknown=fact.why_unknown or reached.why_unknown)


def _trains(state: RunState) -> Fact[bool]:
    if state.facts["trains"] is MISSING and not state.finished:
        return Fact.unknown("the script was not followed to its end")
    return to_fact(state.fact("trains"), bool)


def _load(state: RunState, load: ModelLoad, reached: Fact[bool]) -> ModelLoad:
    device_map, low_memory = state.evidenced(load.device_map), state.evidenced(load.low_cpu_mem_usage)
    return replace(load, reached=reached, device_map=device_map, low_cpu_mem_usage=low_memory)


def _arguments(state: RunState) -> Arguments:
    values: dict[str, Fact[object]] = {}
    args = constant(options(present(state.facts["arguments"]))[0])
    for key in state.facts.slots:
        if isinstance(key, tuple) and key[0] == "argument":
            values[key[1]] = _fact(state, key)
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


def _model(state: RunState) -> Model:
    def fact(name: str, convert: Callable[[Any], Any] = lambda plain: plain) -> Fact[Any]:
        if state.facts[f"model.{name}"] is MISSING and state.facts["model"] is not MISSING:
            return Fact.unknown("the model is not known from the files")
        return _fact(state, f"model.{name}", convert)

    handle = constant(state.facts["model.handle"])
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
        adapter_call=constant(state.facts["model.adapter_call"]),
        quantization=state.evidenced(fact("quantization", str)),
        quant_storage=fact("quant_storage", str),
        attention=fact("attention", str),
        frozen=fact("frozen", bool),
        trainable_fp16=state.evidenced(fact("trainable_fp16", bool)),
        trainable_bf16=state.evidenced(fact("trainable_bf16", bool)),
        trains_undecayed=fact("trains_undecayed", bool),
        to_input_grads=(InsertLine(handle[0], f"{handle[1]}.enable_input_require_grads()", "before"),)
        if handle
        else (),
    )


def _deepspeed(state: RunState) -> DeepSpeed:
    configs = [replace(config, used=_given(config.used, reached)) for config, reached in state.records(DeepSpeedConfig)]
    return DeepSpeed(
        tuple(sorted(configs, key=lambda config: config.loader != "zero.Init")),
        _fact(state, "zero_init", bool),
        _fact(state, "shard_dtype", float_name),
        tuple(replace(cast, reached=reached) for cast, reached in state.records(Cast)),
        tuple(replace(save, reached=reached) for save, reached in state.records(Save)),
    )


def _missing(state: RunState) -> Iterator[MissingFile]:
    process, launch = state.ev.process, state.plan.launch
    for absent, reached in state.records(AbsentConfig):
        named = _given(to_fact(absent.named, str), reached)
        if not launch or not launch.cwd_known:
            named = replace(named, open=True, why_unknown="the working directory is not known")
        if found := missing_file(process.workspace, absent.path, named, absent.role, process.root, process.cwd):
            yield found


def _unless_made(state: RunState, file: MissingFile) -> MissingFile:
    process, launch = state.ev.process, state.plan.launch
    script = launch.span.path if launch else None
    if not may_be_made(process.workspace, file.path, process.root, process.cwd, script, state.ev.importer.files):
        return file
    return replace(file, named=replace(file.named, open=True, why_unknown="an earlier step may make it"))


def _unchecked(state: RunState) -> Iterator[Problem]:
    yield from state.plan.launch.unchecked if state.plan.launch else ()
    yield from state.ev.unchecked
    yield from (problem for problem, reached in state.records(Problem) if not reached.known)
