from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run
from trainlint_rules.sharding._shards import faults


class OptimizerBeforeSharding(Rule):
    """The optimizer is built before FSDP replaces the parameters.

    `fully_shard` puts new parameters in the model, and so does FSDP1 without `use_orig_params`. An older optimizer
    keeps the old ones, which get no gradient. Nothing raises, and the sharded weights never change.

    Under FSDP2, `Accelerator.prepare` points the optimizer at the new parameters. Under FSDP1 it does so only before
    accelerate 0.25. An optimizer whose groups the script edits is not reported, and one that also holds whole
    weights is a warning.

    ## Example

    ```python
    optimizer = torch.optim.AdamW(model.parameters())
    fully_shard(model)
    ```

    ## Remedy

    Build the optimizer after the model is sharded. With accelerate, prepare the model first, or set
    `fsdp_use_orig_params`.

    ## Source

    Run on two CPU ranks with torch 2.13.0 and accelerate 1.10.1.
    """

    code = "TL314"
    name = "optimizer-before-sharding"
    evidence = "cpu"

    def check_run(self, run: Run) -> Iterator[Finding]:
        for fault, conditions in faults(run, "stale-optimizer"):
            other_way = ", or set `use_orig_params` to true" if fault.sharder == "fsdp1" else ""
            yield from self.report(
                conditions,
                "the sharded weights",
                "never change: the optimizer holds the parameters that FSDP has replaced",
                help=f"build the optimizer after the model is sharded{other_way}",
            )
