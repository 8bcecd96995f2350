"""Fit a DeepSpeed config to fewer ranks and a narrower model, and keep the faults that it has at the real size."""

from __future__ import annotations

from typing import Any

from .narrowing import narrowed
from .patching import around
from .progress import job

LARGEST_BUCKET = 20_000_000
AUTO_THRESHOLD = 10
"""transformers fills the persistence threshold in as this multiple of the model's width."""


def _for_these_ranks(total: Any, per_rank: Any) -> Any:
    """Only a total that is right for the real ranks is changed."""
    if type(total) is not int or type(per_rank) is not int or per_rank <= 0 or total % per_rank:
        return total
    return per_rank * job.ranks if job.real_ranks in (None, total // per_rank) else total


@around("transformers.integrations.deepspeed", "HfTrainerDeepSpeedConfig.trainer_config_process")
def _trainer_batch(original: Any, config: Any, settings: Any, *args: Any, **kwargs: Any) -> Any:
    if "train_batch_size" in config.config:
        per_rank = settings.per_device_train_batch_size * settings.gradient_accumulation_steps
        config.config["train_batch_size"] = _for_these_ranks(config.config["train_batch_size"], per_rank)
    return original(config, settings, *args, **kwargs)


@around("deepspeed.runtime.config", "DeepSpeedConfig._configure_train_batch_size")
def _fit(original: Any, config: Any) -> Any:
    rows, accumulated = config.train_micro_batch_size_per_gpu, config.gradient_accumulation_steps
    if type(rows) is int and type(accumulated) is int:
        config.train_batch_size = _for_these_ranks(config.train_batch_size, rows * accumulated)
    for bucket in ("reduce_bucket_size", "allgather_bucket_size"):
        if type(size := getattr(config.zero_config, bucket)) is int:
            setattr(config.zero_config, bucket, min(size, LARGEST_BUCKET))
    if narrowed.hidden:
        # Vectors and adapters shrink with the width, so the same ones stay whole. Matrices stay partitioned.
        (real, narrow), zero = narrowed.hidden, config.zero_config
        if type(threshold := zero.param_persistence_threshold) is int and threshold != AUTO_THRESHOLD * narrow:
            most = narrow * narrow // 2 - 1 if threshold < real * real // 8 else threshold
            zero.param_persistence_threshold = min(threshold * narrow // real, most)
    return original(config)
