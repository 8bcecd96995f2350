"""Compares what two ranks do. A test that neither can decide comes out alike on both, unless its data is their own."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from trainlint.model import Change, Erase, InsertLine, RankFault, Reason, Replace, Span
from trainlint.model.lockstep import Collective, Disagreement, Lockstep
from trainlint.script.values import MISSING, Site, Value, doubt_of
from trainlint.stacks.core import keys
from trainlint.stacks.run.ranks.branches import Branch, Made, Place, text_of
from trainlint.stacks.run.ranks.calls import BUFFERS, WRAPS
from trainlint.stacks.run.ranks.locality import Mark
from trainlint.stacks.run.ranks.screening import modules_of, names_rank
from trainlint.stacks.run.ranks.watching import UNSEEN, Watcher

_GUARDED_BARRIER = r"\bif .*:\s*\n(?:.*\n){0,2}?.*(?:barrier|wait_for_everyone)\("


def faults(first: Watcher, second: Watcher, several: Value) -> Iterator[RankFault]:
    """`second` is `first` where the rank's own number decides nothing."""
    found = [*_on_own_data(first), *_uneven(first)]
    if second is not first:
        found = [*_Comparison(first, second).faults(), *_one_leaves(first, second), *_one_leaves(second, first), *found]
    alone = () if several.truth() else (f"whether the run has several ranks ({doubt_of(several)})",)
    cited: set[object] = set()
    for fault in sorted(found, key=lambda fault: bool(fault.doubts)):
        if cited.isdisjoint(places := [reason.span for reason in fault.reasons[:2]]):
            yield replace(fault, doubts=tuple(dict.fromkeys(fault.doubts + alone)))
        cited.update(places)


def _opposed(branch: Branch, other: Watcher) -> bool:
    """Whether the rank's number decides a part of the test, and with that the other rank takes another way."""
    twin = other.branches.get(branch.key)
    if not twin or twin.truths.get(twin.test.node) == branch.truths.get(branch.test.node):
        return False
    return any({truth, twin.truths.get(part)} == {True, False} for part, truth in branch.truths.items())


def _skipped(jump: Place, branch: Branch, ev: Watcher) -> list[Made]:
    """The collectives of `ev` that a rank misses if it makes this jump, out of that branch."""
    kind, depth = _word(jump), len(jump.calls)
    if kind in ("break", "continue"):
        if len(jump.loops) > len(branch.turns):  # The loop lies inside the branch.
            return []
        loops = jump.loops[-1:]
    else:
        loops = tuple(loop for loop in jump.loops if kind != "return" or _holds(loop, jump.site))

    def is_missed(index: int, place: Place) -> bool:
        is_in_loop, is_later = any(loop in place.loops for loop in loops), index >= branch.since
        if kind == "continue":
            return is_later and place.turns[: len(jump.loops)] == branch.turns[: len(jump.loops)]
        is_inside = place.calls[:depth] == jump.calls or kind == "exit"
        return is_inside and (is_in_loop or (is_later and kind != "break"))

    return [
        made
        for index, made in enumerate(ev.made)
        if made.operation != UNSEEN and is_missed(index, made.place) and not _is_in_arm(made.place, jump, branch)
    ]


def _is_in_arm(place: Place, jump: Place, branch: Branch) -> bool:
    taken = next(arm for own, arm in jump.arms.items() if own.key == branch.key)
    return any(own.site == branch.site and arm == taken for own, arm in place.arms.items())


def _holds(outer: Site, inner: Site) -> bool:
    big, small = outer.span, inner.span
    return (big.path, big.cell) == (small.path, small.cell) and big.line <= small.line <= big.end_line


def _word(jump: Place) -> str:
    words: dict[type, str] = {ast.Return: "return", ast.Break: "break", ast.While: "break", ast.Continue: "continue"}
    return words.get(type(jump.site.node), "exit")


