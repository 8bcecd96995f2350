"""Unsloth, which wraps TRL's trainers. Read in trainer.py of 2025.10.12 and dataset_utils.py of its zoo, 2025.10.13."""

from __future__ import annotations

from trainlint.model import Cause, Doubt
from trainlint.script.values import UNKNOWN, Call, External, Items, Unknown, Value, is_none
from trainlint.stacks.core import keys
from trainlint.stacks.core.state import RunState, library

_WHY = Doubt("trainlint has no model of how unsloth loads, adapts and checkpoints a model", Cause.LIBRARY)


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
