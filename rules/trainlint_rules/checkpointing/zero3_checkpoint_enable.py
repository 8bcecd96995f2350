from collections.abc import Iterator
from dataclasses import replace
from operator import not_

from trainlint.knowledge.releases import FIXED_DEEPSPEED
from trainlint.model import Conditions, EnableCall, Finding, Reason, Remedy, Rule, Run, SetVersion, Truth
from trainlint_rules._step import CHECKPOINT_ERROR, reentrant_remedies, stage_2_remedy, under_zero3

FIRST_WITH_MODE = "4.35"


class Zero3CheckpointEnable(Rule):
    """`gradient_checkpointing_enable` is called under ZeRO-3 without an effective `use_reentrant=True`.

    Before DeepSpeed 0.19.3, ZeRO-3 with non-reentrant checkpointing crashes once a weight inside a checkpointed block
    is frozen (TL102). A bare call is reentrant on transformers 4 and non-reentrant on 5, so an upgrade, or adding LoRA,
    is all that it takes. This rule covers the runs in which that crash is not established. It is a warning where
    weights are or may be frozen. It is a note where none is, or where the pinned transformers defaults to reentrant.

    Nothing is reported before transformers 4.35, which has only the reentrant mode, nor where the model's own code
    calls `checkpoint` in the reentrant mode whatever it is told.

    ## Example

    ```python
    model.gradient_checkpointing_enable()  # with "zero_optimization": {"stage": 3}
    ```

    ## Remedy

    Pass `gradient_checkpointing_kwargs={"use_reentrant": True}`, to the trainer's arguments too if they also turn
    checkpointing on. Or pin DeepSpeed 0.19.3 or later.

    ## Fix safety

    Safe where the mode is already reentrant by default, and the pinned transformers takes the argument. Otherwise
    unsafe, since it changes the mode.

    ## Source

    Run on a CPU: with DeepSpeed 0.19.2 and LoRA, the default mode trains on transformers 4.57.6 and crashes on 5.27.1.
    By its source, the method takes no argument up to transformers 4.34.1.
    """

    code = "TL103"
    name = "zero3-checkpoint-enable"
    evidence = "cpu"

    def check_run(self, run: Run) -> Iterator[Finding]:
        deepspeed = run.versions["deepspeed"]
        if run.versions["transformers"].below(FIRST_WITH_MODE) is Truth.YES:
            return
        for call in run.checkpointing.enable_calls:
            if call.reentrant.holds is Truth.YES and not _upgrade_reverses(run, call):
                continue
            conditions = Conditions(reasons=[Reason("checkpointing is enabled here", call.span)])
            conditions.add(call.reached.holds, unknown="whether the run makes this call")
            under_zero3(conditions, run)
            conditions.version(deepspeed, deepspeed.below(FIXED_DEEPSPEED), "cannot recompute frozen weights")
            if not conditions.ruled_out:
                yield self._report(run, call, conditions)

    def _report(self, run: Run, call: EnableCall, conditions: Conditions) -> Finding:
        by_default = call.reentrant.holds is Truth.YES
        at_risk = not by_default and run.model.frozen.holds is not Truth.NO
        if at_risk:
            message = "the first backward pass may raise CheckpointError: ZeRO-3 needs `use_reentrant=True`"
            conditions.assume(run.model.frozen, "weights are frozen")
            # Of a mode that is not settled, the defaults among the reasons may speak for the other value.
            cited = tuple(reason for reason in call.reentrant.reasons if reason.span or call.reentrant.known)
            conditions.assume(replace(call.reentrant, reasons=cited), "checkpointing is non-reentrant", not_)
        elif by_default:
            message = "checkpointing under ZeRO-3 is reentrant only by a default, which transformers 5 reverses"
        else:
            message = "freezing a weight in the checkpointed blocks could make this ZeRO-3 run raise CheckpointError"
        return self.finding(
            "warning" if at_risk else "note",
            message,
            conditions.reasons if at_risk else [*conditions.reasons, *call.reentrant.reasons],
            symptom=CHECKPOINT_ERROR if at_risk else "",
            unknowns=conditions.unknowns,
            remedies=_remedies(run, by_default),
            help=f"{_advice(run)}, or pin DeepSpeed {FIXED_DEEPSPEED} or later",
        )


def _upgrade_reverses(run: Run, call: EnableCall) -> bool:
    """Whether the reentrant mode is the default of transformers 4, and not the user's, the model's or torch's."""
    uses = run.checkpointing.uses
    obeyed = not uses or any(use.kind == "model" and use.to_reentrant for use in uses)
    left_open = call.by_default and call.explicit.holds is not Truth.YES
    return obeyed and left_open and run.versions["transformers"].below("5") is not Truth.NO


def _advice(run: Run) -> str:
    """The last to enable checkpointing sets the mode, and that is the trainer if its own switch is on."""
    uses, by_trainer = run.checkpointing.uses, run.arguments["gradient_checkpointing"].holds
    in_arguments = 'set the trainer\'s `gradient_checkpointing_kwargs` to `{"use_reentrant": True}`'
    if uses and all(use.kind != "model" for use in uses):
        return "pass `use_reentrant=True` where the model's own code calls `checkpoint`"
    if by_trainer is Truth.YES:
        return f"{in_arguments} (it enables checkpointing again, which replaces this call's mode)"
    if by_trainer is not Truth.NO and run.driver.is_("trainer") >= Truth.MAYBE:
        return f"{in_arguments}, and give this call the same if it lacks them"
    return 'pass `{"use_reentrant": True}` to the call'


def _remedies(run: Run, by_default: bool) -> Iterator[Remedy]:
    takes_mode = run.versions["transformers"].at_least(FIRST_WITH_MODE) is Truth.YES
    for use in run.checkpointing.uses:
        if by_default and use.kind == "model":
            yield Remedy("state `use_reentrant` as true", use.to_reentrant, safe=takes_mode)
        elif not by_default:
            yield from reentrant_remedies(run, use)
    yield Remedy(f"pin DeepSpeed {FIXED_DEEPSPEED} or later", (SetVersion("deepspeed", FIXED_DEEPSPEED),))
    if not by_default:
        yield stage_2_remedy(run)
