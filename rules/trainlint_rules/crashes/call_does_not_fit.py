from trainlint.model import Rule
from trainlint_rules.crashes._crash import ReportsCrashes


class CallDoesNotFit(ReportsCrashes, Rule):
    """A call does not fit the parameters of the project's own function, method or dataclass.

    A function under a decorator that trainlint does not know is not judged.

    ## Example

    ```python
    def build_optimizer(model, lr, total_steps): ...


    build_optimizer(model, args.lr)
    ```

    ## Remedy

    Make the call and the definition agree.
    """

    code = "TL506"
    name = "call-does-not-fit"
    evidence = "cpu"
    kind = "call"
    advice = "make the call and the definition agree"
