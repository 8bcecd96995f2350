from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run
from trainlint_rules.ranks._faults import TIMEOUTS, TIMES_OUT, faults


class RanksMayPart(Rule):
    """A rank decides by itself whether to skip a step, stop or save, and the others wait for it.

    Each rank has its own batches, its own loss and its own clock. A test of one of these can hold on one rank alone,
    and so can a test of what only rank 0 has computed. A rank that has skipped a step has made one reduction fewer, so
    the hang may come only at the end of training. It depends on the data, so this is always a warning.

    ## Example

    ```python
    loss = model(batch)
    if not torch.isfinite(loss):
        continue
    loss.backward()
    ```

    ## Remedy

    Let the ranks agree first: `all_reduce` the flag with `ReduceOp.MAX`, or `broadcast` it from rank 0, and test the
    result. With accelerate, use `set_trigger` and `check_trigger`.

    ## Source

    Run on two CPU ranks over gloo, with torch 2.13.0.
    """

    code = "TL603"
    name = "ranks-may-part"
    evidence = "cpu"
    signatures = TIMEOUTS

    def check_run(self, run: Run) -> Iterator[Finding]:
        for fault, conditions in faults(run, "parted"):
            yield from self.report(
                conditions,
                "this job",
                f"hang: {fault.what}",
                symptom=TIMES_OUT,
                help="let the ranks agree first: `all_reduce` or `broadcast` the decision, and test the result",
            )
