from trainlint.model import Rule, Signature
from trainlint_rules.crashes._crash import ReportsCrashes


class UnassignedVariable(ReportsCrashes, Rule):
    """A variable is assigned only on a path that this run does not take.

    It is reported only where the launch's settings decide every branch on the way.

    ## Example

    ```python
    if args.do_eval:
        eval_data = load(args.eval_file)
    Trainer(model, eval_dataset=eval_data)  # launched without --do_eval
    ```

    ## Remedy

    Give the variable a value on every path, or pass the flag that assigns it.
    """

    code = "TL502"
    name = "unassigned-variable"
    evidence = "cpu"
    signatures = (Signature(r"UnboundLocalError: "),)
    kind = "unbound"
