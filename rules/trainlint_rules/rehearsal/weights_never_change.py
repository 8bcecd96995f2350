from trainlint.model import Rule


class WeightsNeverChange(Rule):
    """Trainable weights never change in `dry-run`.

    It is an error if the optimizer never steps, or none of its weights has a gradient. It is a warning if some
    trainable weights get no gradient or are in no optimizer, or the learning rate stays 0.

    ## Remedy

    Build the optimizer from the model that trains, after its last change, and freeze the weights that it should not
    learn.
    """

    code = "TL905"
    name = "weights-never-change"
    evidence = "cpu"
