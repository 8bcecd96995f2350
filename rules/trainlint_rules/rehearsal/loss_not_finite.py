from trainlint.model import Rule


class LossNotFinite(Rule):
    """The loss is NaN or infinite in `dry-run`.

    It is an error if the last loss is, and a warning if only an earlier one is.

    ## Remedy

    Look for a division by zero or a log of zero in the loss, and for float16 weights without a scaler.
    """

    code = "TL903"
    name = "loss-not-finite"
    evidence = "cpu"
