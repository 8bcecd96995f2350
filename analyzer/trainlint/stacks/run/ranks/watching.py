"""Evaluates a run as one rank of several, and keeps the collectives that the rank makes."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Hashable
from functools import cached_property, partial
from typing import TypeVar

from trainlint.model import Reason, Step
from trainlint.script.containers import Dict, List
from trainlint.script.functions import Frame, Function, Partial
from trainlint.script.objects import Instance, Record, Super
from trainlint.script.process import Process
from trainlint.script.values import (
    FALSE,
    MISSING,
    TRUE,
    UNKNOWN,
    Call,
    External,
    Items,
    Native,
    Site,
    Unknown,
    Value,
    constant,
    doubt_of,
    now,
    options,
    reasons_of,
)
from trainlint.sources.python import PythonModule, last_name
from trainlint.stacks.accelerate.distribution import Accelerator
from trainlint.stacks.core import keys
from trainlint.stacks.core.state import Modelled, RunState, state_of
from trainlint.stacks.deepspeed.engine import DeepSpeedEngine
from trainlint.stacks.run.ranks import calls, hooks
from trainlint.stacks.run.ranks.branches import Branching, Made, text_of
from trainlint.stacks.run.ranks.locality import SYNCS, Mark
from trainlint.stacks.run.reach import BYSTANDERS
from trainlint.stacks.run.start import start
from trainlint.stacks.torch.distributed import Engine, is_first
from trainlint.stacks.torch.dtypes import DEPTH, NO_GRAD
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.transformers.trainer import Trainer

_Kind = TypeVar("_Kind", bound="Watcher")

UNSEEN = "a call that is not followed"
_STARTS = r"(accelerate|deepspeed)\.(.*\.)?(Accelerator|PartialState|initialize)$"
_SHARES = ("all_reduce", "all_gather", "broadcast", "reduce", "gather", "scatter", UNSEEN)


class Watcher(Branching):
    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self.seen = {calls.SYNCS_BUFFERS}
        """See `Use.seen`. Like all that is kept here it is never undone, so it holds what any path did."""
        self.citing: dict[Hashable, tuple[Reason, ...]] = {}
        """For a collective, the lines that make it one."""
        self._learner: Module | None = None
        self._pending: Mark | None = None
        """Between a forward pass on this rank's own batch and its backward pass, unless something is shared."""

    @classmethod
    def watch(cls: type[_Kind], first: RunState, rank: int) -> _Kind:
        ev = start(first.first_plan, first.ev.process.workspace, cls, rank).ev
        assert isinstance(ev, cls)
        return ev

    @cached_property
    def state(self) -> RunState:
        return state_of(self)

    def record(
        self, operation: str, name: str, site: Site | None, holds: Value = TRUE, variant: Hashable = None
    ) -> None:
        if (site := site or self.site) and self.state[keys.PROCESS_GROUP] is not FALSE:
            place = self.place(site, (operation, variant))
            doubts = () if holds.truth() else (f"whether this call is collective ({doubt_of(holds)})",)
            self.citing[place.key] = reasons_of(holds)
            self.made.append(
                Made(operation, name, place._replace(doubts=place.doubts + doubts), operation in _SHARES, now())
            )

    def _use(self, owner: Value, name: str, call: Call) -> None:
        if found := calls.operation_of(calls.Use(self.state, owner, name, call, self.seen)):
            site = call.site or self.site
            written = getattr(site and site.node, "func", None)
            called = f"`{text_of(Site(site.module, written))}`" if site and written else f"`{name}`"
            self.record(found[0], f"{called} (a {found[0]})" if name == "__call__" else called, site, found[1])
            is_primitive = isinstance(owner, External) and not owner.name.startswith("accelerate")
            if found[0] in _SHARES and (is_primitive or found[0] == "broadcast"):
                self._share(call)

    def _share(self, call: Call) -> None:
        """The arguments may be filled in place."""
        self._pending = None
        for given in _given(call):
            self.locality.shared(given)
            for option in options(given):
                if isinstance(option, List):
                    option.replace(self, Items((UNKNOWN,) * len(option.contents.items), option.contents.sampled))
                elif isinstance(option, Dict) or type(option) in (Instance, Record):
                    option.invalidate(self, "another rank may fill it in")

    def watched(self, node: ast.expr, frame: Frame) -> Value:
        if self._pending and isinstance(node, ast.Name) and node.id in frame.scope.code.ask(_losses):
            # However a loss was computed, it is the rank's own.
            loss = frame.scope[node.id]
            if loss is not MISSING and not self.locality.knows(loss):
                self.write(frame.scope, node.id, self.locality.marked(loss, self._pending))
        since = len(self.made)
        value = super().watched(node, frame)
        if isinstance(value, External) or isinstance(constant(value), str):
            self.seen.add(value.name.rpartition(".")[2] if isinstance(value, External) else constant(value))
        if isinstance(node, ast.Call) and node.args and len(self.made) > since and self.made[-1].shares:
            # `loss.data` and `loss.detach()` are the loss itself.
            view = getattr(node.args[0], "func", node.args[0])
            whole = view.value if isinstance(view, ast.Attribute) and view.attr in ("data", "detach", "view") else None
            if isinstance(whole, ast.Name) and not self._pending:
                self.locality.shared(super().evaluate(whole, frame))
        return value

    def call(self, callee: Value, call: Call) -> Value:
        self.seen.update(
            f"{key}={given.truth()}"
            for key, given in call.keywords.items()
            if key.endswith(("_buffers", "_stats", "_state_dict"))
        )
        if isinstance(callee, External):
            package, _, name = callee.name.rpartition(".")
            if "lightning" in package and (wrapper := hooks.singling_out(self, name)):
                return self.call(wrapper, call)
            if callee.name == "transformers.trainer_utils.is_main_process":
                return is_first(self.state, is_local=True)
            if re.match(_STARTS, callee.name) or callee.name.endswith("destroy_process_group"):
                self.state.note(keys.PROCESS_GROUP, FALSE if "destroy" in name else TRUE)
            if callee.name == "torch.autograd.grad":
                self._learner = None
            self.seen.add(name)
            self._use(External(package), name, call)
        if isinstance(callee, Module) and self.contexts[DEPTH] is MISSING:
            return self._forward(callee, call)
        return super().call(callee, call)

    def _forward(self, model: Module, call: Call) -> Value:
        self._use(model, "__call__", call)
        learns, is_spread = not self.contexts[NO_GRAD].truth(), constant(calls.sharding_of(self.state, model)) != "none"
        if isinstance(model, Engine):
            (self.seen.add if learns else self.seen.discard)(calls.SYNCS_BUFFERS)
        if learns and (is_spread or any(parameter.grad.truth() for parameter in model.parameters())):
            self._learner = model
        marks = filter(None, map(self.locality.of, _given(call)))
        own = Mark("value", Reason("each rank trains on its own batch", call.span)) if learns and is_spread else None
        self._pending = own or self._pending
        mark, output = own or next(marks, None), super().call(model, call)
        return self.locality.marked(output, mark) if mark else output

    def step(self, step: Step) -> None:
        if step is Step.BACKWARD and self._learner:
            self._use(self._learner, "backward", Call(site=self.site))
        if step is Step.BACKWARD:
            self._pending = None
        super().step(step)

    def attribute(self, owner: Value, name: str, site: Site | None = None) -> Value:
        found = super().attribute(owner, name, site)
        is_super = isinstance(owner, Super)
        owner = owner.receiver if isinstance(owner, Super) else owner
        if name == "join_uneven_inputs" or (name == "join" and isinstance(owner, Module)):
            self.seen.add("Join")
        if isinstance(owner, Trainer) and name in ("deepspeed", "model_wrapped") and site and self._has_engine:
            return DeepSpeedEngine(self.state, "deepspeed.DeepSpeedEngine").wrap(owner["model"])
        if isinstance(owner, Trainer) and name == "_save" and not site and not is_super:
            return Native(partial(hooks.save_on_first, self, owner, found))
        if not isinstance(owner, Modelled | Record) or name in owner.slots or not isinstance(found, Native | Unknown):
            return found
        if isinstance(owner, Modelled) and (wrapper := hooks.singling_out(self, name)):
            return wrapper
        is_watched = (calls.is_listed(name) and name != "backward") or (
            name.startswith("prepare") and isinstance(owner, Accelerator)
        )
        return Native(partial(self._method, owner, name, found)) if is_watched else found

    @property
    def _has_engine(self) -> bool:
        return bool(self.state[keys.TRAINS].truth()) and str(constant(self.state[keys.SHARDING])).startswith("zero")

    def _method(self, owner: Instance, name: str, method: Value, call: Call) -> Value:
        self._use(owner, name, call)
        result = self.call(method, call)
        if name in ("train", "fit"):
            hooks.after_training(self, owner, call)
        if not name.startswith("prepare"):
            return result
        # accelerate gives each rank as many batches, and its own.
        mark = Mark("even", Reason("each rank gets its own share of the data", call.span))
        given = result.items if isinstance(result, Items) else (result,)
        marked = tuple(self.locality.marked(one, mark) if _is_loader(one) else one for one in given)
        return Items(marked, result.sampled) if isinstance(result, Items) else marked[0]

    def outside(self, call: Call, name: str = "", why: str = "") -> Value:
        called = name.rpartition(".")[2] or last_name(getattr(call.site and call.site.node, "func", ast.Pass()))
        # A method of what an outside call gave belongs to that call's package.
        package = (name or why.partition("it comes from ")[2]).partition(".")[0]
        is_known = package in sys.stdlib_module_names or package in BYSTANDERS or name.startswith("torch.cuda")
        if not name:
            self._use(UNKNOWN, called, call)
        is_recorded = self.made and self.made[-1].place.site == call.site
        if called and re.search(SYNCS, called) and not is_known and not is_recorded:
            self.record(UNSEEN, called, call.site)
            self._share(call)
        elif not (is_known or package in self.process.libraries) or any(map(_is_callback, _given(call))):
            for branch in self._open:
                branch.is_opaque = True
        return super().outside(call, name, why)


def _losses(code: PythonModule, _: str) -> set[str]:
    """The variables that a file takes gradients of."""
    return set(map("".join, re.findall(r"backward\((\w+)[,)]|(\w+)\)?\.backward\(", code.masked)))


def _given(call: Call) -> tuple[Value, ...]:
    return *call.args, *call.keywords.values()


def _is_callback(value: Value) -> bool:
    is_collective = isinstance(value, External) and calls.is_listed(value.name.rpartition(".")[2])
    return is_collective or isinstance(value, Function | Partial)


def _is_loader(value: Value) -> bool:
    return all(
        "Loader" in (doubt_of(one) if isinstance(one, Unknown) else type(one).__name__) for one in options(value)
    )
