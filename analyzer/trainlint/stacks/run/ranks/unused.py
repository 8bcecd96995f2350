"""The layers that DDP waits for a gradient of, although the step never comes near them."""

from __future__ import annotations

from collections.abc import Iterator

from trainlint.model import RankFault, Reason, Span
from trainlint.script.values import constant
from trainlint.stacks.core import keys
from trainlint.stacks.run.ranks.screening import is_idle, learns
from trainlint.stacks.run.ranks.watching import Watcher
from trainlint.stacks.torch.layers import Layer
from trainlint.stacks.torch.modules import Module, without_engine
from trainlint.stacks.torch.step import TRAINED


def faults(ev: Watcher) -> Iterator[RankFault]:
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
