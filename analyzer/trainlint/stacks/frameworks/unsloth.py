"""Unsloth, which wraps TRL's trainers. Read in trainer.py of 2025.10.12 and dataset_utils.py of its zoo, 2025.10.13."""

from __future__ import annotations

from trainlint.model import Cause, Doubt
from trainlint.script.containers import Dict
from trainlint.script.values import UNKNOWN, Call, External, Items, Unknown, Value, constant, is_none
from trainlint.stacks.core import keys
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.transformers.arguments import TrainingArguments

_WHY = Doubt("trainlint has no model of how unsloth loads, adapts and checkpoints a model", Cause.LIBRARY)
_OWN_DEFAULTS = frozenset(
    {"per_device_train_batch_size", "gradient_accumulation_steps", "num_generations", "bf16", "fp16"}
    | {"learning_rate", "weight_decay", "warmup_ratio", "optim", "output_dir", "max_seq_length"}
)


class Config(TrainingArguments):
    """models/rl.py rewrites TRL's configs as it is imported, and its trainers then take the model's precision."""

    def default(self, name: str) -> Value:
        if name in _OWN_DEFAULTS:
            return Unknown(Doubt(f"unsloth has a default of its own for {name}", Cause.LIBRARY))
        return super().default(name)

    def call___post_init__(self, call: Call) -> None:
        batch = "per_device_train_batch_size"
        if self.table and "num_generations" in self.table.names:
            size, group = constant(self.value(batch)), constant(self.value("num_generations"))
            if not (isinstance(size, int) and isinstance(group, int) and group and size % group == 0):
                self.ev.write(self, batch, Unknown(Doubt("unsloth fits the batch to the generations", Cause.LIBRARY)))
        super().call___post_init__(call)

    def as_dict(self) -> Dict:
        for name in sorted(_OWN_DEFAULTS.intersection(self.table.names if self.table else ())):
            self.ev.write(self, name, self.value(name))
        return super().as_dict()


@library.function(r"^unsloth\.(.*\.)?Fast\w+\.from_pretrained$")
def _load(state: RunState, call: Call, name: str) -> Value:
    state.uncheck(_WHY, call.span)
    state.note(keys.MODEL_NAME, call.get(0, "model_name", UNKNOWN))
    return Items((Unknown(_WHY, exists=True), Unknown(_WHY, exists=True)))


@library.function("unsloth:train_on_responses_only", "unsloth_zoo:train_on_responses_only")
def _mask_prompts(state: RunState, call: Call, name: str) -> Value:
    trainer = call.get(0, "trainer")
    return UNKNOWN if is_none(trainer) or "return_function" in call.keywords else trainer


@library.function("unsloth:unsloth_train")
def _train(state: RunState, call: Call, name: str) -> Value:
    return state.ev.call_method(call.get(0, "trainer"), "train", Call(site=call.site))


@library.function("unsloth:UnslothTrainer", "unsloth:UnslothTrainingArguments")
def _subclass(state: RunState, call: Call, name: str) -> Value:
    call.keywords.pop("embedding_learning_rate", None)
    return state.ev.call(External("trl.SFTTrainer" if name.endswith("Trainer") else "trl.SFTConfig"), call)
