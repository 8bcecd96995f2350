from collections.abc import Iterator

from trainlint.model import Erase, Finding, InsertLine, Lapse, Remedy, Rule, Run
from trainlint_rules.loop._lapses import acts, lapses

CAUSES = {
    "no-backward": ("no backward pass comes before its step", "call `loss.backward()` before the step"),
    "cleared-gradient": ("the gradients are cleared before its step", "clear them after the step"),
    "no-graph": ("the loss has no graph that leads to them", "build the loss from tensors, without `item` or `detach`"),
}


def _clear_later(run: Run, lapse: Lapse) -> list[Remedy]:
    step = lapse.applies.reasons[-1].span
    return [
        Remedy("clear them after the step", (Erase(act.span), InsertLine(step, f"{act.what.name}.zero_grad()")))
        for act in acts(run, "zero_grad")
        if step and act.span and act.span == lapse.applies.span and act.span.path == step.path and act.what.name
    ][:1]


class StepWithoutGradient(Rule):
    """The optimizer steps without a gradient, so no weight changes.

    torch's optimizers skip each weight that has no gradient, and say nothing. That is every weight if `backward()` is
    never called, if `zero_grad()` comes between it and the step, or if the loss is a new tensor without a graph, as
    `torch.tensor(loss.item(), requires_grad=True)` is.

    ## Example

    ```python
    loss.backward()
    optimizer.zero_grad()
    optimizer.step()
    ```

    ## Remedy

    Call `backward()`, `step()` and `zero_grad()` in that order, and compute the loss from tensors throughout.

    ## Fix safety

    Unsafe: the weights start to train.

    ## Source

    Run on a CPU with torch 2.13.0.
    """

    code = "TL701"
    name = "step-without-gradient"
    evidence = "cpu"
    supersedes = ("TL905",)

    def check_run(self, run: Run) -> Iterator[Finding]:
        for lapse, conditions in lapses(run, *CAUSES):
            cause, advice = CAUSES[lapse.kind]
            remedies = _clear_later(run, lapse) if lapse.kind == "cleared-gradient" else []
            yield from self.report(
                conditions, "the optimizer", f"change no weight: {cause}", remedies=remedies, help=advice
            )
