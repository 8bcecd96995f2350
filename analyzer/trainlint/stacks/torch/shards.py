"""Who shards each parameter, and whether anything has gathered it by the time that it is used.

Run on two CPU ranks with torch 2.13.0 and DeepSpeed 0.19.2.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from trainlint.model import Change, Reason, Sharder, ShardFault, Step
from trainlint.model.sharding import ShardFaultKind
from trainlint.script.convert import to_fact
from trainlint.script.evaluator import Evaluator
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    TRUE,
    Call,
    Const,
    Hidden,
    Obj,
    Site,
    Value,
    constant,
    now,
    options,
    or_else,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.copies import code_has
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import all_of, convert, doubted
from trainlint.stacks.core.state import RunState
from trainlint.stacks.torch.dtypes import DEPTH, NO_GRAD

OWNER = Hidden("the `Unit` that shards this parameter")
REPLACED = Hidden("when sharding put another parameter in this one's place")
GATHERS = Hidden("the `Unit` that a call of this module gathers")
GATHERED = Hidden("inside a block that gathers sharded weights")
LATEST = Key[object]("the `Unit` that was made last")
INIT = Key[object]("the `Unit` of the parameters that are made under `zero.Init`")

_CALLER = Hidden("the `Caller`")
_BARE = Hidden("whether its weights are certainly unusable between two calls")
_ENTERED = Hidden("when it was last gathered; infinite where no backward pass will shard it again")
_SWITCHES_INIT = r"init_context|_hf_deepspeed_config_weak_ref|set_zero3_state|\._stage\b|\.__exit__\(|ExitStack"
"""The ways to end `zero.Init`, or to lift it for one load, that are not followed."""
_FOR_GOOD = float("inf")


class Unit(Obj):
    """Parameters that are sharded, and gathered, together."""

    is_split: Value = TRUE
    """Whether FSDP2's mesh leaves each rank only a part."""

    def __init__(self, state: RunState, sharder: Sharder, reasons: tuple[Reason, ...], is_bare: Value = TRUE) -> None:
        super().__init__()
        self.state, self.sharder, self.reasons = state, sharder, reasons
        self.slots[_BARE] = is_bare
        self.weights: list[Obj] = []
        self.covers: Sequence[Obj] = ()
        """Its weights, and those of the units inside it."""
        state.note(LATEST, self)

    def take(self, weights: Iterable[Obj]) -> None:
        self.weights = list(weights)
        for weight in self.weights:
            self.state.ev.write(weight, OWNER, self)

    def enter(self) -> None:
        """FSDP leaves its root gathered after a forward pass, until the backward pass that follows."""
        ev = self.state.ev
        stays = ev.contexts[NO_GRAD].truth() is not False
        stays = stays or not any(weight["requires_grad"].truth() for weight in self.covers)
        ev.write(self, _ENTERED, Const(_FOR_GOOD if stays else now()))

    def leave(self) -> None:
        self.state.ev.write(self, _ENTERED, MISSING)

    def trust(self, why: str = "") -> None:
        """Something may gather it, for this reason. With none, it is taken to."""
        if self[_BARE].truth() is not False:
            self.state.ev.write(self, _BARE, doubted(self[_BARE], why) if why else FALSE)

    @property
    def is_bare(self) -> Value:
        resharded = min(constant(time) or 0 for time in options(self.state.ev.latest[Step.BACKWARD]))
        is_entered = any((constant(time) or -1) > resharded for time in options(self[_ENTERED]))
        return FALSE if is_entered else self.is_in_pieces

    @property
    def is_in_pieces(self) -> Value:
        """As `state_dict()` sees it, which is sharded even while a forward pass has left it fit for use."""
        state, ev = self.state, self.state.ev
        if any(option.truth() is not False for option in options(ev.contexts[GATHERED])):
            return FALSE
        if self.sharder == "zero.Init":
            return FALSE if self[_BARE].truth() is False or code_has(ev, _SWITCHES_INIT) else self[_BARE]
        if self.sharder == "zero3" and state[keys.TRAINS] is not MISSING:
            return all_of(self[_BARE], doubted(TRUE, "a small weight stays whole once it has been used"))
        return self[_BARE]


class Pieces(NamedTuple):
    """A state dict holds only this rank's part of a unit."""

    unit: Unit
    when: Value


class Written(NamedTuple):
    """An event: pieces are saved. That is a fault unless the other ranks save theirs to other paths."""

    fault: ShardFault
    path: Value


