"""What torch's `checkpoint` really does in one forward pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal

from trainlint.model import Checkpointing, CheckpointUse, Fact, Frozen, Reason, Span
from trainlint.runtime.guard.frames import callers, is_a, listed, module_of, span_of, tensors_in

Kind = Literal["call", "model", "wrapper"]


@dataclass(frozen=True)
class Running:
    """A module whose forward pass has begun and not ended."""

    name: str
    module: Any
    grad_enabled: bool


@dataclass
class Site:
    """All the blocks that one line checkpoints in one mode. The lists hold the names of weights."""

    kind: Kind
    span: Span
    reentrant: bool
    trainable: dict[str, int] = field(default_factory=dict)
    """Each with the number of the block that used it first."""
    starved: list[str] = field(default_factory=list)
    repeated: list[str] = field(default_factory=list)
    freed: list[str] = field(default_factory=list)
    """Frozen, saved by reference, and released by ZeRO-3 before the recompute ends."""
    saves_seen: bool = True
    hidden_inputs: bool = False
    cache: bool = False

    def use(self) -> CheckpointUse:
        here = Reason("checkpointing is called here", self.span)
        frozen: Fact[Frozen] = Fact.of("none") if self.saves_seen else Fact()
        if self.freed:
            frozen = Fact.of("other", Reason(listed(sorted(set(self.freed)))))
        return CheckpointUse(
            self.kind,
            self.span,
            active=Fact.of(True, here),
            reentrant=Fact.of(self.reentrant, here),
            frozen=frozen,
            trainable=Fact.of(bool(self.trainable)),
            starved=Fact.of(bool(self.starved), Reason(f"so none reaches {listed(self.starved)}")),
            repeated=Fact.of(bool(self.repeated), Reason(listed(self.repeated))),
            hidden_inputs=Fact.of(self.hidden_inputs),
            cache=Fact.of(self.cache),
        )


class CheckpointLog:
    """Is told of each module as it starts, and looks up the stack for a checkpoint call around it."""

    def __init__(self, running: list[Running], safely: Callable[[Callable[..., object]], Callable[..., None]]) -> None:
        self._running, self._safely = running, safely
        self._sites: dict[tuple[Span, bool], Site] = {}
        self._call: FrameType | None = None
        self._site: Site | None = None
        self._blocks = 0
        self._starved = False

    def module_starts(self, name: str, module: Any) -> None:
        calls = [frame for frame in callers() if _is_checkpoint_call(frame)]
        call = calls[-1] if calls else None
        if call is not self._call:
            self._call = call
            # Under `no_grad` nothing is recomputed, and nothing was meant to train.
            self._site = self._begin_block(call) if call and self._running[-1].grad_enabled else None
        if self._site:
            for key, weight in module.named_parameters(prefix=name, recurse=False):
                if weight.requires_grad:
                    self._note_trainable(self._site, key)

    def finish(self) -> Checkpointing:
        self._call = self._site = None
        uses = tuple(site.use() for site in self._sites.values())
        return Checkpointing(enabled=Fact.of(bool(uses)), uses=uses)

    def _note_trainable(self, site: Site, name: str) -> None:
        if self._starved and name not in site.starved:
            site.starved.append(name)
        if site.trainable.setdefault(name, self._blocks) != self._blocks and name not in site.repeated:
            site.repeated.append(name)

    def _begin_block(self, call: FrameType) -> Site:
        given = call.f_locals
        reentrant, inputs = given["use_reentrant"] is not False, given["args"]
        kind, span = _origin(call)
        site = self._sites.setdefault((span, reentrant), Site(kind, span, reentrant))
        self._blocks += 1
        self._starved = reentrant and not any(tensor.requires_grad for tensor in tensors_in(inputs, depth=1))
        site.hidden_inputs |= self._starved and any(tensor.requires_grad for tensor in tensors_in(inputs))
        site.cache |= any(is_a(value, "Cache") for value in (*inputs, *given["kwargs"].values()))
        if not reentrant and given.get("determinism_check") != "none":
            self._watch_saves(site, given.get("gen"))
        return site

    def _watch_saves(self, site: Site, generator: Any) -> None:
        """Whether a weight is saved as it is depends on the operation, so look at what torch really saves."""
        record = generator.gi_frame.f_locals.get("new_frame") if generator else None
        describe = getattr(record, "metadata_fn", None)
        if record is None or describe is None:
            site.saves_seen = False
            return
        held: list[tuple[str, Any]] = []
        note, block = self._safely(self._note_save), self._blocks

        def describe_and_note(tensor: Any) -> object:
            if self._site is site and self._blocks == block:
                note(site, held, tensor)
            return describe(tensor)

        record.metadata_fn = describe_and_note

    def _note_save(self, site: Site, held: list[tuple[str, Any]], tensor: Any) -> None:
        # The recompute ends with the last save, so a weight is lost only if its module returns before a later one.
        for name, holder in list(held):
            if not any(entry.module is holder for entry in self._running):
                held.remove((name, holder))
                site.freed.append(name)
        if hasattr(tensor, "ds_id") and not tensor.requires_grad:
            current = self._running[-1]
            own = current.module.named_parameters(prefix=current.name, recurse=False)
            # ZeRO-3 keeps all the weights of a leaf module until that module returns.
            leaves = (entry.module for entry in self._running if getattr(entry.module, "_z3_leaf", False))
            holder = next(leaves, current.module)
            held += [(name, holder) for name, weight in own if weight is tensor]


def _is_checkpoint_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == "checkpoint" and module_of(frame) == "torch.utils.checkpoint"


def _origin(call: FrameType) -> tuple[Kind, Span]:
    """Who asked for the checkpoint: the first line outside torch."""
    kind: Kind = "call"
    for frame in callers(call):
        module = module_of(frame)
        if module.endswith("._checkpoint.checkpoint_wrapper"):
            kind = "wrapper"
        if not module.startswith("torch."):
            in_library = module.startswith(("transformers.", "diffusers."))
            return "model" if in_library and kind == "call" else kind, span_of(frame)
    return kind, span_of(call)
