from collections.abc import Iterator

from trainlint.model import Finding, Remedy, Rule, Run, Signature
from trainlint_rules._step import rewrite
from trainlint_rules.ranks._faults import faults

UNFINISHED = "Expected to have finished reduction in the prior iteration"


class DdpUnusedLayer(Rule):
    """Under DDP, a trainable layer takes no part in the step.

    DDP reduces the gradients once it has one for every trainable weight. Without that the reduction never finishes,
    and the second step raises. Only a layer of the project's own model that the step never names is reported, and not
    one whose output is merely left out of the loss.

    ## Example

    ```python
    self.projection = nn.Linear(hidden, 8)  # `forward` does not call it
    ```

    ## Remedy

    Freeze or remove the layer. If it is used in some steps only, set `find_unused_parameters=True`.

    ## Fix safety

    Unsafe: the search costs time in every step, and fails beside reentrant checkpointing.

    ## Source

    Run on two CPU ranks over gloo, with torch 2.13.0.
    """

    code = "TL605"
    name = "ddp-unused-layer"
    evidence = "cpu"
    signatures = (Signature(f"{UNFINISHED}|has parameters that were not used in producing the loss"),)

    def check_run(self, run: Run) -> Iterator[Finding]:
        for fault, conditions in faults(run, "unused"):
            conditions.require(run.sharding, "the model is wrapped in DDP", lambda kind: kind == "ddp")
            conditions.require(run.ddp.find_unused, "DDP does not search for unused weights", lambda on: not on)
            yield from self.report(
                conditions,
                "the second step",
                f"raise RuntimeError: DDP waits for the gradients of {fault.what}",
                symptom=f"RuntimeError: {UNFINISHED} before starting a new one.",
                remedies=[
                    Remedy("set `find_unused_parameters` to true", rewrite(run.ddp.find_unused, True) or fault.changes)
                ],
                help="freeze or remove the layer, or set `find_unused_parameters=True`",
            )
