"""Each launcher's own flags. All of them stop reading flags at the script's name."""

from functools import cache

from trainlint.knowledge.launchers import every_flag
from trainlint.knowledge.tables import load
from trainlint.shell.flags import Grammar

# CPython 3.10 to 3.13, `python --help`.
PYTHON = Grammar(switches="b B bb d E i I O OO P q s S u v x", valued="W X c m")


@cache
def grammar_of(launcher: str) -> Grammar:
    """The flags of every release together. Which of them the installed one refuses is for the rules to say."""
    flags = every_flag(launcher)
    switches = " ".join(flag.name for flag in flags.values() if flag.takes is None)
    names = {spelling.lstrip("-").replace("-", "_"): flag.name for spelling, flag in flags.items()}
    aliases = {spelling: name for spelling, name in names.items() if spelling != name}
    return Grammar(switches, " ".join(names.values()), aliases, abbreviates=launcher != "accelerate")


TORCHRUN, ACCELERATE = grammar_of("torchrun"), grammar_of("accelerate")
ACCELERATE_TYPES: dict[str, str] = load("commands")["accelerate types"]
"""The `distributed_type` that each switch selects."""
