"""Data: what a loader or `torch.load` gives. Its shape is unknown, but none of it needs a gradient."""

from __future__ import annotations

from trainlint.model import Reason
from trainlint.script.evaluator import Evaluator
from trainlint.script.values import SOMETHING, TRUE, UNKNOWN, Call, Const, Items, Native, Value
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
        return self._part()

    def elements(self, ev: Evaluator) -> Items:
        return Items((self._part(),), sampled=True)

    def is_instance(self, class_name: str) -> bool | None:
        return None

    def attribute(self, ev: Evaluator, name: str) -> Value:
        if name == "items":
            return Native(lambda call: Items((Items((SOMETHING, self._part())),), sampled=True))
        return UNKNOWN if name in _NOT_OF_TENSORS else super().attribute(ev, name)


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
    if name.endswith("DataLoader"):
        check_loader(state, call)
        state.note(keys.CALL.of(("loader", call.site)), call)
    return Batch(state, UNKNOWN, Const(False, (Reason("the data needs no gradient", call.span),)))
