"""Lightning's Trainer: strategies/, plugins/precision/ and the first `training_step`, but not `LightningCLI`."""

from __future__ import annotations

import re

from trainlint.script.containers import Dict, List
from trainlint.script.objects import Instance, Record
from trainlint.script.paths import PathEnded
from trainlint.script.values import (
    FALSE,
    NONE,
    SOMETHING,
    UNKNOWN,
    Call,
    Const,
    Items,
    Value,
    constant,
    each,
    is_none,
    or_else,
    reasons_of,
)
from trainlint.stacks import framework, releases, zero
from trainlint.stacks.deepspeed import start_engine
from trainlint.stacks.job import Job, Modelled, library
from trainlint.stacks.logic import all_of, by_default, convert, doubted, labelled_if, negation, pick, test, truthy
from trainlint.stacks.step import backward, describe
from trainlint.stacks.torch.distributed import use_ddp
from trainlint.stacks.torch.dtypes import AUTOCAST, COMPUTE, HALF, DType
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.optim import note_optimizer

_PACKAGE = r"^(lightning|pytorch_lightning)\.(?!fabric\.)(.*\.)?"
_DEEPSPEED = re.compile(r"deepspeed(?:_stage_([123]))?(_offload\w*)?")
_DEFAULTS = {"devices": "auto", "num_nodes": 1, "strategy": "auto", "precision": "32-true"}
_DTYPES = {"bf16": DType.bf16, "16": DType.fp16, "32": DType.fp32}
_CHOSEN = "the line that builds the strategy"


class LightningModule(Module):
    def call_manual_backward(self, call: Call) -> Value:
        return backward(self.job, call.get(0, "loss"), call)

    def call_log(self, call: Call) -> None:
        pass

    call_log_dict = call_save_hyperparameters = call_log


