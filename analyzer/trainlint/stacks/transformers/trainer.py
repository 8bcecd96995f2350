"""`Trainer`: enables checkpointing again, distributes the model, and runs a step."""

from __future__ import annotations

import ast
from contextlib import suppress

from trainlint.knowledge.signatures import signature
from trainlint.model import Fact, Refusal, Span, Step
from trainlint.script.containers import Dict, get_or_none
from trainlint.script.expressions import spread_keywords
from trainlint.script.functions import Function
from trainlint.script.objects import Class, Instance, Slot
from trainlint.script.paths import PathEnded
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
    Items,
    Unknown,
    Value,
    constant,
    doubt_of,
    each,
    is_none,
    join,
    options,
    or_else,
)
from trainlint.stacks.accelerate import distribution
from trainlint.stacks.core import keys
from trainlint.stacks.core.copies import code_has
from trainlint.stacks.core.keywords import check_keywords
from trainlint.stacks.core.logic import all_of, any_of, by_default, citing, negation, pick, truthy
from trainlint.stacks.core.state import Modelled, RunState, library
from trainlint.stacks.torch import shards
from trainlint.stacks.torch.distributed import is_first
from trainlint.stacks.torch.dtypes import INTEGER
from trainlint.stacks.torch.feeding import feed, try_out
from trainlint.stacks.torch.modules import Module, unwrapped
from trainlint.stacks.torch.optim import Optimizer, check_numbers, note_optimizer, save_by_config, save_raw
from trainlint.stacks.torch.step import backward, optimize
from trainlint.stacks.torch.tensors import Tensor, data_tensor
from trainlint.stacks.transformers import checkpointing, overrides, trainer_checks
from trainlint.stacks.transformers.arguments import TrainingArguments
from trainlint.stacks.transformers.pretrained import Pretrained, run_missed_decoder

_NOT_DATA = frozenset(
    {"past_key_values", "inputs_embeds", "use_cache", "output_attentions", "output_hidden_states", "return_dict"}
    | {"cache_position", "logits_to_keep", "num_logits_to_keep", "return_last_logit", "head_mask", "self"}
)


_OWN_OPTIMIZER = Refusal(
    "conflict",
    "Trainer takes no `optimizers` beside this sharding",
    Fact(),
    "RuntimeError: Passing `optimizers` is not allowed if Deepspeed or PyTorch FSDP is enabled.",
    "build the optimizer in an override of `create_optimizer`",
    "stop at start-up",
)


