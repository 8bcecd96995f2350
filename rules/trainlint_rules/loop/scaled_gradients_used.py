from collections.abc import Iterator

from trainlint.model import Finding, InsertLine, Lapse, Remedy, Rule, Run
from trainlint_rules.loop._lapses import acts, lapses


def _unscale_first(run: Run, lapse: Lapse) -> list[Remedy]:
    """Only just before the step: under accumulation, a second `unscale_` would raise."""
    clip = next(event for event in run.trace if event.what is lapse)
    calls = (
        f"{scaler.what.name}.unscale_({step.what.name})"
        for scaler, step in zip(acts(run, "unscale")[:1], acts(run, "step"), strict=False)
        if scaler.span == step.span and scaler.what.name and step.what.name and step.conditions == clip.conditions
    )
    return [Remedy(f"call `{call}` first", (InsertLine(clip.span, call, "before"),)) for call in calls if clip.span]


class ScaledGradientsUsed(Rule):
    """Gradients are clipped or applied while a scaler's factor is still in them.

    The factor starts at 65,536. Clipping cuts the scaled gradients down to the limit, and the step then divides by the
    factor, so next to nothing is left. `optimizer.step()` in place of `scaler.step(optimizer)` applies the gradients
    that many times too large, and does not skip those that overflowed.

    Adam and its kin divide by the gradient's own size, and so make up for much of this. With them it is a warning.

    ## Example

    ```python
    scaler.scale(loss).backward()
    clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    ```

    ## Remedy

    Call `scaler.unscale_(optimizer)` before clipping, and step through the scaler. Under accelerate, use
    `accelerator.clip_grad_norm_`.

    ## Fix safety

    Unsafe: it changes what is learnt.

    ## Source

    Run on a CPU with torch 2.13.0.
    """

    code = "TL706"
    name = "scaled-gradients-used"
    evidence = "cpu"

    def check_run(self, run: Run) -> Iterator[Finding]:
        for lapse, conditions in lapses(run, "scaled-clip"):
            yield from self.report(
                conditions,
                "clipping",
                "shrink the gradients to almost nothing: they are still scaled",
                remedies=_unscale_first(run, lapse),
                help="unscale first: `scaler.unscale_(optimizer)`, or accelerate's own `clip_grad_norm_`",
                fatal=lapse.is_fatal,
            )
        for lapse, conditions in lapses(run, "scaled-step"):
            outcome, advice = "apply gradients that are still scaled", "call `scaler.step(optimizer)` in its place"
            yield from self.report(conditions, "this step", outcome, help=advice, fatal=lapse.is_fatal)
