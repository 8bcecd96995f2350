"""DeepSpeed called directly."""

from __future__ import annotations

from trainlint.model import Fact, Reason, Refusal
from trainlint.script.containers import Dict
from trainlint.script.objects import Instance
from trainlint.script.stdlib.argparse import Declared, Parser
from trainlint.script.stdlib.command_line import Option
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Items,
    Unknown,
    Value,
    each,
    is_none,
    options,
    or_else,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import all_of, convert, truthy
from trainlint.stacks.core.state import Modelled, RunState, library
from trainlint.stacks.deepspeed import partitions, zero
from trainlint.stacks.deepspeed.checkpointing import hook_wrappers
from trainlint.stacks.torch import shards
from trainlint.stacks.torch.acts import did
from trainlint.stacks.torch.distributed import Engine, forget_ranks, rank, world_size
from trainlint.stacks.torch.dtypes import HALF
from trainlint.stacks.torch.functions import Setting
from trainlint.stacks.torch.layers import PARTITIONING
from trainlint.stacks.torch.optim import GATHERED_BY_HAND, gather, note_optimizer, save_by_config
from trainlint.stacks.torch.step import backward, describe, optimize
from trainlint.stacks.torch.tensors import NUMBER


class DeepSpeedEngine(Engine):
    accumulation: Value = UNKNOWN

    def call_backward(self, call: Call) -> Value:
        divisor = UNKNOWN if "scale_wrt_gas" in call.keywords else self.accumulation
        return backward(self.state, call.get(0, "loss"), call, divisor=divisor)

    def call_step(self, call: Call) -> None:
        for verb in ("step", "zero_grad", "schedule"):
            did(self.ev, verb)
        optimize(self.state)

    def call_train_batch(self, call: Call) -> Value:
        self.state.uncheck("a pipeline engine's training step is not followed", call.span)
        return UNKNOWN

    def call_save_16bit_model(self, call: Call) -> Value:
        return save_by_config(self.state, "save_16bit_model", call)

    def call__consolidated_16bit_state_dict(self, call: Call) -> Value:
        self.state.note(GATHERED_BY_HAND, TRUE)
        return SOMETHING

    call__zero3_consolidated_16bit_state_dict = call__consolidated_16bit_state_dict

    def get_device(self) -> Value:
        return NUMBER

    def get_local_rank(self) -> Value:
        return rank(self.state, is_local=True)

    def get_global_rank(self) -> Value:
        return rank(self.state)

    def get_world_size(self) -> Value:
        return world_size(self.state)


def start_engine(state: RunState, model: Value, config: zero.Config, precision: Value | None = None) -> DeepSpeedEngine:
    """Note what DeepSpeed does to a run, whoever starts it."""
    precision = precision or config.precision
    state.note(keys.SHARDING, config.sharding)
    state.note(keys.PRECISION, precision)
    state.note(keys.GRAD_SCALER, FALSE)
    if state.ev.environment["RANK"] is NONE:
        state.note(keys.feature("deepspeed-without-ranks"), TRUE)
    forget_ranks(state)
    engine = DeepSpeedEngine(state, "deepspeed.DeepSpeedEngine")
    engine.accumulation = config.get("gradient_accumulation_steps")
    engine.compute = convert(precision, lambda dtype: dtype if dtype in HALF else None)
    if any(config.get(block, "enabled").truth() for block in ("torch_autocast", "amp")):
        engine.autocast = Unknown("the DeepSpeed config turns autocast on")
    engine.wrap_in_place(model)
    partitions.hook(state, model, config)
    hook_wrappers(state, model, config.get("zero_optimization", "leaf_module"))
    describe(state, model)
    return engine


@library.function("deepspeed.initialize")
def _initialize(state: RunState, call: Call, name: str) -> Value:
    ev, args = state.ev, call.get(0, "args")
    direct = call.get(None, "config_params" if "config_params" in call.keywords else "config")
    from_args = each(args, lambda a: NONE if is_none(a) else or_else(ev.find_attribute(a, "deepspeed_config"), NONE))
    error = "AssertionError: Not sure how to proceed, we were given deepspeed configs in the deepspeed arguments"
    both = Refusal(
        "conflict", "deepspeed.initialize gets a config both directly and in `args`", Fact(), error, "pass only one"
    )
    state.refuse(
        both, all_of(truthy(from_args), state.here(True, "a config is passed here too", call.span), truthy(direct))
    )
    if any(not is_none(call.keywords.get(key, NONE)) for key in ("mpu", "mesh_param")):
        state.note(keys.feature("model-parallel"), TRUE)
    model = call.get(1, "model")

    def start(config: Value) -> Value:
        if not isinstance(config, zero.Config):
            config = zero.Config(UNKNOWN)
        zero.hand_to(state, config, "deepspeed")
        state.note(keys.DRIVER, state.here("deepspeed", "DeepSpeed is started here", call.span))
        note_optimizer(state, call.get(2, "optimizer"))
        return start_engine(state, model, config)

    source = each(direct, lambda value: from_args if is_none(value) else value)
    if lent := _lent_config(state, source):
        engine: Value = DeepSpeedEngine(state, "deepspeed.DeepSpeedEngine").wrap(model)
        model.escape(ev)
        if not lent.from_accelerate and state[keys.DRIVER] is MISSING:
            state.note(keys.DRIVER, Unknown("DeepSpeed is started with a config that transformers has filled in"))
            state.note(keys.SHARDING, lent.sharding)
    else:
        engine = ev.for_each(zero.read(state, source, "hjson"), start)
    return Items((engine, SOMETHING, UNKNOWN, UNKNOWN))


