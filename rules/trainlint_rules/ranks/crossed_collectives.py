from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run
from trainlint_rules.ranks._faults import faults


class CrossedCollectives(Rule):
    """Two ranks reduce the same tensors in opposite orders.

    Collectives are paired by their order alone. Where the tensors are of one size nothing is raised, and each result
    mixes two different quantities. Where they are not, the job aborts or hangs.

    ## Example

    ```python
    if rank == 0:
        dist.reduce(total, dst=0)
        dist.reduce(count, dst=0)
    else:
        dist.reduce(count, dst=0)
        dist.reduce(total, dst=0)
    ```

    ## Remedy

    Make the calls once, ahead of the test of the rank.

    ## Source

    Run on two CPU ranks over gloo, with torch 2.13.0.
    """

    code = "TL602"
    name = "crossed-collectives"
    evidence = "cpu"

    def check_run(self, run: Run) -> Iterator[Finding]:
        for fault, conditions in faults(run, "crossed"):
            yield from self.report(
                conditions,
                "the results",
                f"be mixed up: {fault.what}",
                help="make the calls in the same order on every rank",
            )
