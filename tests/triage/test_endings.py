"""How jobs end without a traceback, what they survive, and logs that are not plain text."""

import bz2
import gzip
import io
import lzma
import random
import zipfile

import pytest

from trainlint.registry import load_rules
from trainlint.triage.diagnosis import triage_log

STEPS = "".join(f"{{'loss': 1.{step:02}, 'epoch': 0.{step:02}}}\n" for step in range(30))
FINISH = "{'train_runtime': 12.4, 'train_loss': 1.08}\n"
WATCHDOG = "[rank1]:[E312 ProcessGroupNCCL.cpp:616] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL\n"
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON node07 CANCELLED AT 2026-03-12T21:14:09 DUE TO TIME LIMIT ***\n"


def traceback(error, function="<module>"):
    return f'Traceback (most recent call last):\n  File "/job/train.py", line 9, in {function}\n    step()\n{error}\n'


def triage(log):
    return triage_log(io.BytesIO(log if isinstance(log, bytes) else log.encode()), load_rules())


ENDINGS = """\
Killed
Terminated
Aborted (core dumped)
Segmentation fault: 11
 40%|####      | 4/10 [00:04<00:06,  1.00it/s]Killed
zsh: bus error  python train.py
[1]+  Killed                  python train.py
train.sh: line 4: 81234 Illegal instruction     (core dumped) python train.py
/var/spool/slurmd/job7/slurm_script: line 20:  8123 Aborted                 python train.py
train.sh: line 4: torchrun: command not found
train.sh: line 9: syntax error near unexpected token `fi'
train.sh: line 3: MODEL: set it first
train.sh: 4: torchrun: not found
bash: ./train.sh: Permission denied
/usr/bin/env: 'python': No such file or directory
exec /entry.sh: exec format error
python: error while loading shared libraries: libpython3.11.so.1.0: cannot open shared object file
terminate called after throwing an instance of 'std::runtime_error'
free(): invalid pointer
Fatal Python error: Segmentation fault
Memory access fault by GPU node-2 on address 0x7f. Reason: Unknown.
train.py: error: give a model or a checkpoint
Could not override 'trainer.rate'.
srun: error: node07: task 1: Exited with exit code 127
srun: error: node07: tasks 0-3: Segmentation fault (core dumped)
srun: error: Unable to create step for job 7: More processors requested than permitted
slurmstepd: error: *** JOB 7 ON node07 CANCELLED AT 2026-03-12T21:14:09 ***
[2026-03-12T21:14:09.003] error: Detected 1 oom_kill event in StepId=7.0.
=>> PBS: job killed: walltime 3620 exceeded limit 3600
   Exit Status:        271
TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.
Exited with exit code 2.
      Reason:       OOMKilled
trainer-0   0/1     CrashLoopBackOff   3   5m
command terminated with exit code 137
trainer-1 exited with code 139
E0312 api.py:869] failed (exitcode: 1) local_rank: 1 (pid: 40281) of binary: /env/bin/python
W0312 api.py:719] Received Signals.SIGTERM death signal, shutting down workers
[2026-04-02 16:52:31,019] [INFO] [launch.py:319:sigkill_handler] Killing subprocess 7711
[2026-04-02 16:52:39,644] [ERROR] [launch.py:325:sigkill_handler] ['python', 'train.py'] exits with return code = -6
pdsh@node01: node02: ssh exited with exit code 1
mpirun noticed that process rank 1 with PID 0 on node n1 exited on signal 9 (Killed).
mpirun detected that one or more processes exited with non-zero status, thus causing
=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES
[F312 ProcessGroupNCCL.cpp:1316] [Rank 0] ProcessGroupNCCL's watchdog got stuck for 600 seconds without making progress
make: *** [Makefile:4: train] Error 1
Traceback (most recent call last):
""".splitlines()


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("before", ["", "job.sh: line 2: module: command not found\n" + STEPS], ids=["alone", "late"])
def test_an_ending_fails_and_comes_first(before, ending):
    result = triage(before + ending)
    assert (result.failed, result.diagnoses[0].line) == (True, before.count("\n") + 1)


MENTIONS = """\
Sample 3: Killed in action, he was buried at sea.
prompt: why does my C program print Segmentation fault (core dumped)?
Aborted the download of a shard that is cached
+ docker run --oom-kill-disable trainer
"OOMKilled": false,
Tip: if you run Out Of Memory, lower the batch size
Request failed with status code 503, retrying
trainer-1 exited with code 0
   Exit Status:        0
[2026-04-02 16:52:31,019] [INFO] [launch.py:351:main] Process 7711 exits successfully.
collect2: error: ld returned 1 exit status
bash: line 1: warning: setlocale: LC_ALL: cannot change locale
srun: job 7 queued and waiting for resources
""".splitlines()


