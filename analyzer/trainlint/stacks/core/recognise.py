"""Tells what a file is for, so that files which no launch command reaches can still become runs."""

from __future__ import annotations

import re

from trainlint.model import Node

_CONFIG_WORDS = re.compile(
    rb"model_name_or_path|base_model|zero_optimi|train_micro_batch_size_per_gpu|train_batch_size|distributed_type"
    rb"|compute_environment|tuner_type|train_type|sft_type"
)
_TRAINING_CALL = re.compile(
    rb"Trainer\w*(?:\(| as )|\.backward\(|deepspeed\.initialize\(|_checkpointing_enable\(|[tT]rainer\.(?:train|fit)\("
    rb"|optimizer\.step\(|Trainer\):|\b(?:(?:sft|rlhf|pt|pretrain)_main|run_exp)\((?!\))|@hydra\.main\(|LightningCLI[()]"
    # The loop may lie in another file, but the script that owns it makes the optimizer.
    rb"|optimizer = [\w.]+\(|optim\.[A-Z]\w+\("
)
# A call or an assignment from a call at the left margin, a main guard, or a notebook.
_RUNS_ON_START = re.compile(rb"^if +__name__|^(?:for|while|with) |^[\w.]+\(|^\)?\.?train\(|\"cells\"", re.MULTILINE)
_PYTHON_SUPPORT = re.compile(rb"torch|transformers|trl|deepspeed|accelerate|lightning|peft|swift|llamafactory|hydra")
_TRAINING_WORDS = (
    b"rainer",
    b".backward(",
    b"deepspeed.init",
    b"_checkpointing_enable(",
    b"_main(",
    b"run_exp(",
    b"@hydra.main(",
    b"LightningCLI",
    b"optimizer.step(",
    b"optimizer = ",
    b"optim.",
)
# Trainer has its own names for these, so a config with one is read by a script with a loop of its own.
_OWN_LOOP_KEYS = frozenset(
    {"with_tracking", "checkpointing_steps", "max_train_steps", "num_warmup_steps", "num_epochs"}
)


def may_be_config(content: bytes) -> bool:
    return content.startswith((b"\xff\xfe", b"\xfe\xff")) or _CONFIG_WORDS.search(content) is not None


def may_train(content: bytes) -> bool:
    # Substring tests come first because they are many times as fast as the expressions.
    if not any(word in content for word in _TRAINING_WORDS):
        return False
    return all(pattern.search(content) for pattern in (_TRAINING_CALL, _RUNS_ON_START, _PYTHON_SUPPORT))


def is_deepspeed_config(root: Node) -> bool:
    keys = root.entries
    if "zero_optimization" in keys or "train_micro_batch_size_per_gpu" in keys:
        return True
    return "train_batch_size" in keys and any(root.get(block, "enabled") for block in ("fp16", "bf16"))


def is_accelerate_config(root: Node) -> bool:
    return "distributed_type" in root.entries or "compute_environment" in root.entries


def is_trainer_arguments(root: Node) -> bool:
    """Whether a script would hand it to transformers' Trainer."""
    keys = root.entries.keys()
    return keys >= {"output_dir", "per_device_train_batch_size"} and not keys & _OWN_LOOP_KEYS


def trainer_framework(root: Node) -> str | None:
    """The framework that would train from this config."""
    keys = root.entries.keys()
    if "base_model" in keys and keys & {"datasets", "pretraining_dataset", "sequence_len", "micro_batch_size"}:
        return "axolotl"
    if "model_name_or_path" in keys and keys & {"stage", "finetuning_type", "template", "cutoff_len"}:
        # Chat, export and evaluation configs look alike.
        return "llamafactory" if root.fact("do_train").value in (True, "true", "True") else None
    if "model_name_or_path" in keys and keys & {"dataset_name", "dataset_mixture", "dataset_mixer", "datasets"}:
        return "trl" if "output_dir" in keys and not keys & _OWN_LOOP_KEYS else None
    if "model" in keys and "dataset" in keys and keys & {"tuner_type", "train_type", "sft_type"}:
        # `megatron sft` takes configs of the same kind, but runs no Trainer.
        return None if keys & {"micro_batch_size", "global_batch_size", "tensor_model_parallel_size"} else "swift"
    return None
