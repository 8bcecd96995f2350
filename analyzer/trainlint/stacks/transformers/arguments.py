"""`TrainingArguments`, and the argument classes of the libraries built on it."""

from __future__ import annotations

from trainlint.knowledge.signatures import Signature, signature
from trainlint.model import RejectedArgument, Span, Truth
from trainlint.script.containers import Dict, List
from trainlint.script.convert import from_fact
from trainlint.script.evaluator import Evaluator
from trainlint.script.objects import Field, Instance, Slot
from trainlint.script.process import Rejection
from trainlint.script.stdlib.command_line import NO_LAUNCH, PLACEHOLDER
from trainlint.script.stdlib.files import parse_json_text, read_settings
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    OPEN,
    SPREAD,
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
    may_be_missing,
    or_else,
    reasons_of,
)
from trainlint.stacks.accelerate import distribution, fsdp
from trainlint.stacks.core import keys, refusals
from trainlint.stacks.core.keywords import check_keywords, check_value, lacks_attribute, report_attribute
from trainlint.stacks.core.logic import any_of, by_default, convert, doubted, labelled_if, or_if_none, pick, test
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.deepspeed import zero
from trainlint.stacks.deepspeed.engine import view_of
from trainlint.stacks.torch.distributed import is_distributed, is_first, rank, world_size
from trainlint.stacks.torch.dtypes import DType

