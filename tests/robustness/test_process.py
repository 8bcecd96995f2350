"""The command among other processes: terminals, closed and full streams, and being killed."""

import contextlib
import os
import pty
import signal
import subprocess
import sys

import pytest

from support.command_line import EXAMPLE, MODEL, spawn
from support.projects import write

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs forked workers or /dev/full")
CHECK = "from trainlint.cli import main; main(['check', '--no-cache'])"
IMPATIENT = f"from trainlint.cli import terminal; terminal.QUIET_SECONDS = 0; {CHECK}"
BUSY_WORKERS = """
import os, time
from trainlint.engine.caching import workers

workers.WARM_UP_SECONDS = workers.WORTH_FORKING_SECONDS = 0
parent = os.getpid()

def work(item):
    if os.getpid() != parent:
        os.write(1, b"working\\n")
        time.sleep(600)

workers.Workers(2).map(work, range(20), "")
"""


def test_progress_shows_on_a_terminal_only_and_is_wiped(tmp_path):
    write(tmp_path, {f"{number}.py": MODEL for number in range(3)})
    command, environment = [sys.executable, "-c", IMPATIENT], {**os.environ, "TERM": "xterm"}
    screen, terminal = pty.openpty()
    shown = subprocess.run(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=terminal)
    written = os.read(screen, 4096)
    os.close(terminal)
    os.close(screen)
    assert written.startswith(b"\r\x1b[KReading files: 1 of 3")
    assert written.endswith(b"\r\x1b[K")
    piped = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
    assert (piped.stdout, piped.stderr) == (shown.stdout, b"")


@pytest.mark.parametrize("redirection", [">&-", "2>&-"])
def test_closed_stream_keeps_the_status(tmp_path, redirection):
    command = ["sh", "-c", f'"$0" -c "$1" {redirection}', sys.executable, CHECK]
    result = subprocess.run(command, cwd=write(tmp_path, EXAMPLE), capture_output=True)
    assert (result.returncode, result.stderr) == (1, b"")


@linux
def test_full_disk(tmp_path):
    with open("/dev/full", "w") as full:
        result = spawn(write(tmp_path, {"m.py": MODEL}), "check", stdout=full)
    assert (result.status, result.err) == (2, "error: the output could not be written: No space left on device\n")


@linux
def test_workers_end_when_the_command_is_killed():
    with subprocess.Popen([sys.executable, "-c", BUSY_WORKERS], stdout=subprocess.PIPE, start_new_session=True) as main:
        try:
            assert main.stdout.readline() == b"working\n"
            main.kill()
            # The pipe stays open for as long as a worker lives.
            main.communicate(timeout=60)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(main.pid, signal.SIGKILL)
