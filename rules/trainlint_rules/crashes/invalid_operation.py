from trainlint.model import Rule
from trainlint_rules.crashes._crash import ReportsCrashes


class InvalidOperation(ReportsCrashes, Rule):
    """An operation cannot work on the value that this run gives it.

    The usual ones are a None from a flag that was left out, a `1e-4` that PyYAML reads as text, a tuple unpacked into
    the wrong number of names, and a backward pass without a graph: every weight is frozen, or `detach` or `no_grad`
    has cut the loss off.

    ## Example

    ```python
    config = yaml.safe_load(file)  # lr: 1e-4
    torch.optim.AdamW(model.parameters(), lr=config["lr"])
    ```

    ## Remedy

    Change the value that the finding cites. PyYAML takes `1.0e-4` for a number.
    """

    code = "TL509"
    name = "invalid-operation"
    evidence = "cpu"
    kind = "operation"
    advice = "change the value, or the line that uses it"