_NEW_NAMES = {
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
}
_COMPARED_WHEN_BUILT = (
    *("bf16", "fp16", "per_device_train_batch_size", "gradient_accumulation_steps", "max_grad_norm"),
    *("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
)
_MAPPINGS = (*_NEW_NAMES.values(), "gradient_checkpointing_kwargs", "fsdp_config", "model_init_kwargs")


class ArgumentsObject(distribution.State):
    """A library's dataclass. Fields that were not given take their defaults from the tables."""

    unlisted = Slot[Value](MISSING)
    """Why it may have been given more fields than are known."""

    def __init__(self, state: RunState, base: str) -> None:
        super().__init__(state, base)
        self.key = f"{base.partition('.')[0]}.{base.rpartition('.')[2]}"
        self.place: Span | None = None

    @property
    def table(self) -> Signature | None:
        return signature(self.key, self.ev.process.versions)

    def construct(self, call: Call) -> Value:
        self.place = call.keyword_span(SPREAD) or call.span
        return super().construct(call)

    def call___init__(self, call: Call) -> None:
        self.init_fields(call, {})
        self.ev.call_method(self, "__post_init__", Call(site=call.site))

    def init_fields(self, call: Call, fields: dict[str, Field]) -> None:
        if not self.has_other_bases:
            check_keywords(self.state, self.key, call, fields)
        positional = self.table.positional if self.table else ()
        keywords = {name: value for name, value in call.keywords.items() if not self._is_absent(name)}
        self.store(dict(zip(positional, call.args, strict=False)) | keywords)
        super().init_fields(Call([], call.keywords, call.site, False, call.more_keywords), fields)
        if call.more_keywords:
            computed = "some of the trainer's arguments are computed at run time"
            self.unlisted = Unknown(NO_LAUNCH if self.ev.process.argv is None else computed)
            self.store({OPEN: self.unlisted})

    def call___post_init__(self, call: Call) -> None:
        pass

    def default(self, name: str) -> Value:
        table = self.table
        if not table or name not in table.names:
            return join((UNKNOWN, MISSING), UNKNOWN.why)
        return from_fact(table.default(name))

    def _is_absent(self, name: str) -> bool:
        table = self.table
        is_whole = table is not None and table.key == self.key and self[OPEN] is self.unlisted
        return is_whole and lacks_attribute(self.state, self, table, name)

    def lacks(self, name: str) -> None:
        report_attribute(self.state, self, self.table, name)

    def fallback(self, name: str) -> Value:
        if self._is_absent(name) and name not in _NEW_NAMES:
            return MISSING
        default = self.default(name)
        return doubted(default, doubt_of(self[OPEN])) if OPEN in self.slots and not may_be_missing(default) else default

    def value(self, name: str) -> Value:
        return or_else(self.ev.find_attribute(self, name), UNKNOWN)


class TrainingArguments(ArgumentsObject):
    def __init__(self, state: RunState, base: str = "transformers.TrainingArguments") -> None:
        super().__init__(state, base)

    @property
    def table(self) -> Signature | None:
        return super().table or signature("transformers.TrainingArguments", self.ev.process.versions)

    def default(self, name: str) -> Value:
        if name == "gradient_checkpointing":
            by_trl = self.state.since("trl", "0.22") if self.key.startswith("trl.") else FALSE
            return pick(by_trl, self.state.default(True, "trl"), by_default(False, "checkpointing is off by default"))
        if name in ("gradient_checkpointing_kwargs", "deepspeed", "fsdp_config", "ddp_find_unused_parameters"):
            return by_default(None, f"{name} is not set")
        if name == "fsdp":
            return List(Items())
        if name == "bf16" and self.key.startswith("trl."):
            unless_fp16 = pick(self.value("fp16"), FALSE, self.state.default(True, "trl"))
            return pick(self.state.since("trl", "0.19"), unless_fp16, by_default(False, "bf16 is off by default"))
        if name in ("bf16", "fp16"):
            return by_default(False, f"{name} is off by default")
        return super().default(name)

    def as_dict(self) -> Dict:
        """Scripts merge `vars(arguments)` into one namespace, and then branch on these."""
        for name in ("bf16", "fp16", "gradient_checkpointing"):
            self.ev.write(self, name, self.value(name))
        return super().as_dict()

    def call___post_init__(self, call: Call) -> None:
        ev, state = self.ev, self.state
        for name in _MAPPINGS:
            if isinstance(constant(self[name]), str) and name != "activation_checkpointing":
                is_text = constant(self[name]).lstrip().startswith("{")
                ev.write(
                    self,
                    name,
                    parse_json_text(self[name]) if is_text else read_settings(ev, self[name], "json", "FSDP config"),
                )
        for old, new in _NEW_NAMES.items():
            if new in self.slots and not is_none(self[new]):
                ev.write(self, old, self[new])
        self._settle_evaluation()
        if is_none(self["bf16"]):
            ev.write(self, "bf16", MISSING)
        if isinstance(text := constant(self["fsdp"]), str):
            ev.write(self, "fsdp", List(Items(tuple(Const(word, reasons_of(self["fsdp"])) for word in text.split()))))
        if state.plan.deepspeed:
            ev.write(self, "deepspeed", Const(state.plan.deepspeed))
        self._check_enums()
        self._check_refusals(call)
        self.read_deepspeed()
        state.note(keys.HAS_ARGUMENTS, TRUE)
        state.note(distribution.EXPORTED_PRECISION, self.precision)

    def setting(self, name: str) -> Value:
        """A field as the tables of refusals name it. One that the release lacks is None."""
        if name == "processes":
            return world_size(self.state)
        if name == "eval_strategy":
            return self._evaluation_strategy()
        is_absent = name not in self.slots and OPEN not in self.slots and self.table and name not in self.table.names
        return NONE if is_absent else or_else(self.ev.find_attribute(self, name), NONE)

    def _settle_evaluation(self) -> None:
        """The strategy's old name wins where both exist, and any strategy turns `do_eval` on."""
        old = or_else(self["evaluation_strategy"], NONE)
        if not is_none(old) and self.state.since("transformers", "4.41").truth() is not False:
            is_own = self._is_absent("evaluation_strategy")
            self.store({"eval_strategy": UNKNOWN if is_own else or_if_none(old, self.value("eval_strategy"))})
        evaluates = test(self._evaluation_strategy(), lambda strategy: strategy != "no")
        if evaluates.truth() is not False:
            self.store({"do_eval": any_of((self.value("do_eval"), evaluates))})

    def _evaluation_strategy(self) -> Value:
        """A spelling that the release rejects is reported by itself, and leaves the strategy open."""
        if any("strategy" in one.name for one in self.state.trace.of(RejectedArgument)):
            return UNKNOWN
        name = "evaluation_strategy" if self.state.since("transformers", "4.41").truth() is False else "eval_strategy"
        return or_else(self[name], or_else(self[OPEN], by_default("no", "there is no evaluation by default")))

    def _check_refusals(self, call: Call) -> None:
        """Axolotl and ms-swift settle the arguments themselves."""
        if self.has_other_bases or self.state.framework in ("axolotl", "swift"):
            return
        if self.key.startswith(("transformers.", "trl.")):
            refusals.check(self.state, "transformers.TrainingArguments", self.setting, call.site)
        if self.key.startswith("trl."):
            refusals.check(self.state, "trl.Config", self.setting, call.site, self.key.removeprefix("trl."))

    def _check_enums(self) -> None:
        """Axolotl and ms-swift have choices of their own."""
        table = signature("transformers.TrainingArguments", self.ev.process.versions)
        if not table or self.has_other_bases or self.state.framework in ("axolotl", "swift"):
            return
        for name, value in [(name, value) for name, value in self.slots.items() if isinstance(name, str)]:
            enums = table.demands(name, as_flag=False)
            if not isinstance(value, Const) or not any(enums) or PLACEHOLDER.search(str(value.value)):
                continue
            error = f"ValueError: {value.value} is not a valid …, please select one of {enums[-1]}"
            errors = [error if isinstance(one, list) and value.value not in one else "" for one in enums]
            if any(errors) and table.default(name).is_(value.value) < Truth.MAYBE:
                span = value.literal or next((reason.span for reason in value.reasons if reason.span), self.place)
                choices = tuple(map(str, enums[-1] or ()))
                rejection = Rejection(name, span, self.class_name, None, choices, True, value, error)
                check_value(self.state, table, name, rejection, errors)

    def read_deepspeed(self) -> None:
        state = self.state
        self.source = self.value("deepspeed") if "deepspeed" not in self.slots else self["deepspeed"]
        own = zero.read(state, self.source, "json")
        config = each(own, lambda option: distribution.deepspeed_of_launch(state) if is_none(option) else option)
        self.config = zero.amended(config, wanted=self.precision, filled=True)
        if not is_none(self.config):
            state.note(zero.KNOWN_TO_TRANSFORMERS, self.config)

    config = Slot[Value](UNKNOWN)
    """The DeepSpeed config, which is read when the arguments are built."""
    source = Slot[Value](MISSING)
    precision_without_flags: Value | None = None

    @property
    def deepspeed(self) -> Value:
        changed = "deepspeed" in self.slots and self["deepspeed"] is not self.source
        return Unknown("`deepspeed` is changed after the arguments are built") if changed else self.config

    @property
    def precision(self) -> Value:
        bf16, fp16 = (or_else(self["as built", name], self.value(name)) for name in ("bf16", "fp16"))
        otherwise = labelled_if(
            DType.bf16, bf16, self.precision_without_flags or distribution.launch_precision(self.state)
        )
        return labelled_if(DType.fp16, fp16, otherwise)

    def as_checked(self) -> Value:
        """A copy with the values that `__post_init__` saw, where it is that method which compares them."""
        twin = self.copy()
        assert isinstance(twin, Instance)
        for name in _COMPARED_WHEN_BUILT if self.source.truth() else ("bf16", "fp16"):
            if ("as built", name) in self.slots:
                twin.slots[name] = or_else(self["as built", name], self.value(name))
        return twin

    @property
    def fsdp(self) -> Value:
        state, own = self.state, self.value("fsdp")
        launcher = distribution.fsdp_of_launch(state)
        version = pick(
            state.since("transformers", "5.10"), state.default(2, "transformers"), state.default(1, "transformers")
        )
        inherited = launcher if isinstance(launcher, fsdp.FsdpSettings) else None
        chosen = reasons_of(*self.ev.elements(own).items, own)
        block, legacy = self.value("fsdp_config"), self["fsdp_transformer_layer_cls_to_wrap"]
        if legacy.truth() and is_none(block):
            block = Dict([("transformer_layer_cls_to_wrap", legacy)])
        words = [word for item in self.ev.elements(own).items for word in str(constant(item)).split()]
        auto_wraps = inherited is not None or not words or "auto_wrap" in words
        settings = fsdp.FsdpSettings(
            state, block, chosen, Const(1) if inherited else version, inherited, auto_wraps, tuple(words)
        )
        return each(own, lambda option: {True: settings, False: launcher, None: option}[option.truth()])

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        if name in _COMPARED_WHEN_BUILT and self.source is not MISSING:
            ev.write(self, ("as built", name), or_else(self["as built", name], self.value(name)))
        # From 5.23 the old names are aliases, which only `__post_init__` reads.
        is_late = name in _NEW_NAMES and self.source is not MISSING and self.state.since("transformers", "5.23").truth()
        kept = doubted(self.value(name), f"`{name}` is assigned after the arguments are built") if is_late else value
        ev.write(self, {new: old for old, new in _NEW_NAMES.items()}.get(name, name), kept)

    def attribute(self, ev: Evaluator, name: str) -> Value:
        if name == "local_rank":
            return convert(is_distributed(self.state), lambda shared: ev.process.local_rank if shared else -1)
        return super().attribute(ev, {new: old for old, new in _NEW_NAMES.items()}.get(name, name))

    def get_world_size(self) -> Value:
        return world_size(self.state)

    def get_should_save(self) -> Value:
        return self._leads("save_on_each_node")

    def get_should_log(self) -> Value:
        return self._leads("log_on_each_node")

    def _leads(self, on_each_node: str) -> Value:
        return pick(self.value(on_each_node), is_first(self.state, is_local=True), is_first(self.state))

    def get_process_index(self) -> Value:
        return rank(self.state)

    def get_local_process_index(self) -> Value:
        return rank(self.state, is_local=True)

    def get_distributed_state(self) -> Value:
        return distribution.State(self.state)

    def get_hf_deepspeed_config(self) -> Value:
        return each(
            self.config, lambda config: view_of(self.state, config) if isinstance(config, zero.Config) else UNKNOWN
        )

    def get_deepspeed_plugin(self) -> Value:
        return each(
            self.config,
            lambda config: distribution.plugin_of(self.state, config) if isinstance(config, zero.Config) else config,
        )


@library.class_(
    "transformers:TrainingArguments",
    "transformers:Seq2SeqTrainingArguments",
    r"^sentence_transformers\..*TrainingArguments$",
)
def _training_arguments(state: RunState, name: str) -> Instance:
    return TrainingArguments(state, name)
