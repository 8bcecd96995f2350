"""The lines by which shells, launchers and schedulers tell of a job's end, and those that show it training.

Each pattern holds enough of its writer's own format that a sample or a flag with the same words does not match.
"""

from __future__ import annotations

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


def _reported(signals: str) -> str:
    """A signal's description as a shell or srun gives it: alone, after a progress bar, or with the process."""
    return (
        rf"(?:^|it/s\]|/it\]|\d\])(?:{signals})(?:: \d+)?(?: \(core dumped\)(?: .*)?)?$"
        rf"|(?:: line \d+: \d+|^\[\d+\] ?[+-]?(?: \d+)?|^zsh:|\bsrun: error: \S+ tasks? [\d,-]+:) (?i:{signals})\b"
    )


_CRASHES = (
    "Killed|Segmentation fault|Bus error|Illegal (?:hardware )?instruction|Floating[ -]point exception"
    "|Trace/breakpoint trap|Bad system call|(?:CPU time|File size) limit exceeded|Out Of Memory"
)
_CRASH_NAMES = "SIG(?:KILL|SEGV|BUS|ILL|FPE)"
_CRASH_NUMBERS = r"(?:4|7|8|9|11)\b"

REFUSAL = _any_of(
    r"\berror: (?:unrecognized arguments|the following arguments are required|ambiguous option|argument \S+: )",
    r"^(?:[\w.-]+\.py|torchrun|deepspeed|accelerate(?: \S+){0,3}|sbatch): error: ",
    r"python[\d.]*: (?:can't open file|No module named |Error while finding module)",
    r"^Could not (?:override '|append to config|delete from config)|^ERROR: Could not consume arg",  # Hydra, Fire
    r"^There are not enough slots available",  # Open MPI
)
"""A command line that was not accepted."""

KILLED = _any_of(rf"(?:died with <Signals\.|terminated with signal ){_CRASH_NAMES}")
"""In a launcher's own exception."""

RELAYED = _any_of(r": Caught \w+ in (?:DataLoader worker|replica|pin memory)", r"RemoteTraceback\b")
"""An exception that only hands on a worker's, whose traceback follows."""

DEATH = _any_of(
    _reported(_CRASHES),
    rf"\bSignal \d+ \({_CRASH_NAMES}\) received",
    rf"(?:exits with return code = |failed \(exitcode: )-{_CRASH_NUMBERS}",
    rf"(?:exited on signal |Caught signal |KILLED BY SIGNAL: ){_CRASH_NUMBERS}",
    r"(?:^|\])(?:Fatal Python error: (?!Aborted)|what\(\): |LLVM ERROR: |OMP: Error #|Memory access fault by GPU)",
    r"(?:^|\])(?:double free or corruption|corrupted (?:size vs|double-linked)|\*\*\* stack smashing detected)",
    r"(?:^|\])(?:free|malloc|realloc|munmap_chunk)\(\): ",
    r"\], thread: \[[\d,]+\] Assertion .* failed",  # A CUDA kernel
    r"Out of memory: Kill(?:ed)? process \d|cgroup out of memory: Kill|\boom-kill:constraint=",  # Linux
    r"Detected \d+ oom[-_]kill event|error: .{0,40}[Ee]xceeded (?:\w+ )?memory limit|srun: error: Node failure on",
    r"CANCELLED AT \S+ DUE TO (?!TASK FAILURE)|^State: (?:TIMEOUT|OUT_OF_MEMORY|NODE_FAIL|PREEMPTED)\b",  # SLURM
    r"\bPBS: job killed: |^TERM_[A-Z_]+: job ",  # PBS, LSF
    r"""(?:\b[Rr]eason"?: "?|^\S+ \d+/\d+ )(?:OOMKilled|Evicted|DeadlineExceeded)\b|^OOMKilled$|OOMKilled": true""",
)
"""A process was killed, or crashed outside Python."""

