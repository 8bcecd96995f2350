from trainlint.model import Rule


class NoLabels(Rule):
    """The batches in `dry-run` have no labels to learn from.

    It is an error if every label in every row is -100 and no loss is above 0. It is a warning if that is so in a
    whole batch, or in most rows.

    ## Remedy

    Raise the maximum length, or check the masking: a prompt that fills the length leaves only -100.
    """

    code = "TL904"
    name = "no-labels"
    evidence = "cpu"
