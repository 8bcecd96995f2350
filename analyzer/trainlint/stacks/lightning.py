"""Lightning's Trainer, read at 2.3 to 2.6: strategies, precision and the first `training_step`."""

from __future__ import annotations

import re

from trainlint.script.containers import Dict
from trainlint.script.objects import Instance, Record
from trainlint.script.paths import PathEnded
from trainlint.script.values import (
    FALSE,
    NONE,
    SOMETHING,
    UNKNOWN,
    Call,
    Const,
    Value,
    constant,
    is_none,
    or_else,
    reasons_of,
)
from trainlint.stacks import zero
from trainlint.stacks.deepspeed import start_engine
from trainlint.stacks.job import Job, Modelled, library
from trainlint.stacks.logic import by_default, convert, negation, test
from trainlint.stacks.step import backward, describe
from trainlint.stacks.torch.distributed import use_ddp
from trainlint.stacks.torch.dtypes import AUTOCAST, COMPUTE, HALF, DType
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.optim import note_optimizer

_PACKAGE = r"^(lightning|pytorch_lightning)\.(.*\.)?"
_STAGE = re.compile(r"deepspeed(?:_stage_([123]))?(_offload\w*)?")


class LightningModule(Module):
    def call_manual_backward(self, call: Call) -> Value:
        return backward(self.job, call.get(0, "loss"), call)

    def call_log(self, call: Call) -> None:
        pass

    call_log_dict = call_save_hyperparameters = call_log


class LightningTrainer(Modelled):
    def call___init__(self, call: Call) -> None:
        self.given = call

    given = Call()

    def call_fit(self, call: Call) -> None:
        job, ev, given = self.job, self.ev, self.given
        model = call.get(0, "model")
        job.note("driver", job.here("lightning", "Lightning's trainer", given.span))
        for key, default in (("devices", "auto"), ("num_nodes", 1), ("strategy", "auto"), ("precision", "32-true")):
            job.note(("argument", key), given.get(None, key, by_default(default, "Lightning's default")))
        name = convert(job.facts["argument", "precision"], str)
        precision = convert(
            name, lambda text: DType.bf16 if "bf16" in text else DType.fp16 if "16" in text else DType.fp32
        )
        half = convert(precision, lambda dtype: dtype if dtype in HALF else None)
        mixed = test(name, lambda text: not text.endswith("-true"))
        job.note("precision", precision)
        job.note("processes", _processes(job))
        with_optimizer = isinstance(model, Module) and model.overrides("configure_optimizers")
        note_optimizer(job, ev.call_method(model, "configure_optimizers", Call()) if with_optimizer else UNKNOWN)
        ev.for_each(
            job.facts["argument", "strategy"], lambda strategy: self._distribute(model, strategy, precision, mixed)
        )
        engine_casts = test(job.facts["sharding"], lambda sharding: sharding.startswith("zero"))
        autocast = mixed.truth() and engine_casts.truth() is False
        with (
            ev.within(AUTOCAST, half if autocast else NONE),
            ev.within(COMPUTE, ev.contexts[COMPUTE] if autocast or is_none(half) else half),
        ):
            self._step(model, call)

    def _distribute(self, model: Value, strategy: Value, precision: Value, mixed: Value) -> None:
        job = self.job
        options = strategy if isinstance(strategy, Record) else Record(self.ev)
        name = options.class_name.removesuffix("Strategy").lower() or constant(strategy)
        reasons = options["reasons"] if isinstance(strategy, Record) else strategy
        if preset := _STAGE.fullmatch(str(name)):
            stage = or_else(options["stage"], Const(int(preset[1] or 2), reasons_of(reasons)))
            own = zero.read(job, or_else(options["config"], NONE), "json")
            config = (
                own
                if isinstance(own, zero.Config)
                else zero.Config(Dict([("zero_optimization", Dict([("stage", stage)]))]), generated=True)
            )
            if not config.generated:
                zero.hand_to(job, config, "lightning")
            start_engine(job, model, config, precision)
            return
        several = convert(job.facts["processes"], lambda count: "ddp" if count > 1 else "none")
        kind = "fsdp1" if str(name).startswith("fsdp") else "ddp" if str(name).startswith("ddp") else None
        job.note("sharding", Const(kind, reasons_of(reasons)) if kind else several if name == "auto" else UNKNOWN)
        scales = test(precision, lambda dtype: dtype is DType.fp16)
        job.note("grad_scaler", scales if mixed.truth() and kind != "fsdp1" else FALSE)
        stated = str(name).rpartition("find_unused_parameters_")[2]
        default = (
            Const(stated == "true", reasons_of(reasons))
            if stated in ("true", "false")
            else negation(job.since("lightning", "2.0"))
        )
        use_ddp(job, or_else(options["find_unused_parameters"], default), or_else(options["static_graph"], FALSE))
        describe(job, model)

    def _step(self, model: Value, call: Call) -> None:
        try:
            loss = self.ev.call_method(model, "training_step", Call([SOMETHING, Const(0)]))
        except PathEnded:
            loss = UNKNOWN
        backward(self.job, loss["loss"] if isinstance(loss, Dict) else loss, Call(site=call.site))


def _processes(job: Job) -> Value:
    devices, nodes = (constant(job.facts["argument", name]) for name in ("devices", "num_nodes"))
    if isinstance(devices, int) and devices > 0 and isinstance(nodes, int):
        return Const(devices * nodes, reasons_of(job.facts["argument", "devices"]))
    return UNKNOWN


@library.class_(f"{_PACKAGE}LightningModule$")
def _module(job: Job, name: str) -> Instance:
    return LightningModule(job, name)


@library.class_(f"{_PACKAGE}Trainer$")
def _trainer(job: Job, name: str) -> Instance:
    return LightningTrainer(job, name)


@library.function(rf"{_PACKAGE}\w+Strategy$")
def _strategy(job: Job, call: Call, name: str) -> Value:
    strategy = Record(job.ev, name)
    strategy.slots.update(call.keywords, reasons=job.here(True, "the strategy is chosen here", call.span))
    return UNKNOWN if call.more_keywords else strategy
