from dataclasses import replace

from trainlint.model import Crash, Reason, Rule, Run
from trainlint_rules.crashes._crash import ReportsCrashes


class RequiredArgument(ReportsCrashes, Rule):
    """The launch command leaves out an argument that the script's parser requires.

    The parser is argparse's, or an `HfArgumentParser` with a field of the project's that has no default.

    ## Example

    ```python
    parser.add_argument("--data_dir", required=True)  # launched as: python train.py --epochs 2
    ```

    ## Remedy

    Pass the argument.
    """

    code = "TL508"
    name = "required-argument"
    evidence = "cpu"
    kind = "flag"

    def placed(self, crash: Crash, run: Run) -> Crash:
        """At the command, which is the line to change."""
        return replace(crash, span=run.entry, reasons=(*crash.reasons, Reason("the parser stops here", crash.span)))
