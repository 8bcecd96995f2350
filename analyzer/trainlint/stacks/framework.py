"""What the config-driven frameworks share: settings from a file and flags, and a Trainer run made from them."""

from __future__ import annotations

from collections.abc import Iterable

from trainlint.model import Fact, Refusal, Span
from trainlint.script.containers import Dict, List
from trainlint.script.process import Rejection
from trainlint.script.stdlib import command_line
from trainlint.script.stdlib.files import read_settings
from trainlint.script.values import (
    NONE,
    Call,
    Const,
    External,
    Items,
    Unknown,
    Value,
    constant,
    doubt_of,
    each,
    is_none,
)
from trainlint.stacks.job import Job
from trainlint.stacks.keywords import check_names
from trainlint.stacks.logic import by_default, doubted, test
from trainlint.stacks.peft import adapter_config, get_peft_model
from trainlint.stacks.transformers.arguments import TrainingArguments
from trainlint.stacks.transformers.config import Quantization
from trainlint.stacks.transformers.loading import from_pretrained
from trainlint.stacks.transformers.pretrained import Pretrained
from trainlint.stacks.transformers.trainer import Trainer

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


class Settings:
    """A framework's config file, with the command's flags or `key=value` words on top."""

    def __init__(self, job: Job, framework: str, title: str, library: str = "") -> None:
        self.job, self.title = job, title
        job.use_framework(framework, library)
        self.values = Dict()
        self.flags: dict[str, tuple[str, Span | None]] = {}
        """How each setting that came from the command was spelt, and where."""
        self.place: Span | None = job.plan.launch.span if job.plan.launch else None
        self.doubt = ""
        lone_config = job.plan.file if not job.plan.launch and str(job.plan.file).endswith(_CONFIG_SUFFIXES) else None
        given = command_line.words(job.ev)
        self.doubt = command_line.NO_LAUNCH if given.rough and not lone_config else ""
        self._take([Const(lone_config)] if lone_config else list(given.items))

    def _take(self, words: list[Value]) -> None:
        for index, word in enumerate(words):
            follows_flag = (
                index > 0 and command_line.is_flag(words[index - 1]) and constant(words[index - 1]) != "--config"
            )
            if str(constant(word)).endswith(_CONFIG_SUFFIXES) and not follows_flag and "=" not in constant(word):
                self._read(words.pop(index))
                break
        while words:
            word = words.pop(0)
            name, assigned = command_line.split_assignment(word)
            if not isinstance(word, Const):
                self.doubt = doubt_of(word)
            elif command_line.is_flag(word) or assigned:
                taken = [assigned] if assigned else []
                while not assigned and words and not command_line.is_flag(words[0]):
                    taken.append(words.pop(0))
                self._set(name, word, [command_line.literal(item) for item in taken])

    def _read(self, path: Value) -> None:
        loaded = read_settings(self.job.ev, path)
        if isinstance(loaded, Dict):
            self.values, self.place = loaded, loaded.span
        else:
            self.doubt = doubt_of(loaded)
            self.job.uncheck(f"the {self.title} config was not checked: {self.doubt}")

    def _set(self, flag: str, word: Const, taken: list[Value]) -> None:
        name = flag.lstrip("-").replace("-", "_")
        if name and name != "config":
            value = List(Items(tuple(taken))) if len(taken) > 1 else taken[0] if taken else Const(True, word.reasons)
            if len(taken) > 1 and isinstance(taken[-1], Unknown):
                value, self.doubt = taken[0], doubt_of(taken[-1])
            self.values.slots[name] = value
            self.flags[name] = (flag, command_line.span_of(word))

    def __contains__(self, name: str) -> bool:
        return name in self.values.slots and not is_none(self.values[name])

    def get(self, name: str, default: object = None) -> Value:
        """A setting; an empty one counts as unset."""
        if name in self:
            return self.values[name]
        fallback = default if isinstance(default, Value) else by_default(default, f"{self.title}'s default")
        return doubted(fallback, self.doubt) if self.doubt else fallback

    def first(self, *names: str, default: object = None) -> Value:
        return self.get(next((name for name in names if name in self), names[0]), default)

    def on(self, name: str, default: bool = False) -> Value:
        return test(self.get(name, default), lambda value: str(value).lower() not in ("false", "no", "0", "none", ""))

    def reject_unknown(self, table: str, is_abbreviation: Iterable[str] = ()) -> None:
        known = tuple(is_abbreviation)
        for key, _ in self.values.entries():
            name = str(key)
            spelt, span = self.flags.get(name, (name, self.values.key_span(key)))
            shortened = spelt.startswith("-") and any(full.startswith(name) or name == f"no_{full}" for full in known)
            if "." not in name and not shortened:
                check_names(self.job, (table,), name, Rejection(spelt, span, self.title, None, (), True))

    def refuse(self, topic: str, what: str, error: str, advice: str, when: Value) -> None:
        self.job.refuse(Refusal(topic, f"{self.title} refuses {what}", Fact(), error, advice), when)  # type: ignore[arg-type]

    def arguments(self, inherit: bool, **given: Value) -> TrainingArguments:
        """With `inherit`, the settings that transformers' arguments also have pass straight through."""
        args = TrainingArguments(self.job)
        names = args.table.names if args.table and inherit else ()
        passed = {name: self.values[name] for name in names if name in self}
        args.construct(Call([], {**passed, **given}, None, False, bool(self.doubt)))
        args.place = self.place
        return args


def load_model(job: Job, name: Value, **keywords: Value) -> Value:
    return load_with(job, Call([name], keywords))


def load_with(job: Job, call: Call) -> Value:
    return from_pretrained(job, External("transformers.AutoModelForCausalLM"), call)


def quantization(job: Job, method: Value, storage: Value = NONE) -> Value:
    """The `quantization_config` for "4bit", "8bit", another method's name, or None."""

    def config(option: Value) -> Value:
        if not isinstance(option, Const) or option.value is None:
            return option
        built = Quantization(job)
        built.method, built.slots["bnb_4bit_quant_storage"] = option, storage
        return built

    return each(method, config)


def add_lora(job: Job, model: Value, cause: Value, **options: Value) -> Value:
    config = adapter_config(job, "peft.LoraConfig")
    config.slots.update(options)
    config.reasons = cause.reasons if isinstance(cause, Const) else ()
    return get_peft_model(job, Call([model, config]))


def hook_input(job: Job, model: Value, title: str) -> None:
    cause = by_default(True, f"{title} makes the blocks' inputs need a gradient")
    job.ev.for_each(model, lambda option: option.hook_input(cause) if isinstance(option, Pretrained) else None)


def run_trainer(job: Job, model: Value, args: TrainingArguments) -> None:
    trainer = Trainer(job, "transformers.Trainer")
    trainer.slots.update(model=model, args=args)
    trainer.call_train(Call())
