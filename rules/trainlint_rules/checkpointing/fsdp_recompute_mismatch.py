from collections.abc import Iterator

from trainlint.model import CheckpointUse, Conditions, Finding, Remedy, Rule, Run, SetKey, SetVersion, Signature, Truth
from trainlint_rules._names import install
from trainlint_rules._step import (
    CHECKPOINT_ERROR,
    HALF,
    RECOMPUTE_DIFFERS,
    checkpointed,
    in_training,
    reentrant_remedies,
    rewrite,
    surest,
    together,
)

SAME_SHAPE_OTHER_DTYPE = (
    r"saved metadata: \{'shape': (torch\.Size\(\[[\d, ]*\]\)), 'dtype': (torch\.\w+),[^}]*\}"
    r".{0,40}?recomputed metadata: \{'shape': \1, 'dtype': (?!\2,)"
)
OPTIMIZER_ERROR = "RuntimeError: expected dtype float for `end` but got dtype c10::BFloat16"
DORA_HELP = "use plain LoRA, or FSDP2"
FIXED_TORCH = "2.12.1"
OLDER_PEFT = install("peft", "0.13.2")


class FsdpRecomputeMismatch(Rule):
    """FSDP mixed precision gives the recompute, or the gradients, another dtype than the forward pass had.

    - **DoRA under FSDP1, non-reentrant checkpointing.** peft's wrap policy makes each float32 adapter a unit of its
      own. peft casts a layer's input to the adapter's dtype, which reads as float32 in the forward pass and as half
      precision in the recompute. torch raises `CheckpointError`.
    - **The same from peft 0.14, in any mode or with no checkpointing.** The adapters' gradients stay in half precision,
      and the optimizer's first step fails, in words that depend on the optimizer. So `use_reentrant=True` is a remedy
      only up to peft 0.13.2.
    - **FSDP2 before torch 2.12.1.** A sharded block casts its float32 inputs in the forward pass, and skips the cast in
      a non-reentrant recompute.

    ## Example

    ```python
    # accelerate launch with distributed_type: FSDP and mixed_precision: bf16
    args = SFTConfig(gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": False})
    SFTTrainer(model, args=args, peft_config=LoraConfig(use_dora=True)).train()
    ```

    ## Remedy

    For DoRA: use plain LoRA or FSDP2. If you call FSDP yourself, you can also hold the adapters in half precision, or
    wrap whole layers with `use_orig_params=True`. For FSDP2: install torch 2.12.1 or later, or checkpoint
    reentrantly.

    ## Fix safety

    Unsafe: each remedy changes the checkpoint mode, the adapter or its precision.

    ## Source

    Run on a CPU with a bf16 policy: DoRA on peft 0.12.0 to 0.22.0; FSDP2 crashes on torch 2.9.1 and 2.10.0, and trains
    on 2.12.1 and 2.13.0. Other torch releases before 2.12.1 get a warning.
    """

    code = "TL104"
    name = "fsdp-recompute-mismatch"
    evidence = "cpu"
    signatures = (
        Signature(RECOMPUTE_DIFFERS, detail=SAME_SHAPE_OTHER_DTYPE),
        Signature(r"expected dtype float for `end` but got dtype c10::(BFloat16|Half)"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        uses = [use for use in run.checkpointing.uses if use.kind != "deepspeed"]
        recomputes = (finding for use in uses for finding in self._dora_recompute(run, use))
        yield from surest([*recomputes, *self._dora_step(run)])
        for use in uses:
            yield from self._skipped_cast(run, use)

    def _dora_recompute(self, run: Run, use: CheckpointUse) -> Iterator[Finding]:
        conditions = checkpointed(run, use, reentrant=False)
        _require_wrapped_dora(conditions, run)
        # Earlier releases cannot be wrapped at all.
        if run.versions["peft"].below("0.11.2") is not Truth.YES:
            remedies = [*reentrant_remedies(run, use), *_dora_remedies(run)]
            if run.versions["peft"].at_least("0.14.0") is Truth.YES:
                for mode in reentrant_remedies(run, use):
                    remedies.append(together(f"{mode.title}, and {OLDER_PEFT.title}", mode.changes, OLDER_PEFT.changes))
            yield from self._recompute(conditions, remedies, DORA_HELP)

    def _dora_step(self, run: Run) -> Iterator[Finding]:
        conditions, peft = in_training(run), run.versions["peft"]
        _require_wrapped_dora(conditions, run)
        conditions.version(peft, peft.at_least("0.14.0"), "leaves their gradients in half precision")
        yield from self.report(
            conditions,
            "the first optimizer step",
            "fail: the DoRA adapters get gradients of another dtype",
            symptom=OPTIMIZER_ERROR,
            remedies=[*_dora_remedies(run), OLDER_PEFT],
            help=DORA_HELP,
        )

    def _skipped_cast(self, run: Run, use: CheckpointUse) -> Iterator[Finding]:
        conditions, torch = checkpointed(run, use, reentrant=False), run.versions["torch"]
        conditions.require(use.recast_inputs, "the block casts float32 inputs to half precision")
        conditions.require(run.sharding, "FSDP2 shards the block", lambda sharding: sharding == "fsdp2")
        conditions.version(torch, torch.below(FIXED_TORCH), "skips that cast in the recompute")
        if torch.below(FIXED_TORCH) is Truth.YES and torch.between("2.9.1", "2.10.0") is not Truth.YES:
            conditions.doubt(f"whether {torch} behaves as 2.9.1 and 2.10.0, on which this was run")
        upgrade = Remedy(f"install torch {FIXED_TORCH} or later", (SetVersion("torch", FIXED_TORCH),))
        advice = "put the checkpoint inside the sharded block, or cast the block's inputs yourself"
        yield from self._recompute(conditions, [upgrade, *reentrant_remedies(run, use)], advice)

    def _recompute(self, conditions: Conditions, remedies: list[Remedy], advice: str) -> Iterator[Finding]:
        return self.report(
            conditions,
            "the first backward pass",
            "raise CheckpointError: the recompute runs in another dtype",
            symptom=CHECKPOINT_ERROR,
            remedies=remedies,
            help=advice,
        )


def _require_wrapped_dora(conditions: Conditions, run: Run) -> None:
    conditions.require(run.model.adapter, "the adapter is DoRA", lambda adapter: adapter == "dora")
    conditions.require(run.sharding, "FSDP1 shards the model", lambda sharding: sharding == "fsdp1")
    conditions.require(run.fsdp.param_dtype, "FSDP computes in half precision", lambda dtype: dtype in HALF)
    conditions.assume(run.fsdp.wraps_adapters, "each adapter is an FSDP unit of its own")
    conditions.assume(run.model.adapter_dtype, "the adapters are float32", lambda dtype: dtype == "fp32")


def _dora_remedies(run: Run) -> Iterator[Remedy]:
    # accelerate casts them back to float32.
    if (call := run.model.adapter_call) and run.driver.value == "torch":
        title = "keep the adapters in the model's dtype with `autocast_adapter_dtype=False`"
        yield Remedy(title, (SetKey(call, ("autocast_adapter_dtype",), False),))
    yield Remedy("use plain LoRA: set `use_dora` to false", rewrite(run.model.adapter, False))
