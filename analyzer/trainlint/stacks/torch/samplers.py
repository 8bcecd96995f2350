"""What makes the ranks of a plain loop one job: a shared split, a fresh shuffle, and averaged gradients."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from trainlint.model import Reason
from trainlint.script.objects import Slot
from trainlint.script.values import MISSING, TRUE, Call, Value, constant, is_none, reasons_of
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import test, truthy
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.acts import Need, Subject, did, expect, shared, training_loops
from trainlint.stacks.torch.batches import loader_of, through_loader
from trainlint.stacks.torch.distributed import BYPASSES_DDP, world_size

if TYPE_CHECKING:
    from trainlint.stacks.torch.modules import Module

_SEEDS_TORCH = re.compile(r"(?!numpy\.|random\.|torch\.cuda\.).*(seed|determin|reproduc|rng)", re.IGNORECASE)


class Sampler(Subject):
    shuffles = Slot[Value](TRUE)

    def call___init__(self, call: Call) -> None:
        self.shuffles = truthy(call.get(3, "shuffle", TRUE))

    def call_set_epoch(self, call: Call) -> None:
        did(self.ev, "set_epoch", self, call)


@library.class_("torch:DistributedSampler")
def _sampler(state: RunState, name: str) -> Sampler:
    return Sampler(state, name)


@library.function("torch:random_split")
def _split(state: RunState, call: Call, name: str) -> Value:
    if is_none(call.get(2, "generator")) and not any(map(_SEEDS_TORCH.match, state.ev.outside_calls)):
        reasons = (Reason("nothing has seeded this split", call.span),)
        expect(state, Need("no-seed", _several(state), reasons, is_fatal=False), call)
    return state.ev.outside(call, name)


def backward(state: RunState, call: Call, called: list[Module]) -> None:
    if state[BYPASSES_DDP] is not MISSING and not state[BYPASSES_DDP].truth():
        did(state.ev, "average")
    elif state[BYPASSES_DDP].truth() and any(module.parameters() for module in called) and training_loops(state):
        reasons = (Reason("this loss did not come through the wrapper", call.span), *reasons_of(state[keys.SHARDING]))
        expect(state, Need("no-average", _several(state), reasons, ("average",), None, called), call)
    *epochs, batches = through_loader(state.ev.loops) or [None]
    sampler = loader.sampler if batches and (loader := loader_of(batches)) else None
    # accelerate and Lightning call `set_epoch` for the loaders that they prepare.
    if not isinstance(sampler, Sampler) or sampler.cls or constant(state[keys.DRIVER]) in ("accelerate", "lightning"):
        return
    outer = tuple(filter(None, epochs))
    if any(loop.repeats for loop in outer[len(shared(outer, sampler.loops)) :]):
        reasons = (Reason("this sampler is never told the epoch", sampler.span), Reason("each epoch", outer[-1].span))
        need = Need("no-set-epoch", sampler.shuffles, reasons, ("set_epoch",), sampler, [sampler], outer[:1])
        expect(state, need._replace(is_fatal=False), call)


def _several(state: RunState) -> Value:
    several = test(world_size(state), lambda count: count > 1)
    return state.get(keys.PROCESS_GROUP) if several.truth() is None else several
