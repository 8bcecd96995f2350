from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run
from trainlint_rules.loop._lapses import lapses


class NeedlessGraph(Rule):
    """Autograd keeps a graph that no backward pass uses.

    `eval()` does not turn autograd off, so a validation loop without `no_grad()` stores every activation. A running
    total of losses holds each step's graph nodes, though not its activations, until the total is dropped. Both cost
    only memory, so it is a warning.

    ## Example

    ```python
    model.eval()
    for x, y in validation_loader:
        correct += (model(x).argmax(1) == y).sum().item()
    ```

    ## Remedy

    Validate under `torch.no_grad()`, and add `loss.item()` or `loss.detach()` to a total.

    ## Fix safety

    There is no fix.

    ## Source

    Run on a CPU with torch 2.13.0.
    """

    code = "TL712"
    name = "needless-graph"
    evidence = "cpu"

    def check_run(self, run: Run) -> Iterator[Finding]:
        for _, conditions in lapses(run, "no-no-grad"):
            outcome, advice = "store activations that no backward pass uses", "run it under `torch.no_grad()`"
            yield from self.report(conditions, "this evaluation", outcome, help=advice, fatal=False)
        for _, conditions in lapses(run, "kept-graph"):
            outcome, advice = "keep the graph of every step in memory", "add `loss.item()` or `loss.detach()`"
            yield from self.report(conditions, "this total", outcome, help=advice, fatal=False)
