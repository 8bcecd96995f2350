from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run, Signature
from trainlint_rules.loop._lapses import lapses

OUT_OF_RANGE = "all elements of input should be between 0 and 1"


class LossInputMismatch(Rule):
    """A loss gets probabilities where it expects logits, or logits where it expects probabilities.

    Cross-entropy applies a softmax itself, and `BCEWithLogitsLoss` a sigmoid. After a second one no prediction can be
    confident, and the loss stalls: for four classes it cannot fall below 0.74. `BCELoss` raises on a value outside 0 to
    1. `log_softmax` before cross-entropy is harmless. `NLLLoss` and `KLDivLoss` need one, and its absence is a
    warning.

    A loss that stalls is a warning where it is one term of several, since the others still train the model.

    ## Example

    ```python
    loss = F.cross_entropy(F.softmax(model(x), dim=1), y)
    ```

    ## Remedy

    Pass the logits to `CrossEntropyLoss` or `BCEWithLogitsLoss`.

    ## Fix safety

    There is no fix.

    ## Source

    Run on a CPU with torch 2.13.0.
    """

    code = "TL709"
    name = "loss-input-mismatch"
    evidence = "cpu"
    signatures = (Signature(OUT_OF_RANGE),)

    def check_run(self, run: Run) -> Iterator[Finding]:
        twice = sorted(lapses(run, "softmax-twice", "sigmoid-twice"), key=lambda pair: pair[0].is_fatal)
        # Several losses may read one activation, and that is one line to change.
        for lapse, conditions in {pair[0].applies.reasons[-1].span: pair for pair in twice}.values():
            function = lapse.kind.partition("-")[0]
            outcome = f"stall: it applies a {function} to what are probabilities already"
            advice = f"remove the {function}, and pass the logits"
            yield from self.report(conditions, "this loss", outcome, help=advice, fatal=lapse.is_fatal)
        for _, conditions in lapses(run, "no-log"):
            outcome = "measure something else: it takes its input for log-probabilities"
            yield from self.report(conditions, "this loss", outcome, help="pass it a `log_softmax`", fatal=False)
        for _, conditions in lapses(run, "no-sigmoid"):
            yield from self.report(
                conditions,
                "the loss",
                "raise: it is given logits, and takes only values from 0 to 1",
                symptom=f"RuntimeError: {OUT_OF_RANGE}",
                help="use `BCEWithLogitsLoss`, or `binary_cross_entropy_with_logits`",
            )
