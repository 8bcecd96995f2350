from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run, Signature
from trainlint_rules.loop._lapses import call_after, lapses

UNSCALED = "Attempted step but _scale is None"
REPEATED = "has already been called since the last update()"


class ScalerOutOfOrder(Rule):
    """A gradient scaler steps without `scale()` before it or `update()` after it.

    Without `scale()` the first step raises, and without `update()` the second does.

    ## Example

    ```python
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    optimizer.zero_grad()
    ```

    ## Remedy

    Call `scaler.scale(loss).backward()`, `scaler.step(optimizer)` and `scaler.update()` in each step.

    ## Fix safety

    Unsafe: with several optimizers, `update()` belongs after the last step.

    ## Source

    Run on a CPU with torch 2.13.0.
    """

    code = "TL705"
    name = "scaler-out-of-order"
    evidence = "cpu"
    signatures = (
        Signature(UNSCALED),
        Signature(r"has already been called.* since the last update|is being called after step"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        for _, conditions in lapses(run, "no-scale"):
            outcome, advice = "raise: the loss was never scaled", "call `scaler.scale(loss).backward()`"
            yield from self.report(
                conditions, "the first step", outcome, symptom=f"AssertionError: {UNSCALED}", help=advice
            )
        for lapse, conditions in lapses(run, "no-update"):
            yield from self.report(
                conditions,
                "the second step",
                "raise: the scaler is not updated between steps",
                symptom=f"RuntimeError: step() {REPEATED}",
                remedies=call_after(run, lapse, "unscale", "update"),
                help="call `scaler.update()` after the step",
            )
