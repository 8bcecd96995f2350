from collections.abc import Iterator

from trainlint.model import Conditions, Finding, Reason, Remedy, Rule, Run, Signature, Truth
from trainlint_rules._step import rewrite

NO_DEEPSPEED_FILE = "Expected a string path to an existing deepspeed config"


class ConfigNotFound(Rule):
    """A config file that the run names is not there.

    The path is fully known, lies in the project, and is not written by the launch script first. Paths outside the
    project, and paths to data or weights, are never reported. A relative path is resolved from the run's working
    directory, which may differ from the script's folder.

    ## Example

    ```bash
    deepspeed train.py --deepspeed configs/zero_3.json   # the file is configs/zero3.json
    ```

    ## Remedy

    Correct the path, or add the file. The finding names the likeliest existing file.

    ## Fix safety

    Unsafe: the nearest name may hold other settings than those intended.

    ## Source

    Read from `HfDeepSpeedConfig` and `load_config_from_file` in accelerate 1.10.1, and `DeepSpeedConfig` in 0.20.3.
    A missing DeepSpeed config was run on a CPU, through Trainer.
    """

    code = "TL301"
    name = "config-not-found"
    evidence = "cpu"
    signatures = (
        Signature(NO_DEEPSPEED_FILE),
        Signature(r"The passed configuration file `.*` does not exist"),
        Signature(r"FileNotFoundError: .*No such file or directory: '[^']*\.ya?ml'"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        for file in run.missing:
            named = file.named
            spelt = named.values[0] if named.values else file.path
            label = f"the {file.role} is named here"
            conditions = Conditions()
            conditions.add(
                Truth.YES if named.known else Truth.MAYBE,
                named.labelled(label),
                named.why_unknown or "whether the run opens it",
            )
            yield from self.report(
                conditions,
                "the run",
                f"stop at start-up: there is no {file.role} at `{spelt}`",
                also=() if named.span else [Reason(label, run.entry)],
                symptom=f"ValueError: {NO_DEEPSPEED_FILE}" if "DeepSpeed" in file.role else "FileNotFoundError",
                remedies=[Remedy(f"use `{file.nearest}`", rewrite(named, file.nearest))] if file.nearest else (),
                help=f"did you mean `{file.nearest}`?" if file.nearest else "add the file, or correct the path",
            )
