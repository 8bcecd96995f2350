"""Sums up a run's checkpointing: its uses, the user's enable calls, and the settings that had no effect."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from trainlint.model import Cause, Checkpointing, CheckpointUse, EnableCall, Fact, IgnoredSetting, Reason, Truth
from trainlint.model.checkpointing import RefusedCall
from trainlint.script.convert import to_fact
from trainlint.script.values import FALSE, MISSING, UNKNOWN, Value, doubt_of, present
from trainlint.sites import scan_file
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.state import RunState
from trainlint.stacks.deepspeed.checkpointing import SHARES_HOOK
from trainlint.stacks.torch import checkpoint
from trainlint.stacks.torch.checkpoint import Use, frozen_kind
from trainlint.stacks.transformers.checkpointing import HAS_KWARGS, Chosen, Enabled

_CHECKPOINTS = re.compile(r"\.checkpoint(_wrapper|_seq\w*)?$|(grad|gradient|activation)_checkpoint|CheckpointFunction")
"""The names under which other libraries offer it."""
_REAL_CHOICES = (Cause.RELEASE, Cause.SURROUNDINGS, Cause.INFERRED)


def summarise(state: RunState) -> Checkpointing:
    found = [(event.what, event.reached) for event in state.trace.events(Use)]
    uses = tuple(_use(state, use, reached) for use, reached in found)
    asked = state.get(keys.CHECKPOINTING_ASKED)
    if uses:
        certain = next((use.active for use in uses if use.active.known), None)
        enabled = certain or (to_fact(asked, bool) if asked.truth() else uses[0].active)
        reentrant = to_fact(state.merged([present(state[checkpoint.REENTRANT.of(use)]) for use, _ in found]), bool)
        explicit = Fact.of(all(use.mode.explicit for use, _ in found))
    else:
        enabled, reentrant = _without_a_use(state, asked)
        explicit = to_fact(state.get(keys.CHECKPOINTING_EXPLICIT), bool)
    calls = list(_enable_calls(state, reentrant, explicit))
    calls += _unreached_enable_calls(state, calls)
    refusals = state.trace.events(RefusedCall)
    refused = tuple(replace(event.what, applies=_where(event.reached, event.what.applies)) for event in refusals)
    ignored = tuple(_ignored(state, uses, asked))
    return Checkpointing(enabled, reentrant, uses, tuple(calls), ignored, refused, state.fact(SHARES_HOOK, FALSE))


def _where(reached: Fact[bool], fact: Fact[bool]) -> Fact[bool]:
    return fact if reached.known else replace(fact, open=True, why_unknown=reached.why_unknown)


def _enable_calls(state: RunState, reentrant: Fact[bool], explicit: Fact[bool]) -> Iterator[EnableCall]:
    """Without those whose mode a later call on the same model replaces."""
    events = state.trace.events(Enabled)
    for index, event in enumerate(events):
        if not any(later.reached.known and later.what.model is event.what.model for later in events[index + 1 :]):
            yield EnableCall(event.what.span, event.reached, reentrant, explicit, not state[HAS_KWARGS].truth())


def _use(state: RunState, use: Use, reached: Fact[bool]) -> CheckpointUse:
    def flag(key: Key[bool], default: Value = FALSE) -> Fact[bool]:
        return state.fact(key.of(use), default)

    active, transformers = flag(checkpoint.ACTIVE), state.ev.process.versions["transformers"]
    if use.kind == "model" and not use.mode.explicit and transformers.source and transformers.source.span:
        active = replace(active, reasons=(*active.reasons, transformers.cited("is installed")))
    # With no loss to follow back, nothing says how the backward pass meets the block.
    return CheckpointUse(
        use.kind,
        use.span,
        _where(reached, active),
        flag(checkpoint.REENTRANT),
        to_fact(frozen_kind(state, use)),
        flag(checkpoint.TRAINABLE),
        _starved(state, flag(checkpoint.STARVED)),
        flag(checkpoint.REPEATED, UNKNOWN),
        flag(checkpoint.PARTIAL_BACKWARD, UNKNOWN),
        flag(checkpoint.HIDDEN_INPUTS),
        flag(checkpoint.HIDDEN_OUTPUTS),
        use.keywords,
        flag(checkpoint.CACHE),
        flag(checkpoint.RECAST_INPUTS),
        use.mode.changes(True),
        use.mode.changes(False),
        use.mode.keys[-1] if use.mode.keys else "use_reentrant",
        flag(checkpoint.SHARES_GRAPH),
    )


def _starved(state: RunState, fact: Fact[bool]) -> Fact[bool]:
    """Once the input is hooked, or where values are lost, a path that seems to lose the gradient is no evidence."""
    is_hooked = state[keys.INPUT_HOOKED].truth() or state[keys.UNSEEN_INPUT_HOOKED] is not MISSING
    is_gap = is_hooked or fact.cause not in _REAL_CHOICES
    return Fact.unknown(fact.why_unknown) if is_gap and not fact.known else state.evidenced(fact)


def _without_a_use(state: RunState, asked: Value) -> tuple[Fact[bool], Fact[bool]]:
    if asked.truth() is not False and not state.complete:
        return to_fact(asked, bool), to_fact(state.get(keys.CHECKPOINTING_MODE, UNKNOWN), bool)
    if state[keys.TRAINS] is MISSING:
        why = "no training step was followed"
    elif not state.complete:
        why = "the model's forward pass was not wholly followed"
    elif state[checkpoint.UNSEEN] is not MISSING:
        why = doubt_of(state[checkpoint.UNSEEN])
    else:
        why = next((f"{name} is not followed" for name in state.ev.outside_calls if _CHECKPOINTS.search(name)), "")
    if why:
        return Fact.unknown(why), Fact.unknown(why)
    return Fact.of(False, Reason("nothing turns checkpointing on")), Fact.unknown("checkpointing is off")


def _unreached_enable_calls(state: RunState, reached: list[EnableCall]) -> Iterator[EnableCall]:
    """The calls in files that the user named with a config, where the evaluation reached none."""
    plan = state.plan
    if not (plan.deepspeed or plan.accelerate) or reached:
        return
    named = [*plan.code, *([plan.file] if plan.file and plan.file.endswith((".py", ".ipynb")) else [])]
    for path in named:
        for site in scan_file(path, state.ev.process.workspace, plan.root).enable_calls:
            stated = site.use_reentrant.known and site.use_reentrant.value is not None
            mode = site.use_reentrant.map(bool) if stated else _default_mode(state, site.use_reentrant.known)
            yield EnableCall(site.span, Fact.maybe(True, "nothing in the files calls it"), mode, Fact.of(stated))


def _default_mode(state: RunState, says_nothing: bool) -> Fact[bool]:
    newer = state.since("transformers", "5.0")
    if not says_nothing or newer.truth() is None:
        return Fact.unknown(doubt_of(newer) if says_nothing else "it is computed")
    return to_fact(state.default(not newer.truth(), "transformers"), bool)


def _ignored(state: RunState, uses: tuple[CheckpointUse, ...], asked: Value) -> Iterator[IgnoredSetting]:
    yield from (event.what for event in state.trace.events(IgnoredSetting) if event.reached.known)
    if (
        not uses
        and state.complete
        and asked.truth()
        and (override := state[keys.CHECKPOINTING_OVERRIDE]) is not MISSING
    ):
        switch = to_fact(asked, bool)
        if switch.span:
            yield IgnoredSetting(
                Reason("checkpointing is asked for here", switch.span), to_fact(override).reasons, (), True
            )
    if not uses or not all(use.reentrant.known for use in uses) or uses[0].active.holds is not Truth.YES:
        return
    for chosen in (event.what for event in state.trace.events(Chosen) if event.reached.known):
        if all(use.reentrant.value != chosen.reentrant for use in uses):
            setting = Reason(f"use_reentrant is set to {chosen.reentrant}", chosen.reason.span)
            changes = uses[0].to_reentrant if chosen.reentrant else uses[0].to_non_reentrant
            yield IgnoredSetting(setting, uses[0].reentrant.labelled("this decides the mode instead"), changes)
