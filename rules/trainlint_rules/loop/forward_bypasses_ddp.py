from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run
from trainlint_rules.loop._lapses import lapses


class ForwardBypassesDdp(Rule):
    """The loop calls the model itself, and not its DDP wrapper.

    DDP averages the gradients only after a forward pass through the wrapper. Nothing hangs: each rank trains a model of
    its own, and the one that is saved has learnt nothing from the other ranks' data.

    ## Example

    ```python
    ddp_model = DistributedDataParallel(model)
    loss = model(x)
    ```

    ## Remedy

    Call the wrapper. Move a method such as `compute_loss` into `forward`, so that the wrapper reaches it.

    ## Fix safety

    There is no fix.

    ## Source

    Run on a CPU with torch 2.13.0, on two ranks.
    """

    code = "TL715"
    name = "forward-bypasses-ddp"
    evidence = "cpu"

    def check_run(self, run: Run) -> Iterator[Finding]:
        for _, conditions in lapses(run, "no-average"):
            outcome = "train a model of its own: the gradients are never averaged"
            yield from self.report(
                conditions, "each rank", outcome, help="call the DDP wrapper, not the model inside it"
            )
