from trainlint.model import Rule
from trainlint_rules.crashes._crash import ReportsCrashes


class MissingKey(ReportsCrashes, Rule):
    """The run reads a key that its config or dict does not have.

    A dict that was handed to code which trainlint does not follow is not judged.

    ## Example

    ```python
    trainer.train()
    trainer.save_model(config["final_dir"])  # the YAML file has no final_dir
    ```

    ## Remedy

    Add the key, or read it with `get` and a default.
    """

    code = "TL505"
    name = "missing-key"
    evidence = "cpu"
    kind = "key"
