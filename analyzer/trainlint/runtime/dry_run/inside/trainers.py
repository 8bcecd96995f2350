"""Take transformers' and Lightning's trainers through their whole life in a few steps, and keep generation short."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

import torch

from .patching import around, confinement
from .progress import Inconclusive, job, note, now, reached, shrunk, tell

MOST_ACCUMULATED = 2
MOST_NEW_TOKENS = 8
_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")


def _resumable(checkpoint: Any, folder: str = "") -> Any:
    """A real checkpoint does not fit the narrow model. One that is missing is left for the trainer to refuse."""
    if checkpoint is True and os.path.isdir(folder):
        path = sys.modules["transformers.trainer_utils"].get_last_checkpoint(folder)
    else:
        path = checkpoint if isinstance(checkpoint, (str, os.PathLike)) else None
    if not path or not os.path.exists(path) or confinement.written(path):
        return checkpoint
    note(f"training started afresh, and not from {path}")
    return None


@around("transformers.trainer", "Trainer.train")
def _train(original: Any, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
    settings = trainer.args
    if (real := settings.gradient_accumulation_steps) > MOST_ACCUMULATED and not hasattr(
        settings, "steps_per_generation"
    ):
        settings.gradient_accumulation_steps = MOST_ACCUMULATED
        plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
        config = plugin.deepspeed_config if plugin else {}
        if config.get("gradient_accumulation_steps") == real:
            config["gradient_accumulation_steps"] = MOST_ACCUMULATED
            if isinstance(config.get("train_batch_size"), int):
                config["train_batch_size"] = config["train_batch_size"] // real * MOST_ACCUMULATED
        shrunk("accumulation", names=["gradient_accumulation_steps"])
    try:
        return original(trainer, _resumable(resume_from_checkpoint, settings.output_dir), *args, **kwargs)
    finally:
        now.trainer_steps = 0


@around("transformers.trainer_callback", "CallbackHandler.on_train_begin")
def _train_begin(original: Any, handler: Any, settings: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    now.trainer_steps, handler.first_step = state.max_steps, state.global_step
    return original(handler, settings, state, *args, **kwargs)


@around("transformers.trainer_callback", "CallbackHandler.on_step_end")
def _step_end(original: Any, handler: Any, settings: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    """It evaluates and saves before the last step, since training can also break after either."""
    control = original(handler, settings, state, *args, **kwargs)
    step = state.global_step - getattr(handler, "first_step", 0)
    if step == job.steps - 1:
        evaluates = getattr(settings, "eval_strategy", None) or getattr(settings, "evaluation_strategy", None)
        control.should_log |= settings.logging_strategy == "steps" and settings.logging_steps <= state.max_steps
        control.should_evaluate |= evaluates == "steps" and (settings.eval_steps or 0) <= state.max_steps
        control.should_save |= settings.save_strategy == "steps"
    elif step >= job.steps and not control.should_training_stop:
        control.should_training_stop = True
        shrunk("steps", [state.max_steps])
    return control


@around("transformers.generation.utils", "GenerationMixin._get_stopping_criteria")
def _stop_early(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A random model never ends its answer."""
    calls = iter(range(1, sys.maxsize))

    def is_long_enough(tokens: Any, *args: Any, **kwargs: Any) -> Any:
        return torch.full(tokens.shape[:1], next(calls) >= MOST_NEW_TOKENS, device=tokens.device)

    now.generated = True
    criteria = original(*args, **kwargs)
    criteria.append(is_long_enough)
    return criteria


@around(
    " ".join(f"{package}.trainer.connectors.accelerator_connector" for package in _LIGHTNING),
    "_AcceleratorConnector.__init__",
)
@around("lightning.fabric.connector lightning_fabric.connector", "_Connector.__init__")
def _lightning_devices(original: Any, connector: Any, **settings: Any) -> None:
    """Lightning would start its ranks itself. It also accepts ranks that are already running."""
    devices, strategy = settings.get("devices"), settings.get("strategy", "auto")
    listed = re.findall(r"-?\d+", str(devices))
    count = len(listed) if re.search(r"[,\[]", str(devices)) else int(listed[0]) if str(devices).isdigit() else None
    is_parallel = strategy != "auto" and "single" not in str(strategy).lower()
    real = count and count * settings.get("num_nodes", 1)
    if job.ranks == 1 and (real > 1 if real else is_parallel):
        tell("wants", job={"ranks": 2, "devices": 2, "distributed": True, "real_ranks": real})
        raise Inconclusive("Lightning asks for several ranks")
    settings.update(devices=job.ranks, num_nodes=1, **({"accelerator": "cpu"} if now.on_cpu else {}))
    if isinstance(strategy, str) and strategy.startswith(("ddp_spawn", "ddp_fork")):
        settings["strategy"] = "ddp" + strategy.partition("spawn" if "spawn" in strategy else "fork")[2]
    original(connector, **settings)


@around(" ".join(f"{package}.trainer.trainer" for package in _LIGHTNING), "Trainer.fit")
def _fit(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    trainer.accumulate_grad_batches = min(trainer.accumulate_grad_batches, MOST_ACCUMULATED)
    batches = job.steps * trainer.accumulate_grad_batches
    if isinstance(trainer.limit_train_batches, float) or trainer.limit_train_batches > batches:
        trainer.limit_train_batches = batches
    if trainer.val_check_interval != 1:
        trainer.val_check_interval = 1.0
    epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else sys.maxsize
    if (trainer.check_val_every_n_epoch or 1) <= epochs:
        trainer.check_val_every_n_epoch = 1
    trainer.fit_loop.max_epochs, trainer.fit_loop.min_epochs, trainer.log_every_n_steps = min(epochs, 2), 0, 1
    for callback in trainer.checkpoint_callbacks:
        for interval, most in (("_every_n_train_steps", 2 * job.steps), ("_every_n_epochs", 1)):
            setattr(callback, interval, min(getattr(callback, interval, 0), most))
    if "ckpt_path" in kwargs:
        kwargs["ckpt_path"] = _resumable(kwargs["ckpt_path"])
    shrunk("steps")
    now.trainer_steps = max(trainer.max_steps, 1)
    try:
        return original(trainer, *args, **kwargs)
    finally:
        now.trainer_steps = 0


@around(" ".join(f"{package}.loops.evaluation_loop" for package in _LIGHTNING), "_EvaluationLoop.on_run_end")
@around("transformers.trainer", "Trainer.evaluate")
def _evaluate(original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    reached("an evaluation")
    return result
