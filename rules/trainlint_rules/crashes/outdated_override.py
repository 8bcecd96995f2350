from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run
from trainlint_rules.crashes._mismatch import mismatches, report_mismatch


class OutdatedOverride(Rule):
    """A subclass of `Trainer` overrides a method, and does not take what the run's release passes to it.

    The subclass is the project's own, or one of TRL's beside a release of transformers that it was not written for.
    Only methods that the run is certain to call are checked, such as `training_step`, `log` and `_get_train_sampler`.

    ## Example

    ```python
    class MyTrainer(Trainer):
        def log(self, logs):  # transformers 4.47 and later pass start_time too
            super().log(logs)
    ```

    ## Remedy

    Give the override the parameters of the method that it replaces, and pass them on. For TRL's, install the release
    that the finding names.

    ## Source

    The calls that each release's trainers make are generated from their source; `docs/versions.md` lists the releases.
    """

    code = "TL512"
    name = "outdated-override"
    evidence = "cpu"

    def check_run(self, run: Run) -> Iterator[Finding]:
        for crash, _ in mismatches(run, "override"):
            yield from report_mismatch(self, run, crash)
