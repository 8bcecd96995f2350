from collections.abc import Iterator

from trainlint.model import Conditions, Finding, Reason, Rule, Run, Truth
from trainlint_rules._deepspeed import ACCUMULATION, numeric
from trainlint_rules._names import USE_THE_COUNT


class UnscaledLoss(Rule):
    """An override of `compute_loss` ignores `num_items_in_batch`, so accumulated gradients are summed and not averaged.

    From transformers 4.49, Trainer does not divide the loss by the accumulation steps if the model's `forward` takes
    `**kwargs`, as that of every stock decoder does. It expects `compute_loss` to divide by `num_items_in_batch`, the
    number of labels in all the accumulated batches. With a plain mean, the logged loss and the gradient grow by the
    number of steps. Nothing crashes, so it is a warning.

    ## Example

    ```python
    class SmoothedTrainer(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss
    ```

    ## Remedy

    Pass `num_items_in_batch` on to the model, or divide your summed loss by it. Under `average_tokens_across_devices`,
    the default from 4.54, it counts the labels of every process, so multiply by their number too. Or keep the mean and
    set `model_accepts_loss_kwargs = False` on the trainer, once it is built; Trainer then divides.

    ## Fix safety

    There is no fix.

    ## Source

    `Trainer.training_step` in transformers 4.49.0 to 5.27.1. Run on a CPU with 4.57.6.
    """

    code = "TL411"
    name = "unscaled-loss"
    evidence = "cpu"

    def check_run(self, run: Run) -> Iterator[Finding]:
        for argument in run.rejected:
            conditions = Conditions(Truth.of(argument.fault == "ignored"))
            ignores = Reason(f"this never uses `{argument.name}`", argument.span)
            conditions.add(argument.rejected.holds, (ignores,), argument.rejected.why_unknown)
            conditions.require(run.arguments[ACCUMULATION], "gradients are accumulated", lambda n: numeric(n) != 1)
            if not conditions.ruled_out:
                yield self.finding(
                    "warning",
                    "the loss and its gradient grow with the accumulation steps: Trainer does not divide this loss",
                    conditions.reasons,
                    unknowns=conditions.unknowns,
                    help=f"use `{argument.name}`: {USE_THE_COUNT}",
                )
