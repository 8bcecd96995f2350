from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run
from trainlint_rules.loop._lapses import lapses


class AccumulationMisscaled(Rule):
    """An accumulated loss is not divided by the number of batches, is divided twice, or is cleared too early.

    Plain `backward()` sums the gradients. `accelerator.backward` and DeepSpeed's `engine.backward` divide by their own
    accumulation steps. The wrong scale changes SGD's rate and what clipping does, and Adam hardly notices it. A
    `zero_grad()` in every turn leaves a step only its last batch. Each is a warning.

    ## Example

    ```python
    accelerator = Accelerator(gradient_accumulation_steps=4)
    accelerator.backward(loss / 4)
    ```

    ## Remedy

    Divide once: in the script for plain torch, and never where a library accumulates. Clear right after the step.

    ## Fix safety

    There is no fix.

    ## Source

    Run on a CPU with torch 2.13.0 and accelerate 1.16.0. `DeepSpeedEngine.backward` in DeepSpeed 0.19.2.
    """

    code = "TL708"
    name = "accumulation-misscaled"
    evidence = "cpu"

    def check_run(self, run: Run) -> Iterator[Finding]:
        for _, conditions in lapses(run, "undivided"):
            outcome, advice = (
                "grow with the accumulation steps: nothing divides the loss",
                "divide the loss by the steps",
            )
            yield from self.report(conditions, "the gradient", outcome, help=advice, fatal=False)
        for _, conditions in lapses(run, "cleared-early"):
            outcome = "hold only the last batch: it is cleared in every turn, and applied only in some"
            yield from self.report(conditions, "the gradient", outcome, help="clear it only after a step", fatal=False)
        for _, conditions in lapses(run, "divided-twice"):
            outcome = "be too small: the loss is divided by the accumulation steps twice"
            yield from self.report(
                conditions, "the gradient", outcome, help="remove the script's division", fatal=False
            )
