"""Whether a project's overrides keep their side of Trainer's calls. Read in trainer.py, up to transformers 5.27.1."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from trainlint.model import Cause, Doubt, Fact, RejectedArgument, Truth
from trainlint.script.functions import Function
from trainlint.script.objects import Instance
from trainlint.script.values import MISSING, Unknown, Value, is_none
from trainlint.stacks.core.copies import own_copy
from trainlint.stacks.torch.modules import Module, unwrapped
from trainlint.stacks.transformers import checkpointing
from trainlint.stacks.transformers.hooks import check_hooks
from trainlint.stacks.transformers.pretrained import Pretrained, split_class_name

if TYPE_CHECKING:
    from trainlint.stacks.transformers.trainer import Trainer

COUNT = "num_items_in_batch"
ACCEPTS_LOSS_KWARGS = "model_accepts_loss_kwargs"
BY_THE_MODEL = Unknown("it depends on the model's `forward`", exists=True)
"""What Trainer itself stores under that name, as against what the project does."""

_LOOPS = ("train", "_inner_training_loop", "_run_epoch")
_SIGNS_OF_SCALING = frozenset({COUNT, "gradient_accumulation_steps", "current_gradient_accumulation_steps", "locals"})


def check_signatures(trainer: Trainer, model: Value, checkpoints: Value) -> None:
    version = trainer.ev.process.versions["transformers"]
    check_hooks(trainer, but="compute_loss" if _calls_compute_loss(trainer) else "")
    if _calls_compute_loss(trainer):
        by_model = max(version.between("4.47.0", "4.47.0"), version.between("4.48.0", "4.48.2")) is not Truth.NO
        doubt = "whether Trainer passes it, as 4.47.0 and 4.48.0 do for some models only" if by_model else ""
        _check_takes(trainer, trainer, "compute_loss", COUNT, "4.46", doubt)
    if checkpoints.truth() and isinstance(inner := unwrapped(model), Module) and not trainer.state.framework:
        method, keyword = checkpointing.method_called(trainer.state, inner)
        for name, since in reversed({keyword: "4.35", **checkpointing.TRAINERS_KEYS}.items()):
            _check_takes(trainer, inner, method, name, since)


def enables_plainly(trainer: Trainer) -> bool:
    """Whether the call that enables checkpointing is Trainer's own, which asks the model nothing first."""
    has_own_loop = trainer.has_other_bases or any(map(trainer.overrides, _LOOPS[:2]))
    return not has_own_loop and trainer.state.framework not in ("llamafactory", "swift")


def _calls_compute_loss(trainer: Trainer) -> bool:
    return trainer.base.startswith("transformers.") and not trainer.overrides("training_step")


def _override(trainer: Trainer, owner: Instance, method: str, since: str) -> Function | None:
    function = owner.cls.member(method) if owner.cls and method not in owner.slots else MISSING
    applies = trainer.state.since("transformers", since).truth() and not own_copy(trainer.ev.process, "transformers")
    return function if applies and isinstance(function, Function) and function.parameters() else None


def _adaptation(trainer: Trainer, function: Function) -> str:
    """What could come between Trainer and the override."""
    is_patched = "unsloth" in trainer.ev.process.imported or any("Trainer" in one for one in trainer.ev.patches.slots)
    has_own_loop = trainer.has_other_bases or any(map(trainer.overrides, _LOOPS)) or "training_step" in trainer.slots
    is_decorated = bool(getattr(function.node, "decorator_list", None))
    return "whether something adapts Trainer's call" if is_patched or has_own_loop or is_decorated else ""


def _check_takes(trainer: Trainer, owner: Instance, method: str, keyword: str, since: str, doubt: str = "") -> None:
    """From the release `since`, Trainer passes `keyword` to the method."""
    function = _override(trainer, owner, method, since)
    if function and keyword not in function.parameters() and not function.node.args.kwarg:
        reason = trainer.ev.process.versions["transformers"].cited("passes it")
        doubt = doubt or _adaptation(trainer, function)
        rejected = Fact.maybe(True, doubt, reason) if doubt else Fact.of(True, reason)
        receiver = f"the project's {method}()"
        advice = "add `**kwargs` to it, and pass them on" if keyword in checkpointing.TRAINERS_KEYS else ""
        argument = RejectedArgument(keyword, function.span, receiver, rejected, advice=advice, fault="override")
        trainer.state.attempt(argument, function.span)


def check_loss_scale(trainer: Trainer, model: Value) -> None:
    """From 4.49, nothing divides the loss by the accumulation steps if the model's `forward` takes `**kwargs`."""
    function = _override(trainer, trainer, "compute_loss", "4.49") if _calls_compute_loss(trainer) else None
    if not function or trainer[ACCEPTS_LOSS_KWARGS] is not BY_THE_MODEL or _adaptation(trainer, function):
        return
    if "loss_is_scaled_for_ga" in trainer.slots or trainer.overrides("loss_is_scaled_for_ga"):
        return
    catch_all = function.node.args.kwarg
    takes = COUNT in function.parameters() or catch_all is not None
    words = {node.id if isinstance(node, ast.Name) else getattr(node, "attr", "") for node in ast.walk(function.node)}
    may_scale = not words.isdisjoint({*_SIGNS_OF_SCALING, *([catch_all.arg] if catch_all else [])})
    if takes and not may_scale and is_none(trainer.given.get(None, "compute_loss_func")):
        left = _takes_loss_keywords(unwrapped(model))
        if left.holds >= Truth.MAYBE:
            trainer.state.trace.record(RejectedArgument(COUNT, function.span, "compute_loss", left, fault="ignored"))


def _takes_loss_keywords(model: Value) -> Fact[bool]:
    """Every stock causal model that is only a decoder does, in 4.49.0, 4.52.4, 4.57.6 and 5.27.1."""
    if not isinstance(model, Module) or model.overrides("accepts_loss_kwargs") or "accepts_loss_kwargs" in model.slots:
        return Fact()
    if model.cls and isinstance(forward := model.cls.member("forward"), Function):
        return Fact.of(bool(forward.parameters() and forward.node.args.kwarg))
    if not isinstance(model, Pretrained) or split_class_name(model.base)[1] not in ("ForCausalLM", "LMHeadModel"):
        return Fact()
    return Fact.of(True) if model.named else Fact.maybe(True, Doubt("the model's code is not on disk", Cause.MODEL))
