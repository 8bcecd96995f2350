from collections.abc import Iterator

from trainlint.knowledge.releases import FIXED_DEEPSPEED
from trainlint.model import CheckpointUse, Conditions, Finding, Reason, Remedy, Rule, Run, SetVersion, Signature, Truth
from trainlint_rules._step import (
    CHECKPOINT_ERROR,
    RECOMPUTE_DIFFERS,
    checkpointed,
    reentrant_remedies,
    stage_2_remedy,
    under_zero3,
    zero3_configs,
)

EMPTY_WEIGHT = "RuntimeError: The size of tensor a (0) must match the size of tensor b"


class Zero3NonReentrantCheckpoint(Rule):
    """ZeRO-3 frees frozen weights while non-reentrant checkpointing still needs them.

    The backward pass recomputes each checkpointed block, and torch keeps a frozen weight of that block by reference.
    DeepSpeed before 0.19.3 partitions the weight again as soon as its module has run, so torch finds a tensor of shape
    `[0]` and raises `CheckpointError` in the first backward pass. LoRA is the usual source of frozen weights. The mode
    may be in no file: transformers 5 defaults to non-reentrant, and some model files hard-code it.

    These set-ups train, and are not reported:

    - nothing inside the blocks is frozen (except on torch before 2.1, which fails all the same);
    - no gradient passes through the frozen blocks;
    - only `nn.Linear` weights are frozen, and the model is built outside `zero.Init` or `memory_efficient_linear` is
      false;
    - the blocks go through DeepSpeed's own checkpoint functions.

    From DeepSpeed 0.16.5, torch's `checkpoint_wrapper` crashes sooner, in either mode. That is TL405's finding.

    ## Example

    ```python
    args = TrainingArguments(
        deepspeed="zero3.json",
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": False},
    )
    Trainer(model=get_peft_model(model, LoraConfig()), args=args).train()
    ```

    ## Remedy

    Set `use_reentrant` to true, with `enable_input_require_grads()` where the embedding is frozen (see TL105). Or
    install DeepSpeed 0.19.3 or later, or use ZeRO stage 2. Raising `stage3_param_persistence_threshold` does not help.

    ## Fix safety

    Unsafe: the reentrant mode has limits of its own (TL105, TL107), and stage 2 needs more memory.

    ## Source

    Run on a CPU: DeepSpeed 0.15.4 to 0.19.2 crash, and 0.19.3 to 0.20.3 train, with torch 2.5.1 and 2.13.0. torch 2.0.0
    crashes with nothing frozen and 2.1.2 does not. Fixed by <https://github.com/deepspeedai/DeepSpeed/pull/8148>.
    """

    code = "TL102"
    name = "zero3-non-reentrant-checkpoint"
    evidence = "cpu"
    signatures = (
        Signature(RECOMPUTE_DIFFERS, detail=r"recomputed metadata: \{'shape': torch\.Size\(\[0\]\)"),
        Signature(r"The size of tensor a \(0\) must match the size of tensor b"),
    )
    supersedes = ("TL103",)

    def check_run(self, run: Run) -> Iterator[Finding]:
        torch, deepspeed = run.versions["torch"], run.versions["deepspeed"]
        old_torch = torch.below("2.1") is Truth.YES
        error = "RuntimeError" if old_torch else "CheckpointError"
        stops_earlier = min(run.checkpointing.wrapper_shares_hook.holds, deepspeed.at_least("0.16.5")) is Truth.YES
        for use in run.checkpointing.uses:
            if (
                use.kind == "deepspeed"
                or (use.kind == "wrapper" and stops_earlier)
                or _mode_left_to_an_unknown_default(run, use)
            ):
                continue
            conditions = checkpointed(run, use, reentrant=False)
            under_zero3(conditions, run)
            if old_torch:
                conditions.version(torch, Truth.YES, "keeps every weight by reference, frozen or not")
            else:
                _require_frozen_weights(conditions, run, use)
            conditions.version(deepspeed, deepspeed.below(FIXED_DEEPSPEED), "frees them during the recompute")
            upgrade = Remedy(
                f"install DeepSpeed {FIXED_DEEPSPEED} or later", (SetVersion("deepspeed", FIXED_DEEPSPEED),)
            )
            yield from self.report(
                conditions,
                "the first backward pass",
                f"raise {error}",
                also=[*_enable_calls(run), *run.stand_ins],
                symptom=EMPTY_WEIGHT if old_torch else CHECKPOINT_ERROR,
                remedies=[*reentrant_remedies(run, use), *([] if old_torch else [upgrade]), stage_2_remedy(run)],
                help=f"make checkpointing reentrant, use ZeRO stage 2, or install DeepSpeed {FIXED_DEEPSPEED} or later",
            )


def _require_frozen_weights(conditions: Conditions, run: Run, use: CheckpointUse) -> None:
    conditions.require(use.frozen, "weights inside the checkpointed blocks are frozen", lambda kind: kind != "none")
    if use.frozen.is_("linear") < Truth.MAYBE:
        return
    # torch's own linear saves a view of its weight, which keeps its shape. The one that zero.Init swaps in does not.
    swapped = Conditions()
    swapped.assume(run.deepspeed.zero_init, "the model is built under zero.Init")
    configs = [config for config in run.deepspeed.configs[:1] if config.used.known] or zero3_configs(run)
    efficient = [config.root.fact("zero_optimization", "memory_efficient_linear", default=True) for config in configs]
    if efficient:
        swapped.assume(max(efficient, key=lambda fact: fact.holds), "memory_efficient_linear is on")
    if len({fact.holds for fact in efficient}) > 1:
        swapped.doubt("which config the run uses")
    others_too = use.frozen.is_("other") is Truth.MAYBE
    truth = max(swapped.truth, Truth.MAYBE) if others_too else swapped.truth
    conditions.add(truth, tuple(swapped.reasons), "; ".join(swapped.unknowns) or "which weights are frozen")


def _mode_left_to_an_unknown_default(run: Run, use: CheckpointUse) -> bool:
    """Nothing asks for the non-reentrant mode: an enable call leaves it open, which is TL103's finding."""
    calls = [call for call in run.checkpointing.enable_calls if call.reached.holds >= Truth.MAYBE]
    left_open = bool(calls) and all(call.explicit.holds is Truth.NO for call in calls)
    return use.kind == "model" and not use.reentrant.known and left_open


def _enable_calls(run: Run) -> list[Reason]:
    calls = run.checkpointing.enable_calls
    return [Reason("checkpointing is enabled here", call.span) for call in calls if call.reached.holds >= Truth.MAYBE]
