"""accelerate: turns the launcher's settings into DDP, DeepSpeed or FSDP, for Trainer and for a script's own loop."""

from __future__ import annotations

from dataclasses import dataclass, field

from trainlint.model import Loader, Reason, Step
from trainlint.script.containers import Dict
from trainlint.script.objects import Instance, Record, Slot
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Items,
    Unknown,
    Value,
    constant,
    doubt_of,
    each,
    is_none,
    options,
    or_else,
    reasons_of,
)
from trainlint.stacks.accelerate import fsdp, prepare_checks
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.keywords import check_keywords
from trainlint.stacks.core.logic import all_of, by_default, convert, doubted, negation, only_if, pick, test, truthy
from trainlint.stacks.core.state import Modelled, RunState, library
from trainlint.stacks.deepspeed import zero
from trainlint.stacks.deepspeed.engine import start_engine
from trainlint.stacks.torch.acts import MANAGED, did
from trainlint.stacks.torch.distributed import Engine, is_distributed, is_first, rank, use_ddp, world_size
from trainlint.stacks.torch.dtypes import AUTOCAST, HALF, DType, named
from trainlint.stacks.torch.fsdp import Flattened
from trainlint.stacks.torch.functions import Setting
from trainlint.stacks.torch.gradients import CLIPPED
from trainlint.stacks.torch.modules import Module, without_engine
from trainlint.stacks.torch.optim import Optimizer, Scaler, note_optimizer, save_by_config, save_raw
from trainlint.stacks.torch.step import backward, describe
from trainlint.stacks.torch.tensors import NUMBER

FULL_PRECISION = by_default(DType.fp32, "no mixed precision is chosen")
EXPORTED_PRECISION = Key("the precision of the TrainingArguments built last", keys.float_name)


def distributed_type(state: RunState) -> Value:
    """ "NO", "MULTI_GPU", "DEEPSPEED" or "FSDP", as the launch sets it."""
    by_launcher = convert(is_distributed(state), lambda distributed: "MULTI_GPU" if distributed else "NO")
    for variable, kind in (("ACCELERATE_USE_DEEPSPEED", "DEEPSPEED"), ("ACCELERATE_USE_FSDP", "FSDP")):
        if str(constant(state.ev.environment[variable])).lower() == "true":
            return Const(kind, reasons_of(state.ev.environment[variable]))

    def settle(kind: Value) -> Value:
        plain = constant(kind)
        return kind if plain in ("DEEPSPEED", "FSDP") or isinstance(kind, Unknown) else by_launcher

    return each(state.setting("distributed_type"), settle)


def as_precision(name: Value) -> Value:
    return convert(name, lambda text: named(str(text)) or DType.fp32)


def launch_precision(state: RunState) -> Value:
    chosen = or_else(state.ev.environment["ACCELERATE_MIXED_PRECISION"], state.setting("mixed_precision"))
    return each(chosen, lambda name: FULL_PRECISION if is_none(name) else as_precision(name))


def _launcher_is_unseen(state: RunState) -> bool:
    return not (state.plan.launch or state.accelerate or (state.plan.file or "").endswith(".ipynb"))


def _default_precision(state: RunState) -> Value:
    """That of an `Accelerator` which is given none. Its launcher is the usual place to choose one."""
    launched = launch_precision(state)
    if launched is FULL_PRECISION and _launcher_is_unseen(state):
        launched = doubted(launched, "no launch command says whether precision is mixed")
    if (exported := state[EXPORTED_PRECISION]) is MISSING:
        return launched
    # Read in training_args.py: 4.34.1 to 4.57.6 set ACCELERATE_MIXED_PRECISION, and 5.0.0 does not.
    chosen = each(exported, lambda dtype: launched if dtype is MISSING or constant(dtype) is DType.fp32 else dtype)
    return pick(state.since("transformers", "5"), launched, chosen)


