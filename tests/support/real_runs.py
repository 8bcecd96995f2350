"""Really runs a project from `recipes` on the CPU stack: bash reads its run.sh, and the ranks talk over loopback."""

import atexit
import json
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import trainlint
import trainlint_rules
from support import cpu_stack

LAUNCHERS = ("python", "torchrun", "deepspeed", "accelerate")
RECORD_COMMAND = """#!/bin/bash\nprintf '%s\\0' "${0##*/}" "$@" > "${0%/*}/command"\n"""


@dataclass
class Outcome:
    ranks: list[dict]
    """Each rank's `error`, optimizer `steps`, `backward_passes`, `unchanged` trainable weights and `log`."""
    shell_errors: str

    @property
    def log(self):
        return "\n".join([self.shell_errors, *(rank["log"] for rank in self.ranks)])

    @property
    def errors(self):
        return [text for text in (self.shell_errors, *(rank["error"] for rank in self.ranks)) if text]

    @property
    def untrained(self):
        """The trainable weights that changed on no rank."""
        return set.intersection(*(set(rank["unchanged"]) for rank in self.ranks))

    @property
    def trains(self):
        return not self.errors and not self.untrained and all(rank["steps"] >= 2 for rank in self.ranks)


def run(project):
    """Run a copy of the project in that folder, with the DeepSpeed release that it pins."""
    release = re.search(r"deepspeed==(\S+)", (project / "requirements.txt").read_text())[1]
    worker = _worker(release)
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(project, Path(scratch, "project"))
        command, shell_errors = _launch_command(folder, Path(scratch))
        print(
            json.dumps({"folder": str(folder), "command": command, "results": scratch}), file=worker.stdin, flush=True
        )
        assert f"{scratch}\n" in worker.stdout, "the stack's worker has died"
        ranks = [
            {**json.loads(log.with_suffix(".json").read_text()), "log": log.read_text()}
            if log.with_suffix(".json").exists()
            else {"error": "the rank hung or died", "steps": 0, "unchanged": [], "log": log.read_text()}
            for log in sorted(Path(scratch).glob("*.log"))
        ]
    assert ranks, "no rank was started"
    return Outcome(ranks, shell_errors)


def _launch_command(folder, scratch):
    for name in LAUNCHERS:
        (scratch / name).write_text(RECORD_COMMAND)
        (scratch / name).chmod(0o755)
    variables = {"PATH": f"{scratch}{os.pathsep}{os.environ['PATH']}"}
    shell = subprocess.run(["bash", "run.sh"], cwd=folder, env=variables, capture_output=True, text=True)
    return (scratch / "command").read_text().split("\0")[:-1], shell.stderr


@cache
def _worker(deepspeed):
    variables = cpu_stack.environment(deepspeed)
    variables["PYTHONPATH"] += os.pathsep + _trainlint_without_dependencies()
    command = [cpu_stack.python(), "-B", str(Path(__file__).with_name("stack_worker.py"))]
    worker = subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(worker.communicate)
    return worker


@cache
def _trainlint_without_dependencies():
    """A folder that holds trainlint as `pip install --no-deps` would leave it, for the guard's tests."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    for package in (trainlint, trainlint_rules):
        (folder / package.__name__).symlink_to(Path(package.__file__).parent)
    metadata = folder / f"trainlint-{trainlint.__version__}.dist-info"
    metadata.mkdir()
    for name in ("METADATA", "entry_points.txt"):
        (metadata / name).write_text(distribution("trainlint").read_text(name))
    return str(folder)
