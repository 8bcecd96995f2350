"""Which values are one rank's own: its batches, what is computed from them, and its clock.

A mark is kept by the value's identity. So a merge of two values loses it, which only takes a warning away.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from copy import copy
from typing import Literal, NamedTuple

from trainlint.model import Reason
from trainlint.script.containers import Dict, List
from trainlint.script.objects import Instance
from trainlint.script.values import UNKNOWN, Const, Either, Items, Obj, Site, Unknown, Value, options
from trainlint.sources.python import last_name
from trainlint.stacks.run.ranks.screening import names_rank
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.tensors import Parameter, Tensor

SYNCS = r"(?i)barrier|sync(?!hronize$)|^synchronize$|wait|gather|reduce|broadcast|bcast|_first$"
"""In the name of a call that is not followed, and that may be a collective."""

_ALIKE = frozenset({"len", "size", "shape", "dim", "ndim", "numel", "dtype", "device", "isinstance", "hasattr", "keys"})
_HOLDS_DATA = r"\w*(Dataset|Loader)|Subset|tqdm|enumerate|list|select|shuffle|map|with_format|prepare\w*"
_CLOCKS = frozenset({"time", "monotonic", "perf_counter", "now"})
_SPLITS = frozenset({"array_split", "tensor_split", "chunk"})
_STRIDED = {"range": 3, "islice": 4}
"""How many arguments each has when the last three are a start, an end and a stride."""

Count = Callable[[ast.expr], int | None]
"""The number or the length that an expression is known to have."""


class Mark(NamedTuple):
    kind: Literal["value", "even", "uneven"]
    """The last two are a rank's share of the data, which is as long as the others' or may not be."""
    reason: Reason


class Locality:
    def __init__(self) -> None:
        self._marks: dict[int, tuple[Value, Mark]] = {}
        self._shared: dict[int, Value] = {}
        self._is_evened = False

    def knows(self, value: Value) -> bool:
        return id(value) in self._marks or id(value) in self._shared

    def of(self, value: Value) -> Mark | None:
        if found := self._marks.get(id(value)):
            return found[1]
        parts = value.contents.items if isinstance(value, List) else options(value)
        marks = [self._marks.get(id(part)) for part in parts[:8] if not isinstance(part, Const)]
        return marks[0][1] if marks and marks[0] and all(marks) else None

    def marked(self, value: Value, mark: Mark) -> Value:
        is_share = mark.kind != "value"
        if isinstance(value, Unknown | Either) or (is_share and isinstance(value, Items)):
            value = copy(value)
        elif isinstance(value, Module | Parameter | Const) or not (
            is_share or isinstance(value, Tensor | Dict | Instance)
        ):
            return value
        self._marks[id(value)] = value, mark
        return value

    def shared(self, value: Value) -> None:
        """A collective has made it the same on every rank."""
        for part in (value, *options(value), *(value.contents.items if isinstance(value, List) else ())):
            self._marks.pop(id(part), None)
            if part is not UNKNOWN:
                self._shared[id(part)] = part

    def sampled(self, source: Value, sequence: Items) -> Items:
        """The items of what is marked."""
        if not (mark := self.of(source)) or isinstance(source, List) or not sequence.sampled:
            return sequence
        items = (self.marked(item, Mark("value", mark.reason)) for item in sequence.items or (Unknown(),))
        return Items(tuple(items), True, sequence.length)

    def result(self, site: Site, value: Value, operand: Mark | None, count: Count) -> Value:
        """What an expression gives, where `operand` is the mark of one of its parts."""
        node = site.node
        name = last_name(node.func) if isinstance(node, ast.Call) else getattr(node, "attr", "")
        if origin := self._origin(site, name, count):
            return self.marked(value, origin)
        if not operand or name in _ALIKE or (name and re.search(SYNCS, name)) or self.of(value):
            return value
        if operand.kind != "value":
            return self.marked(value, operand) if re.fullmatch(_HOLDS_DATA, name) else value
        is_structural = isinstance(node, ast.Compare) and isinstance(
            node.ops[0], ast.Is | ast.IsNot | ast.In | ast.NotIn
        )
        is_new = not isinstance(value, Obj) or isinstance(value, Tensor)
        return self.marked(value, operand) if is_new and not is_structural else value

    def _origin(self, site: Site, name: str, count: Count) -> Mark | None:
        node, source = site.node, site.module.source
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Mod):
            # Whoever divides a length by the number of ranks has thought of the remainder.
            is_length = isinstance(node.op, ast.FloorDiv) or re.search(r"len|size|shape|num|total", source(node.left))
            self._is_evened |= bool(is_length and re.search(r"(?i)world|num_proc|replicas", source(node.right)))
        elif isinstance(node, ast.Subscript) and isinstance(cut := node.slice, ast.Slice):
            if cut.lower and cut.step and names_rank(source(cut.lower)):
                return (
                    self.share(site, count(node.value), count(cut.step)) if cut.upper is None else _share(site, "even")
                )
        elif isinstance(node, ast.Subscript) and isinstance(node.value, ast.Call):
            if last_name(node.value.func) in _SPLITS and names_rank(source(node.slice)):
                return self.share(site)
        elif isinstance(node, ast.ListComp):
            if any("%" in (test := source(one)) and names_rank(test) for one in node.generators[0].ifs):
                return self.share(site)
        elif isinstance(node, ast.Call):
            if name in _CLOCKS and source(node.func).startswith(("time", "datetime", name)):
                return Mark("value", Reason("each rank reads its own clock", site.span))
            if name == "DistributedSampler" or (name == "shard" and names_rank(source(node))):
                return self.share(site) if name == "shard" else _share(site, "even")
            if len(node.args) == _STRIDED.get(name) and names_rank(source(node.args[-3])):
                return self.share(site, *map(count, node.args[-2:]))
        return None

    def share(self, site: Site, total: int | None = None, ranks: int | None = None) -> Mark:
        return _share(site, "even" if self._is_evened or (total and ranks and total % ranks == 0) else "uneven")


def _share(site: Site, kind: Literal["even", "uneven"]) -> Mark:
    return Mark(kind, Reason("each rank gets its own share of the data", site.span))
