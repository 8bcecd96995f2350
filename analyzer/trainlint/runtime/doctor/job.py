"""This process's place in a torchrun or srun job, and the variables that its children get."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from trainlint.settings import UsageError

LOOPBACK = "127.0.0.1"
FIRST_PORT, PORT_COUNT = 15_000, 10_000
"""Where a job names no port, its SLURM ids pick one from here: below the ephemeral range and torchrun's default."""
LAUNCHER_PREFIXES = ("OMPI_", "PMI_", "PMIX_", "TORCHELASTIC_", "NCCL_COMM_ID", "LOCAL_SIZE", "CROSS_")


@dataclass(frozen=True)
class Job:
    variables: Mapping[str, str]
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @staticmethod
    def of(variables: Mapping[str, str]) -> Job:
        """A batch script has SLURM_PROCID and SLURM_NTASKS too; only a step that srun started has its own count."""
        launchers = [("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")]
        if "SLURM_PTY_PORT" in variables and _started_by_hand():
            launchers.pop()  # Under `srun --pty` only task 0 has the terminal; the other tasks' shells have exited.
        for names in launchers:
            # Kubernetes operators give RANK and WORLD_SIZE, without a local rank, to the shell that starts torchrun.
            if all(name in variables for name in names):
                rank, size, local_rank = (_number(variables, name) for name in names)
                if rank >= size:
                    raise UsageError(f"{names[0]} is {rank}, but {names[1]} is {size}")
                return Job(variables, rank, size, local_rank)
        return Job(variables)

    @property
    def alone_on_node(self) -> bool:
        if self.size > 1 and "LOCAL_RANK" not in self.variables:
            return self.variables.get("SLURM_STEP_NUM_NODES") == str(self.size)
        return self.size == 1 or self.variables.get("LOCAL_WORLD_SIZE") == "1"

    def local_ranks(self, count: int, port: int) -> list[Job]:
        """A job of its own on this node, with this job's NCCL settings."""
        variables = {**self._without_launcher(), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)}
        return [Job(variables, rank, count, rank) for rank in range(count)]

    def probe_environment(self) -> dict[str, str]:
        """For probes, which keep to this machine and must not find the job's other ranks."""
        interface = "lo" if sys.platform == "linux" else "lo0"
        return {
            **self._without_launcher(),
            "TRAINLINT_LOCAL_RANK": str(self.local_rank),
            "RANK": "0",
            "LOCAL_RANK": "0",
            "WORLD_SIZE": "1",
            "MASTER_ADDR": LOOPBACK,
            "GLOO_SOCKET_IFNAME": interface,
            "NCCL_SOCKET_IFNAME": interface,
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking whether there is a GPU then leaves forks able to use it.
        }

    def rendezvous_environment(self) -> dict[str, str]:
        """For the all-reduce, which takes the network as the job will."""
        step = sum(
            _number(self.variables, name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID") if name in self.variables
        )
        return {
            **self.variables,
            "TRAINLINT_LOCAL_RANK": str(self.local_rank),
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "MASTER_ADDR": self.variables.get("MASTER_ADDR") or self._first_node(),
            "MASTER_PORT": self.variables.get("MASTER_PORT") or str(FIRST_PORT + step % PORT_COUNT),
        }

    def _without_launcher(self) -> dict[str, str]:
        return {name: value for name, value in self.variables.items() if not name.startswith(LAUNCHER_PREFIXES)}

    def _first_node(self) -> str:
        nodes = self.variables.get("SLURM_STEP_NODELIST")
        return first_host(nodes) if nodes and self.variables.get("SLURM_STEP_NUM_NODES") != "1" else LOOPBACK


def first_host(node_list: str) -> str:
    """`gpu[03-05,9],other` starts with `gpu03`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _started_by_hand() -> bool:
    """From a shell on a terminal. A task that srun starts itself has no terminal, or leads its session."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return os.getsid(0) != os.getpid()


def _number(variables: Mapping[str, str], name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", variables[name].strip()):
        raise UsageError(f"{name} is {variables[name]!r}, which is not a number")
    return int(variables[name])
