from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run
from trainlint_rules.ranks._faults import TIMEOUTS, TIMES_OUT, faults


class UnevenShares(Rule):
    """The data is split between the ranks by hand, so one may get a batch more than another.

    That rank then waits in its last step for ranks that have left the loop. It depends on the data's length, so this
    is always a warning. A loop under `Join` or with a `break` is left alone, and so is a script that has divided
    something by the number of ranks before it splits.

    ## Example

    ```python
    loader = DataLoader(rows[rank::world_size], batch_size=16)
    ```

    ## Remedy

    Use `DistributedSampler`, which pads the shares, or cut the data to a multiple of the number of ranks first.

    ## Source

    Run on two CPU ranks over gloo, with torch 2.13.0.
    """

    code = "TL604"
    name = "uneven-shares"
    evidence = "cpu"
    signatures = TIMEOUTS

    def check_run(self, run: Run) -> Iterator[Finding]:
        for fault, conditions in faults(run, "uneven"):
            yield from self.report(
                conditions,
                "this job",
                f"hang at the loop's end: a rank with one batch more waits in {fault.what}",
                symptom=TIMES_OUT,
                help="use `DistributedSampler`, or cut the data to a multiple of the number of ranks",
            )