class _Comparison:
    """The collectives of two ranks, where the rank's number sends them different ways."""

    def __init__(self, *ranks: Watcher) -> None:
        self.ranks = ranks
        keys_of = [{made.place.key for made in ev.made} for ev in ranks]
        self.own = [[made for made in ranks[r].made if made.place.key not in keys_of[1 - r]] for r in (0, 1)]
        self.causes = {made.place.key: self._cause(made, r) for r in (0, 1) for made in self.own[r]}
        unsure = {made.operation for made in chain(*self.own) if not self._is_comparable(made.operation)} | {UNSEEN}
        self.calls = [
            [
                made
                for made in ev.made
                if made.operation not in unsure or (made.place.key not in self.causes and made.operation != UNSEEN)
            ]
            for ev in ranks
        ]

    def _cause(self, made: Made, rank: int) -> tuple[Branch, Place | None] | None:
        """The branch that keeps the other rank from this call, and the jump by which it does."""
        ev, other = self.ranks[rank], self.ranks[1 - rank]
        if guard := next((branch for branch in made.place.arms if _opposed(branch, other)), None):
            return guard, None
        for jump in reversed(other.jumps):
            for branch in jump.arms:
                if _opposed(branch, ev) and made in _skipped(jump, ev.branches[branch.key], ev):
                    return ev.branches[branch.key], jump
        return None

    def _is_comparable(self, operation: str) -> bool:
        """Whether we know how often each rank makes this operation by itself."""
        own = [[made for made in calls if made.operation == operation] for calls in self.own]
        explained = [self.causes[made.place.key] is not None for made in chain(*own)]
        if operation == BUFFERS:  # One that a rank makes early, it leaves out of its next step.
            return any(explained)
        # Of two alternatives both are listed, and a loop's body is listed once.
        turns = [[(made.place.loops + made.place.comprehensions, made.place.doubts) for made in calls] for calls in own]
        is_counted = not all(own) or turns[0] == turns[1] or not any(chain(*chain(*turns)))
        common = (made for ev in self.ranks for made in ev.made if made.operation == operation)
        guards = (branch for made in common if made.place.key not in self.causes for branch in made.place.arms)
        may_be_own = any(
            truth is None and names_rank(text_of(Site(branch.site.module, part)))
            for branch in guards
            for part, truth in branch.truths.items()
        )
        return all(explained) and is_counted and not may_be_own

    def faults(self) -> Iterator[RankFault]:
        while (disagreement := self._disagreement()) and (blamed := self._blame(disagreement)):
            rank, made, (branch, jump) = blamed
            if fault := self._skips(disagreement, rank, made, branch, jump):
                yield fault
            if made.operation == BUFFERS:
                self.calls = [[one for one in calls if one.operation != BUFFERS] for calls in self.calls]
            else:
                self.calls = [[one for one in calls if self._branch_of(one) != branch.site] for calls in self.calls]
        yield from self._crossed()

    def _branch_of(self, made: Made) -> Site | None:
        return cause[0].site if (cause := self.causes.get(made.place.key)) else None

    def _disagreement(self) -> Disagreement | None:
        lockstep = Lockstep()
        for rank, calls in enumerate(self.calls):
            for made in calls:
                if found := lockstep.add(Collective(rank, made.operation, made.place.site.span, name=made.name)):
                    return found
        # A rank that was lost from sight has not ended.
        ends = (lockstep.end(rank) for rank, ev in enumerate(self.ranks) if ev.state[keys.STOP] is MISSING)
        return next(filter(None, ends), None)

    def _blame(self, disagreement: Disagreement) -> tuple[int, Made, tuple[Branch, Place | None]] | None:
        """A call too many may meet the next one of its kind, so the fault can lie before the disagreement."""

        def is_surplus(rank: int, operation: str) -> bool:
            counts = [sum(made.operation == operation for made in calls) for calls in self.calls]
            return counts[rank] > counts[1 - rank]

        candidates = [
            (is_surplus(rank, made.operation), index, -rank, made, cause)
            for rank, calls in enumerate(self.calls)
            for index, made in enumerate(calls[: disagreement.number + 1])
            if (cause := self.causes.get(made.place.key))
        ]
        if not candidates:
            return None
        _, _, rank, made, cause = max(candidates, key=lambda one: one[:3])
        return -rank, made, cause

    def _skips(self, seen: Disagreement, rank: int, made: Made, branch: Branch, jump: Place | None) -> RankFault | None:
        place, other = made.place, 1 - rank
        repeats = (one for one in self.calls[rank] if self._branch_of(one) == branch.site and one.name == made.name)
        doubts = min((one.place.doubts for one in repeats), key=len)
        if made.operation == "barrier" and self._has_unseen_barrier():
            doubts += (f"whether rank {other} meets it at a barrier in code that was not followed",)
        if any(one.operation == UNSEEN for one in self.own[other]):
            return None
        if made.operation == WRAPS and doubts and any(one.place.site == place.site for one in self.ranks[other].made):
            return None  # The model is wrapped on first use, and both ranks may have done so.
        if any(one.is_opaque and _opposed(one, self.ranks[rank]) for one in self.ranks[other].branches.values()):
            doubts += (f"whether what rank {other} calls instead makes the same collective",)
        if test := self._open_test(made.operation, other, branch):
            doubts += (f"whether `{text_of(test)}` gives rank {other} a call to match it",)
        if made.operation == BUFFERS and not seen.other:
            if doubts:
                return None
            doubts = ("whether the backend lets a last broadcast go unanswered",)
        waits = seen.call if seen.call.rank == other else seen.other
        is_ordered = "_first" in made.name and waits
        what = str(seen) if is_ordered else f"rank {rank} calls {made.name}, and rank {other} does not"
        under = (call for call in place.calls if _holds(branch.site, call) and call != branch.site)
        entry = next((call for call in under if "(*" not in text_of(call)), place.site)  # Not a decorator's own call.
        reasons = [
            Reason(f"only rank {rank} gets here", entry.span),
            Reason(f"this keeps rank {other} away", _header(jump.site if jump else branch.test)),
            Reason("every rank must make this call", place.site.span),
            *([Reason("the rank decides this test", branch.test.span)] if jump else []),
            *([Reason(f"rank {other} waits here meanwhile", waits.span)] if waits else []),
            *(
                replace(reason, text="this makes the call collective")
                for reason in self.ranks[rank].citing[place.key][:1]
                if reason.span
            ),
        ]
        if is_ordered and waits:
            reasons[:3] = [
                Reason(f"rank {other} makes this collective", waits.span),
                Reason(f"rank {rank} waits here", entry.span),
            ]
        return RankFault("skipped", what, tuple(reasons), doubts, () if jump else _unguarded(branch, place.site))

    def _open_test(self, operation: str, rank: int, guard: Branch) -> Site | None:
        """An undecided test around a like call of this rank. It may tell the ranks apart unseen."""
        around = next((made.place.arms for made in self.calls[1 - rank] if guard in made.place.arms), {})
        shared = {branch.site for branch in around}
        tests = (branch for made in self.calls[rank] if made.operation == operation for branch in made.place.arms)
        unknown = (branch for branch in tests if branch.is_undecided and branch.site not in shared)
        return next((branch.test for branch in unknown if "%" not in text_of(branch.test)), None)

    def _has_unseen_barrier(self) -> bool:
        """Whether a test of the rank that neither evaluation came to guards one, as in a callback or a thread."""
        tested = {(one.site.module.path, one.site.span.line) for ev in self.ranks for one in ev.branches.values()}
        return any(
            names_rank(match[0]) and (code.path, code.text.position(match.start())[0]) not in tested
            for code in modules_of(self.ranks[0].state)
            for match in re.finditer(_GUARDED_BARRIER, code.masked)
        )

    def _crossed(self) -> Iterator[RankFault]:
        if self._disagreement():
            return
        pairs = [
            (ours, theirs)
            for ours, theirs in zip(*self.calls, strict=False)
            if ours.shares and self._branch_of(ours) and self._branch_of(ours) == self._branch_of(theirs)
        ]
        sent = [(_sent(ours), _sent(theirs)) for ours, theirs in pairs]
        for (ours, theirs), (one, other) in zip(pairs, sent, strict=True):
            if one and other and one != other and (other, one) in sent and ours.place.calls == theirs.place.calls:
                yield RankFault(
                    "crossed",
                    f"`{one}` of rank 0 meets `{other}` of rank 1",
                    (
                        Reason(f"rank 1 sends `{other}` first", theirs.place.site.span),
                        Reason(f"rank 0 sends `{one}` first", ours.place.site.span),
                    ),
                    ours.place.doubts
                    + theirs.place.doubts
                    + (() if "reduce" in ours.operation else ("whether the ranks mean to swap them",)),
                )
                return


