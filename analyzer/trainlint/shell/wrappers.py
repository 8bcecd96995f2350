"""The programs that start other programs."""

from __future__ import annotations

import re
from dataclasses import dataclass

from trainlint.shell.flags import Grammar

SHELLS = ("bash", "sh", "zsh", "dash")
SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
PYTHON = re.compile(r"python(?:3(?:\.\d+)?)?")
LAUNCHERS = ("accelerate", "accelerate-launch", "deepspeed", "ds", "torchrun")
TOOLS = ("axolotl", "llamafactory-cli", "lmf", "swift", "trl")


@dataclass(frozen=True)
class Wrapper:
    grammar: Grammar
    operands: int = 0
    """How many words stand between its flags and the command, such as a container image."""


_SLURM_ALIASES = {
    "C": "constraint",
    "D": "chdir",
    "G": "gpus",
    "J": "job_name",
    "N": "nodes",
    "c": "cpus_per_task",
    "n": "ntasks",
    "p": "partition",
    "w": "nodelist",
    "tasks_per_node": "ntasks_per_node",
}
# The options of Slurm's common/slurm_opt.c that take no value, or take one only after `=`.
_SLURM_SWITCHES = (
    "bell compress consolidate_segments contiguous disable_status exact exclusive external_launcher get_user_env hold "
    "ignore_pbs immediate interactive kill_on_bad_exit label multi_prog nice no_allocate no_bell no_kill no_requeue "
    "oom_kill_step overcommit overlap oversubscribe parsable preserve_env propagate pty quiet quit_on_interrupt "
    "reboot requeue resv_ports bcast send_libs spread_job spread_segments stepmgr test_only unbuffered use_min_nodes "
    "verbose wait_for_children whole x11 E H I K O Q X Z k l s u v"
)
SRUN = Grammar(_SLURM_SWITCHES, aliases=_SLURM_ALIASES)
SBATCH = Grammar(f"{_SLURM_SWITCHES} wait W", aliases=_SLURM_ALIASES)
_CONDA = Wrapper(Grammar("no_capture_output live_stream debug_wrapper_scripts dev v"))
_CONTAINER = Wrapper(
    Grammar("nv nvccli rocm cleanenv contain containall no_home fakeroot writable writable_tmpfs userns e c C f w"), 1
)
MPI = Wrapper(
    Grammar(
        "allow_run_as_root oversubscribe tag_output report_bindings display_map verbose l",
        "np npernode ppn host hostfile machinefile bind_to map_by x",
        {"n": "np", "c": "np", "N": "npernode", "ppn": "npernode", "H": "host"},
    )
)
WRAPPERS = {
    "apptainer exec": _CONTAINER,
    "command": Wrapper(Grammar("p")),
    "conda run": _CONDA,
    "env": Wrapper(Grammar("i ignore_environment", aliases={"u": "unset", "C": "chdir"})),
    "exec": Wrapper(Grammar("c l")),
    "mamba run": _CONDA,
    "micromamba run": _CONDA,
    "mpiexec": MPI,
    "mpirun": MPI,
    "nice": Wrapper(Grammar()),
    "nohup": Wrapper(Grammar()),
    "numactl": Wrapper(Grammar("l localalloc")),
    "pdm run": Wrapper(Grammar()),
    "pipenv run": Wrapper(Grammar()),
    "pixi run": Wrapper(Grammar("frozen locked")),
    "poetry run": Wrapper(Grammar()),
    "setsid": Wrapper(Grammar("f w fork wait")),
    "singularity exec": _CONTAINER,
    "srun": Wrapper(SRUN),
    "stdbuf": Wrapper(Grammar()),
    "taskset": Wrapper(Grammar("c a cpu_list"), 1),
    "time": Wrapper(Grammar("p v")),
    "timeout": Wrapper(Grammar("foreground preserve_status v"), 1),
    "uv run": Wrapper(
        Grammar("active all_extras all_groups frozen isolated locked no_dev no_project no_sync offline q m module")
    ),
}
_STARTERS = "|".join((PYTHON.pattern, *LAUNCHERS, *TOOLS, *SHELLS, *(name.split()[0] for name in WRAPPERS)))
STARTER = re.compile(rf"(?:\S*/)?(?:{_STARTERS})(?!\S)")
"""A command whose first word is any of these programs."""


def is_launcher(name: str) -> bool:
    return name in LAUNCHERS or name in TOOLS or PYTHON.fullmatch(name) is not None
