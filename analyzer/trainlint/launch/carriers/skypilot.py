"""SkyPilot's tasks, by task.py and skylet/constants.py of SkyPilot 0.10.3."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from trainlint.launch import may_launch
from trainlint.launch.carriers import Job
from trainlint.launch.carriers.embedded import export, prepare, scalar
from trainlint.model import Node
from trainlint.shell.chars import UNKNOWN, Chars, Source
from trainlint.shell.flags import number_of
from trainlint.shell.interpreter import Interpreter
from trainlint.shell.mounts import HOME, Mounts

_WORKDIR = "~/sky_workdir"
_TASK_KEYS = frozenset({"resources", "workdir", "setup", "envs", "num_nodes", "file_mounts"})
_AT_RUN_TIME = ("SKYPILOT_NODE_RANK", "SKYPILOT_NODE_IPS", "SKYPILOT_TASK_ID")


def jobs(task: Node, source: Source) -> Iterator[Job]:
    run = task.fact("run").value
    if isinstance(run, str) and task.entries.keys() & _TASK_KEYS and may_launch(run.encode(errors="replace")):
        yield Job(partial(_follow, task, source), is_elsewhere=True)


def _follow(task: Node, source: Source, shell: Interpreter) -> None:
    mounts = shell.mounts = Mounts(shell)
    copies = {_WORKDIR: task.get("workdir"), **(task.get("file_mounts") or Node({})).entries}
    shell.doubt = "the task is not seen to upload the project's files"
    for there, node in copies.items():
        if node and isinstance(node.value, str) and (here := shell.state.path(Chars.of(node.value))):
            shell.paths_found.append(shell.in_project(here) and shell.workspace.exists(here))
            if shell.paths_found[-1]:
                mounts.add(there if there.startswith(("/", "~")) else f"~/{there}", here)
                shell.doubt = "" if shell.workspace.is_dir(here) else shell.doubt
    mounts.enter(_WORKDIR)
    shell.state.set("HOME", HOME)
    for name, node in (task.get("envs") or Node({})).entries.items():
        # A variable that is left empty is given with `--env`.
        export(shell, name, scalar(node, source) if node.value != "" else UNKNOWN)
    for name in (*_AT_RUN_TIME, *(task.get("secrets") or Node({})).entries):
        export(shell, name, UNKNOWN)
    nodes = task.get("num_nodes")
    export(shell, "SKYPILOT_NUM_NODES", scalar(nodes, source) if nodes else Chars.of(1))
    card, gpus = _accelerators(task.get("resources", "accelerators"), source)
    export(shell, "SKYPILOT_NUM_GPUS_PER_NODE", gpus)
    shell.card, shell.gpus = card.word(), number_of(gpus.word(), "the number of GPUs")
    prepare(shell, scalar(task.get("setup"), source))
    shell.run_code(scalar(task.get("run"), source))


def _accelerators(node: Node | None, source: Source) -> tuple[Chars, Chars]:
    """The card and how many, from `A100:8`, `A100` or `{A100: 8}`. Unknown where there is a choice."""
    if node and len(node.entries) == 1 and (count := next(iter(node.entries.values()))).value is not None:
        return Chars.of(next(iter(node.entries))), scalar(count, source)
    card, *counts = scalar(node, source).find_all("[^:]+") or [UNKNOWN]
    return card, counts[0] if counts else Chars.of(1 if card.known else None)
