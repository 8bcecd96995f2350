from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run
from trainlint_rules.loop._lapses import lapses


class LabelsShiftedTwice(Rule):
    """The script shifts the labels of a causal language model, which shifts them itself.

    Each position is then trained to predict the token after the next, and the model never learns the next one. It is a
    warning where the architecture is not known, since a few decoders, such as BART's, do not shift.

    ## Example

    ```python
    loss = model(input_ids=batch[:, :-1], labels=batch[:, 1:]).loss
    ```

    ## Remedy

    Pass the same tokens as `input_ids` and `labels`, or compute the loss from the logits yourself.

    ## Fix safety

    There is no fix.

    ## Source

    Run on a CPU with transformers 4.57.6.
    """

    code = "TL710"
    name = "labels-shifted-twice"
    evidence = "cpu"

    def check_run(self, run: Run) -> Iterator[Finding]:
        for lapse, conditions in lapses(run, "shifted-twice"):
            outcome = "learn to predict two tokens ahead: the labels are shifted twice"
            advice = "shift neither the inputs nor the labels"
            yield from self.report(conditions, "the model", outcome, help=advice, fatal=lapse.is_fatal)
