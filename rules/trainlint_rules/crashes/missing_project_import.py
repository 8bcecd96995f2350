from trainlint.model import Rule
from trainlint_rules.crashes._crash import ReportsCrashes


class MissingProjectImport(ReportsCrashes, Rule):
    """An import names something that the project's own package or module lacks.

    It is reported only where one folder certainly provides the package. Names that a build tends to add, such as
    `_C` and `version`, are left alone. So are a package with sources to compile, and an extension that a build names.

    ## Example

    ```python
    from data_utils import build_dataloader  # data_utils.py defines build_loader
    ```

    ## Remedy

    Import the name that the module has, or add the missing file.
    """

    code = "TL503"
    name = "missing-project-import"
    evidence = "cpu"
    kind = "module"
    advice = "correct the import, or add what it names"
