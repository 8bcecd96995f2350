"""`trainlint triage` as a user runs it."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support import cpu_stack

PROJECT = Path(__file__).parents[1] / "fixtures" / "cases" / "motivating" / "axolotl-lora-zero3"
LOG = """\
[rank2]: Traceback (most recent call last):
[rank2]:   File "/job/train.py", line 9, in main
[rank2]: torch.utils.checkpoint.CheckpointError: torch.utils.checkpoint: Recomputed values for the following tensors \
have different metadata than during the forward pass.
[rank2]: recomputed metadata: {'shape': torch.Size([0]), 'dtype': torch.bfloat16}
"""
CRASHING_JOB = """\
import torch
from torch.utils.checkpoint import checkpoint

torch.distributed.init_process_group("gloo")
if torch.distributed.get_rank() == 1:
    checkpoint(torch.nn.Linear(2, 2), torch.ones(2), use_reentrant=True).sum().backward()
torch.distributed.barrier()
"""


def triage(*words, log="", cwd=None):
    command = [sys.executable, "-m", "trainlint", "triage", *words]
    return subprocess.run(command, input=log, cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize("words", [[], ["-"]])
def test_standard_input(words):
    done = triage(*words, "--output-format", "json", log=LOG)
    (diagnosis,) = json.loads(done.stdout)["diagnoses"]
    assert (done.returncode, diagnosis["rule"], diagnosis["ranks"]) == (1, "zero3-non-reentrant-checkpoint", [2])
    assert (diagnosis["log_line"], diagnosis["frame"]) == (3, {"path": "/job/train.py", "line": 9, "function": "main"})


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("full", "  from: rank 2\n  your last frame: /job/train.py:9 in main\n"),
        ("concise", "job.log:3: error[TL102] zero3-non-reentrant-checkpoint: torch.utils.checkpoint.CheckpointError"),
        ("github", "job.log,line=3,"),
        ("sarif", '"ruleId": "TL102"'),
    ],
)
def test_formats(tmp_path, monkeypatch, format, expected):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    (tmp_path / "job.log").write_text(LOG)
    assert expected in triage("job.log", "--output-format", format, cwd=tmp_path).stdout


def test_the_project_gives_the_line_to_change():
    report = json.loads(triage("-", ".", "--output-format", "json", log=LOG, cwd=PROJECT / "broken").stdout)
    (finding,) = report["findings"]
    assert report["diagnoses"][0]["change"] == [f"{finding['path']}:{finding['line']}:{finding['column']}"]
    line = (PROJECT / "broken" / finding["path"]).read_text().splitlines()[finding["line"] - 1]
    assert line.strip() == "use_reentrant: false"


def test_a_project_without_the_fault_is_said_to_lack_it():
    assert "the project has no finding of this rule" in triage("-", ".", log=LOG, cwd=PROJECT / "fixed").stdout


@pytest.mark.parametrize(
    ("log", "status", "expected"),
    [
        ("step 1\n", 0, "Read 1 line"),
        ("Traceback (most recent call last):\nOSError: disk\x07 full\n", 1, "OSError: disk"),
    ],
)
def test_logs_that_no_rule_explains(log, status, expected):
    done = triage(log=log)
    assert (done.returncode, expected in done.stdout, "\x07" in done.stdout) == (status, True, False)


@pytest.mark.parametrize("name", ["missing.log", ".", "cut.gz"])
def test_a_log_that_cannot_be_read(tmp_path, name):
    (tmp_path / "cut.gz").write_bytes(b"\x1f\x8b\x08\x00")
    done = triage(name, cwd=tmp_path)
    assert (done.returncode, done.stderr.startswith(f"error: cannot read {name}: ")) == (2, True)


@pytest.mark.stack
def test_a_real_crash_of_one_rank_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(CRASHING_JOB)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        rendezvous = ["--master-addr", "127.0.0.1", "--master-port", str(listener.getsockname()[1])]
    command = [cpu_stack.python(), "-m", "torch.distributed.run", "--nproc-per-node", "2", *rendezvous, "train.py"]
    job = subprocess.run(command, env=cpu_stack.environment(), cwd=tmp_path, capture_output=True, text=True)
    (diagnosis,) = json.loads(triage("--output-format", "json", log=job.stderr).stdout)["diagnoses"]
    assert (diagnosis["code"], diagnosis["kind"], diagnosis["ranks"]) == ("TL105", "error", [1])
    assert (Path(diagnosis["frame"]["path"]).name, diagnosis["frame"]["line"]) == ("train.py", 6)