SHELL_ERROR = _any_of(
    r": command not found(?:$|: )|^\S+: \d+: .{0,300}(?:not found$|Syntax error: |Bad substitution|Illegal option)",
    r"^\S*(?:\b(?:ba)?sh|\.sbatch|\.slurm|slurm_script): (?:-c: |eval: )?line \d+: (?!warning: |\d+ )",
    r"(?:: line \d+|^\S*\b(?:ba|z)?sh|^\S*\benv|^exec \S+|execve\(\)):.{0,300}"
    r"(?i:no such file|unbound variable|permission denied|syntax error|unexpected EOF|cannot execute|exec format)",
    r": error while loading shared libraries: |: symbol lookup error: |^srun: (?:fatal|unrecognized option|error)",
)
"""A script goes on after these, and many healthy jobs print one."""

TIMEOUT = _any_of(r"Watchdog caught collective operation timeout", r"watchdog got stuck for \d+ seconds")

SHUTDOWN = _any_of(r"Sending process \d+ closing signal SIG", r"\] Killing subprocess \d+$")
"""A launcher ends the ranks that are left. Its next lines usually say why."""

EXIT_STATUS = _any_of(
    r"(?i:(?:exited with(?: exit)?|(?:terminated|completed|finished|failed) with exit) (?:code|status)) -?[1-9]\d*\W*$"
)

AFTERMATH = _any_of(
    TIMEOUT.pattern,
    SHUTDOWN.pattern,
    EXIT_STATUS.pattern,
    _reported(r"Aborted!?|Abort trap|Terminated|Hangup|Quit|Alarm clock|User defined signal \d"),
    r"(?:^|\])(?:terminate called (?:after throwing|without an active|recursively)|Fatal Python error: Aborted)",
    r"we are taking the entire process down|[Ww]atchdog thread terminated with exception",  # NCCL
    r"failed \(exitcode: -?\d+\) local_rank|Received \S+ death signal|\bSignal \d+ \(SIG\w+\) received",  # torchrun
    r"^Root Cause \(first observed failure\)|exits with return code = -?[1-9]",  # torchrun, DeepSpeed
    r"\b(?:mpirun|mpiexec|prterun|orterun) (?:noticed that|detected that|has exited due to|was unable to)",
    r"^Primary job terminated normally, but|BAD TERMINATION OF ONE OF YOUR|^MPI_ABORT was invoked|\*\*\* Process rec",
    r"\*\*\* (?:JOB|STEP) \S+ ON \S+ (?:CANCELLED|FAILED)|\bsrun: (?:Job step aborted|Force Terminated|forcing job)",
    r"^(?i:exit[ _]?(?:code|status)) ?[:=] ?-?[1-9]|^Exited with signal termination|^State: (?:FAILED|CANCELLED)\b",
    r"(?:\bReason: |^\S+ \d+/\d+ )(?:Error|CrashLoopBackOff|BackoffLimitExceeded)\b",  # Kubernetes
    r"^make(?:\[\d+\])?: \*\*\* |^Set the environment variable HYDRA_FULL_ERROR=1",
)
"""The job has failed or was interrupted, for a reason that this line does not give."""

ENDING = _any_of(*(pattern.pattern for pattern in (REFUSAL, DEATH, SHELL_ERROR, AFTERMATH)))

DIVERGED = _any_of(
    r"""(?i:loss['"]?(?: ?[:= ] ?| is )['"]?nan\b|\bnan (?:loss|detected in loss))""",
    r"'loss': '?0(?:\.0)?'?, 'grad_norm': '?nan",  # Trainer leaves a loss that is not finite out of its mean.
)

STEP = _any_of(
    r"""(?i:loss)['"]? ?[:= ] ?['"]?(?:\d+\.\d|nan)""",
    # A bar with another title may be a surviving rank's, which is still loading.
    r"^\s*(?:(?i:epoch|steps?|train\w*)\b[^%]{0,20})?\d+%\|",
    r"^\W{0,3}(?i:step|iter(?:ation)?)[ :=]{1,3}\d",
)
FINISHED = _any_of(r"^\{'train_runtime': ", r"^`Trainer\.fit` stopped: ")
