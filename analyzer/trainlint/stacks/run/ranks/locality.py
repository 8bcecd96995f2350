"""Which values are one rank's own: its batches, what is computed from them, and its clock.

A mark is kept by the value's identity. So a merge of two values loses it, which only takes a warning away.
"""

from __future__ import annotations

import ast
import re
from copy import copy
from typing import Literal, NamedTuple

from trainlint.model import Reason
from trainlint.script.containers import Dict, List
from trainlint.script.objects import Instance
from trainlint.script.values import Const, Either, Items, Obj, Site, Unknown, Value, options
from trainlint.sources.python import last_name
from trainlint.stacks.run.ranks.screening import RANK_WORDS
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.tensors import Parameter, Tensor

SYNCS = re.compile(r"barrier|sync(?!hronize$)|^synchronize$|wait|gather|reduce|broadcast|bcast|_first$", re.IGNORECASE)
"""In the name of a call that is not followed, and that may be a collective."""

_ALIKE = frozenset({"len", "size", "shape", "dim", "ndim", "numel", "dtype", "device", "isinstance", "hasattr", "keys"})
_HOLDS_DATA = re.compile(r"\w*(Dataset|Loader)|Subset|tqdm|enumerate|list|select|shuffle|map|with_format|prepare\w*")
_CLOCKS = frozenset({"time", "monotonic", "perf_counter", "now"})


class Mark(NamedTuple):
    kind: Literal["value", "even", "uneven"]
    """The last two are a rank's share of the data, which is as long as the others' or may not be."""
    reason: Reason


class Locality:
    def __init__(self) -> None:
        self._marks: dict[int, tuple[Value, Mark]] = {}
        self._is_evened = False

    def of(self, value: Value) -> Mark | None:
        if found := self._marks.get(id(value)):
            return found[1]
        parts = value.contents.items if isinstance(value, List) else options(value)
        marks = [self._marks.get(id(part)) for part in parts[:8] if not isinstance(part, Const)]
        return marks[0][1] if marks and marks[0] and all(marks) else None

    def marked(self, value: Value, mark: Mark) -> Value:
        if isinstance(value, Unknown | Either):
            value = copy(value)
        elif isinstance(value, Module | Parameter) or not isinstance(value, Tensor | Dict | Instance):
            return value
        self._marks[id(value)] = value, mark
        return value

    def shared(self, value: Value) -> None:
        """A collective has made it the same on every rank."""
        for part in (value, *options(value), *(value.contents.items if isinstance(value, List) else ())):
            self._marks.pop(id(part), None)

    def sampled(self, source: Value, sequence: Items) -> Items:
        """The items of what is marked."""
        if not (mark := self.of(source)) or isinstance(source, List) or not sequence.sampled:
            return sequence
        items = (self.marked(item, Mark("value", mark.reason)) for item in sequence.items or (Unknown(),))
        return Items(tuple(items), True, sequence.length)

    def result(self, site: Site, value: Value, operand: Mark | None) -> Value:
        """What an expression gives, where `operand` is the mark of one of its parts."""
        node = site.node
        name = last_name(node.func) if isinstance(node, ast.Call) else getattr(node, "attr", "")
        if origin := self._origin(site, name):
            return self.marked(value, origin)
        if not operand or name in _ALIKE or (name and SYNCS.search(name)) or self.of(value):
            return value
        if operand.kind != "value":
            return self.marked(value, operand) if _HOLDS_DATA.fullmatch(name) else value
        is_structural = isinstance(node, ast.Compare) and isinstance(
            node.ops[0], ast.Is | ast.IsNot | ast.In | ast.NotIn
        )
        is_new = not isinstance(value, Obj) or isinstance(value, Tensor)
        return self.marked(value, operand) if is_new and not is_structural else value

    def _origin(self, site: Site, name: str) -> Mark | None:
        node, source = site.node, site.module.source
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Mod):
            # Whoever divides a length by the number of ranks has thought of the remainder.
            self._is_evened |= bool(re.search(r"world|num_proc|replicas", source(node.right), re.IGNORECASE))
        elif isinstance(node, ast.Subscript) and isinstance(cut := node.slice, ast.Slice):
            if cut.lower and cut.step and RANK_WORDS.search(source(cut.lower)):
                return self._share(site, is_even=self._is_evened or cut.upper is not None)
        elif isinstance(node, ast.Call):
            if name in _CLOCKS and source(node.func).startswith(("time", "datetime", name)):
                return Mark("value", Reason("each rank reads its own clock", site.span))
            if name == "DistributedSampler" or (name == "shard" and RANK_WORDS.search(source(node))):
                return self._share(site, is_even=self._is_evened or name != "shard")
        return None

    @staticmethod
    def _share(site: Site, is_even: bool) -> Mark:
        return Mark("even" if is_even else "uneven", Reason("each rank gets its own share of the data", site.span))
