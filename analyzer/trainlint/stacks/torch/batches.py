"""Data: what a loader or `torch.load` gives. Its shape is unknown, but none of it needs a gradient."""

from __future__ import annotations

from collections.abc import Sequence

from trainlint.model import Reason
from trainlint.script.evaluator import Evaluator
from trainlint.script.loops import Loop
from trainlint.script.values import SOMETHING, TRUE, UNKNOWN, Call, Const, Items, Native, Unknown, Value, is_none
from trainlint.stacks.core import keys
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.feeding import feed
from trainlint.stacks.torch.loaders import check_loader
from trainlint.stacks.torch.tensors import Tensor

_NOT_OF_TENSORS = frozenset({"get", "pop", "keys", "values", "dataset", "sampler", "batch_size", "batch_sampler"})


class Batch(Tensor):
    """A tensor, or any nest of tuples and dicts that holds tensors."""

    __slots__ = ()

    def _part(self) -> Batch:
        part = Batch(self.state, UNKNOWN, self.grad, self.history)
        part.whole = self
        return part

    def item(self, ev: Evaluator, key: Value) -> Value:
        return self._part().sliced(key)

    def elements(self, ev: Evaluator) -> Items:
        return Items((self._part(),), sampled=True)

    def is_instance(self, class_name: str) -> bool | None:
        return None

    def attribute(self, ev: Evaluator, name: str) -> Value:
        if name == "items":
            return Native(lambda call: Items((Items((SOMETHING, self._part())),), sampled=True))
        return UNKNOWN if name in _NOT_OF_TENSORS else super().attribute(ev, name)


class Loader(Batch):
    __slots__ = ("sampler",)

    def __init__(self, state: RunState, grad: Value, sampler: Value) -> None:
        super().__init__(state, UNKNOWN, grad)
        self.sampler = sampler

    def attribute(self, ev: Evaluator, name: str) -> Value:
        return self.sampler if name == "sampler" and not is_none(self.sampler) else super().attribute(ev, name)

    def expose(self) -> None:
        super().expose()
        self.sampler.expose()

    def size(self) -> Value:
        return BATCHES


class Batches(Unknown):
    """A loader's length, or a multiple of it."""

    def operate(self, ev: Evaluator, operator: str, other: Value) -> Value | None:
        return self if operator in ("Mult", "Add") and not isinstance(other, Tensor) else None


BATCHES = Batches("it depends on how many batches there are", exists=True)


def loader_of(loop: Loop) -> Loader | None:
    """The loader whose batches a loop draws, perhaps through `enumerate` or `zip`."""
    rows = (item.items if isinstance(item, Items) else (item,) for item in loop.sequence.items[:1])
    sources = (item.whole for row in rows for item in row if isinstance(item, Batch))
    return next((source for source in sources if isinstance(source, Loader)), None)


def through_loader(loops: Sequence[Loop]) -> tuple[Loop, ...]:
    """The loops down to the innermost one over a loader; none if there is no such."""
    return tuple(loops[: max((depth for depth, loop in enumerate(loops, 1) if loader_of(loop)), default=0)])


@library.function("unknown.requires_grad_")
def _marked_input(state: RunState, call: Call, name: str) -> Value:
    if not call.get(1, "requires_grad", TRUE).truth():
        return call.get(0)
    tensor = Tensor(state, UNKNOWN)
    tensor.require_grad(TRUE)
    return tensor


@library.function("torch:DataLoader", "torch.load")
def _data(state: RunState, call: Call, name: str) -> Value:
    feed(state.ev, call.get(0, "dataset"), call.get(None, "collate_fn"))
    grad = Const(False, (Reason("the data needs no gradient", call.span),))
    if not name.endswith("DataLoader"):
        return Batch(state, UNKNOWN, grad)
    check_loader(state, call)
    state.note(keys.CALL.of(("loader", call.site)), call)
    return Loader(state, grad, call.get(3, "sampler"))
