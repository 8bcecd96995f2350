from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run
from trainlint_rules.loop._lapses import lapses


class UnseededSplit(Rule):
    """Each rank draws its own `random_split`.

    Without a seed the ranks hold out different rows, so one trains on another's validation data, and the validation
    looks better than it is. It is a warning.

    ## Example

    ```python
    train_set, validation_set = random_split(data, [0.9, 0.1])
    ```

    ## Remedy

    Pass `generator=torch.Generator().manual_seed(0)`, or seed torch alike on every rank first.

    ## Fix safety

    There is no fix.

    ## Source

    Run on a CPU with torch 2.13.0, on two ranks.
    """

    code = "TL714"
    name = "unseeded-split"
    evidence = "cpu"

    def check_run(self, run: Run) -> Iterator[Finding]:
        for _, conditions in lapses(run, "no-seed"):
            outcome = "train on each other's validation rows: each draws its own split"
            advice = "pass `generator=torch.Generator().manual_seed(0)`"
            yield from self.report(conditions, "the ranks", outcome, help=advice, fatal=False)
