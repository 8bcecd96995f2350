"""What Trainer refuses: the conditions that the table's rows name, and the checks that need more than a row."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from trainlint.knowledge.tables import load
from trainlint.model import Crash
from trainlint.script.containers import Dict, List
from trainlint.script.functions import Function
from trainlint.script.objects import Instance
from trainlint.script.paths import PathEnded
from trainlint.script.stdlib.command_line import PLACEHOLDER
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
    Hidden,
    Value,
    constant,
    is_none,
    reasons_of,
)
from trainlint.stacks.core import refusals
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import doubted, test
from trainlint.stacks.core.state import Modelled, RunState, library
from trainlint.stacks.torch.loaders import is_iterable
from trainlint.stacks.torch.step import ADAPTER
from trainlint.stacks.transformers.pretrained import OWN_ADAPTER, Pretrained

if TYPE_CHECKING:
    from trainlint.stacks.transformers.trainer import Trainer

WRAPPED = Hidden("peft has wrapped this model")
WITHOUT_ADAPTER = Key("the folder in which Trainer saved a model, and not the peft wrapper around it", str)

_OBJECTS = ("train_dataset", "eval_dataset", "data_collator", "peft_config", "ref_model", "formatting_func")
_ALWAYS_MEASURED = ("loss", "runtime", "per_second", "_time", "epoch", "tokens_seen")
_EVALUATION = ("evaluate", "evaluation_loop", "prediction_loop", "log", "_evaluate", "_maybe_log_save_evaluate")
_SELECTION = ("_determine_best_metric", "_save_checkpoint")


class EarlyStopping(Modelled):
    pass


@library.class_("transformers:EarlyStoppingCallback")
def _early_stopping(state: RunState, name: str) -> Instance:
    return EarlyStopping(state, name)


def is_judged(trainer: Trainer) -> bool:
    """Whether the script builds it, as opposed to a framework, which hands it more than is modelled."""
    is_known = trainer.base.startswith(("transformers.", "trl.")) and not trainer.has_other_bases
    return is_known and trainer.given.site is not None and not trainer.state.framework


def check(trainer: Trainer, subject: str, call: Call, **conditions: Value) -> None:
    """A row may name the trainer's keywords, its arguments' fields, and the conditions here."""
    if not is_judged(trainer):
        return
    given, args = trainer.given, trainer.arguments
    conditions = {
        "streams": is_iterable(given.get(None, "train_dataset"), sized=False),
        "unknown_integration": _unknown_integration(trainer),
        "only_quantized": _is_only_quantized(trainer["model"]),
        "stops_early": Const(any(isinstance(one, EarlyStopping) and not one.cls for one in trainer.all_callbacks)),
        "stock_loader": Const(not any(map(trainer.overrides, ("get_train_dataloader", "_get_dataloader")))),
        **conditions,
    }

    def lookup(name: str) -> Value:
        if name in conditions:
            return conditions[name]
        return given.get(None, name) if name in _OBJECTS or name in given.keywords else args.setting(name)

    refusals.check(trainer.state, subject, lookup, call.site, trainer.base.rpartition(".")[2])


def _unknown_integration(trainer: Trainer) -> Value:
    """Libraries may add to transformers' list, so only a name that none would choose counts."""
    from difflib import get_close_matches

    known, given = [*load("refusals")["integrations"], "none", "all"], trainer.arguments.setting("report_to")
    for item in trainer.ev.elements(given).items if isinstance(given, List) else (given,):
        name = constant(item)
        if isinstance(name, str) and name not in known and not PLACEHOLDER.search(name):
            is_misspelt = get_close_matches(name.lower(), known, 1, 0.8) or name.partition(",")[0] in known
            return item if is_misspelt else UNKNOWN
    return FALSE


def _is_only_quantized(model: Value) -> Value:
    if not isinstance(model, Pretrained) or model.cls or model.exposed:
        return UNKNOWN
    if any(model[mark] is not MISSING for mark in (ADAPTER, OWN_ADAPTER, WRAPPED, "_hf_peft_config_loaded")):
        return FALSE
    # A checkpoint of unknown type may be an adapter, which the load adds to its base.
    is_changed = "is_quantized" in model.slots or not constant(model.stock_type)
    return UNKNOWN if is_changed else test(model.quantization, lambda method: method in ("4bit", "8bit"))