class LightningTrainer(Modelled):
    given = Call()

    def call___init__(self, call: Call) -> None:
        self.given = call

    def _argument(self, name: str) -> Value:
        default = by_default(_DEFAULTS[name], "Lightning's default")
        return each(self.given.get(None, name), lambda value: default if is_none(value) else value)

    def call_fit(self, call: Call) -> None:
        job, ev, model = self.job, self.ev, call.get(0, "model")
        job.note("driver", job.here("lightning", "Lightning's trainer", self.given.span))
        for name in _DEFAULTS:
            job.note(("argument", name), self._argument(name))
        job.note("processes", self._processes())
        precision, mixed = self._precision()
        job.note("precision", precision)
        self._set_up(model, precision, mixed)
        ev.for_each(self._argument("strategy"), lambda strategy: self._distribute(model, strategy, precision, mixed))
        half = convert(job.facts["precision"], lambda dtype: dtype if dtype in HALF else None)
        engine_casts = test(job.facts["sharding"], lambda sharding: sharding.startswith("zero"))
        with (
            ev.within(AUTOCAST, pick(engine_casts, NONE, pick(mixed, half, NONE))),
            ev.within(COMPUTE, pick(all_of(engine_casts, half), half, ev.contexts[COMPUTE])),
        ):
            self._step(model, call)

    def _processes(self) -> Value:
        devices, nodes = self._argument("devices"), constant(self._argument("num_nodes"))
        count = (
            len(devices.contents.items) if isinstance(devices, List) and devices.contents.exact else constant(devices)
        )
        if isinstance(count, int) and count > 0 and isinstance(nodes, int):
            return Const(count * nodes, reasons_of(devices))
        return UNKNOWN

    def _precision(self) -> tuple[Value, Value]:
        """The dtype, and whether it is mixed with float32 weights."""
        name = convert(self._argument("precision"), str)
        dtype = each(
            convert(name, lambda text: _DTYPES.get(text.partition("-")[0])), lambda d: UNKNOWN if is_none(d) else d
        )
        if "plugins" in self.given.keywords and "precision" not in self.given.keywords:
            dtype = doubted(dtype, "a plugin may choose the precision")
        return dtype, test(name, lambda text: not text.endswith("-true"))

    def _hook(self, model: Value, name: str, *args: Value) -> Value:
        if isinstance(model, Module) and model.overrides(name):
            return self.ev.call_method(model, name, Call(list(args)))
        return UNKNOWN

    def _set_up(self, model: Value, precision: Value, mixed: Value) -> None:
        job = self.job
        self._hook(model, "setup", Const("fit"))
        self._hook(model, "configure_model")
        converts = all_of(negation(mixed), test(precision, lambda dtype: dtype in HALF))
        framework.cast(model, lambda weight: pick(converts, precision, weight["dtype"]))
        note_optimizer(job, self._first_optimizer(self._hook(model, "configure_optimizers")))
        # From 2.2 a pretrained model that is left in evaluation mode stays so, and does not checkpoint.
        switches = releases.does(job, "lightning", "puts the model in training mode")
        self.ev.when(switches, lambda: self.ev.call_method(model, "train", Call()))

    def _first_optimizer(self, returned: Value) -> Value:
        for _ in range(2):
            returned = self.ev.item(returned, Const(0)) if isinstance(returned, Items | List) else returned
        return or_else(returned["optimizer"], UNKNOWN) if isinstance(returned, Dict) else returned

    def _distribute(self, model: Value, strategy: Value, precision: Value, mixed: Value) -> None:
        job = self.job
        options = strategy if isinstance(strategy, Record) else Record(self.ev)
        name = options.class_name.removesuffix("Strategy").lower() or str(constant(strategy))
        chosen = or_else(options[_CHOSEN], strategy)
        if preset := _DEEPSPEED.fullmatch(name):
            stage = or_else(options["stage"], Const(int(preset[1] or 2), reasons_of(chosen)))
            offloads = or_else(options["offload_optimizer"], Const(bool(preset[2]), reasons_of(chosen)))
            return self._start_deepspeed(model, _deepspeed_config(job, options, stage, offloads), precision)
        kind = next((kind for kind in ("fsdp1", "ddp") if name.startswith(kind.rstrip("1"))), None)
        by_count = convert(job.facts["processes"], lambda count: "ddp" if count > 1 else "none")
        job.note("sharding", Const(kind, reasons_of(chosen)) if kind else by_count if name == "auto" else UNKNOWN)
        scales = all_of(test(precision, lambda dtype: dtype is DType.fp16), mixed)
        job.note("grad_scaler", FALSE if kind == "fsdp1" else scales)
        stated = name.partition("find_unused_parameters_")[2]
        default = releases.does(job, "lightning", "finds unused parameters by default")
        find_unused = Const(stated == "true", reasons_of(chosen)) if stated else default
        use_ddp(job, or_else(options["find_unused_parameters"], find_unused), or_else(options["static_graph"], FALSE))
        return describe(job, model)

    def _start_deepspeed(self, model: Value, config: zero.Config, asked: Value) -> None:
        if not config.generated:
            releases.check_refusals(self.job, "lightning", "Lightning", config.get)
        zero.hand_to(self.job, config, "lightning")
        # It adds a precision block only where the config has none.
        precision = each(config.precision, lambda own: asked if constant(own) is DType.fp32 else own)
        start_engine(self.job, model, config, precision)

    def _step(self, model: Value, call: Call) -> None:
        try:
            loss = self.ev.call_method(model, "training_step", Call([SOMETHING, Const(0)]))
        except PathEnded:
            loss = UNKNOWN
        backward(self.job, loss["loss"] if isinstance(loss, Dict) else loss, Call(site=call.site))


def _deepspeed_config(job: Job, options: Record, stage: Value, offloads: Value) -> zero.Config:
    by_variable = or_else(job.ev.environment["PL_DEEPSPEED_CONFIG_PATH"], NONE)
    source = or_else(options["config"], by_variable if isinstance(by_variable, Const) else NONE)
    own = zero.read(job, source, "json")
    if not is_none(own):
        return own if isinstance(own, zero.Config) else zero.Config(UNKNOWN)
    device = labelled_if("cpu", truthy(offloads), Const("none"))
    block = Dict([("stage", stage), ("offload_optimizer", Dict([("device", device)]))])
    settings = [("zero_optimization", block), ("zero_allow_untested_optimizer", Const(True))]
    return zero.Config(Dict(settings), generated=True)


@library.class_(f"{_PACKAGE}LightningModule$")
def _module(job: Job, name: str) -> Instance:
    return LightningModule(job, name)


@library.class_(f"{_PACKAGE}Trainer$")
def _trainer(job: Job, name: str) -> Instance:
    return LightningTrainer(job, name)


@library.function(rf"{_PACKAGE}\w+Strategy$")
def _strategy(job: Job, call: Call, name: str) -> Value:
    strategy = Record(job.ev, name)
    strategy.slots.update({**call.keywords, _CHOSEN: job.here(True, "the strategy is chosen here", call.span)})
    return UNKNOWN if call.more_keywords else strategy
