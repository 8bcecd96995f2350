"""Lightning's Trainer and Fabric: strategies/, plugins/precision/ and the first step."""

from __future__ import annotations

import re

from trainlint.script.containers import Dict, List
from trainlint.script.faults import bound_in
from trainlint.script.functions import Function
from trainlint.script.objects import Instance, Record, Slot
from trainlint.script.paths import PathEnded
from trainlint.script.stdlib.command_line import literal
from trainlint.script.stdlib.commands import defaults_of
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    OPEN,
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Hidden,
    Items,
    Native,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    or_else,
    reasons_of,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import all_of, by_default, convert, doubted, labelled_if, negation, pick, test, truthy
from trainlint.stacks.core.state import Modelled, RunState, library
from trainlint.stacks.deepspeed import zero
from trainlint.stacks.deepspeed.engine import start_engine
from trainlint.stacks.frameworks import framework, releases
from trainlint.stacks.torch.acts import MANAGED, did
from trainlint.stacks.torch.distributed import Engine, is_first, rank, use_ddp
from trainlint.stacks.torch.dtypes import AUTOCAST, COMPUTE, HALF, NEW_PARAMETERS, DType
from trainlint.stacks.torch.functions import Setting
from trainlint.stacks.torch.gradients import CLIPPED
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.optim import note_optimizer
from trainlint.stacks.torch.step import backward, describe, optimize
from trainlint.stacks.torch.wrappers import wrap_layers

_PACKAGE = r"^(lightning|lightning_fabric|pytorch_lightning)\.(.*\.)?"
_DEEPSPEED = re.compile(r"deepspeed(?:_stage_([123]))?(_offload\w*)?")
_DEFAULTS = {"devices": "auto", "num_nodes": 1, "strategy": "auto", "precision": "32-true"}
_FLAGS = {"devices": None, "gpus": None, "num_nodes": 1, "strategy": None, "precision": 32, "accelerator": None}
_DTYPES = {"bf16": DType.bf16, "16": DType.fp16, "32": DType.fp32}
_SHARDING = {"fsdp": "fsdp1", "ddp": "ddp", "single": "none"}
_CHOSEN = Hidden("the line that chooses the strategy")
_KIND = Hidden("the strategy's name in Lightning's registry")
_CONFIG = Hidden("the strategy's `zero.Config`")


class _Ranked(Modelled):
    def get_is_global_zero(self) -> Value:
        return is_first(self.state)

    def get_global_rank(self) -> Value:
        return rank(self.state)

    def get_local_rank(self) -> Value:
        return rank(self.state, is_local=True)


class LightningModule(Module, _Ranked):
    given = Slot(Call())

    def construct(self, call: Call) -> Value:
        self.given = call
        return super().construct(call)

    def call_save_hyperparameters(self, call: Call) -> None:
        """It reads the constructor's variables, which hold the arguments unless they were assigned to."""
        init = self.cls.member("__init__") if self.cls else None
        if not isinstance(init, Function) or self.ev.stack[-1] is not init.definition or self["hparams"] is not MISSING:
            return self.store({"hparams": SOMETHING})
        assigned, given = bound_in([init.node]), self.given
        defaults = list(defaults_of(self.ev, init).items())[1:]
        values = {name: given.get(at, name, or_else(default, UNKNOWN)) for at, (name, default) in enumerate(defaults)}
        kept = Dict((name, value) for name, value in values.items() if name not in assigned)
        kept.attribute_access, kept.slots[OPEN] = True, Unknown("it is not among the constructor's arguments")
        is_by_name = all(isinstance(constant(one), str) for one in call.args) and not call.more_args
        return self.store({"hparams": kept if is_by_name else SOMETHING})

    def call_manual_backward(self, call: Call) -> Value:
        return backward(self.state, call.get(0, "loss"), call)

    def call_log(self, call: Call) -> None:
        pass

    call_log_dict = call_log


