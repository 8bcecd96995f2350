"""What libraries call, or leave uncalled, on a rank: a trainer's hooks, and the wrappers that single rank 0 out."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from trainlint.script.evaluator import Evaluator
from trainlint.script.functions import Decorated, Function
from trainlint.script.objects import Class, Instance
from trainlint.script.paths import PathEnded
from trainlint.script.values import (
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Items,
    Native,
    Site,
    Unknown,
    Value,
    constant,
    is_none,
    or_else,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import doubted
from trainlint.stacks.frameworks.lightning import LightningTrainer
from trainlint.stacks.run.ranks.screening import GOES_FIRST, ORDERS
from trainlint.stacks.torch.distributed import is_first
from trainlint.stacks.transformers.trainer import Trainer

if TYPE_CHECKING:
    from trainlint.stacks.run.ranks.watching import Watcher

# From trainer.py of transformers 4.57.6, and loops/ of pytorch_lightning 2.6.6. True marks those that every run calls.
_CALLBACK = {"on_step_end": True, "on_log": False, "on_evaluate": False, "on_save": False, "on_epoch_end": True}
_OVERRIDES = {"_maybe_log_save_evaluate": True, "log": True} | dict.fromkeys(
    ("evaluate", "_save_checkpoint", "save_model"), False
)
_LIGHTNING = dict.fromkeys(("on_train_batch_end", "on_train_epoch_end", "on_train_end", "on_fit_end"), True) | (
    dict.fromkeys(("validation_step", "on_validation_epoch_end", "on_validation_end", "on_save_checkpoint"), False)
)
_ONLY_FIRST = ("on_main_process", "on_local_main_process", "rank_zero_only")


def singling_out(ev: Watcher, name: str) -> Native | None:
    """The library's decorator or context manager of this name."""
    first = is_first(ev.state, is_local="local" in name)
    if name in _ONLY_FIRST:
        return Native(lambda call: _OnlyFirst(call.get(0, "function", UNKNOWN), first, call.site))
    return Native(lambda call: _GoesFirst(ev, name, call.site)) if name in GOES_FIRST else None


@dataclass(slots=True, eq=False)
class _OnlyFirst(Decorated):
    """Its manager says whether this rank runs the function."""

    site: Site | None

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        return only_if(ev, self.manager, self.site, self.function, call)


def only_if(ev: Evaluator, holds: Value, site: Site | None, function: Value, call: Call) -> Value:
    watcher: Watcher = ev  # type: ignore[assignment]
    with watcher.branching(site, holds):
        return ev.when(holds, lambda: ev.call(function, call))


def save_on_first(ev: Watcher, trainer: Trainer, save: Value, call: Call) -> Value:
    """Trainer calls `_save` only where `should_save` holds."""
    own = trainer.cls and trainer.cls.member("_save")
    site = Site(own.closure.code, own.definition) if isinstance(own, Function) else call.site
    return only_if(ev, is_first(ev.state), site, save, call)


@dataclass(slots=True, eq=False)
class _GoesFirst(Value):
    """The other ranks wait at a barrier before the block, and the first joins them after it."""

    ev: Watcher
    name: str
    site: Site | None

    @contextmanager
    def context(self, ev: Evaluator) -> Iterator[None]:
        first = is_first(self.ev.state, is_local=True)
        if not first.value:
            self._wait(first)
        try:
            yield
        finally:
            if first.value:
                self._wait(first)

    def _wait(self, first: Value) -> None:
        with self.ev.branching(self.site, first):
            self.ev.record("barrier", f"the barrier of `{self.name}`", self.site, variant=first.truth())


class _Control(Value):
    """What a callback sets here is done by its own rank alone."""

    def __init__(self, ev: Watcher) -> None:
        self.ev = ev

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        is_local = name == "should_save" and constant(self.ev.state[keys.SHARDING]) == "ddp"
        if name in ORDERS and value.truth() and not is_local:
            self.ev.record(name, f"for `{name}`", ev.site, doubted(TRUE, "the other ranks may come to set it too"))


def after_training(ev: Watcher, trainer: Value, call: Call) -> None:
    """Call the hooks that the model of a trainer leaves out, as they bear on nothing but the ranks."""
    if isinstance(trainer, Trainer):
        given = [or_else(trainer["args"], UNKNOWN), trainer.get_state(), _Control(ev)]
        _call_each(ev, trainer.all_callbacks, _CALLBACK, Call(given, {"model": trainer["model"]}, more_keywords=True))
        _call_each(ev, [trainer], _OVERRIDES, Call(more_args=True, more_keywords=True))
    elif isinstance(trainer, LightningTrainer):
        model, listed = call.get(0, "model"), trainer.given.get(None, "callbacks")
        callbacks = Items() if is_none(listed) else Items((listed,)) if isinstance(listed, Instance) else listed
        _call_each(ev, [model], _LIGHTNING, Call([SOMETHING], more_args=True))
        early = dict.fromkeys(("on_fit_start", "on_train_start"), True)
        _call_each(ev, list(ev.elements(callbacks).items), early | _LIGHTNING, Call([trainer, model], more_args=True))


def _call_each(ev: Watcher, owners: list[Value], hooks: dict[str, bool], call: Call) -> None:
    def tell(given: Value) -> None:
        owner = ev.call(given, Call()) if isinstance(given, Class) else given
        for name, is_certain in hooks.items():
            if isinstance(owner, Instance) and owner.cls and isinstance(owner.cls.member(name), Function | Decorated):
                with suppress(PathEnded):
                    hook = partial(ev.call_method, owner, name, call)
                    ev.when(TRUE if is_certain else Unknown(f"the trainer may never call `{name}`"), hook)

    for owner in owners:
        ev.for_each(owner, tell)
