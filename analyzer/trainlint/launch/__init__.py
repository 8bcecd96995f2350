"""From shell, SLURM, Makefile and notebook commands to what they launch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from trainlint.model import Launch, Problem
from trainlint.sources.workspace import Workspace

COMMAND_LINE = "<command line>"
TRAINING_FLAG = re.compile(
    r"--(?:learning.rate|lr|deepspeed|do.train|(?:num.|max.)?(?:train.)?epochs|per.device.train.batch.size)\b"
)

# A script that names no launcher may still reach one through another script.
_MENTIONS = re.compile(
    rb"python|torchrun|deepspeed|accelerate|llamafactory|lmf|axolotl|swift|trl|tune run|sbatch"
    rb"|\.(?:py|sh|bash|slurm|mk)\b"
)
_SHELL_IN_NOTEBOOK = re.compile(rb'(?:"|\\n)\s{0,40}(?:!(?!pip |%)|%%(?:bash|sh|script))')


@dataclass(frozen=True)
class Found:
    launches: tuple[Launch, ...] = ()
    problems: tuple[Problem, ...] = ()


def may_launch(content: bytes) -> bool:
    """A cheap test that a script, Makefile or notebook is worth following."""
    is_notebook = content[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and b'"cell_type"' in content
    content = content.replace(b"\0", b"")  # UTF-16, which bash refuses.
    return bool(_MENTIONS.search(content) and (not is_notebook or _SHELL_IN_NOTEBOOK.search(content)))


def find_launches(path: str, workspace: Workspace, root: str, arguments: Sequence[str] = ()) -> Found:
    """Never raises: what cannot be followed is among the problems."""
    from trainlint.launch.search import search_file

    return search_file(path, workspace, root, arguments)


def from_command(words: Sequence[str], cwd: str, workspace: Workspace, root: str) -> Found:
    """The launches of a command that the user's shell has already expanded."""
    from trainlint.launch.search import search_command

    return search_command(words, cwd, workspace, root)