class Driver(_Ranked):
    """What Trainer and Fabric share."""

    given = Slot(Call())

    def call___init__(self, call: Call) -> None:
        self.given = call
        # A script may edit `strategy.config` before it trains.
        self.store({"strategy": each(self._argument("strategy"), self._strategy)})

    def _argument(self, name: str) -> Value:
        default = by_default(_DEFAULTS[name], "Lightning's default")
        return each(self.given.get(None, name), lambda value: default if is_none(value) else value)

    def _strategy(self, given: Value) -> Value:
        return _build_strategy(self.state, given.value, given, {}) if isinstance(given, Const) else given

    def get_world_size(self) -> Value:
        gpus, nodes = self.given.keywords.get("gpus", NONE), constant(self._argument("num_nodes"))
        devices = self._argument("devices") if is_none(gpus) else gpus
        count = (
            len(devices.contents.items) if isinstance(devices, List) and devices.contents.exact else constant(devices)
        )
        if isinstance(count, str) and re.fullmatch(r"[\d, ]+", count):
            count = len(re.findall(r"\d+", count)) if "," in count else int(count.split()[0]) if count.strip() else None
        if isinstance(count, int) and count > 0 and isinstance(nodes, int):
            return Const(count * nodes, reasons_of(devices))
        return UNKNOWN

    @property
    def precision(self) -> Value:
        dtype = convert(self._argument("precision"), lambda name: _DTYPES.get(str(name).partition("-")[0]))
        dtype = each(dtype, lambda option: UNKNOWN if is_none(option) else option)
        if constant(self.given.get(None, "accelerator")) == "cpu" and constant(dtype) is DType.fp16:
            return pick(self.mixed, by_default(DType.bf16, "on a CPU, Lightning mixes bf16 instead"), dtype)
        by_plugin = not is_none(self.given.get(None, "plugins")) and is_none(self.given.get(None, "precision"))
        return doubted(dtype, "a plugin may choose the precision") if by_plugin else dtype

    @property
    def mixed(self) -> Value:
        """Whether the weights keep their own dtype."""
        return test(self._argument("precision"), lambda name: not str(name).endswith("-true"))

    def _convert(self, model: Value) -> None:
        precision = self.precision
        converts = all_of(negation(self.mixed), test(precision, lambda dtype: dtype in HALF))
        framework.cast(model, lambda weight: pick(converts, precision, weight["dtype"]))

    def _start(self, model: Value) -> Engine:
        """Note what the strategy does to the run. The engine holds the dtypes that the forward pass runs in."""
        state = self.state
        state.note(keys.DRIVER, state.here("lightning", "Lightning runs the training", self.given.span))
        for name in _DEFAULTS:
            state.note(keys.ARGUMENT.of(name), self._argument(name))
        state.note(keys.ARGUMENT.of("accelerator"), self.given.get(None, "accelerator", UNKNOWN))
        state.note(keys.ARGUMENT.of("cluster_environment"), self._cluster_environment())
        if isinstance(per_node := self.ev.environment["SLURM_NTASKS_PER_NODE"], Const):
            state.note(keys.ARGUMENT.of("ntasks_per_node"), per_node)
        state.note(keys.PROCESSES, self.get_world_size())
        state.note(keys.PRECISION, self.precision)
        self.ev.for_each(self["strategy"], lambda strategy: self._distribute(model, strategy))
        half = convert(state[keys.PRECISION], lambda dtype: dtype if dtype in HALF else None)
        casts = test(state[keys.SHARDING], lambda sharding: sharding.startswith("zero"))
        engine = Engine(state, "lightning.Prepared")
        engine.autocast = pick(casts, NONE, pick(self.mixed, half, NONE))
        engine.compute = pick(all_of(casts, half), half, self.ev.contexts[COMPUTE])
        return engine

    def _cluster_environment(self) -> Value:
        """Whether Lightning 2 takes SLURM's in a job ("auto"), or a plugin or the job's name overrides that ("own")."""
        environment, plugins = self.ev.environment, or_else(self.given.get(None, "plugins"), NONE)
        if constant(environment["SLURM_JOB_NAME"]) in ("bash", "interactive") or environment["SLURM_NTASKS"] is NONE:
            return Const("own")
        given = [*self.ev.elements(plugins).items] if isinstance(plugins, Items | List) else [plugins]
        if isinstance(strategy := self["strategy"], Record):
            given.append(or_else(strategy["cluster_environment"], NONE))
        if any(isinstance(one, Record) and re.search(r"(?<!SLURM)Environment$", one.base) for one in given):
            return Const("own")
        return Const("auto") if all(is_none(one) or isinstance(one, Record) for one in given) else UNKNOWN

    def _distribute(self, model: Value, strategy: Value) -> None:
        state, options = self.state, strategy if isinstance(strategy, Record) else Record(self.ev)
        name, chosen = str(constant(options[_KIND])), reasons_of(options[_CHOSEN])
        if isinstance(config := options[_CONFIG], zero.Config):
            return self._start_deepspeed(model, config)
        kind = next((kind for prefix, kind in _SHARDING.items() if name.startswith(prefix)), None)
        by_count = convert(state[keys.PROCESSES], lambda count: "ddp" if count > 1 else "none")
        state.note(keys.SHARDING, Const(kind, chosen) if kind else by_count if name == "auto" else UNKNOWN)
        scales = all_of(test(self.precision, lambda dtype: dtype is DType.fp16), self.mixed)
        state.note(keys.GRAD_SCALER, FALSE if kind == "fsdp1" else scales)
        stated = name.partition("find_unused_parameters_")[2]
        find_unused = Const(stated == "true", chosen) if stated else self._finds_unused()
        use_ddp(state, or_else(options["find_unused_parameters"], find_unused), or_else(options["static_graph"], FALSE))
        if any(options[key].truth() for key in ("activation_checkpointing", "activation_checkpointing_policy")):
            switch = doubted(Const(True, chosen), "which modules the strategy checkpoints is not followed")
            wrap_layers(state, model, switch)
        return describe(state, model)

    def _finds_unused(self) -> Value:
        return FALSE

    def _start_deepspeed(self, model: Value, config: zero.Config) -> None:
        zero.hand_to(self.state, config, "lightning")
        # It adds a precision block only where the config has none.
        precision = each(config.precision, lambda own: self.precision if constant(own) is DType.fp32 else own)
        start_engine(self.state, model, config, precision)
        # Lightning starts its own processes, and gives them their ranks.
        self.state.note(keys.feature("deepspeed-without-ranks"), FALSE)


