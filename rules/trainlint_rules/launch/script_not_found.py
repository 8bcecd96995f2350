from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run, Signature
from trainlint_rules.launch._faults import obstacles, report_faults


class ScriptNotFound(Rule):
    """The script or module that a launch starts is not there.

    It is an error where the path leads into a folder of the project's own Python code, and nothing could supply the
    file. The launch is listed as not checked instead if the path is right from another folder, lies outside the project
    or in a submodule, is ignored by git, holds a placeholder, or may be made by an earlier command. A missing module
    is a warning, since an installed package could hold it.

    ## Example

    ```sh
    torchrun --nproc_per_node 8 trian.py   # the file is train.py
    ```

    ## Remedy

    Correct the path, or add the file. The finding names the likeliest existing file.

    ## Fix safety

    Unsafe: the nearest name may be another program.

    ## Source

    Python's own refusal, which was run.
    """

    code = "TL406"
    name = "script-not-found"
    evidence = "cpu"
    signatures = (
        Signature(r"can't open file '[^']*\.py': \[Errno 2\]"),
        Signature(r"Error while finding module specification for"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        return report_faults(self, obstacles(run, "target"))
