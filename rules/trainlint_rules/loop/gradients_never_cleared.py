from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run
from trainlint_rules.loop._lapses import call_after, lapses


class GradientsNeverCleared(Rule):
    """The loop never clears the gradients, so each step applies the sum of all earlier ones.

    `backward()` adds to each weight's gradient, and `step()` leaves it there. A `zero_grad()` outside the loop that
    steps does not help.

    With SGD the weights swing past the minimum and back, and the loss never settles, so that is an error. It is a
    warning with Adam, which diverges at a high rate and still learns at a low one, and where clipping or a scaler
    shrinks what is left over. Under a scaler, though, one overflow stays in the gradients and skips every later step.

    ## Example

    ```python
    for batch in loader:
        model(**batch).loss.backward()
        optimizer.step()
    ```

    ## Remedy

    Call `optimizer.zero_grad()` once for each step.

    ## Fix safety

    Unsafe: it changes what is learnt.

    ## Source

    Run on a CPU with torch 2.13.0.
    """

    code = "TL704"
    name = "gradients-never-cleared"
    evidence = "cpu"

    def check_run(self, run: Run) -> Iterator[Finding]:
        for lapse, conditions in lapses(run, "no-zero-grad"):
            yield from self.report(
                conditions,
                "each step",
                "apply the gradients of earlier steps again: nothing in the loop clears them",
                remedies=call_after(run, lapse, "step", "zero_grad"),
                help="call the optimizer's `zero_grad()` after its step",
                fatal=lapse.is_fatal,
            )
