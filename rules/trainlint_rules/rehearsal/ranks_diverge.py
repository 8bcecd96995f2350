from trainlint.model import Rule


class RanksDiverge(Rule):
    """In `dry-run`, two ranks make different collectives, or one ends while another makes one.

    The real job would hang until its timeout, so this error cannot be ignored or suppressed. It is a warning where
    the ranks' loaders only differ in length. `check` puts the collectives that it foresees through the same comparison
    (TL601); where both point at one line, only this finding is shown.

    ## Remedy

    Make every rank reach the same collectives in the same order. Keep only the writing and printing under a test of
    the rank.
    """

    code = "TL902"
    name = "ranks-diverge"
    evidence = "cpu"
    supersedes = ("TL601", "TL603", "TL604")