def launch_deepspeed(state: RunState, overrides: dict[str, Value] | None = None) -> Value:
    """The config that accelerate's own DeepSpeed settings, or a plugin's arguments, stand for."""

    def setting(name: str, default: object = None) -> Value:
        given = (overrides or {}).get(name, NONE)
        found = state.setting("deepspeed_config", name) if is_none(given) else given
        # A flag on the command is taken to stand, though a default config outside the project could replace it.
        return by_default(default, "accelerate's default") if is_none(found) or _unread(state, found, name) else found

    file = setting("deepspeed_config_file")
    stage = setting("zero_stage", 2)
    if file.truth() is not False and constant(file) != "none":
        config = zero.read(state, file, "json")
    else:
        offloads = [(f"offload_{what}", setting(f"offload_{what}_device", "none")) for what in ("optimizer", "param")]
        block = Dict([("stage", stage), *((key, Dict([("device", device)])) for key, device in offloads)])
        block.slots["stage3_gather_16bit_weights_on_model_save"] = setting("zero3_save_16bit_model", False)
        settings = Dict([(key, Const("auto")) for key in ("train_batch_size", "train_micro_batch_size_per_gpu")])
        settings.slots.update(
            (key, setting(key, "auto")) for key in ("gradient_accumulation_steps", "gradient_clipping")
        )
        settings.slots.update(
            zero_optimization=block, **{half: Dict([("enabled", Const("auto"))]) for half in ("fp16", "bf16")}
        )
        config = (
            zero.read(state, Const(state.plan.deepspeed), "json")
            if state.plan.deepspeed
            else zero.Config(settings, generated=True)
        )
    flag = setting("zero3_init_flag")
    # Whether a false flag keeps transformers from partitioning differs between accelerate's releases.
    initialises = Unknown("zero3_init_flag is off") if str(constant(flag)).lower() == "false" else TRUE
    return zero.amended(config, from_accelerate=True, filled=True, initialises=initialises)


def _unread(state: RunState, found: Value, name: str) -> bool:
    block = state.accelerate.get("deepspeed_config") if state.accelerate else None
    by_flags = block is not None and block.entries.keys() & {"zero_stage", "deepspeed_config_file"}
    return isinstance(found, Unknown) and bool(by_flags) and block is not None and name not in block.entries


@dataclass
class Strategy:
    """How a trainer, or an `Accelerator`, was told to distribute."""

    loader: Loader
    precision: Value
    deepspeed: Value = NONE
    fsdp: Value = NONE
    """An `fsdp.FsdpSettings`, or None."""
    find_unused: Value = FALSE
    static_graph: Value = FALSE
    reasons: tuple[Reason, ...] = field(default=())


def distribute(state: RunState, model: Value, strategy: Strategy) -> Value:
    """Wrap the model as the strategy says, and note the facts that follow."""

    def with_deepspeed(config: Value) -> Value:
        if isinstance(config, zero.Config):
            zero.hand_to(state, config, strategy.loader)
            precision = each(strategy.precision, lambda asked: asked if constant(asked) in HALF else config.precision)
            return start_engine(state, model, config, precision)
        return state.ev.for_each(strategy.fsdp, lambda settings: with_fsdp(settings, config))

    def with_fsdp(settings: Value, config: Value) -> Value:
        engine = (Flattened if isinstance(settings, fsdp.FsdpSettings) else Engine)(state, "accelerate.Prepared")
        engine.autocast = convert(strategy.precision, lambda dtype: dtype if dtype in HALF else None)
        state.note(keys.PRECISION, strategy.precision)
        if isinstance(settings, fsdp.FsdpSettings):
            engine.compute = fsdp.shard(state, model, settings, strategy, engine)
        elif isinstance(config, Unknown) or isinstance(settings, Unknown):
            _distribute_somehow(state, strategy, Unknown(doubt_of(config, settings)))
            engine.autocast = engine.compute = UNKNOWN
        else:
            _replicate(state, strategy)
        describe(state, model)
        return engine.wrap_in_place(model)

    return state.ev.for_each(strategy.deepspeed, with_deepspeed)


