"""The flags of `torchrun`, `torch.distributed.launch`, `accelerate launch` and `deepspeed`, release by release.

`scripts/launcher_flags.py` generates the tables from each release's own parser.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from trainlint.knowledge.tables import Coverage, coverage, load
from trainlint.model import Versions

LIBRARIES = {
    "accelerate": "accelerate",
    "deepspeed": "deepspeed",
    "torch.distributed.launch": "torch",
    "torchrun": "torch",
}


@dataclass(frozen=True)
class Flag:
    name: str
    """Its long name, with underscores."""
    takes: Literal["text", "int"] | list[str] | None
    """A list holds the choices. None is a switch."""


@dataclass(frozen=True)
class Parser:
    """One release's."""

    flags: Mapping[str, Flag]
    abbreviates: bool

    def matching(self, spelling: str) -> dict[str, Flag]:
        """What argparse could take the spelling for. It accepts it only if there is exactly one."""
        if spelling in self.flags:
            return {spelling: self.flags[spelling]}
        is_long = spelling.startswith("--")
        return {
            known: flag
            for known, flag in self.flags.items()
            if (self.abbreviates and known.startswith(spelling)) or (not is_long and known == spelling[:2])
        }


def every_flag(launcher: str) -> dict[str, Flag]:
    """By spelling, as in the last release that had each."""
    timelines = load(_table(launcher))[launcher]
    return {spelling: Flag(**[*filter(None, changes.values())][-1]) for spelling, changes in timelines.items()}


def releases_of(launcher: str, versions: Versions) -> Coverage:
    return coverage(_table(launcher), versions[LIBRARIES[launcher]])


@lru_cache(maxsize=32)
def parsers(launcher: str, releases: Coverage) -> list[Parser]:
    """One for each of the releases, oldest first."""
    table = load(_table(launcher))
    flags = {spelling: releases.values(changes) for spelling, changes in table[launcher].items()}
    return [
        Parser({spelling: Flag(**one) for spelling, each in flags.items() if (one := each[index])}, bool(abbreviates))
        for index, abbreviates in enumerate(releases.values(table["abbreviates"]))
    ]


def distributed_types() -> list[str]:
    """The values that any release of accelerate takes for `distributed_type`."""
    return list(load(_table("accelerate"))["distributed types"])


def _table(launcher: str) -> str:
    return f"{LIBRARIES[launcher]}_launcher"
