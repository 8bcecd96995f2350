"""How a rank learns its place."""

import os
import subprocess
import sys

import pytest

from trainlint.runtime.doctor.job import Job, first_host
from trainlint.settings import UsageError

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "node-a", "MASTER_PORT": "29500"}
BATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_LOCALID": "0", "SLURM_JOB_ID": "123456"}
SRUN = {**BATCH, "SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_ID": "2"}
PLACES = {
    "alone": ({}, (0, 1, 0)),
    "torchrun": (TORCHRUN, (5, 8, 1)),
    "srun": (SRUN, (3, 4, 1)),
    "torchrun under srun": ({**SRUN, **TORCHRUN}, (5, 8, 1)),
    "a batch script, where no other task is running": (BATCH, (0, 1, 0)),
    "a pod's shell, before torchrun": ({"RANK": "1", "WORLD_SIZE": "2"}, (0, 1, 0)),
}


@pytest.mark.parametrize(("variables", "place"), PLACES.values(), ids=PLACES)
def test_place(variables, place):
    job = Job.of(variables)
    assert (job.rank, job.size, job.local_rank) == place


@pytest.mark.parametrize(("rank", "message"), [("x", "RANK is 'x'"), ("8", "RANK is 8, but WORLD_SIZE is 8")])
def test_a_bad_rank_is_named(rank, message):
    with pytest.raises(UsageError, match=message):
        Job.of({**TORCHRUN, "RANK": rank})


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("gpu[03-05,9],other", "gpu03"), ("r[1-2]n[7,9]-ib", "r1n7-ib")]
)
def test_first_host(nodes, first):
    assert first_host(nodes) == first


def test_srun_tasks_meet_at_the_first_node():
    variables = Job.of({**SRUN, "SLURM_STEP_NODELIST": "gpu[03-04]"}).rendezvous_environment()
    assert [variables[name] for name in ("MASTER_ADDR", "MASTER_PORT", "RANK")] == ["gpu03", "18458", "3"]


def test_probes_cannot_find_the_job():
    variables = Job.of({**TORCHRUN, "OMPI_COMM_WORLD_LOCAL_RANK": "1"}).probe_environment()
    assert [variables[name] for name in ("MASTER_ADDR", "WORLD_SIZE", "TRAINLINT_LOCAL_RANK")] == [
        "127.0.0.1",
        "1",
        "1",
    ]
    assert "OMPI_COMM_WORLD_LOCAL_RANK" not in variables


@pytest.mark.parametrize(
    ("variables", "alone"),
    [
        ({}, True),
        ({**SRUN, "SLURM_STEP_NUM_NODES": "4"}, True),
        ({**SRUN, "SLURM_STEP_NUM_NODES": "2"}, False),
        (TORCHRUN, False),
    ],
)
def test_whether_one_process_stands_for_its_node(variables, alone):
    assert Job.of(variables).alone_on_node == alone


@pytest.mark.parametrize(
    ("start", "size"),
    [("exec <{terminal}; {doctor}; true", 1), ("exec <{terminal}; exec {doctor}", 4), ("{doctor}; true", 4)],
    ids=["typed into srun --pty's shell", "srun --pty's own task", "a task of an srun that was typed there"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, opening a terminal does not make it the session's")
def test_an_interactive_shell_waits_for_no_other_task(start, size):
    ends = os.openpty()
    code = "import os; from trainlint.runtime.doctor.job import Job; print(Job.of(os.environ).size)"
    script = start.format(terminal=os.ttyname(ends[1]), doctor=f"{sys.executable} -c '{code}'")
    printed = subprocess.check_output(
        ["sh", "-c", script], env={**os.environ, **SRUN, "SLURM_PTY_PORT": "1"}, start_new_session=True
    )
    for end in ends:
        os.close(end)
    assert int(printed) == size
