from trainlint.model import Rule, Signature
from trainlint_rules.crashes._crash import ReportsCrashes


class UndefinedName(ReportsCrashes, Rule):
    """The run reads a name that nothing defines.

    It is an error where the launch's settings lead to the line and no handler catches the exception. In the training
    loop it is a warning where they only may, as under `if step % 500 == 0`. A module with a star import from outside
    the project, or one that uses `exec` or `globals()`, is not judged.

    ## Example

    ```python
    trainer.train()
    print(os.listdir(args.output_dir))  # os is never imported
    ```

    ## Remedy

    Import or define the name, or correct its spelling.
    """

    code = "TL501"
    name = "undefined-name"
    evidence = "cpu"
    signatures = (Signature(r"NameError: name '\w+' is not defined"),)
    kind = "name"
    advice = "import or define it"
