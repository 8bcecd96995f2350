"""From a launch script to what the ranks are asked to do, and what is said where that cannot be worked out."""

import json
import subprocess
import sys

import pytest

from trainlint.engine import Checker
from trainlint.runtime.dry_run.jobs import job_of


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("import torch\ntorch.nn.Linear(1, 1)(torch.ones(1)).backward()\n")
    return tmp_path


def job(project, script):
    (project / "run.sh").write_text(script)
    (run,) = Checker().runs(["run.sh"])
    return job_of(run, {}, 10)


def test_many_ranks_become_two(project):
    made = job(project, "export A=1 CUDA_VISIBLE_DEVICES=4,5,6,7\nmkdir -p logs\ndeepspeed train.py --lr 3\n")
    assert (made.ranks, made.real_ranks, made.rank_flag, made.arguments) == (2, 4, "--local_rank", ["--lr", "3"])
    assert (made.variables, made.folders) == ({"A": "1"}, [str(project / "logs")])


def test_an_unknown_word_that_only_names_the_output_is_made_up(project):
    made = job(project, "python train.py --output_dir out/$(date +%s) --run_name=$(hostname)\n")
    assert (made.ranks, made.arguments) == (1, ["--output_dir", "out/rehearsal", "--run_name=rehearsal"])


@pytest.mark.parametrize("output_format", ["full", "concise", "json", "github", "sarif"])
def test_any_other_is_inconclusive_in_every_format(project, output_format):
    (project / "run.sh").write_text("python train.py --lr $(cat rate)\n")
    command = [sys.executable, "-m", "trainlint", "dry-run", "run.sh", "--output-format", output_format]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "inconclusive" in done.stdout and "the value of --lr is only known when the script runs" in done.stdout


def test_an_interpreter_without_torch_is_inconclusive(project):
    (project / "torch.py").write_text("raise ImportError('none here')\n")
    (project / "run.sh").write_text("PYTHONPATH=. python train.py\n")
    command = [sys.executable, "-m", "trainlint", "dry-run", "run.sh", "--python", sys.executable]
    done = subprocess.run([*command, "--output-format", "json"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "cannot import torch" in json.loads(done.stdout)["rehearsals"][0]["reason"]
