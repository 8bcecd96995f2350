"""One command, with the files and devices around it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from trainlint.launch.makers import Earlier
from trainlint.model import Fact, Launch, Problem, Reason, Word
from trainlint.shell.command import Command
from trainlint.shell.flags import number_of
from trainlint.shell.interpreter import is_inside
from trainlint.shell.written import parse_written
from trainlint.sources.workspace import Workspace


@dataclass
class Context:
    command: Command
    workspace: Workspace
    root: str
    earlier: Earlier
    gpus: Fact[int] | None = None
    """How many a job's file asks for on each node."""
    is_elsewhere: bool = False
    """It runs among more files than the project's."""
    problems: list[Problem] = field(default_factory=list)
    paths_found: list[float] = field(default_factory=list)
    """For each relative path: 1 if it is there, a half if only its folder is, else 0."""

    def path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.command.cwd, name))

    def probe(self, name: str) -> bool:
        """Whether this file is there. The answers decide which folder the script is run from."""
        path = self.path(name)
        found = self.workspace.is_file(path)
        if not os.path.isabs(name) and path not in self.command.written:
            near = os.path.dirname(path) != self.command.cwd and self.workspace.is_dir(os.path.dirname(path))
            self.paths_found.append((1 if found else near / 2) if is_inside(path, self.root) else 0)
        return found

    def base(self) -> Launch:
        """What every launch has, whatever its launcher."""
        command = self.command
        return Launch(
            command.span,
            command.cwd,
            cwd_known=command.cwd_known,
            env=command.env,
            visible_gpus=self.visible_gpus,
            slurm=command.slurm,
            breaks=command.breaks,
            installs=command.installs,
            reads_inline_pins=command.reads_inline_pins,
            obstacles=(command.obstacle,) if command.obstacle else (),
            written={path: parse_written(path, content) for path, content in command.written.items()},
        )

    def variable(self, name: str, default: Fact[int]) -> Fact[int]:
        word = self.command.env.get(name)
        return default if word is None else number_of(word, name)

    @property
    def visible_gpus(self) -> Fact[int]:
        if devices := self.command.env.get("CUDA_VISIBLE_DEVICES"):
            return count_devices(devices, "CUDA_VISIBLE_DEVICES")
        if slurm := self.command.slurm:
            return slurm.gpus_per_task if slurm.gpus_per_task.known else slurm.gpus_per_node
        return self.gpus or Fact.unknown("nothing says how many GPUs the machine has")


def count_devices(word: Word, name: str) -> Fact[int]:
    reasons = (Reason(f"{name} lists the GPUs", word.span), *word.via)
    devices = [device.strip() for device in (word.text or "").rstrip(",").split(",")]
    if all(device.isdigit() or device.startswith(("GPU-", "MIG-")) for device in devices):
        return Fact.of(len(devices), *reasons)
    return Fact.unknown(f"the GPUs in {name} are only known at run time", *reasons)


def default(value: int, owner: str) -> Fact[int]:
    return Fact.of(value, Reason(f"{owner}'s default"))


def at_program(context: Context, text: str) -> Reason:
    """A reason that points at the command's first word."""
    return Reason(text, context.command.words[0].span or context.command.span)
