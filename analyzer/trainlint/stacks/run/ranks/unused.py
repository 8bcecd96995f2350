"""The layers that DDP waits for a gradient of, although the step never comes near them."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from trainlint.model import RankFault, Reason, Span, Step
from trainlint.script.containers import Dict, List
from trainlint.script.functions import Frame
from trainlint.script.process import Process
from trainlint.script.values import MISSING, Call, Const, External, Items, Site, Value, constant, options
from trainlint.stacks.core import keys
from trainlint.stacks.run.ranks.screening import is_idle, learns
from trainlint.stacks.run.ranks.watching import Watcher
from trainlint.stacks.torch.distributed import Engine
from trainlint.stacks.torch.dtypes import NO_GRAD
from trainlint.stacks.torch.layers import Layer
from trainlint.stacks.torch.modules import Module, without_engine
from trainlint.stacks.torch.step import TRAINED
from trainlint.stacks.torch.tensors import Parameter

_REFLECTS = ("builtins.getattr", "builtins.vars")


class Seeker(Watcher):
    """Also keeps what the first step comes near."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self.engines: set[Module] = set()
        """The wrappers that a forward pass with gradients has gone through."""
        self.touched: set[Value] = set()
        """The modules and parameters that the program has named between its first forward and backward passes."""

    def evaluate(self, node: ast.expr, frame: Frame) -> Value:
        value = super().evaluate(node, frame)
        if type(value) is not Const and self._is_in_step:
            self._touch(value)
        return value

    def call(self, callee: Value, call: Call) -> Value:
        if isinstance(callee, Module):
            self.touched.add(callee)
            if isinstance(callee, Engine) and not self.contexts[NO_GRAD].truth():
                self.engines.add(callee)
        elif isinstance(callee, External) and callee.name in _REFLECTS and constant(call.get(1)) is None:
            self._use_all(call.get(0))
        return super().call(callee, call)

    def attribute(self, owner: Value, name: str, site: Site | None = None) -> Value:
        if name in ("_modules", "_parameters", "__dict__", "get_submodule"):
            self._use_all(owner)
        return super().attribute(owner, name, site)

    def outside(self, call: Call, name: str = "", why: str = "") -> Value:
        self._use_all(*call.args, *call.keywords.values())
        return super().outside(call, name, why)

    @property
    def _is_in_step(self) -> bool:
        has_begun = Step.FORWARD in self.latest.slots or constant(self.state[keys.DRIVER]) == "lightning"
        return has_begun and self.state[keys.TRAINS] is MISSING

    def _touch(self, value: Value, depth: int = 2) -> None:
        for option in options(value):
            if isinstance(option, Module | Parameter):
                self.touched.add(option)
            elif depth and isinstance(option, Items | List | Dict):
                for item in (option.view(keys=False) if isinstance(option, Dict) else self.elements(option)).items:
                    self._touch(item, depth - 1)

    def _use_all(self, *given: Value) -> None:
        modules = (option for value in given for option in options(value) if isinstance(option, Module))
        if self._is_in_step:
            self.touched.update(parameter for module in modules for parameter in module.parameters())


def faults(ev: Seeker) -> Iterator[RankFault]:
    state, model = ev.state, ev.state[TRAINED]
    repeats = any(made.place.loops for made in ev.made if made.operation == "reduction of gradients")
    is_wrapped = constant(state[keys.DRIVER]) == "lightning" or (
        repeats and [*map(without_engine, ev.engines)] == [model]
    )
    is_static = state[keys.DDP_STATIC_GRAPH].truth() is not False
    if not (isinstance(model, Module) and is_wrapped and state.complete) or is_static:
        return
    if any("to_ignore" in str(name) for name in (*ev.seen, *model.slots)):
        return
    # A weight may be tied to one that is used, and whoever names a part may use all that is in it.
    named = (one for one in ev.touched if isinstance(one, Module) and (isinstance(one, Layer) or not one.cls))
    used = {*ev.touched, *(p for one in named if one in model.modules() and one is not model for p in one.parameters())}
    idle = [
        (owner, name, child)
        for _, owner, doubt in model.walk()
        if owner.cls and not doubt and (owner in ev.touched or owner is model)
        for name, child in owner.children()
        if isinstance(child, Module) and is_idle(child) and used.isdisjoint((*child.modules(), *child.parameters()))
    ]
    if idle:
        reasons = [
            Reason(f"`{name}` should learn, and the step never uses it", _built(child)) for _, name, child in idle
        ]
        is_seen = all(not part.exposed for owner, _, child in idle for part in (owner, *child.parameters()))
        doubts = () if is_seen else ("whether code that is not followed uses or freezes it",)
        names = ", ".join(dict.fromkeys(f"`{name}`" for _, name, _ in idle))
        yield RankFault("unused", names, tuple(reasons), doubts)


def _built(module: Module) -> Span | None:
    layer = next(part for part in module.modules() if isinstance(part, Layer) and learns(part))
    return layer.site.span if layer.site else None