def _distribute_somehow(state: RunState, strategy: Strategy, unknown: Unknown) -> None:
    def sharded() -> None:
        state.note(keys.SHARDING, unknown)
        state.note(keys.GRAD_SCALER, FALSE)
        use_ddp(state, FALSE)

    launch = state.plan.launch
    if launch and launch.launcher == "accelerate" and "config_file" not in launch.options:
        # Most default configs are plain, which is evidence enough for a warning.
        state.ev.paths.branch([lambda: _replicate(state, strategy), sharded], unknown.why)
    else:
        sharded()
        state.note(
            keys.GRAD_SCALER, only_if(test(strategy.precision, lambda dtype: dtype is DType.fp16), UNKNOWN, FALSE)
        )


def _replicate(state: RunState, strategy: Strategy) -> None:
    state.note(keys.SHARDING, convert(is_distributed(state), lambda distributed: "ddp" if distributed else "none"))
    state.note(keys.GRAD_SCALER, test(strategy.precision, lambda dtype: dtype is DType.fp16))
    use_ddp(state, strategy.find_unused, strategy.static_graph)


def chosen_by_launch(state: RunState, kind: str, make: Value) -> Value:
    """`make` where the launch selects this distributed type, None where it selects another."""
    selected = distributed_type(state)
    # With no launch command, a script is judged by its own settings.
    if not state.plan.launch and not state.accelerate:
        return NONE
    if isinstance(selected, Unknown) and not state.accelerate:
        return NONE
    return each(
        selected, lambda option: option if isinstance(option, Unknown) else make if constant(option) == kind else NONE
    )


def deepspeed_of_launch(state: RunState) -> Value:
    selected = constant(distributed_type(state)) == "DEEPSPEED"
    return chosen_by_launch(state, "DEEPSPEED", launch_deepspeed(state) if selected else UNKNOWN)


def fsdp_of_launch(state: RunState) -> Value:
    return chosen_by_launch(state, "FSDP", fsdp.FsdpSettings.of_launch(state))


class State(Modelled):
    """What `Accelerator`, `PartialState` and a Trainer's arguments tell about the process."""

    def get_is_main_process(self) -> Value:
        return is_first(self.state)

    def get_is_local_main_process(self) -> Value:
        return is_first(self.state, is_local=True)

    def get_process_index(self) -> Value:
        return rank(self.state)

    def get_local_process_index(self) -> Value:
        return rank(self.state, is_local=True)

    # As the state that a Trainer's callbacks are given has them.
    get_is_world_process_zero, get_is_local_process_zero = get_is_main_process, get_is_local_main_process

    def get_num_processes(self) -> Value:
        return world_size(self.state)

    def get_device(self) -> Value:
        return NUMBER

    def get_distributed_type(self) -> Value:
        return distributed_type(self.state)

    def fallback(self, name: str) -> Value:
        return UNKNOWN