def check_resumption(trainer: Trainer, call: Call) -> None:
    """A literal True on every path, with no checkpoint on disk. The job's own disk may have one."""
    ev, resume = trainer.ev, call.get(0, "resume_from_checkpoint")
    folder = constant(trainer.arguments.setting("output_dir"))
    if constant(resume) is not True or ev.paths.conditions or not isinstance(folder, str) or not is_judged(trainer):
        return
    path = ev.process.resolve(folder)
    if not path or os.path.isabs(folder) or PLACEHOLDER.search(folder) or _reads_from_flag(resume, call):
        return
    if not any(name.startswith("checkpoint-") for name in ev.process.workspace.list_dir(path)):
        advice = "pass `get_last_checkpoint(output_dir)`, which is None on the first run"
        crash = refusals.crash("ValueError", f"No valid checkpoint found in output directory ({folder})", (), advice)
        refusals.raise_if(trainer.state, doubted(TRUE, "an earlier run may have left a checkpoint"), crash, call.site)


def _reads_from_flag(value: Value, call: Call) -> bool:
    """A launch that asks to resume is meant for a second run."""
    return any(reason.span and call.span and reason.span.path != call.span.path for reason in reasons_of(value))


def note_save(trainer: Trainer, call: Call) -> None:
    model, folder = trainer["model"], constant(call.get(0, "output_dir")) or constant(trainer.arguments["output_dir"])
    is_bare = isinstance(model, Pretrained) and model[WRAPPED].truth() and model[OWN_ADAPTER] is MISSING
    if is_bare and not trainer.cls and trainer.base.startswith("transformers."):
        cause = trainer.state.here(folder, "Trainer is given the model without peft's wrapper", trainer.span)
        trainer.state.note(WITHOUT_ADAPTER, cause)
    else:
        trainer.state.note(WITHOUT_ADAPTER, NONE)


def check_best_metric(trainer: Trainer, call: Call) -> None:
    """Read in trainer.py, 4.26 to 5.27.1. TRL's trainers add metrics of their own, and so may a callback."""
    args = trainer.arguments
    wanted = args.setting("metric_for_best_model")
    name, is_recent = constant(wanted), trainer.state.since("transformers", "4.47").truth()
    strategies = {constant(args.setting(one)) for one in ("eval_strategy", "save_strategy")}
    if (
        not isinstance(name, str)
        or name.endswith(_ALWAYS_MEASURED)
        or PLACEHOLDER.search(name)
        or not (is_judged(trainer) and trainer.base.startswith("transformers."))
        or not strategies <= {"steps", "epoch", "best"}
        # Before 4.47 it is read only where a save falls on an evaluation.
        or not (strategies == {"epoch"} or args.setting("load_best_model_at_end").truth() or is_recent)
        or any(map(trainer.overrides, (*_EVALUATION, *_SELECTION)))
        or any(not isinstance(one, EarlyStopping) or one.cls for one in trainer.all_callbacks)
    ):
        return
    returned = _metric_names(trainer)
    # With several evaluation sets, each one's name stands before the metric's.
    if returned is not None and not any(f"eval_{name}".endswith(f"_{one}") for one in returned):
        crash = Crash(
            "refusal",
            "KeyError",
            f"`metric_for_best_model` is set to '{name}', which is not found in the evaluation metrics",
            reasons_of(wanted),
            advice=f"return it from `compute_metrics`, or choose one of: {', '.join(('loss', *returned))}",
            phase="at its first evaluation or save",
        )
        refusals.raise_if(trainer.state, Const(refusals.is_stock(trainer.state, "transformers")), crash, call.site)


def _metric_names(trainer: Trainer) -> list[str] | None:
    function = trainer.given.get(None, "compute_metrics", NONE)
    if "compute_metrics" in trainer.slots or not (is_none(function) or isinstance(function, Function)):
        return None
    metrics: Value = Dict() if is_none(function) else UNKNOWN
    if isinstance(function, Function) and len(function.parameters()) == 1:
        with suppress(PathEnded):
            metrics = trainer.ev.call(function, Call([SOMETHING]))
    if not isinstance(metrics, Dict) or OPEN in metrics.slots or metrics.has_gaps:
        return None
    return [str(key) for key, _ in metrics.entries()]