class LightningTrainer(Driver):
    def call_fit(self, call: Call) -> None:
        state, ev, model = self.state, self.ev, call.get(0, "model")
        if isinstance(model, Module):
            ev.write(model, "trainer", self)
        self._hook(model, "setup", Const("fit"))
        self._hook(model, "configure_model")
        self._convert(model)
        note_optimizer(state, self._first_optimizer(self._hook(model, "configure_optimizers")))
        # From 2.2 a pretrained model that is left in evaluation mode stays so, and does not checkpoint.
        switches = releases.does(state, "lightning", "puts the model in training mode")
        ev.when(switches, lambda: ev.call_method(model, "train", Call()))
        engine = self._start(model)
        for name in ("on_fit_start", "on_train_start", "on_train_epoch_start"):
            self._hook(model, name)
        with ev.within(AUTOCAST, engine.autocast), ev.within(COMPUTE, engine.compute):
            self._step(model, call)

    def _hook(self, model: Value, name: str, *args: Value) -> Value:
        if isinstance(model, Module) and (model.overrides(name) or name in model.slots):
            return self.ev.call_method(model, name, Call(list(args)))
        return UNKNOWN

    def _first_optimizer(self, returned: Value) -> Value:
        for _ in range(2):
            returned = self.ev.item(returned, Const(0)) if isinstance(returned, Items | List) else returned
        return or_else(returned["optimizer"], UNKNOWN) if isinstance(returned, Dict) else returned

    def _finds_unused(self) -> Value:
        return releases.does(self.state, "lightning", "finds unused parameters by default")

    def _start_deepspeed(self, model: Value, config: zero.Config) -> None:
        if not config.generated:
            releases.check_refusals(self.state, "lightning", "Lightning", config.get)
        super()._start_deepspeed(model, config)

    def _step(self, model: Value, call: Call) -> None:
        try:
            loss = self.ev.call_method(model, "training_step", Call([SOMETHING, Const(0)]))
        except PathEnded:
            loss = UNKNOWN
        self.state.note(MANAGED, TRUE)
        backward(self.state, loss["loss"] if isinstance(loss, Dict) else loss, Call(site=call.site))
        optimize(self.state)


class Fabric(Driver):
    def call_launch(self, call: Call) -> Value:
        keywords = {name: value for name, value in call.keywords.items() if name != "function"}
        rest = Call([self, *call.args[1:]], keywords, call.site, call.more_args, call.more_keywords)
        return NONE if is_none(function := call.get(0, "function")) else self.ev.call(function, rest)

    def call_init_module(self, call: Call) -> Value:
        return Setting(NEW_PARAMETERS, pick(self.mixed, self.ev.contexts[NEW_PARAMETERS], self.precision))

    def call_autocast(self, call: Call) -> Value:
        half = convert(self.precision, lambda dtype: dtype if dtype in HALF else None)
        return Setting(AUTOCAST, pick(self.mixed, half, NONE))

    def call_setup(self, call: Call) -> Value:
        if len(call.args) < 2 and not call.more_args:
            return self.call_setup_module(call)
        note_optimizer(self.state, call.get(1))
        scheduler = [call.keywords["scheduler"]] if "scheduler" in call.keywords else []
        return Items((self.call_setup_module(call), *call.args[1:], *scheduler), call.more_args)

    def call_setup_module(self, call: Call) -> Value:
        model = call.get(0, "module")
        self._convert(model)
        return self._start(model).wrap(model)

    def call_setup_optimizers(self, call: Call) -> Value:
        note_optimizer(self.state, call.get(0))
        return call.args[0] if len(call.args) == 1 else Items(tuple(call.args), call.more_args)

    def call_backward(self, call: Call) -> Value:
        # Under DeepSpeed the optimizer's step is the engine's, which also clears the gradients.
        self.state.note(MANAGED, test(self.state[keys.SHARDING], lambda kind: kind.startswith("zero")))
        return backward(self.state, call.get(0, "tensor"), call, self.state.get(keys.GRAD_SCALER))

    def call_clip_gradients(self, call: Call) -> Value:
        self.state.note(CLIPPED, TRUE)
        did(self.ev, "unscale")
        return UNKNOWN