class Accelerator(State):
    accumulation = Slot[Value](UNKNOWN)

    def __init__(self, state: RunState, base: str = "") -> None:
        super().__init__(state, base)
        self.strategy = Strategy("accelerate", UNKNOWN, UNKNOWN)

    def call___init__(self, call: Call) -> None:
        state, asked = self.state, call.get(None, "mixed_precision")
        check_keywords(state, "accelerate.Accelerator", call)
        precision = each(asked, lambda name: _default_precision(state) if is_none(name) else as_precision(name))
        others = (call.get(None, name) for name in ("deepspeed_plugins", "megatron_lm_plugin"))
        plugin = call.get(None, "deepspeed_plugin") if all(map(is_none, others)) else UNKNOWN
        config = each(
            plugin,
            lambda p: deepspeed_of_launch(state) if is_none(p) else p["config"] if isinstance(p, Record) else UNKNOWN,
        )
        if state.plan.deepspeed:
            config = launch_deepspeed(state)
        sharded = each(
            call.get(None, "fsdp_plugin"),
            lambda p: fsdp_of_launch(state) if is_none(p) else fsdp.FsdpSettings(state, UNKNOWN),
        )
        self.strategy = Strategy("accelerate", precision, zero.amended(config, wanted=precision), sharded)
        for handler in self.ev.elements(call.get(None, "kwargs_handlers", Items())).items:
            if not isinstance(handler, Record):
                self.strategy.find_unused = self.strategy.find_unused if self.strategy.find_unused.truth() else UNKNOWN
            elif handler.base.endswith("DistributedDataParallelKwargs"):
                self.strategy.find_unused = or_else(handler["find_unused_parameters"], FALSE)
                self.strategy.static_graph = or_else(handler["static_graph"], FALSE)
        if not is_none(config):
            state.note(zero.KNOWN_TO_TRANSFORMERS, self.strategy.deepspeed)
        if state[keys.HAS_ARGUMENTS].truth() and not call.args and not call.keywords:
            state.note(keys.feature("late-accelerator"), state.here(True, "a bare Accelerator is built", call.span))
        accumulation = call.get(None, "gradient_accumulation_steps", by_default(1, "accelerate's default"))
        if (
            not isinstance(config, zero.Config)
            and "ACCELERATE_GRADIENT_ACCUMULATION_STEPS" not in self.ev.environment.slots
        ):
            self.accumulation = accumulation if is_none(call.get(None, "gradient_accumulation_plugin")) else UNKNOWN
        state.note(
            keys.ARGUMENT.of("gradient_accumulation_steps"),
            state.get(keys.ARGUMENT.of("gradient_accumulation_steps"), accumulation),
        )

    def get_state(self) -> Value:
        return self

    def get_mixed_precision(self) -> Value:
        return convert(self.strategy.precision, lambda dtype: dtype.name if dtype in HALF else "no")

    def get_distributed_type(self) -> Value:
        return Const("DEEPSPEED") if isinstance(self.strategy.deepspeed, zero.Config) else distributed_type(self.state)

    def get_deepspeed_plugin(self) -> Value:
        def plugin(config: Value) -> Value:
            return plugin_of(self.state, config) if isinstance(config, zero.Config) else config

        if is_none(self.strategy.deepspeed) and _launcher_is_unseen(self.state):
            return doubted(NONE, "no launch command says whether DeepSpeed is used")
        return each(self.strategy.deepspeed, plugin)

    def get_scaler(self) -> Value:
        return pick(test(self.strategy.precision, lambda dtype: dtype is DType.fp16), Scaler(self.state), NONE)

    def get_fsdp_plugin(self) -> Value:
        return each(self.strategy.fsdp, lambda s: fsdp.Plugin(self.state) if isinstance(s, fsdp.FsdpSettings) else s)

    def get_sync_gradients(self) -> Value:
        return TRUE

    def call_prepare(self, call: Call) -> Value:
        prepared = [self._prepare(argument, call) for argument in call.args]
        return prepared[0] if len(prepared) == 1 else Items(tuple(prepared), call.more_args)

    call_prepare_model = call_prepare

    def _prepare(self, item: Value, call: Call) -> Value:
        state = self.state
        is_model = any(isinstance(option, Module) for option in options(item))
        unknown_model = item is call.args[0] and isinstance(item, Unknown) and len(call.args) > 1
        if is_model and (state[keys.DRIVER].truth() or call.get(None, "evaluation_mode").truth()):
            item.escape(self.ev)
            engine = Engine(state, "accelerate.Prepared")
            is_plain = is_none(self.strategy.deepspeed) and is_none(self.strategy.fsdp)
            engine.autocast = self._autocast if is_plain else UNKNOWN
            return engine.wrap_in_place(item)
        if not (is_model or unknown_model) or state[keys.DRIVER].truth():
            return item
        state.note(keys.DRIVER, state.here("accelerate", "accelerate prepares the model", call.span))
        note_optimizer(
            state, next((a for a in call.args if any(isinstance(o, Optimizer) for o in options(a))), UNKNOWN)
        )
        if isinstance(self.strategy.deepspeed, zero.Config):
            prepare_checks.check(state, self.strategy.deepspeed, call)
        return distribute(state, item, self.strategy)

    def call_save(self, call: Call) -> None:
        save_raw(self.state, call.get(0, "obj"), "accelerator.save", call)

    def call_backward(self, call: Call) -> Value:
        # Under DeepSpeed, this call also steps the optimizer and the scheduler, and clears the gradients.
        self.state.note(MANAGED, truthy(self.get_deepspeed_plugin()))
        return backward(self.state, call.get(0, "loss"), call, self.state.get(keys.GRAD_SCALER), self.accumulation)

    def get_gradient_accumulation_steps(self) -> Value:
        return self.accumulation

    def call_unscale_gradients(self, call: Call) -> Value:
        self.ev.step(Step.UNSCALE)
        did(self.ev, "unscale")
        return UNKNOWN

    def call_clip_grad_norm_(self, call: Call) -> Value:
        self.state.note(CLIPPED, TRUE)
        return self.call_unscale_gradients(call)

    call_clip_grad_value_ = call_clip_grad_norm_

    def call_accumulate(self, call: Call) -> Value:
        self.state.note(keys.feature("accumulate"), self.state.here(True, "gradients are accumulated", call.span))
        return SOMETHING

    @property
    def _autocast(self) -> Value:
        native = all_of(negation(self.strategy.deepspeed), test(self.strategy.precision, lambda dtype: dtype in HALF))
        return pick(native, self.strategy.precision, NONE)

    def call_autocast(self, call: Call) -> Value:
        return Setting(AUTOCAST, self._autocast)

    def call_unwrap_model(self, call: Call) -> Value:
        return without_engine(call.get(0, "model"))

    def call_save_model(self, call: Call) -> Value:
        return save_by_config(self.state, "accelerator.save_model", call)

    def call_get_state_dict(self, call: Call) -> Value:
        return save_by_config(self.state, "get_state_dict", call)