def _lent_config(state: RunState, source: Value) -> zero.Config | None:
    """The trainer's own config, or a copy, as given to a reference model's engine. Its "auto" values are filled in."""
    places = [given.place for given in options(source) if isinstance(given, Dict)]
    configs = (config for config in options(state[zero.KNOWN_TO_TRANSFORMERS]) if isinstance(config, zero.Config))
    return next((c for c in configs if c.filled and isinstance(c.settings, Dict) and c.settings.place in places), None)


@library.function("deepspeed:PipelineModule")
def _pipeline(state: RunState, call: Call, name: str) -> Value:
    state.note(keys.feature("model-parallel"), TRUE)
    return SOMETHING


@library.function("deepspeed.add_config_arguments")
def _add_arguments(state: RunState, call: Call, name: str) -> Value:
    if isinstance(parser := call.get(0, "parser"), Parser):
        for switch in ("deepspeed", "deepscale", "deepspeed_mpi"):
            parser.declare(Declared((Option((f"--{switch}",), switch, 0, TRUE),), FALSE))
        for path in ("deepspeed_config", "deepscale_config"):
            parser.declare(Declared((Option((f"--{path}",), path),)))
    return parser


@library.function("deepspeed.init_distributed")
def _init_distributed(state: RunState, call: Call, name: str) -> None:
    state.note(keys.PROCESS_GROUP, TRUE)
    forget_ranks(state)  # it fills them in from MPI


@library.function("deepspeed:GatheredParameters")
def _gathered(state: RunState, call: Call, name: str) -> Value:
    return gather(state)


@library.function(r"^deepspeed\..*(from_zero_checkpoint|convert_zero_checkpoint\w+)$")
def _from_zero_checkpoint(state: RunState, call: Call, name: str) -> Value:
    state.note(GATHERED_BY_HAND, TRUE)
    return SOMETHING


@library.function("deepspeed:zero.Init")
def _zero_init(state: RunState, call: Call, name: str) -> Value:
    source = call.get(None, "config_dict_or_path" if "config_dict_or_path" in call.keywords else "config")
    enabled, config = call.get(None, "enabled", TRUE), NONE if is_none(source) else zero.read(state, source, "hjson")
    if not enabled.truth():
        return SOMETHING
    if isinstance(config, zero.Config):
        zero.hand_to(state, config, "zero.Init")
    stated = call.get(None, "dtype")
    dtype = stated if not is_none(stated) else config.precision if isinstance(config, zero.Config) else UNKNOWN
    state.note(keys.SHARD_DTYPE, dtype)
    reason = Reason("`zero.Init` partitions the weights as they are made", call.span)
    state.note(shards.INIT, shards.Unit(state, "zero.Init", (reason,)))
    return Setting(PARTITIONING, dtype)


class HfDeepSpeedConfig(Modelled):
    """Tells transformers of a config ahead of a load, and fills in nothing."""

    def call___init__(self, call: Call) -> None:
        config = zero.read(self.state, call.get(0, "config_file_or_dict"), "json")
        # The Trainer's subclass is filled in by a later call that is not followed.
        self.state.note(zero.KNOWN_TO_TRANSFORMERS, zero.amended(config, filled="Trainer" in self.base))
        if isinstance(config, zero.Config):
            self.store({"config": config.settings})

    def call_is_zero3(self, call: Call) -> Value:
        return zero.known_to_transformers(self.state)


def view_of(state: RunState, config: zero.Config) -> HfDeepSpeedConfig:
    view = HfDeepSpeedConfig(state, "transformers.HfTrainerDeepSpeedConfig")
    view.slots["config"] = config.settings
    return view


@library.class_("transformers:HfDeepSpeedConfig", "transformers:HfTrainerDeepSpeedConfig")
def _hf_config(state: RunState, name: str) -> Instance:
    return HfDeepSpeedConfig(state, name)


@library.function("transformers:is_deepspeed_zero3_enabled")
def _is_zero3(state: RunState, call: Call, name: str) -> Value:
    return zero.known_to_transformers(state)


@library.function("transformers:unset_hf_deepspeed_config", "transformers:set_hf_deepspeed_config")
def _reset(state: RunState, call: Call, name: str) -> None:
    state.note(zero.KNOWN_TO_TRANSFORMERS, NONE if "unset" in name else UNKNOWN)
