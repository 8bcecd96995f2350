from trainlint.model import Rule


class RehearsalCrash(Rule):
    """An exception ends the job in `dry-run`.

    An exception that another rule explains has that rule's code. A job that crashed never passes, so this finding
    cannot be ignored or suppressed.

    ## Remedy

    Mend the line that the finding names; its help has the usual causes of that exception.
    """

    code = "TL901"
    name = "rehearsal-crash"
    evidence = "cpu"
