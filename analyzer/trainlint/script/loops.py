"""Loops and comprehensions. A known sequence is unrolled; any other loop is taken to run, and is evaluated once."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from trainlint.model import Step
from trainlint.script import faults
from trainlint.script.containers import perhaps, sample
from trainlint.script.functions import Frame
from trainlint.script.names import bind
from trainlint.script.paths import Exit, PathEnded
from trainlint.script.values import (
    ANY_ITEMS,
    SOMETHING,
    UNKNOWN,
    Const,
    Display,
    Either,
    Items,
    Site,
    Unknown,
    Value,
    constant,
    doubt_of,
    join,
    may_be_missing,
    now,
    present,
    remembered,
)

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

_MAX_DOUBTFUL_BREAKS = 4
"""Each turn that may break adds a path to merge, so the rest of a polling loop is sampled."""
_MAX_FORWARD_TURNS = 2
"""A loop that decodes or times a model would use up a run's steps, so one more turn stands for the rest."""


class Loop(Site):
    """A loop that is being evaluated."""

    sequence = ANY_ITEMS
    modulus: Value = UNKNOWN
    """The divisor of the latest remainder that was taken in it."""

    @property
    def repeats(self) -> bool:
        """Whether it does the same again, unlike one over a list of models or optimizers."""
        items = self.sequence.items
        return self.sequence.sampled or (len(items) > 1 and type(constant(items[0])) is int)

    @property
    def turns(self) -> int | None:
        if any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(self.node)):
            return None
        return len(self.sequence.items) if self.sequence.exact else self.sequence.length


def run_for(ev: Evaluator, node: ast.For | ast.AsyncFor, frame: Frame) -> None:
    source = ev.evaluate(node.iter, frame)
    sequence = ev.elements(source)
    faults.used_none(ev, source, "object is not iterable", Site(frame.scope.code, node.iter))
    if sequence.sampled and not sequence.length:
        ev.may_be_empty.add(frame.scope.code.span(node))
    backward, optimize = ev.latest[Step.BACKWARD], ev.latest[Step.OPTIMIZE]

    def turn(item: Value, breaks: Exit) -> None:
        bind(ev, node.target, item, frame)
        _turn(ev, node, frame, breaks, sequence)

    def unroll(breaks: Exit) -> None:
        start, forwards = ev.paths.moment(), set[Value]()
        with _sampling(ev, sequence.sampled, node, frame):
            for item in _samples(sequence, source):
                forwards.add(ev.latest[Step.FORWARD])
                is_long = len(breaks.outcomes) >= _MAX_DOUBTFUL_BREAKS or len(forwards) > _MAX_FORWARD_TURNS
                # Under accumulation, it is a later turn that steps the optimizer.
                accumulates = ev.latest[Step.BACKWARD] is not backward
                if accumulates or (is_long and type(constant(item)) is int):
                    with _sampling(ev, True, node, frame):
                        turn(_any_turn(item), breaks)
                    break
                if may_be_missing(item):
                    ev.paths.branch([partial(turn, present(item), breaks), lambda: None], doubt_of(item))
                else:
                    turn(item, breaks)
                if ev.latest[Step.BACKWARD] is not backward and ev.latest[Step.OPTIMIZE] is not optimize:
                    break
            else:
                if not sequence.sampled:
                    return ev.execute(node.orelse, frame)
            ev.other_turns(start, lambda: turn(_any_turn(join((sample(sequence), UNKNOWN), UNKNOWN.why)), breaks))
        return ev.execute(node.orelse, frame)

    breaks = ev.paths.new_exit()
    ev.paths.until(breaks, partial(unroll, breaks))


def _any_turn(item: Value) -> Value:
    if isinstance(item, Items):
        return Items(tuple(map(_any_turn, item.items)), item.sampled, item.length)
    return SOMETHING if type(constant(item)) is int else present(item)


