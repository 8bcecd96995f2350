from trainlint.model import Rule
from trainlint_rules.crashes._crash import ReportsCrashes


class ScriptRefuses(ReportsCrashes, Rule):
    """The project's own `assert`, `raise` or failing exit stops the run.

    It is reported only where the files decide every test on the way. With no launch command a flag may have any
    value, and so may an environment variable that the launch does not set.

    ## Example

    ```python
    assert args.batch_size % args.grad_accum == 0  # launched with 2 and 3
    ```

    ## Remedy

    Change the settings that the finding cites, so that the check passes.
    """

    code = "TL507"
    name = "script-refuses"
    evidence = "cpu"
    kind = "raise"
    advice = "change the settings that lead here"
