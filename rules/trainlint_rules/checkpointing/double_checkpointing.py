from collections.abc import Iterator

from trainlint.model import Finding, Remedy, Rule, Run, Signature, Truth
from trainlint_rules._step import in_training, rewrite, set_argument

BOTH_SET = (
    "The activation_checkpointing in FSDP config and the gradient_checkpointing in training arg "
    "can't be set to True simultaneously."
)


class DoubleCheckpointing(Rule):
    """FSDP's activation checkpointing and the trainer's are both on.

    Trainer refuses the pair as it is built. The two switches are usually in different files.

    ## Example

    ```yaml
    # accelerate config, launched with --gradient_checkpointing
    fsdp_config:
      fsdp_activation_checkpointing: true
    ```

    ## Remedy

    Turn one of them off. FSDP's is always non-reentrant and leaves the KV cache on, so with it also set
    `use_cache=False` (TL109).

    ## Fix safety

    Unsafe: the two differ in mode and in which modules they checkpoint.

    ## Source

    Run on a CPU with transformers 4.57.6. The check is in `Trainer.create_accelerator_and_postprocess` from 4.34 to
    5.27.
    """

    code = "TL108"
    name = "double-checkpointing"
    evidence = "cpu"
    signatures = (
        Signature(r"activation_checkpointing in FSDP config and the \w+_checkpointing in training arg"),
        Signature(r"FSDP's own activation checkpointing\) and the `\w+_checkpointing` training argument can't both"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        conditions = in_training(run)
        conditions.require(run.arguments["gradient_checkpointing"], "the trainer's checkpointing is on")
        conditions.require(run.fsdp.activation_checkpointing, "FSDP's checkpointing is on")
        conditions.require(run.sharding, "the run uses FSDP", lambda sharding: sharding in ("fsdp1", "fsdp2"))
        conditions.add(run.driver.is_("trainer"), unknown="whether transformers' Trainer drives the run")
        if run.versions["transformers"].below("4.34") is Truth.YES:
            return
        yield from self.report(
            conditions,
            "Trainer",
            "refuse to start: checkpointing is on twice",
            symptom=f"ValueError: {BOTH_SET}",
            remedies=[
                Remedy("turn the trainer's checkpointing off", set_argument(run, "gradient_checkpointing", False)),
                Remedy("turn FSDP's checkpointing off", rewrite(run.fsdp.activation_checkpointing, False)),
            ],
            help="turn one of the two off",
        )
