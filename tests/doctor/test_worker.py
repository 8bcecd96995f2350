"""Whatever an import or a probe does to the child, an answer comes back."""

import os
import sys

import pytest

from trainlint.runtime.doctor.worker import Answer, Worker

LIMIT = 3
FATES = {
    "noise": ("import os; print('{'); os.write(1, b'x'); __version__ = '1.2'", "passed", "1.2"),
    "a prompt": ("input('log in? ')", "failed", "EOFError: "),
    "an exception": (
        "raise ImportError('undefined symbol:\\n  _ZN3c10')",
        "failed",
        "ImportError: undefined symbol: _Z",
    ),
    "sys.exit": ("raise SystemExit(3)", "failed", "SystemExit: 3"),
    "a hard exit": ("import os; os._exit(7)", "failed", "exited with status 7"),
    "a signal": ("import os; os.kill(os.getpid(), 9)", "failed", "crashed with SIGKILL"),
    "a hang": ("import time; time.sleep(600)", "failed", f"hung: no result after {LIMIT} s"),
}


@pytest.fixture
def worker(tmp_path):
    (tmp_path / "accelerate.py").write_text("__version__ = 'first'")
    with Worker(sys.executable, {**os.environ, "PYTHONPATH": str(tmp_path)}, 60) as worker:
        yield worker


@pytest.mark.parametrize("fork", [False, True])
@pytest.mark.parametrize(("source", "status", "value"), FATES.values(), ids=FATES)
def test_each_fate_is_a_result_and_the_worker_goes_on(tmp_path, worker, fork, source, status, value):
    (tmp_path / "peft.py").write_text(source)
    worker.prepare("libraries.load", library="accelerate")
    answer = worker.call("libraries.load", {"library": "peft"}, fork=fork, limit=LIMIT)
    assert (answer.status, answer.value[: len(value)]) == (status, value)
    assert worker.call("libraries.load", {"library": "accelerate"}) == Answer("passed", "first")


def test_a_child_that_ignores_its_alarm_is_killed(tmp_path, worker):
    (tmp_path / "peft.py").write_text("import signal, time; signal.alarm(0); time.sleep(600)")
    assert worker.call("libraries.load", {"library": "peft"}, limit=1) == Answer("failed", "hung: no result after 1 s")


def test_a_fork_leaves_nothing_behind(tmp_path, worker):
    (tmp_path / "peft.py").write_text("import accelerate; accelerate.__version__ = 'patched'")
    worker.prepare("libraries.load", library="accelerate")
    assert worker.call("libraries.load", {"library": "peft"}, fork=True).passed
    assert worker.call("libraries.load", {"library": "accelerate"}).value == "first"


def test_a_folder_of_configs_is_not_a_library(tmp_path, worker):
    (tmp_path / "flash_attn").mkdir()
    installed = worker.call("libraries.survey", {}).value["installed"]
    assert ("accelerate" in installed, "flash-attn" in installed) == (True, False)
