"""However trainlint ends, nothing of the job remains."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.confined import confined, script

JOB = """
    import json, multiprocessing, os, shutil, signal, time
    from multiprocessing import shared_memory
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    shutil.rmtree("out")
    os.makedirs("locked/inner")
    os.chmod("locked", 0o500)
    block = shared_memory.SharedMemory(create=True, size=10)
    lock = multiprocessing.get_context("spawn").Lock()
    shared = [f"/dev/shm/{block.name}", f"/dev/shm/sem.{lock._semlock.name[1:]}"]
    parent = os.getpid()
    if not os.fork():
        os.setsid()
        if os.fork():
            os._exit(0)
        print(json.dumps([[parent, os.getpid()], [os.environ["TRAINLINT_SCRATCH"], *shared]]), flush=True)
    time.sleep(120)
    """
TRAINLINT = """
import os, pathlib, signal, sys
from trainlint.runtime.dry_run.confinement import Confined
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
with Confined(pathlib.Path.cwd(), sys.argv[1:]) as box:
    box.start([sys.executable, "train.py"], ".", os.environ).wait()
"""


def remains(processes, paths):
    states = [subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout for pid in processes]
    return [state for state in states if state.strip()[:1] not in b"Z"] + [
        path for path in paths if Path(path).exists()
    ]


def test_an_exception_in_the_block(project, wall):
    script(project, JOB)
    with pytest.raises(TimeoutError), confined(project, wall) as box:
        job = box.start([sys.executable, "train.py"], project, os.environ, stdout=subprocess.PIPE)
        left = json.loads(job.stdout.readline())
        assert len(remains(*left)) >= 3
        raise TimeoutError
    assert not remains(*left)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_trainlints_whole_group(project, wall, number):
    script(project, JOB)
    with confined(project, wall):  # which checks the files, and skips the test where the system refuses the wall
        command = [sys.executable, "-c", TRAINLINT, *filter(None, [wall])]
        with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE, start_new_session=True) as trainlint:
            left = json.loads(trainlint.stdout.readline())
            os.killpg(trainlint.pid, number)
        for _ in range(600):
            if not remains(*left):
                break
            time.sleep(0.1)
        assert not remains(*left)