def plugin_of(state: RunState, config: Value) -> Record:
    plugin = Record(state.ev, "accelerate.DeepSpeedPlugin")
    plugin.complete = False
    plugin.slots["config"] = config
    if isinstance(config, zero.Config):
        plugin.slots.update(deepspeed_config=config.settings, zero_stage=config.get("zero_optimization", "stage"))
    return plugin


@library.function("accelerate:DeepSpeedPlugin")
def _deepspeed_plugin(state: RunState, call: Call, name: str) -> Value:
    return plugin_of(
        state, launch_deepspeed(state, {**call.keywords, "deepspeed_config_file": call.get(0, "hf_ds_config")})
    )


@library.class_("accelerate:Accelerator")
def _accelerator(state: RunState, name: str) -> Instance:
    return Accelerator(state, name)


@library.function("accelerate:PartialState")
def _state(state: RunState, call: Call, name: str) -> Value:
    return State(state, name)


@library.function("accelerate:AcceleratorState")
def _shared_state(state: RunState, call: Call, name: str) -> Value:
    shared = State(state, name)
    shared.slots["deepspeed_plugin"] = each(
        state.get(zero.KNOWN_TO_TRANSFORMERS, NONE),
        lambda c: plugin_of(state, c) if isinstance(c, zero.Config) else c,
    )
    return shared


@library.class_(r"^accelerate\.(.*\.)?\w+Kwargs$")
def _handler(state: RunState, name: str) -> Instance:
    return Record(state.ev, name)


@library.value(r"^accelerate\.(.*\.)?DistributedType\.\w+$")
def _distributed_type(state: RunState, name: str) -> Value:
    return Const(name.rpartition(".")[2])
