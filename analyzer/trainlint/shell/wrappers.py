"""The programs that start other programs."""

from __future__ import annotations

import re
from dataclasses import replace

from trainlint.knowledge.tables import load
from trainlint.model import Launcher, Tool
from trainlint.shell.flags import Grammar

SHELLS = ("bash", "sh", "zsh", "dash")
SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
PYTHON = re.compile(r"python(?:3(?:\.\d+)?)?")
LAUNCHERS: dict[str, Launcher] = load("commands")["launchers"]
TOOLS: dict[str, Tool] = load("commands")["tools"]
WRAPPERS = {name: Grammar(**row) for names, row in load("commands")["wrappers"].items() for name in names.split(", ")}
SBATCH = replace(WRAPPERS["srun"], switches=f"{WRAPPERS['srun'].switches} wait W")
_STARTERS = "|".join((PYTHON.pattern, *LAUNCHERS, *TOOLS, *SHELLS, *(name.split()[0] for name in WRAPPERS)))
STARTER = re.compile(rf"(?:\S*/)?(?:{_STARTERS})(?!\S)")
"""A command whose first word is any of these programs."""


def is_launcher(name: str) -> bool:
    return name in LAUNCHERS or name in TOOLS or PYTHON.fullmatch(name) is not None