class Trainer(Modelled):
    forward_passes = 1

    def __init__(self, state: RunState, base: str) -> None:
        super().__init__(state, base)
        self.key = f"{base.partition('.')[0]}.{base.rpartition('.')[2]}"
        self.span: Span | None = None

    def call___init__(self, call: Call) -> None:
        if not self.has_other_bases:
            check_keywords(self.state, self.key, call)
        table = signature(self.key, self.ev.process.versions)
        order = table.positional if table else ("model", "args")
        self.given = Call(
            [],
            {**dict(zip(order, call.args, strict=False)), **call.keywords},
            call.site,
            False,
            call.more_keywords or (len(call.args) > len(order)),
        )
        self.span = call.span
        for one in self.given.keywords.values():
            if any(isinstance(option, Module) for option in options(one)):
                one.escape(self.ev)  # It gives an engine to each model that it takes.
        self.store({overrides.ACCEPTS_LOSS_KWARGS: overrides.BY_THE_MODEL})
        given = self.given.keywords.get("args", UNKNOWN if self.given.more_keywords else NONE)
        self.store({"args": each(given, lambda args: self.default_arguments() if is_none(args) else args)})
        model = self.given.get(None, "model")
        if is_none(model) and "model_init" in call.keywords:
            model = self.ev.call(call.keywords["model_init"], Call(site=call.site))
        self.store({"model": self.prepare_model(UNKNOWN if is_none(model) else model)})
        trainer_checks.check(self, "transformers.Trainer", call)

    given = Slot(Call())
    started = Slot(Call())
    callbacks = Slot[Value](Items())

    def fallback(self, name: str) -> Value:
        return MISSING if self.ev.interfaces.lacks(self, name) else super().fallback(name)

    def default_arguments(self) -> Value:
        return TrainingArguments(self.state).construct(Call())

    def prepare_model(self, model: Value) -> Value:
        return model

    @property
    def arguments(self) -> TrainingArguments:
        args = self["args"]
        if isinstance(args, TrainingArguments):
            return args
        unknown = TrainingArguments(self.state)
        unknown.slots[OPEN] = Unknown("the trainer's arguments are not known")
        if self.state.plan.deepspeed or not self.state.plan.launch:
            unknown.read_deepspeed()
        return unknown

    def checkpointing_kwargs(self, args: TrainingArguments) -> Value:
        return args.value(checkpointing.KWARGS)

    def call_train(self, call: Call) -> Value:
        if not self.state[keys.TRAINS].truth():
            trainer_checks.check(self, "transformers.Trainer.train", call)
            trainer_checks.check_resumption(self, call)
            self.ev.for_each(or_else(self["model"], UNKNOWN), lambda model: self._train(model, call))
            trainer_checks.check_best_metric(self, call)
        return SOMETHING

    def call__inner_training_loop(self, call: Call) -> Value:
        """What a subclass's copy of `train` ends in."""
        return self.call_train(call)

    def _train(self, model: Value, call: Call) -> None:
        state, ev, args = self.state, self.ev, self.arguments
        state.note(keys.DRIVER, state.here("trainer", "the trainer", self.span))
        state.note(keys.TRAINER, state.here(self.base.rpartition(".")[2], "the trainer", self.span))
        state.note(keys.ARGUMENTS, Const(args.as_checked()))
        state.note(keys.CALL.of(("trainer", None)), self.given.with_args([self]))
        state.note(keys.MODEL_HANDLE, Const(self._handle(model)))
        switch, kwargs = truthy(args.value("gradient_checkpointing")), self.checkpointing_kwargs(args)
        request = checkpointing.Request(
            citing(_switched_on(switch), *ev.because("Trainer enables it", self.span)[:1]),
            args.place,
            insists=overrides.enables_plainly(self) and any(option.truth() for option in options(switch)),
        )
        ev.when(
            switch,
            lambda: checkpointing.enable_for(state, model, checkpointing.as_trainer_passes(state, kwargs), request),
            lambda: checkpointing.remember_choice(state, get_or_none(kwargs, "use_reentrant")),
        )
        overrides.check_signatures(self, model, switch)
        optimizers = (
            ev.item(self.given.get(None, "optimizers"), Const(0)) if "optimizers" in self.given.keywords else NONE
        )
        own = self.overrides("create_optimizer") or self.overrides("create_optimizer_and_scheduler")
        note_optimizer(state, UNKNOWN if own else optimizers)
        self._refuse_optimizers(optimizers, args)
        is_framework = not ev.importer.files or state.framework not in (None, "trl")  # They convert text.
        if (
            is_none(optimizers)
            and not (own or is_framework or args.exposed)
            and truthy(args.deepspeed).truth() is False
        ):
            check_numbers(ev, map(args.value, ("learning_rate", "adam_epsilon")), call)
        find_unused = each(
            args.value("ddp_find_unused_parameters"),
            lambda given: _default_find_unused(model) if is_none(given) else given,
        )
        static_graph = or_else(args["ddp_static_graph"], FALSE)
        if any(map(self.overrides, ("_wrap_model", "create_accelerator_and_postprocess", "_inner_training_loop"))):
            find_unused = UNKNOWN
        strategy = distribution.Strategy(
            "trainer", args.precision, args.deepspeed, args.fsdp, find_unused, static_graph
        )
        engine = distribution.distribute(state, model, strategy)
        if constant(state[keys.SHARDING]) == "fsdp1":
            self.store({"model": (model := engine)})
        ev.call_method(engine, "train", Call())
        self._tell_callbacks(model, ("on_train_begin", "on_epoch_begin", "on_step_begin"))
        self._try_own_functions(args)
        ev.for_each(engine, lambda prepared: self._step(prepared, call))
        overrides.check_loss_scale(self, model)
        if isinstance(model, Module) and state[shards.LATEST] is not MISSING and self._may_evaluate():
            shards.hand_over(model.parameters(), "an evaluation may have left it whole")
        self._tell_callbacks(model, ("on_train_end",))

    def _may_evaluate(self) -> bool:
        has_data = not is_none(self.given.get(None, "eval_dataset"))
        return has_data or bool(self.all_callbacks) or code_has(self.ev, r"\.(evaluate|predict)\(")

    def _try_own_functions(self, args: TrainingArguments) -> None:
        is_stock = self.base.startswith("transformers.") and "data_collator" not in self.slots
        if is_stock and not any(map(self.overrides, ("get_train_dataloader", "evaluate", "evaluation_loop"))):
            feed(self.ev, self.given.get(None, "train_dataset"), self.given.get(None, "data_collator"))
            if any(constant(args[name]) in ("steps", "epoch") for name in ("eval_strategy", "evaluation_strategy")):
                try_out(self.ev, self.given.get(None, "compute_metrics"), "at its first evaluation or save")

    def _refuse_optimizers(self, optimizer: Value, args: TrainingArguments) -> None:
        """Read in trainer.py: with FSDP in 4.34.1 to 5.27.1, and with DeepSpeed up to 4.45.2."""
        if isinstance(optimizer, Optimizer) and self.base.startswith("transformers."):
            given = self.state.here(True, "an optimizer is passed", self.given.keyword_span("optimizers") or self.span)
            old_deepspeed = all_of(truthy(args.deepspeed), negation(self.state.since("transformers", "4.46")))
            self.state.refuse(_OWN_OPTIMIZER, all_of(given, any_of((truthy(args.fsdp), old_deepspeed))))

    def call_add_callback(self, call: Call) -> None:
        self.callbacks = Items((*self.ev.elements(self.callbacks).items, call.get(0, "callback")))

    def _tell_callbacks(self, model: Value, events: tuple[str, ...]) -> None:
        """The project's own may freeze, cast, hook or save the model."""
        told = Call([self["args"], self.get_state(), SOMETHING], {"model": model}, more_keywords=True)

        def tell(given: Value) -> None:
            callback = self.ev.call(given, Call()) if isinstance(given, Class) else given
            for event in events:
                if isinstance(callback, Instance) and callback.overrides(event):
                    with suppress(PathEnded):
                        self.ev.call_method(callback, event, told)

        for given in self.all_callbacks:
            self.ev.for_each(given, tell)

    @property
    def all_callbacks(self) -> list[Value]:
        lists = [
            self.ev.elements(one) for one in (self.given.get(None, "callbacks"), self.callbacks) if not is_none(one)
        ]
        return [item for one in lists for item in (*one.items, *([UNKNOWN] if one.sampled else []))]

    def _handle(self, model: Value) -> tuple[Span, str] | None:
        """Where the script has the model in a variable, so that a fix can call it."""
        site = self.given.site
        if not site or not isinstance(site.node, ast.Call) or not isinstance(unwrapped(model), Pretrained):
            return None
        named = [*site.node.args[:1], *(keyword.value for keyword in site.node.keywords if keyword.arg == "model")]
        loaded_by_script = isinstance(self.given.get(None, "model"), Module)
        return (site.span, named[0].id) if loaded_by_script and named and isinstance(named[0], ast.Name) else None

    def _step(self, engine: Value, call: Call) -> None:
        self.started = call
        if self.overrides("training_step"):
            with suppress(PathEnded):
                self.ev.call_method(self, "training_step", Call([engine, batch(self.state, engine)]))
        if not self.state[keys.TRAINS].truth():
            self.call_training_step(Call([engine]))
        optimize(self.state)

    def call_training_step(self, call: Call) -> Value:
        state, engine = self.state, call.get(0, "model")
        forward = self.ev.latest[Step.FORWARD]
        loss = self._own_loss(engine) if self.overrides("compute_loss") else UNKNOWN
        if self.ev.latest[Step.FORWARD] is forward:
            loss = self.call_compute_loss(Call([engine, self._inputs(engine)]))
        if isinstance(engine, Module):
            run_missed_decoder(engine)
        backward(state, loss, Call(site=self.started.site))
        return loss

    def _inputs(self, engine: Value) -> Value:
        inputs = batch(self.state, engine)
        with suppress(PathEnded):
            return self.ev.call_method(self, "_prepare_inputs", Call([inputs]))
        return inputs

    def call__prepare_inputs(self, call: Call) -> Value:
        return call.get(0, "inputs")

    def _own_loss(self, engine: Value) -> Value:
        try:
            return self.ev.call_method(self, "compute_loss", Call([engine, self._inputs(engine)]))
        except PathEnded:
            # The batch is only a sketch, so the project's own checks of it may well fail.
            return UNKNOWN

    def call_compute_loss(self, call: Call) -> Value:
        loss: Value = MISSING
        for _ in range(self.forward_passes):
            inputs = Call()
            spread_keywords(self.ev, inputs, call.get(1, "inputs"))
            inputs.more_keywords = False
            try:
                output = self.ev.call(call.get(0, "model"), inputs)
            except PathEnded:
                self.state.note(keys.STEP_HAS_GAPS, TRUE)
                return UNKNOWN
            one = each(output, lambda result: result if isinstance(result, Tensor) else self._loss_of(result))
            loss = one if loss is MISSING else loss.operate(self.ev, "Add", one) or UNKNOWN
        return loss

    def _loss_of(self, output: Value) -> Value:
        return self.ev.item(output, Const("loss" if isinstance(output, Dict) else 0))

    def call_save_model(self, call: Call) -> Value:
        save_by_config(self.state, "save_model", call)
        trainer_checks.note_save(self, call)
        if self.overrides("_save"):
            with suppress(PathEnded):
                self.ev.call_method(self, "_save", Call([SOMETHING], {"state_dict": SOMETHING}, call.site))
        return SOMETHING

    def call__save(self, call: Call) -> None:
        save_raw(self.state, call.get(1, "state_dict"), "state_dict", call)

    def call_is_world_process_zero(self, call: Call) -> Value:
        return is_first(self.state)

    def call_is_local_process_zero(self, call: Call) -> Value:
        return is_first(self.state, is_local=True)

    def get_state(self) -> Value:
        return distribution.State(self.state)

    def get_deepspeed(self) -> Value:
        return truthy(self.arguments.deepspeed)

    get_is_deepspeed_enabled = get_deepspeed

    def get_is_fsdp_enabled(self) -> Value:
        return truthy(self.arguments.fsdp)

    def get_accelerator(self) -> Value:
        accelerator, args = distribution.Accelerator(self.state), self.arguments
        accelerator.strategy = distribution.Strategy("trainer", args.precision, args.deepspeed, args.fsdp)
        return accelerator


