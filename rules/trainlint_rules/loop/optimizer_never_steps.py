from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run
from trainlint_rules.loop._lapses import acts, lapses


class OptimizerNeverSteps(Rule):
    """The loop computes gradients, and its optimizer never applies them.

    A scheduler's `step()` only sets the learning rate, and DeepSpeed's `engine.backward()` needs `engine.step()`. Where
    another optimizer does step, the idle one may be a way to freeze a model, so that is a warning.

    ## Example

    ```python
    loss.backward()
    scheduler.step()
    optimizer.zero_grad()
    ```

    ## Remedy

    Call `optimizer.step()` after the backward pass and any clipping.

    ## Fix safety

    There is no fix.

    ## Source

    Run on a CPU with torch 2.13.0.
    """

    code = "TL702"
    name = "optimizer-never-steps"
    evidence = "cpu"
    supersedes = ("TL905",)

    def check_run(self, run: Run) -> Iterator[Finding]:
        for _, conditions in lapses(run, "no-step"):
            yield from self.report(
                conditions,
                "the weights",
                "never change: their optimizer does not step",
                help="call the optimizer's `step()` after the backward pass",
                fatal=not acts(run, "step"),
            )
