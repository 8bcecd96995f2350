"""An evaluator that keeps each branch with how its test came out, and each jump, for two ranks to be compared."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn

from trainlint.masking import mask
from trainlint.script.containers import List
from trainlint.script.evaluator import Evaluator
from trainlint.script.functions import Frame, Function, Scope
from trainlint.script.names import bind
from trainlint.script.objects import Instance
from trainlint.script.paths import Raised
from trainlint.script.process import WRITTEN, Process
from trainlint.script.values import (
    MISSING,
    NONE,
    SOMETHING,
    UNKNOWN,
    Call,
    Const,
    Either,
    Items,
    Site,
    Unknown,
    Value,
    constant,
    now,
    remembered,
)
from trainlint.sources.python import PythonModule, last_name
from trainlint.stacks.run.ranks.locality import Locality, Mark
from trainlint.stacks.run.ranks.screening import names_rank

_COUNTS = "step|iter|epoch|count|batch"


@dataclass(eq=False)
class Branch:
    key: Hashable
    """The same on every rank that gets here."""
    site: Site
    test: Site
    since: int
    """How many collectives came before it."""
    turns: tuple[int, ...]
    truths: dict[ast.AST, bool | None] = field(default_factory=dict)
    """Of the test, and of each operand of its `and`, `or` and `not`."""
    arm: bool | None = None
    local: Mark | None = None
    """What makes the test's result this rank's own."""
    recurs: bool = False
    """The test is undecided, but certainly holds in some turn of the loops around it."""
    is_opaque: bool = False
    """An arm calls what is not followed."""

    @property
    def is_undecided(self) -> bool:
        return self.truths.get(self.test.node, None not in self.truths.values() or None) is None


class Place(NamedTuple):
    """Where the program is, and how it got there."""

    key: Hashable
    site: Site
    calls: tuple[Site, ...]
    loops: tuple[Site, ...]
    turns: tuple[int, ...]
    """A number for the present turn of each of those loops."""
    comprehensions: tuple[Site, ...]
    arms: dict[Branch, bool | None]
    doubts: tuple[str, ...]


class Made(NamedTuple):
    """A collective that a rank makes."""

    operation: str
    name: str
    place: Place
    shares: bool
    """It gives every rank the same value."""
    time: int


class _Block(NamedTuple):
    """An open `with` statement."""

    body: list[ast.stmt]
    entered: list[Value]
    jumps: list[Exception]


class Branching(Evaluator):
    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self.branches: dict[Hashable, Branch] = {}
        self.jumps: list[Place] = []
        self.made: list[Made] = []
        self.uneven: dict[Site, Mark] = {}
        """The loops over a share of the data that may be longer on one rank."""
        self.locality = Locality()
        self._open: list[Branch] = []
        self._calls: list[Site] = []
        self._visits: Counter[Hashable] = Counter()
        self._blocks: list[_Block] = []
        self._numbers: tuple[int, ...] = ()
        self._comprehensions: tuple[Site, ...] = ()
        self._turns: dict[tuple[Scope, str], range] = {}
        """The values that each counter of the open loops certainly takes."""
        self._sources: dict[ast.expr, Site] = {}
        """Each loop, by what it goes through."""
        self._operand: Mark | None = None
        self._followed = False
        self._is_later_turn = False

    def place(self, site: Site, variant: Hashable = None) -> Place:
        undecided = [branch for branch in self._open if branch.is_undecided]
        doubts = [
            f"whether `{text_of(branch.test)}` lets the run get here" for branch in undecided if not branch.recurs
        ]
        if len(self.paths.conditions) > len(undecided):
            doubts.append(f"whether this line is reached ({self.paths.conditions[0]})")
        if self.paths.waiting or self.may_have_ended or (self._is_later_turn and not undecided):
            doubts.append("whether the run gets this far")
        arms = {branch: branch.arm for branch in self._open}
        key, calls, loops = self._key(site, variant), tuple(self._calls), tuple(self.loops)
        return Place(key, site, calls, loops, self._numbers, self._comprehensions, arms, tuple(doubts))

    def _key(self, site: Site, variant: Hashable = None) -> Hashable:
        self._visits[where := (*self._calls, site, variant)] += 1
        return where, self._visits[where]

    @contextmanager
    def branching(self, site: Site | None, holds: Value | None = None) -> Iterator[Branch]:
        """`holds` is the test's result, where a library makes the test."""
        site = site or self.site
        assert site
        test = Site(site.module, getattr(site.node, "test", site.node))
        branch = Branch(self._key(site), site, test, len(self.made), self._numbers)
        if holds:
            branch.truths[branch.test.node] = holds.truth()
        self.branches[branch.key] = branch
        self._open.append(branch)
        try:
            yield branch
        finally:
            self._open.pop()

    def _is_plain(self, frame: Frame) -> bool:
        """Most steps go to building and running layers, in files that know nothing of ranks. None of that is kept."""
        return self.sampling_layers and not frame.scope.code.ask(_knows_of_ranks)

    def execute(self, body: Sequence[ast.stmt], frame: Frame) -> None:
        if self._is_plain(frame):
            return super().execute(body, frame)
        branch, since, is_arm = self._open[-1] if self._open else None, len(self.made), False
        if branch and isinstance(test := branch.site.node, ast.If) and (body is test.body or body is test.orelse):
            branch.arm, is_arm = body is test.body, branch.is_undecided
        numbers = self._numbers
        self._numbers += (now(),) * (len(self.loops) - len(numbers))
        try:
            for node in body:
                self._statement(Site(frame.scope.code, node), node, frame)
            if self.loops and isinstance(loop := self.loops[-1].node, ast.While) and body is loop.body:
                self._test_again(loop, frame)
        except Raised as raised:
            if is_arm and not raised.succeeds:
                del self.made[since:]  # The launcher ends every rank.
            raise
        except Exception as jump:
            if not (block := next((block for block in self._blocks[::-1] if block.body is body), None)):
                raise
            block.jumps.append(jump)
        finally:
            self._numbers = numbers
        return None

    def _statement(self, site: Site, node: ast.stmt, frame: Frame) -> None:
        self._operand = None
        if isinstance(node, ast.If):
            return self._if(site, node, frame)
        if isinstance(node, ast.With):
            return self._with(node, frame)
        if isinstance(node, ast.Return | ast.Break | ast.Continue) and self._open:
            self.jumps.append(self.place(site))
        outer = self._turns
        if isinstance(node, ast.For):
            self._turns = outer | self._counter(node, frame)
            self._sources[_iterated(node.iter)] = site
        try:
            super().execute([node], frame)
        finally:
            self._turns = outer
        if isinstance(node, ast.AugAssign):
            self._accumulated(node.target, self._operand, frame)
        return None

    def _test_again(self, loop: ast.While, frame: Frame) -> None:
        """At the end of a turn, the loop's test is a branch that holds a `break`."""
        if _is_pure(loop.test, but=("item", "time", "monotonic", "perf_counter", "float")):
            with self.branching(self.loops[-1]) as branch, self.muted():
                self.evaluate(loop.test, frame)
                if branch.is_undecided:
                    branch.arm = False
                    self.jumps.append(self.place(branch.site))

    def _accumulated(self, target: ast.expr, mark: Mark | None, frame: Frame) -> None:
        if self.loops and not self.sampling_layers and _is_pure(target):
            total = self.evaluate(target, frame)
            # A count of some of the turns, as early stopping keeps, may grow to anything.
            if type(constant(total)) is int and any(branch.is_undecided for branch in self._open):
                total = SOMETHING
            bind(self, target, self.locality.marked(total, mark) if mark and mark.kind == "value" else total, frame)

    def _with(self, node: ast.With, frame: Frame) -> None:
        """A manager may hold one barrier on entry and its partner on exit, so a jump waits until it has been left."""
        self._blocks.append(block := _Block(node.body, [], []))
        try:
            super().execute([node], frame)
        finally:
            self._blocks.pop()
        for manager in reversed(block.entered):
            self.call_method(
                manager, "__exit__", Call([NONE] * 3, site=Site(frame.scope.code, node.items[0].context_expr))
            )
        if block.jumps:
            raise block.jumps[0]

    def call_method(self, receiver: Value, name: str, call: Call) -> Value:
        if name == "__enter__" and not call.written and self._blocks:
            self._blocks[-1].entered.append(receiver)
        return super().call_method(receiver, name, call)

    def _if(self, site: Site, node: ast.If, frame: Frame) -> None:
        start, files = self.paths.moment(), dict(self.process.changes.slots)
        with self.branching(site) as branch:
            super().execute([node], frame)
        # What one rank writes to a file, the others can read. So it tells them apart no more than an older file does.
        for key in [key for key in self.process.changes.slots if type(key) is tuple and key[0] is WRITTEN]:
            self.write(self.process.changes, key, files.get(key, MISSING))
        if branch.local and branch.local.kind == "value" and branch.is_undecided:
            for (owner, name), value in self.paths.changes(*start).items():
                if (owner is frame.scope or type(owner) is Instance) and isinstance(value, Unknown | Either):
                    self.write(owner, name, self.locality.marked(value, branch.local))

    def exit(self, status: Value, site: Site | None) -> NoReturn:
        if site and self._open and status.truth() is False:
            self.jumps.append(self.place(site))
        super().exit(status, site)

    def evaluate(self, node: ast.expr, frame: Frame) -> Value:
        return super().evaluate(node, frame) if self._is_plain(frame) else self.watched(node, frame)

    def watched(self, node: ast.expr, frame: Frame) -> Value:
        site, outer, followed = Site(frame.scope.code, node), self._operand, self._followed
        self._operand, self._followed, since = None, False, len(self.made)
        if isinstance(node, ast.IfExp):
            with self.branching(site):
                value = super().evaluate(node, frame)
        elif isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            around, self._comprehensions = self._comprehensions, (*self._comprehensions, site)
            try:
                value = super().evaluate(node, frame)
            finally:
                self._comprehensions = around
        else:
            value = super().evaluate(node, frame)
        if isinstance(node, ast.Call) and any(made.shares for made in self.made[since:]):
            self.locality.shared(value)
        elif not isinstance(node, ast.Name | ast.Constant):
            # What a function of the project returns has been marked in there.
            operand = None if self._followed else self._operand
            value = self.locality.result(site, value, operand, partial(self._count, frame))
        self._followed = followed
        mark = self.locality.of(value)
        if mark and mark.kind == "uneven" and node in self._sources:
            self.uneven[self._sources[node]] = mark
        self._operand = max(outer, mark, key=lambda one: ("uneven", "even", "value").index(one.kind) if one else -1)
        branch = self._open[-1] if self._open else None
        if branch and node not in branch.truths and node in _operands(branch.test.node):
            value = self._tested(branch, site, value, frame)
            branch.local = branch.local or (mark if mark and mark.kind == "value" and value.truth() is None else None)
        return value

    def _tested(self, branch: Branch, site: Site, value: Value, frame: Frame) -> Value:
        node = site.node
        left = node.left if isinstance(node, ast.Compare) else None
        if self.loops and isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mod):
            counter, _, rest = text_of(site).partition("%")
            if names_rank(rest.partition("=")[2]):  # The ranks take the turns in rotation.
                loop = self.loops[-1].node
                total = self._count(frame, _iterated(loop.iter)) if isinstance(loop, ast.For) else None
                share = self.locality.share(site, total, self._count(frame, left.right))
                value, branch.local = UNKNOWN, share if share.kind == "uneven" else None
            elif value.truth() is False and re.search(_COUNTS, counter):
                value = UNKNOWN  # It was evaluated for the first turn only.
        branch.truths[node] = value.truth()
        if node is branch.test.node and value.truth() is None:
            branch.recurs = self._recurs(branch, frame)
        return value

    def _count(self, frame: Frame, node: ast.expr) -> int | None:
        value = self.evaluate(node, frame) if _is_pure(node) else UNKNOWN
        if isinstance(value, Items | List):
            items = self.elements(value)
            return len(items.items) if items.exact else items.length
        return number if type(number := constant(value)) is int else None

    def _counter(self, loop: ast.For, frame: Frame) -> dict[tuple[Scope, str], range]:
        source, target = _iterated(loop.iter, ("tqdm",)), loop.target
        if not isinstance(source, ast.Call) or (kind := last_name(source.func)) not in ("range", "trange", "enumerate"):
            return {}
        given = [*source.args[1:], *(one.value for one in source.keywords)] if kind == "enumerate" else source.args
        bounds: list[Any] = [constant(self.evaluate(bound, frame)) if _is_pure(bound) else None for bound in given]
        target = target.elts[0] if kind == "enumerate" and isinstance(target, ast.Tuple) else target
        first = bounds[0] if len(bounds) > (kind != "enumerate") else 0
        if not isinstance(target, ast.Name) or type(first) is not int:
            return {}
        is_whole = kind != "enumerate" and 0 < len(bounds) < 3 and all(type(bound) is int for bound in bounds)
        ends_early = any(isinstance(inner, ast.Break | ast.Return) for inner in ast.walk(loop))
        return {(frame.scope, target.id): range(*bounds) if is_whole and not ends_early else range(first, first + 1)}

    def _recurs(self, branch: Branch, frame: Frame) -> bool:
        """Try the test's undecided operands on the turns at which such tests hold: the ends, and around a period."""
        undecided = [part for part, truth in branch.truths.items() if truth is None and isinstance(part, ast.expr)]
        parts = [part for part in undecided if not isinstance(getattr(part, "op", None), ast.And)]
        inner = [node for part in parts for node in ast.walk(part)]
        names = {node.id for node in inner if isinstance(node, ast.Name) and (frame.scope, node.id) in self._turns}
        if len(names) != 1 or not all(map(_is_pure, parts)):
            return False
        slots, turns = frame.scope.slots, self._turns[frame.scope, name := names.pop()]
        periods = [constant(self.evaluate(node.right, frame)) for node in inner if isinstance(node, ast.BinOp)]
        tried = [*turns[:2], *turns[-1:], *(size - back for size in periods if type(size) is int for back in (0, 1))]
        before = frame.scope[name]
        try:
            for turn in filter(turns.__contains__, tried):
                slots[name] = Const(turn)
                if all(self.evaluate(part, frame).truth() for part in parts):
                    return True
        finally:
            slots[name] = before
        return False

    def other_turns(self, since: tuple[int, int], turn: Callable[[], None]) -> None:
        """Much is done only from the second epoch on, such as comparing a loss with the best one."""
        if not self.loops and self.made and self.made[-1].time > since[1]:
            self._is_later_turn = True
            try:
                turn()
            finally:
                self._is_later_turn = False

    def elements(self, value: Value) -> Items:
        return self.locality.sampled(value, super().elements(value))

    def call(self, callee: Value, call: Call) -> Value:
        if not isinstance(callee, Function):
            return super().call(callee, call)
        self._calls.append(call.site or Site(callee.closure.code, callee.definition))
        try:
            return super().call(callee, call)
        finally:
            self._calls.pop()
            self._followed = True


def _knows_of_ranks(code: PythonModule, _: str) -> bool:
    return any(word in code.masked for word in ("distributed", "deepspeed", "accelerat", "lightning", "fabric", "rank"))


@remembered
def _operands(test: ast.AST) -> list[ast.AST]:
    inner = test.values if isinstance(test, ast.BoolOp) else [test.operand] if isinstance(test, ast.UnaryOp) else []
    return [test, *(part for operand in inner for part in _operands(operand))]


def _iterated(source: ast.expr, wrappers: tuple[str, ...] = ("tqdm", "enumerate")) -> ast.expr:
    while isinstance(source, ast.Call) and last_name(source.func) in wrappers and source.args:
        source = source.args[0]
    return source


def _is_pure(node: ast.AST, but: tuple[str, ...] = ()) -> bool:
    effects = (inner for inner in ast.walk(node) if isinstance(inner, ast.Call | ast.NamedExpr))
    return all(isinstance(inner, ast.Call) and last_name(inner.func) in but for inner in effects)


def text_of(site: Site) -> str:
    return mask(" ".join(site.module.source(site.node).split()))[:60]