def _switched_on(switch: Value) -> Value:
    return next((option for option in options(switch) if option.truth()), Unknown(doubt_of(switch)))


def _default_find_unused(model: Value) -> Value:
    if isinstance(model, Pretrained):
        return pick(checkpointing.is_on(model), FALSE, by_default(True, "Trainer's default without checkpointing"))
    if not isinstance(model, Module):
        return UNKNOWN
    return by_default(True, "Trainer's default for a model that is no PreTrainedModel, such as a peft model")


def batch(state: RunState, model: Value) -> Dict:
    """What a data collator gives: token ids and labels, and perhaps the other inputs that the model names."""
    tokens = data_tensor(state, INTEGER)
    inputs = Dict([("input_ids", tokens), ("labels", tokens)])
    inner = unwrapped(model)
    forward = inner.cls.member("forward") if isinstance(inner, Module) and inner.cls else MISSING
    for name, default in (forward.parameters() if isinstance(forward, Function) else {}).items():
        if name not in _NOT_DATA and name not in inputs.slots:
            given = tokens if name.endswith(("mask", "_ids")) else data_tensor(state)
            inputs.slots[name] = join((given, MISSING), "it depends on the data") if default else given
    inputs.slots[OPEN] = Unknown("it depends on the data")
    return inputs


@library.class_("transformers:Trainer", "transformers:Seq2SeqTrainer", "vendored.Trainer")
@library.class_(r"^sentence_transformers\..*Trainer$")
def _trainer(state: RunState, name: str) -> Instance:
    return Trainer(state, name)


@library.function("transformers:find_executable_batch_size")
def _find_executable_batch_size(state: RunState, call: Call, name: str) -> Value:
    return call.get(0, "function", UNKNOWN)


def vendored(name: str, members: set[str]) -> str | None:
    """A project's copy of Trainer is a Trainer of unknown version: no table judges its arguments."""
    is_copy = name == "Trainer" and {"train", "training_step", "_wrap_model", "create_optimizer"} <= members
    return "vendored.Trainer" if is_copy else None