class Caller(Value):
    """Holds the line that first called into a model, which is the one to change."""

    def __init__(self, site: Site | None) -> None:
        self.site = site

    def context(self, ev: Evaluator) -> AbstractContextManager[object]:
        return ev.within(_CALLER, self) if self.site and ev.contexts[_CALLER] is MISSING else nullcontext()


def gather(module: Obj) -> None:
    for unit in options(module[GATHERS]):
        if isinstance(unit, Unit):
            unit.enter()


def use(state: RunState, weight: Value, by_its_layer: bool) -> None:
    """A computation that needs the whole of this weight: its layer's, or else the script's own product."""
    ev = state.ev
    if not isinstance(weight, Obj) or not isinstance(unit := weight[OWNER], Unit):
        return
    # ZeRO-3 hooks every layer, and during a forward pass it gathers any weight that is read.
    if unit.sharder == "zero3" and (by_its_layer or ev.contexts[DEPTH] is not MISSING):
        return
    caller = ev.contexts[_CALLER]
    site = caller.site if by_its_layer and isinstance(caller, Caller) else ev.site
    if site and (is_bare := unit.is_bare).truth() is not False:
        when = is_bare if by_its_layer else all_of(is_bare, doubted(TRUE, "the other factor may be sharded alike"))
        used = Reason("the weights are used here", site.span)
        report(state, "ungathered", unit, when, used, identity=(site, unit.sharder))


def pieces_of(weights: Iterable[Obj], modules: Iterable[Obj]) -> Pieces | None:
    """What `state_dict()` leaves sharded. FSDP1's wrappers among the `modules` gather their units, and FSDP2 none."""
    gathered = {unit for module in modules for unit in options(module[GATHERS])}
    found = []
    for unit in dict.fromkeys(weight[OWNER] for weight in weights):
        if isinstance(unit, Unit) and unit.sharder == "fsdp2":
            found.append(Pieces(unit, unit.is_split))
        elif isinstance(unit, Unit) and unit.sharder != "zero3" and unit not in gathered:
            found.append(Pieces(unit, unit.is_in_pieces))
    return max((one for one in found if _is_likely(one.when)), key=lambda one: bool(one.when.truth()), default=None)


def write(pieces: Pieces | None, function: str, call: Call, path: Value = NONE) -> None:
    """With no `path`, it does not help that every rank makes the call."""
    if pieces and call.span:
        unit, saved = pieces.unit, Const(True, (Reason("they are saved here", call.span),))
        fault = ShardFault("saved", unit.sharder, to_fact(all_of(saved, pieces.when), bool), unit.reasons, function)
        unit.state.ev.site = call.site
        unit.state.trace.record(Written(fault, NONE if unit.sharder == "zero.Init" else path), call.span)


def _is_likely(when: Value) -> bool:
    return any(option.truth() for option in options(when))


def report(
    state: RunState,
    kind: ShardFaultKind,
    unit: Unit,
    when: Value,
    *causes: Reason,
    detail: str = "",
    changes: tuple[Change, ...] = (),
    identity: Hashable = None,
) -> None:
    if _is_likely(when):
        applies = to_fact(all_of(Const(True, causes), when), bool)
        fault = ShardFault(kind, unit.sharder, applies, unit.reasons, detail, changes)
        state.attempt(fault, (kind, identity or unit.reasons))


def hand_over(weights: Iterable[Obj], why: str = "code that is not followed may gather them") -> None:
    """Something may give these weights an engine, or gather them. With no `why`, it is taken to."""
    for weight in weights:
        for unit in (option for option in options(weight[OWNER]) if isinstance(option, Unit)):
            if unit.sharder == "zero.Init":
                unit.state.ev.write(weight, OWNER, MISSING)
            else:
                unit.trust(why)


def check_optimizer(state: RunState, weights: Iterable[Obj], built: Reason, time: int) -> None:
    """An optimizer that is older than FSDP's own parameters steps tensors that the model no longer has."""

    def is_replaced(weight: Obj) -> Value:
        return convert(or_else(weight[REPLACED], FALSE), lambda when: when > time)

    # These are the weights that it may hold.
    learning = sorted((one for one in weights if one["requires_grad"].truth() is not False), key=lambda one: one.born)
    stale = [one for one in learning if _is_likely(is_replaced(one))]
    first = next((one for one in stale if one["requires_grad"].truth()), None)
    if first and isinstance(unit := first[OWNER], Unit):
        holds_one = TRUE if len(stale) == len(learning) else doubted(TRUE, "it may hold only weights that are whole")
        report(state, "stale-optimizer", unit, all_of(is_replaced(first), holds_one), built, identity=built)
