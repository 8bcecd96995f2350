from trainlint.model import Rule, Signature
from trainlint_rules.crashes._crash import ReportsCrashes


class MissingAttribute(ReportsCrashes, Rule):
    """The run reads an attribute that its parsed arguments, or an object of its own class, never get.

    An object that was handed to code which trainlint does not follow is not judged. It is also reported where a
    model under DDP is asked for `save_pretrained`, `config` or `generate`, which only its `module` has.

    ## Example

    ```python
    parser.add_argument("--warmup_ratio", type=float)
    steps = parser.parse_args().warmup_steps
    ```

    ## Remedy

    Declare the option or set the attribute, or correct its spelling.
    """

    code = "TL504"
    name = "missing-attribute"
    evidence = "cpu"
    signatures = (Signature(r"AttributeError: 'Namespace' object has no attribute"),)
    kind = "attribute"
    advice = "set it, or correct its name"