def _sent(made: Made) -> str:
    arguments = getattr(made.place.site.node, "args", ())
    return arguments[0].id if arguments and isinstance(arguments[0], ast.Name) else ""


def _header(site: Site) -> Span:
    span = site.span
    return (
        replace(span, end_line=span.line, end_column=span.column + len("def")) if hasattr(site.node, "name") else span
    )


def _unguarded(branch: Branch, call: Site) -> tuple[Change, ...]:
    """Move the call out of a bare test of the rank, where it is the first or last statement under it."""
    node, code = branch.site.node, branch.site.module
    if not isinstance(node, ast.If) or node.orelse or len(branch.truths) > 1 or code.source(node).startswith("elif"):
        return ()
    for statement in (node.body[0], node.body[-1]):
        if getattr(statement, "value", None) is call.node and "\n" not in (text := code.source(statement)):
            if len(node.body) == 1:
                return (Replace(branch.site.span, text),) if statement.lineno <= node.lineno + 1 else ()
            if statement is node.body[0]:
                return InsertLine(branch.test.span, text, "before"), Erase(code.span(statement))
            # An argument that only this rank has made would be undefined on the others.
            assigned = {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
            if assigned.isdisjoint(n.id for n in ast.walk(call.node) if isinstance(n, ast.Name)):
                return InsertLine(branch.test.span, text, "after"), Erase(code.span(statement))
    return ()


def _parted(what: str, jump: Place | None, branch: Branch, missed: Made, *more: Reason) -> RankFault:
    is_written = jump and jump.site != branch.site  # A `while` leaves by its test.
    reasons = (
        *([Reason("one rank alone may leave here", jump.site.span)] if jump and is_written else []),
        Reason("this test can differ between the ranks", branch.test.span),
        Reason("the others wait for it here" if jump else "every rank must make this call", missed.place.site.span),
    )
    return RankFault(
        "parted", what, (*reasons, *more), (f"whether `{text_of(branch.test)}` ever differs between the ranks",)
    )


def _one_leaves(ev: Watcher, other: Watcher) -> Iterator[RankFault]:
    """Jumps that one rank may make, out of a loop or past collectives that it also may not skip."""
    ours, theirs = ({jump.key for jump in one.jumps} for one in (ev, other))
    answers = {(_word(jump), jump.calls, jump.loops) for jump in other.jumps if jump.key not in ours}
    for jump in ev.jumps:
        if jump.key in theirs or (_word(jump), jump.calls, jump.loops) in answers:
            continue
        for branch in jump.arms:
            twin = other.branches.get(branch.key)
            # Rank 0 may have computed the test's value by itself. Another rank's would have come by a collective.
            is_own = twin and branch.is_undecided and not twin.is_undecided and not ev.process.rank
            if twin and (is_own or _opposed(branch, other)):
                missed = [
                    made for made in _skipped(jump, twin, other) if made.place.key in {m.place.key for m in ev.made}
                ]
                if missed and "Join" not in ev.seen:
                    leaves = f"rank {ev.process.rank} alone may `{_word(jump)}`"
                    what = f"{leaves}, and leave the others waiting in {missed[0].name}"
                    yield _parted(what, jump, branch, missed[0])
                break


def _on_own_data(ev: Watcher) -> Iterator[RankFault]:
    if ev.state[keys.feature("model-parallel")] is not MISSING or "Join" in ev.seen:
        return
    for branch in ev.branches.values():
        if not branch.local or not branch.is_undecided:
            continue
        inside = [made for made in ev.made if branch in made.place.arms and made.operation not in (UNSEEN, BUFFERS)]
        arms = {arm: [made for made in inside if made.place.arms[branch] is arm] for arm in (True, False)}
        jumps = {jump.arms[branch]: jump for jump in ev.jumps if branch in jump.arms and _leaves(jump, branch)}
        jump = next(iter(jumps.values())) if len(jumps) == 1 else None
        if jump:
            stays = not jump.arms[branch]
            arms[stays] += (
                made for made in _skipped(jump, branch, ev) if made not in inside and made.operation != BUFFERS
            )
        if _operations(arms[True]) != _operations(arms[False]):
            missed = next(
                made for arm in arms for made in arms[arm] if made.operation not in _operations(arms[not arm])
            )
            name = missed.name
            what = (
                f"one rank may `{_word(jump)}` on its own data, and leave the others waiting in {name}"
                if jump
                else f"only some ranks may call {name}"
            )
            is_share = branch.local.kind == "uneven"
            yield _short(branch.local, missed) if is_share else _parted(what, jump, branch, missed, branch.local.reason)


def _leaves(jump: Place, branch: Branch) -> bool:
    """Whether it is a jump out of the branch, and not within a function or loop that the branch holds."""
    if _word(jump) in ("break", "continue"):
        return _holds(jump.loops[-1], branch.site) and _holds(branch.site, jump.site)
    return _holds(branch.site, jump.site) or not isinstance(jump.site.node, ast.Return)


def _operations(calls: Sequence[Made]) -> set[str]:
    return {made.operation for made in calls}


def _uneven(ev: Watcher) -> Iterator[RankFault]:
    for loop, mark in ev.uneven.items() if "Join" not in ev.seen else ():
        # A loop that can stop at a count may well stop at one that the ranks have agreed on.
        is_cut = any(isinstance(node, ast.Break) for node in ast.walk(loop.node))
        made = [one for one in ev.made if loop in one.place.loops and one.operation not in (UNSEEN, BUFFERS)]
        if made and not is_cut and isinstance(loop.node, ast.For):
            yield _short(mark, made[-1], Reason("one rank may make a turn more", loop.module.span(loop.node.iter)))


def _short(share: Mark, made: Made, *more: Reason) -> RankFault:
    reasons = (share.reason, *more, Reason("the rank with more waits here for the others", made.place.site.span))
    return RankFault("uneven", made.name, reasons, ("whether the shares give each rank as many batches",))