@pytest.mark.parametrize("line", MENTIONS)
def test_a_mention_is_no_ending(line):
    assert triage(STEPS + line).diagnoses == ()


def test_a_failing_status_is_seen_after_the_same_line_with_a_good_one():
    assert triage("trainer-0 exited with code 0\ntrainer-1 exited with code 1\n").failed


@pytest.mark.parametrize("padding", [0, 250, 270, 2980])
@pytest.mark.parametrize("start", ["OSError: ", "note "])
def test_no_part_of_a_token_is_kept_where_a_line_is_cut(start, padding):
    line = f"{start}{'x' * padding} hf_{'Qz7' * 12} {'y ' * (padding + 200)}FlashAttention only support fp16 and bf16"
    assert "Qz7" not in triage(line).diagnoses[0].error


HANDLED = traceback("OSError: image file is truncated", "load")
ORDERS = {
    "a crash, long after another traceback": (traceback("OSError: a") + STEPS + traceback("KeyError: 1"), "KeyError"),
    "a hang, long after a traceback": (traceback("OSError: a") + STEPS + WATCHDOG, "Watchdog"),
    "a handled error that keeps coming": ((HANDLED + STEPS) * 2 + HANDLED + WATCHDOG, "Watchdog"),
    "an error that is not handled the last time": (
        HANDLED + STEPS + HANDLED.replace("load", "<module>") + WATCHDOG,
        "OSError",
    ),
    "another rank goes on loading": (
        traceback("OSError: a") + "Loading shards: 10%|# | 1/9 [00:01<00:08, 1.0s/it]\n" * 30 + WATCHDOG,
        "OSError",
    ),
    "the time limit, and what breaks after it": (TIME_LIMIT + traceback("OSError: handle is closed"), "TIME LIMIT"),
    "a hang, until the time limit": (WATCHDOG + TIME_LIMIT, "Watchdog"),
    "a hang and its abort": (WATCHDOG + "terminate called recursively\nAborted (core dumped)", "Watchdog"),
    "an abort's own words": ("terminate called after throwing an instance of 'x'\n  what():  bad_alloc", "bad_alloc"),
    "a death among frames": ('  File "/job/train.py", line 9 in step\nSegmentation fault', "Segmentation"),
    "a missing launcher": (
        "job.sh: line 4: torchrun: command not found\nsrun: error: n1: task 0: Exited with exit code 127",
        "torchrun",
    ),
    "the rank that torchrun did not kill itself": (
        "Failures:\n  traceback : Signal 9 (SIGKILL) received by PID 1\n"
        "Root Cause (first observed failure):\n  traceback : Signal 11 (SIGSEGV) received by PID 2",
        "SIGSEGV",
    ),
    "a killed child, after its peer's complaint": (
        traceback("RuntimeError: Connection closed by peer")
        + traceback("subprocess.CalledProcessError: Command '['python']' died with <Signals.SIGKILL: 9>."),
        "SIGKILL",
    ),
    "standard error, then standard output": (traceback("OSError: disk full") + STEPS + FINISH, "OSError"),
    "the same, for a kill": ("Killed\n" + STEPS + FINISH, "Killed"),
}


@pytest.mark.parametrize(("log", "first"), ORDERS.values(), ids=ORDERS)
def test_what_ended_the_job_comes_first(log, first):
    result = triage(log)
    assert result.failed and first in result.diagnoses[0].error


@pytest.mark.parametrize(
    "error",
    [HANDLED, "job.sh: line 2: module: command not found\n", "TimeoutError: retrying\n", "ninja exited with code 1\n"],
)
@pytest.mark.parametrize("rest", [STEPS, FINISH], ids=["steps", "finish"])
def test_an_error_that_training_survived_is_a_warning(error, rest):
    result = triage(error + rest)
    assert (result.failed, [found.survived for found in result.diagnoses]) == (False, [True])


@pytest.mark.parametrize("packer", [gzip, lzma, bz2], ids=lambda module: module.__name__)
def test_a_packed_log_is_read_unless_it_is_cut_short(packer):
    packed = packer.compress((STEPS + "Killed").encode())
    assert triage(packed).diagnoses[0].error == "Killed"
    with pytest.raises(OSError, match="ended before"):
        triage(packed[:-20])


def zipped(text):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("job.log", text)
    return content.getvalue()


@pytest.mark.parametrize(
    "content",
    [zipped("Killed"), gzip.compress(gzip.compress(b"Killed")), random.Random(0).randbytes(2000)],
    ids=["zip", "packed twice", "noise"],
)
def test_other_binary_data_is_refused(content):
    with pytest.raises(OSError, match="not text"):
        triage(content)
