"""Datasets without a length, and the options that `DataLoader` refuses."""

from __future__ import annotations

from trainlint.script.evaluator import Evaluator
from trainlint.script.objects import Instance
from trainlint.script.values import UNKNOWN, Call, Const, Native, Value, constant, is_none, reasons_of
from trainlint.stacks.core import refusals
from trainlint.stacks.core.state import RunState, library

_OPTIONS = {"dataset": None, "batch_size": 1, "shuffle": None, "sampler": None, "batch_sampler": None, "num_workers": 0}
_KEYWORD_OPTIONS = {"drop_last": False, "persistent_workers": False, "prefetch_factor": None}
_KEEP_STREAMING = frozenset(
    {"map", "filter", "shuffle", "take", "skip", "with_format", "cast_column"}
    | {"remove_columns", "select_columns", "rename_column", "rename_columns"}
)


class Stream(Value):
    """What `load_dataset(streaming=True)` gives: one split, or a dict of them."""

    def __init__(self, cause: Const, is_split: bool) -> None:
        self.cause, self.is_split = cause, is_split
        self.is_replaced = False
        """A split was assigned. This is never undone, since it only takes certainty away."""

    def attribute(self, ev: Evaluator, name: str) -> Value:
        def transform(call: Call) -> Value:
            ev.outside(call)
            return self

        return Native(transform) if name in _KEEP_STREAMING else UNKNOWN

    def item(self, ev: Evaluator, key: Value) -> Value:
        return UNKNOWN if self.is_split or self.is_replaced else Stream(self.cause, is_split=True)

    def set_item(self, ev: Evaluator, key: Value, value: Value) -> None:
        self.is_replaced = True


@library.function("datasets.load_dataset")
def _load_dataset(state: RunState, call: Call, name: str) -> Value:
    loaded, streaming, split = state.ev.outside(call, name), call.get(None, "streaming"), call.get(None, "split")
    if not streaming.truth() or not (is_none(split) or isinstance(constant(split), str)):
        return loaded
    cause = Const(True, (*state.ev.because("the dataset is streamed", call.span), *reasons_of(streaming)))
    return Stream(cause, is_split=not is_none(split))


def is_iterable(dataset: Value, sized: bool = True) -> Value:
    """Whether it is an `IterableDataset`. Without `sized`, one that defines `__len__` does not count."""
    if isinstance(dataset, Stream) and dataset.is_split:
        return dataset.cause
    if not isinstance(dataset, Instance) or not dataset.cls or dataset.has_other_bases:
        return UNKNOWN
    derives = any(base.startswith("torch.") and base.endswith(".IterableDataset") for base in dataset.cls.outside_bases)
    return Const(derives and (sized or not dataset.overrides("__len__")))


def check_loader(state: RunState, call: Call) -> None:
    iterable = is_iterable(call.get(0, "dataset"))
    lookup = refusals.arguments(call, _OPTIONS | _KEYWORD_OPTIONS, len(_OPTIONS), iterable=iterable)
    refusals.check(state, "torch.DataLoader", lookup, call.site)
