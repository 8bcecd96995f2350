"""A program that a script starts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from trainlint.model import Break, Obstacle, Slurm, Span, Word
from trainlint.shell.chars import HOLE, Chars
from trainlint.shell.flags import Flags


@dataclass(frozen=True)
class Command:
    """Wrappers such as `nohup` and `srun` are already taken off."""

    fields: tuple[Chars, ...]
    span: Span
    cwd: str
    cwd_known: bool
    environment: Mapping[str, Chars]
    written: Mapping[str, Chars]
    """The files that the script has written so far."""
    breaks: tuple[Break, ...]
    slurm: Slurm | None
    mpirun: Flags | None
    obstacle: Obstacle | None
    """Why bash will not get to it."""
    installs: tuple[Word, ...]
    reads_inline_pins: bool
    is_loose: bool = False
    """It follows a syntax error, so which branches lead to it is not known."""
    doubt: str = ""

    @cached_property
    def words(self) -> tuple[Word, ...]:
        return tuple(field.word() for field in self.fields)

    @cached_property
    def env(self) -> dict[str, Word]:
        """A secret is unknown here, since the script may test its shape."""
        return {name: value.concealed(HOLE).word() for name, value in self.environment.items()}


def program_name(field: Chars) -> str:
    """The last part of a program's path, which is known even in `$CONDA_PREFIX/bin/python`."""
    return field.text.rpartition("/")[2]
