"""The edits that carry out a saving, in the words of the run's own framework."""

from collections.abc import Iterator

from trainlint.memory import Estimate
from trainlint.memory.facts import whole
from trainlint.memory.savings import Saving, Way
from trainlint.model import Change, Remedy, Run, SetKey, Truth
from trainlint_rules._deepspeed import ZERO
from trainlint_rules._step import rewrite, set_argument, together

Changes = tuple[Change, ...]
_FOUR_BITS: dict[str | None, dict[str, object]] = {
    "llamafactory": {"quantization_bit": 4},
    "axolotl": {"load_in_4bit": True, "adapter": "qlora"},
    "swift": {"quant_method": "bnb", "quant_bits": 4},
    "trl": {"load_in_4bit": True, "use_bnb_nested_quant": True},
}
_LIGER = {"llamafactory": "enable_liger_kernel", "axolotl": None}


def remedies(found: Estimate, way: Way) -> Iterator[Remedy]:
    """Where the way turns checkpointing on, it also sets the mode that this run allows."""
    run = found.reading.run
    parts = [_changes(found, saving) for saving in way.savings]
    if any(saving.kind == "checkpointing" for saving in way.savings) and run.framework in (None, "trl"):
        parts += _mode(run, way)
    yield Remedy(way.title, together(way.title, *parts).changes, promises=True)


def _mode(run: Run, way: Way) -> list[Changes]:
    """With an adapter, the reentrant mode needs input gradients."""
    setup = way.estimate.setup
    place, is_reentrant = run.arguments.place, setup.checkpointing == "reentrant"
    mode: Changes = (SetKey(place, ("gradient_checkpointing_kwargs", "use_reentrant"), is_reentrant),) if place else ()
    if not is_reentrant:
        return [mode]
    is_default = run.versions["transformers"].below("5.0") is Truth.YES and run.trainer.value == "Trainer"
    return [*[mode] * (not is_default), *filter(None, [setup.lora and run.model.to_input_grads])]


def _set(run: Run, **settings: object) -> Changes:
    place = run.arguments.place
    return tuple(SetKey(place, (name,), value) for name, value in settings.items() if place)


def _changes(found: Estimate, saving: Saving) -> Changes:
    run = found.reading.run
    config = run.deepspeed.config
    own_config = config.root.span if config and not config.generated else None
    match saving.kind:
        case "batch":
            return _batch(found, saving.value)
        case "checkpointing" if run.framework == "llamafactory":
            return _set(run, disable_gradient_checkpointing=False)
        case "checkpointing":
            return set_argument(run, "gradient_checkpointing", True)
        case "loss" if name := _LIGER.get(run.framework or "", "use_liger_kernel"):
            return set_argument(run, name, True)
        case "optimizer" if run.optimizer.value == "none":
            return (
                _set(run, optimizer="adamw_bnb_8bit")
                if run.framework == "axolotl"
                else set_argument(run, "optim", "adamw_bnb_8bit")
            )
        case "weights" if saving.value == 4:
            return _set(run, **_FOUR_BITS.get(run.framework, {}))
        case "stage" if config:
            return rewrite(config.root.fact(ZERO, "stage"), saving.value)
        case "offload" if own_config:
            blocks = ("offload_optimizer", "offload_param")[: saving.value]
            return tuple(SetKey(own_config, (ZERO, block, "device"), "cpu") for block in blocks)
    return ()


def _batch(found: Estimate, smaller: int) -> Changes:
    """Only where the accumulation can make up for it."""
    run, reading = found.reading.run, found.reading
    steps = whole(reading.accumulation.value) * whole(reading.batch.value) // smaller
    if not steps or not (run.driver.value in ("trainer", "deepspeed") or run.uses("accumulate").value):
        return ()
    batch = rewrite(reading.batch, smaller) or set_argument(run, "per_device_train_batch_size", smaller)
    accumulation = rewrite(reading.accumulation, steps) or set_argument(run, "gradient_accumulation_steps", steps)
    parts = [batch, accumulation]
    if config := run.deepspeed.config:  # Where it spells the numbers out, they must agree.
        for key, value in {"train_micro_batch_size_per_gpu": smaller, "gradient_accumulation_steps": steps}.items():
            parts += [rewrite(stated, value)] if whole((stated := config.root.fact(key)).value) else []
    return tuple(dict.fromkeys(together("", *parts).changes))