def _build_strategy(state: RunState, name: str, chosen: Value, options: dict[str, Value]) -> Record:
    strategy = Record(state.ev, f"lightning.{name}")
    strategy.complete = False
    strategy.slots.update(options)
    strategy.slots.update({_KIND: Const(name), _CHOSEN: chosen})
    if preset := _DEEPSPEED.fullmatch(str(name)):
        stage = options.get("stage", Const(int(preset[1] or 2), reasons_of(chosen)))
        offloads = options.get("offload_optimizer", Const(bool(preset[2]), reasons_of(chosen)))
        strategy.slots[_CONFIG] = config = _deepspeed_config(state, strategy, stage, offloads)
        strategy.slots["config"] = config.settings
    return strategy


def _deepspeed_config(state: RunState, options: Record, stage: Value, offloads: Value) -> zero.Config:
    by_variable = or_else(state.ev.environment["PL_DEEPSPEED_CONFIG_PATH"], NONE)
    source = or_else(options["config"], by_variable if isinstance(by_variable, Const) else NONE)
    own = zero.read(state, source, "json")
    if not is_none(own):
        return own if isinstance(own, zero.Config) else zero.Config(UNKNOWN)
    device = labelled_if("cpu", truthy(offloads), Const("none"))
    block = Dict([("stage", stage), ("offload_optimizer", Dict([("device", device)]))])
    settings = [("zero_optimization", block), ("zero_allow_untested_optimizer", Const(True))]
    return zero.Config(Dict(settings), generated=True)


@library.class_(f"{_PACKAGE}LightningModule$")
def _module(state: RunState, name: str) -> Instance:
    return LightningModule(state, name)


@library.class_(f"{_PACKAGE}Trainer$")
def _trainer(state: RunState, name: str) -> Instance:
    return LightningTrainer(state, name)


@library.class_(f"{_PACKAGE}LightningCLI$")
def _cli(state: RunState, name: str) -> Instance:
    from trainlint.stacks.frameworks.lightning_cli import Cli

    return Cli(state, name)


@library.function(rf"{_PACKAGE}Trainer\.add_argparse_args$")
def _add_flags(state: RunState, call: Call, name: str) -> Value:
    """Before 2.0 the trainer could declare its arguments as flags. Those that decide nothing here stay undeclared."""
    parser = call.get(0, "parent_parser")
    number = Native(lambda word: literal(word.get(0)))
    for flag, default in _FLAGS.items():
        options: dict[str, Value] = {"default": by_default(default, "Lightning's default")}
        options |= {"type": number} if flag in ("num_nodes", "precision", "gpus") else {}
        state.ev.call_method(parser, "add_argument", Call([Const(f"--{flag}")], options, call.site))
    parser.escape(state.ev)
    return parser


@library.function(rf"{_PACKAGE}Trainer\.from_argparse_args$")
def _from_flags(state: RunState, call: Call, name: str) -> Value:
    flags = call.get(0, "args")
    given = {key: or_else(state.ev.find_attribute(flags, key), NONE) for key in _FLAGS}
    keywords = Call([], given | call.keywords, call.site, False, call.more_keywords)
    return LightningTrainer(state, name.rpartition(".")[0]).construct(keywords)


@library.class_(rf"{_PACKAGE}\w+Environment$")
def _cluster_environment(state: RunState, name: str) -> Instance:
    environment = Record(state.ev, name)
    environment.complete = False
    return environment


@library.class_(f"{_PACKAGE}Fabric$")
def _fabric(state: RunState, name: str) -> Instance:
    return Fabric(state, name)


@library.function(rf"{_PACKAGE}\w+Strategy$")
def _strategy(state: RunState, call: Call, name: str) -> Value:
    if call.more_keywords:
        return UNKNOWN
    kind = name.rpartition(".")[2].removesuffix("Strategy").lower()
    return _build_strategy(state, kind, state.here(True, "the strategy is chosen here", call.span), call.keywords)
