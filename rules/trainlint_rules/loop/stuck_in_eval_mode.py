from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run
from trainlint_rules.loop._lapses import lapses


class StuckInEvalMode(Rule):
    """The loop calls `eval()`, and trains on without `train()`.

    From the first validation on, dropout is off, batch norm's statistics stand still, and transformers no longer
    checkpoints. The model still learns, so it is a warning.

    ## Example

    ```python
    model.train()
    for epoch in range(3):
        train_one_epoch()
        model.eval()
        validate()
    ```

    ## Remedy

    Call `model.train()` after each validation, or at the start of each epoch if that is when it ends.

    ## Fix safety

    There is no fix.

    ## Source

    Run on a CPU with torch 2.13.0.
    """

    code = "TL711"
    name = "stuck-in-eval-mode"
    evidence = "cpu"

    def check_run(self, run: Run) -> Iterator[Finding]:
        for _, conditions in lapses(run, "no-train"):
            outcome, advice = (
                "go on in evaluation mode after this",
                "call `train()` on the model before it trains again",
            )
            yield from self.report(conditions, "training", outcome, help=advice, fatal=False)
