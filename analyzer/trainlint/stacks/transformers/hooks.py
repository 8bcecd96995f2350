"""Whether the methods that a subclass of Trainer overrides take what the release of Trainer passes them."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING, NamedTuple

from trainlint.knowledge import questions
from trainlint.knowledge.declarations import parameters
from trainlint.model import Crash, Mismatch, Phase
from trainlint.script.functions import Function
from trainlint.script.objects import Class
from trainlint.script.values import MISSING, Value, constant, options
from trainlint.stacks.core.surface import Releases

if TYPE_CHECKING:
    from trainlint.stacks.transformers.trainer import Trainer


class Hook(NamedTuple):
    phase: Phase
    strategy: str = ""
    """The argument that switches it off with "no"."""
    caller: str = ""
    """Set where its callers differ in what they pass."""


_AT_START, _IN_STEP = Hook("at start-up"), Hook("in its first step")
_SAVES, _EVALUATES = (Hook("at its first evaluation or save", f"{name}_strategy") for name in ("save", "eval"))
HOOKS = {
    **dict.fromkeys(("_inner_training_loop", "get_train_dataloader", "_get_train_sampler"), _AT_START),
    **dict.fromkeys(("create_optimizer", "create_scheduler"), _AT_START),
    **dict.fromkeys(("get_batch_samples", "training_step", "_prepare_inputs", "_maybe_log_save_evaluate"), _IN_STEP),
    **dict.fromkeys(("_save_checkpoint", "save_model", "_save"), _SAVES),
    **dict.fromkeys(("evaluate", "get_eval_dataloader", "evaluation_loop", "prediction_step"), _EVALUATES),
    "compute_loss": _IN_STEP,
    "log": Hook("at its first evaluation or save", "logging_strategy", "_maybe_log_save_evaluate"),
}
"""The methods that every run calls. What it passes them is in the generated tables."""


def check_hooks(trainer: Trainer, but: str = "") -> None:
    releases, cls = trainer.ev.interfaces, trainer.cls
    bases = tuple(cls.outside_bases if cls else [trainer.base])
    is_patched = any("Trainer" in name for name in trainer.ev.patches.slots)
    if not isinstance(releases, Releases) or trainer.has_other_bases or is_patched:
        return
    if not cls and trainer.base.startswith("transformers."):
        return
    names = [name for one in (cls.mro if cls else ()) if isinstance(one, Class) for name in one.slots]
    own = {name: cls.member(name) for name in names if cls and isinstance(name, str)}
    replaced = frozenset(name for name in own if not _calls_on(own[name], name)) | {*filter(HOOKS.get, trainer.slots)}
    for method, hook in HOOKS.items():
        function = own.get(method, MISSING)
        is_plain = isinstance(function, Function) and function.parameters() and not _decorators(function)
        if method == but or method in trainer.slots or not (is_plain or function is MISSING):
            continue
        taken = parameters(function.node.args) if isinstance(function, Function) else ""
        verdict = releases.surface.ask(questions.bad_override, bases, method, hook.caller, taken, replaced)
        if verdict and _is_on(trainer, hook):
            name, span, advice = verdict.fault.function, trainer.span, ""
            if isinstance(function, Function):
                name, span = f"{function.owner.name if function.owner else trainer.class_name}.{method}", function.span
                wanted = verdict.fault.expected.replace("=", "=...").replace("**", "**kwargs").replace(",", ", ")
                advice = f"take what Trainer's own does, and pass it on: `{method}({wanted})`"
            said = f"{name}() {verdict.fault.misfits[0].message}"
            crash = Crash("override", "TypeError", said, advice=advice, span=span, phase=hook.phase)
            releases.report(verdict, crash, Mismatch("", f"{bases[0]}.{method}"), "decides how it is called")


def _is_on(trainer: Trainer, hook: Hook) -> bool:
    names = (hook.strategy, hook.strategy.replace("eval_", "evaluation_"))
    values = ([constant(option) for option in options(trainer.arguments.value(name))] for name in names)
    return not hook.strategy or any({None, "no"}.isdisjoint(one) for one in values)


def _decorators(function: Function) -> list[str]:
    names = map(ast.unparse, getattr(function.node, "decorator_list", ()))
    return [name for name in names if name.rpartition(".")[2] != "override"]


def _calls_on(function: Value, name: str) -> bool:
    """Whether an override calls the method that it replaces, outside any branch."""
    if not isinstance(function, Function) or not function.parameters() or isinstance(function.node, ast.Lambda):
        return False
    simple = (one for one in function.node.body if not isinstance(one, ast.If | ast.Try | ast.For | ast.While))
    return any(isinstance(node, ast.Attribute) and node.attr == name for one in simple for node in ast.walk(one))
