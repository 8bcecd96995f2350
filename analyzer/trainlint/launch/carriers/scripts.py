"""Shell scripts, Makefiles and notebooks."""

from __future__ import annotations

from collections.abc import Iterator

from trainlint.launch.carriers import Job
from trainlint.shell.cells import run_cells
from trainlint.shell.chars import Chars
from trainlint.shell.interpreter import read_code
from trainlint.shell.makefile import Makefile
from trainlint.sources.notebook import read_notebook
from trainlint.sources.workspace import Workspace


def script(path: str, workspace: Workspace, root: str) -> Iterator[Job]:
    code = read_code(workspace, path)
    yield Job(lambda shell: shell.run_child(code, Chars.of(path), shell.state.arguments))


def makefile(path: str, workspace: Workspace, root: str) -> Iterator[Job]:
    code = read_code(workspace, path)
    yield Job(lambda shell: Makefile(shell).run(code))


def notebook(path: str, workspace: Workspace, root: str) -> Iterator[Job]:
    cells = read_notebook(workspace, path)
    yield Job(lambda shell: run_cells(shell, cells))
