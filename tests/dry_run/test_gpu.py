"""Rehearsals on GPUs. TRAINLINT_GPU_PYTHON names an interpreter that has some, and the projects' libraries."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PYTHON = os.environ.get("TRAINLINT_GPU_PYTHON", "")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not PYTHON, reason="TRAINLINT_GPU_PYTHON is not set")]


@pytest.mark.parametrize(
    ("case", "outcome"), [("trainer-healthy", "finished"), ("metric-fails-at-first-evaluation", "failed")]
)
def test_the_gpu_is_used(case, outcome):
    project = Path(__file__).parents[1] / "fixtures" / "rehearsals" / case / "project"
    command = [sys.executable, "-m", "trainlint", "dry-run", "run.sh", "--python", PYTHON, "--output-format", "json"]
    (rehearsal,) = json.loads(subprocess.run(command, cwd=project, stdout=subprocess.PIPE).stdout)["rehearsals"]
    assert (rehearsal["device"], rehearsal["outcome"]) == ("cuda", outcome)