def run_while(ev: Evaluator, node: ast.While, frame: Frame) -> None:
    def once(breaks: Exit) -> None:
        start = ev.paths.moment()
        with _sampling(ev, True, node, frame):
            _turn(ev, node, frame, breaks)
            ev.other_turns(start, partial(_turn, ev, node, frame, breaks))
        ev.perhaps(lambda: ev.execute(node.orelse, frame))

    if (enters := ev.evaluate(node.test, frame).truth()) is False:
        ev.execute(node.orelse, frame)
    else:
        if enters is None:
            ev.may_be_empty.add(frame.scope.code.span(node))
        breaks = ev.paths.new_exit()
        ev.paths.until(breaks, partial(once, breaks))


def _turn(
    ev: Evaluator, loop: ast.For | ast.AsyncFor | ast.While, frame: Frame, breaks: Exit, sequence: Items = ANY_ITEMS
) -> None:
    continues = ev.paths.new_exit()
    frame.loops.append((breaks, continues))
    ev.loops.append(Loop(frame.scope.code, loop))
    ev.loops[-1].sequence = sequence
    try:
        ev.paths.until(continues, lambda: ev.execute(loop.body, frame))
    finally:
        ev.loops.pop()
        frame.loops.pop()


def _samples(sequence: Items, source: Value) -> tuple[Value, ...]:
    """Samples stand for any number of items, so one that cannot be told from another adds nothing."""
    if sequence.sampled and not sequence.items:
        return (Unknown(doubt_of(source)),)
    if not sequence.sampled or sequence.length or len(sequence.items) == 1:
        return sequence.items
    return tuple({_likeness(item): item for item in sequence.items}.values())


def _likeness(value: Value) -> object:
    if type(value) is Unknown:
        return value.why, value.exists
    if type(value) is Either:
        return value.why, *map(_likeness, value.options)
    if type(value) is Items or type(value) is Display:
        return type(value), value.sampled, value.length, *map(_likeness, value.items)
    return id(value)


@contextmanager
def _sampling(ev: Evaluator, sampled: bool, loop: ast.For | ast.AsyncFor | ast.While, frame: Frame) -> Iterator[None]:
    """One turn stands for many, so the loop's counters are not known."""
    outer = ev.sampling_since
    if sampled:
        ev.sampling_since = now()
        for name in _counted(loop):
            if isinstance(frame.scope[name], Const):
                ev.write(frame.scope, name, SOMETHING)
    try:
        yield
    finally:
        ev.sampling_since = outer


@remembered
def _counted(loop: ast.For | ast.AsyncFor | ast.While) -> list[str]:
    return list(_counters(loop.body))


def _counters(body: Sequence[ast.AST]) -> Iterator[str]:
    for node in body:
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        for block in ("body", "orelse"):
            if isinstance(inner := getattr(node, block, None), list):
                yield from _counters(inner)


def comprehend(
    ev: Evaluator, generators: Sequence[ast.comprehension], frame: Frame, element: Callable[[Frame], Value]
) -> Items:
    if not generators:
        return Items((element(frame),))
    clause, *inner = generators
    source = ev.evaluate(clause.iter, frame)
    sequence = ev.elements(source)
    items: list[Value] = []
    sampled = sequence.sampled
    for item in _samples(sequence, source):
        bind(ev, clause.target, present(item), frame)
        doubts = [item] if may_be_missing(item) else []
        for condition in clause.ifs:
            with ev.muted(bool(doubts) or sequence.sampled):
                test = ev.evaluate(condition, frame)
            if test.truth() is False:
                break
            doubts += [test] if test.truth() is None else []
        else:
            with ev.muted(sequence.sampled):
                made = _produce(ev, partial(comprehend, ev, inner, frame, element), doubts)
            items += made.items
            sampled |= made.sampled
    return Items(tuple(items), sampled, None if clause.ifs or inner else sequence.length)


def _produce(ev: Evaluator, make: Callable[[], Items], doubts: list[Value]) -> Items:
    if not doubts:
        return make()
    why = doubt_of(*doubts)
    try:
        made = ev.elements(ev.paths.branch([make, Items], why))
    except PathEnded:
        return Items()
    return Items(tuple(perhaps(item, why) for item in made.items), made.sampled)
