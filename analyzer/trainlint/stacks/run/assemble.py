"""Turns what an evaluation noted into the plain `Run` that rules read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from trainlint.launch.makers import has_maker
from trainlint.launch.paths import missing_file
from trainlint.model import (
    Arguments,
    Cast,
    Ddp,
    DeepSpeed,
    DeepSpeedConfig,
    Event,
    Fact,
    FlashUse,
    Fsdp,
    InsertLine,
    Lapse,
    MissingFile,
    Model,
    ModelLoad,
    Problem,
    Refusal,
    RejectedArgument,
    Run,
    Save,
    ShardFault,
    Step,
)
from trainlint.model.workload import Workload
from trainlint.script.convert import to_fact
from trainlint.script.evaluator import MAX_STEPS
from trainlint.script.process import AbsentConfig, Rejection
from trainlint.script.values import MISSING, NONE, OPEN, Unknown, constant, options, present
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.keywords import check_names
from trainlint.stacks.core.logic import doubted
from trainlint.stacks.core.state import RunState
from trainlint.stacks.deepspeed import zero
from trainlint.stacks.run.checkpoint_summary import summarise
from trainlint.stacks.run.crashes import crashes_of
from trainlint.stacks.run.features import features_of
from trainlint.stacks.run.lapses import lapses_of, public_act
from trainlint.stacks.run.partial_saves import partial_saves
from trainlint.stacks.run.ranks import rank_faults
from trainlint.stacks.run.reach import reach_of
from trainlint.stacks.torch.acts import Did
from trainlint.stacks.torch.distributed import is_distributed, world_size
from trainlint.stacks.torch.flash import GETS_FP32, KernelCall
from trainlint.stacks.torch.optim import OWN_SCALER, PATCHED_SCALER
from trainlint.stacks.torch.step import describe
from trainlint.stacks.transformers.arguments import ArgumentsObject
from trainlint.stacks.transformers.identity import StandIn

T = TypeVar("T")

_COMPUTED_DEFAULTS = ("bf16", "fp16", "gradient_checkpointing", "gradient_checkpointing_kwargs", "deepspeed", "fsdp")


def assemble(state: RunState) -> Run:
    steps = MAX_STEPS - state.ev.steps_left
    _settle(state)
    plan, launch, ev, fact = state.plan, state.plan.launch, state.ev, state.fact
    trace = tuple(replace(event, what=what) for event in state.trace.events(object) if (what := _public(state, event)))
    trace += tuple(partial_saves(state))
    trace += tuple(lapses_of(state))
    crashes = tuple(crashes_of(state))
    run = Run(
        entry=plan.entry,
        launch=launch,
        versions=ev.process.versions,
        gpu=plan.gpu,
        framework=state.framework,
        trains=_trains(state, trace),
        driver=fact(keys.DRIVER),
        trainer=fact(keys.TRAINER),
        arguments=_arguments(state),
        accelerate=state.accelerate,
        distributed=to_fact(is_distributed(state), bool),
        processes=to_fact(state.get(keys.PROCESSES, world_size(state)), int),
        sharding=fact(keys.SHARDING),
        precision=fact(keys.PRECISION),
        grad_scaler=fact(keys.GRAD_SCALER),
        optimizer=fact(keys.OPTIMIZER),
        loss_has_grad=fact(keys.LOSS_HAS_GRAD),
        model=_model(state),
        workload=_workload(state),
        loads=_select(trace, ModelLoad),
        checkpointing=summarise(state),
        flash_calls=_select(trace, FlashUse),
        flash_fp32=state.evidenced(fact(keys.FLASH_FP32)),
        deepspeed=DeepSpeed(
            tuple(sorted(_select(trace, DeepSpeedConfig), key=lambda config: config.loader != "zero.Init")),
            fact(keys.ZERO_INIT),
            fact(keys.SHARD_DTYPE),
            _select(trace, Cast),
            _select(trace, Save),
        ),
        fsdp=Fsdp(
            fact(keys.FSDP_PARAM_DTYPE),
            fact(keys.FSDP_WRAPS_ADAPTERS),
            fact(keys.FSDP_WRAP_CLASSES),
            fact(keys.FSDP_ACTIVATION_CHECKPOINTING),
        ),
        ddp=Ddp(fact(keys.DDP_FIND_UNUSED), fact(keys.DDP_STATIC_GRAPH)),
        features=features_of(state),
        rejected=_select(trace, RejectedArgument),
        refusals=_select(trace, Refusal),
        missing=tuple(_unless_made(state, file) for file in (*(launch.missing if launch else ()), *_missing(state))),
        unreadable=(
            *(launch.unreadable if launch else ()),
            *(event.what for event in state.trace.events(Problem) if event.reached.known),
        ),
        unchecked=tuple(dict.fromkeys(_unchecked(state))),
        code=tuple(ev.importer.files),
        complete=state.complete,
        stand_ins=tuple(stand_in.reason for stand_in in state.trace.of(StandIn)),
        trace=trace,
        crashes=crashes,
        rank_faults=rank_faults(state),
        out_of_steps=steps > MAX_STEPS,
        steps=steps,
    )
    return replace(run, reach=reach_of(state, run))


def _public(state: RunState, event: Event[Any]) -> object:
    """What rules see of an event, with the doubt of getting there; None where it only serves the evaluation."""
    what, reached = event.what, event.reached
    match what:
        case ModelLoad():
            device_map, low_memory = state.evidenced(what.device_map), state.evidenced(what.low_cpu_mem_usage)
            return replace(what, reached=reached, device_map=device_map, low_cpu_mem_usage=low_memory)
        case KernelCall():
            return FlashUse(what.span, reached, state.fact(GETS_FP32.of(what.span)))
        case RejectedArgument():
            return replace(what, rejected=_given(what.rejected, reached))
        case Refusal() | ShardFault():
            return replace(what, applies=_given(what.applies, reached))
        case DeepSpeedConfig():
            return replace(what, used=_given(what.used, reached))
        case Did():
            return public_act(what)
        case Cast() | Save():
            return replace(what, reached=reached)
    return what if isinstance(what, Step) else None


def _select(trace: Sequence[Event[object]], kind: type[T]) -> tuple[T, ...]:
    return tuple(event.what for event in trace if isinstance(event.what, kind))


def _settle(state: RunState) -> None:
    """Fill in what can only be told at the end, or of a run whose training step was not found."""
    state.ev.steps_left = max(state.ev.steps_left, 10_000)
    if (launch := state.plan.launch) and launch.trainer:
        from trainlint.stacks.frameworks import unmodelled

        unmodelled.describe(state, launch)
    # A data or reporting script's own flags are none of our business.
    is_job = state.loaded or state[keys.TRAINS] is not MISSING or is_distributed(state).truth()
    for event in state.trace.events(Rejection) if is_job else ():
        rejection = replace(event.what, certain=event.what.certain and event.reached.known)
        check_names(state, (), rejection.name.lstrip("-").replace("-", "_"), rejection)
    # Under accumulation, only some turns of the loop unscale.
    steps = {event.what for event in state.trace.events(Step) if event.reached.known or event.loops}
    unscales = not steps.isdisjoint((Step.UNSCALE, Step.FUSED_UNSCALE))
    if state[PATCHED_SCALER] is not MISSING or any("GradScaler." in name for name in state.ev.patches.slots):
        state.note(keys.GRAD_SCALER, Unknown("the script patches the gradient scaler"))
    elif state[OWN_SCALER] is not MISSING and not unscales:
        state.note(keys.GRAD_SCALER, doubted(state.get(keys.GRAD_SCALER), "nothing is seen to unscale"))
    if state[keys.MODEL] is MISSING and state.loaded:
        describe(state, state.loaded[-1])
    if state[keys.DRIVER] is MISSING or (state.plan.deepspeed and constant(state[keys.DRIVER]) == "torch"):
        known = state.get(zero.KNOWN_TO_TRANSFORMERS, NONE)
        config = zero.read(state, NONE, "json") if state.plan.deepspeed else known
        if isinstance(config, zero.Config):
            state.note(keys.SHARDING, config.sharding)
            if state.plan.deepspeed:
                zero.hand_to(state, replace(config, parser=None), "trainer")


def _given(fact: Fact[T], reached: Fact[bool]) -> Fact[T]:
    """A fact about something that may not happen."""
    return fact if reached.known else replace(fact, open=True, why_unknown=fact.why_unknown or reached.why_unknown)


def _trains(state: RunState, trace: Sequence[Event[object]]) -> Fact[bool]:
    if state[keys.TRAINS] is MISSING and any(lapse.kind == "no-backward" for lapse in _select(trace, Lapse)):
        return Fact.maybe(True, "an optimizer steps, but no backward pass was found")
    if state[keys.TRAINS] is MISSING and state[keys.STOP] is not MISSING:
        return Fact.unknown("the script was not followed to its end")
    return to_fact(state.get(keys.TRAINS), bool)


def _arguments(state: RunState) -> Arguments:
    values = {name: state.fact(keys.ARGUMENT.of(name)) for name in state.subjects(keys.ARGUMENT)}
    alternatives = [constant(option) for option in options(present(state[keys.ARGUMENTS]))]
    objects = [args for args in alternatives if isinstance(args, ArgumentsObject)]
    if not objects:
        return Arguments(values)
    first, table = objects[0], objects[0].table
    # Most fields keep the table's default, which is a fact already.
    untouched = all(OPEN not in args.slots and args.key == first.key for args in objects)
    given = [*_COMPUTED_DEFAULTS, *(str(name) for args in objects for name, _ in args.as_dict().entries())]
    if table and untouched:
        values |= {name: table.default(name) for name in table.names}
    for name in dict.fromkeys([*(table.names if table and not untouched else ()), *given]):
        values[name] = to_fact(state.merged([args.value(name) for args in objects]))
    return Arguments(values, first.place)


def _model(state: RunState) -> Model:
    def fact(key: Key[T]) -> Fact[T]:
        is_unseen = state[key] is MISSING and state[keys.MODEL] is not MISSING
        return Fact.unknown("the model is not known from the files") if is_unseen else state.fact(key)

    handle = constant(state[keys.MODEL_HANDLE])
    hook = (InsertLine(handle[0], f"{handle[1]}.enable_input_require_grads()", "before"),) if handle else ()
    return Model(
        name=fact(keys.MODEL_NAME),
        model_type=fact(keys.MODEL_TYPE),
        own_classes=fact(keys.MODEL_OWN_CLASSES),
        stock=fact(keys.MODEL_STOCK),
        hidden_size=fact(keys.MODEL_HIDDEN_SIZE),
        head_size=fact(keys.MODEL_HEAD_SIZE),
        has_config=fact(keys.MODEL_HAS_CONFIG),
        dtype=fact(keys.MODEL_DTYPE),
        adapter=fact(keys.MODEL_ADAPTER),
        adapter_dtype=fact(keys.MODEL_ADAPTER_DTYPE),
        adapter_rank=fact(keys.MODEL_ADAPTER_RANK),
        adapter_call=constant(state[keys.MODEL_ADAPTER_CALL]),
        quantization=state.evidenced(fact(keys.MODEL_QUANTIZATION)),
        quant_storage=fact(keys.MODEL_QUANT_STORAGE),
        attention=fact(keys.MODEL_ATTENTION),
        frozen=fact(keys.MODEL_FROZEN),
        trainable_fp16=state.evidenced(fact(keys.MODEL_TRAINABLE_FP16)),
        trainable_bf16=state.evidenced(fact(keys.MODEL_TRAINABLE_BF16)),
        trains_undecayed=fact(keys.MODEL_TRAINS_UNDECAYED),
        to_input_grads=hook,
    )


def _workload(state: RunState) -> Workload | None:
    if state[keys.MODEL_LOAD] is MISSING:
        return None
    from trainlint.stacks.run.workload import workload_of

    return workload_of(state)


def _missing(state: RunState) -> Iterator[MissingFile]:
    process, launch = state.ev.process, state.plan.launch
    cwd = constant(process.cwd) or process.started_in
    for event in state.trace.events(AbsentConfig):
        absent, named = event.what, _given(to_fact(event.what.named, str), event.reached)
        if not launch or not (launch.cwd_known or named.value in launch.fixed_paths):
            named = replace(named, open=True, why_unknown="the working directory is not known")
        if found := missing_file(process.workspace, absent.path, named, absent.role, process.root, cwd):
            yield found


def _unless_made(state: RunState, file: MissingFile) -> MissingFile:
    process, launch = state.ev.process, state.plan.launch
    if not has_maker(process.workspace, file.path, process.root, launch, state.ev.importer.files):
        return file
    return replace(file, named=replace(file.named, open=True, why_unknown="an earlier step may make it"))


def _unchecked(state: RunState) -> Iterator[Problem]:
    yield from state.plan.launch.unchecked if state.plan.launch else ()
    yield from state.ev.unchecked
    yield from (event.what for event in state.trace.events(Problem) if not event.reached.known)
    yield from state.fact(keys.STOP).values
