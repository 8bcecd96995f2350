from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run
from trainlint_rules.loop._lapses import lapses


class SamplerEpochNeverSet(Rule):
    """A `DistributedSampler` is never told the epoch, so it never shuffles anew.

    Its order comes from its seed and its epoch. Each rank sees the same batches in the same order in every epoch. The
    model still learns, so it is a warning. accelerate and Lightning make the call for the loaders that they prepare.

    ## Example

    ```python
    loader = DataLoader(data, sampler=DistributedSampler(data))
    for epoch in range(3):
        train_one_epoch(loader)
    ```

    ## Remedy

    Call `sampler.set_epoch(epoch)` before each epoch.

    ## Fix safety

    There is no fix.

    ## Source

    Run on a CPU with torch 2.13.0.
    """

    code = "TL713"
    name = "sampler-epoch-never-set"
    evidence = "cpu"

    def check_run(self, run: Run) -> Iterator[Finding]:
        for _, conditions in lapses(run, "no-set-epoch"):
            outcome, advice = (
                "have the same batches in the same order",
                "call `sampler.set_epoch(epoch)` before each epoch",
            )
            yield from self.report(conditions, "every epoch", outcome, help=advice, fatal=False)
