"""Runs `trainlint dry-run` on the CPU stack, and sees that the project stays as it was."""

import json
import subprocess
import sys

from support import cpu_stack


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rehearse(project, *words):
    """The exit status and the JSON report."""
    before = contents(project)
    command = [sys.executable, "-m", "trainlint", "dry-run", "--python", cpu_stack.python(), "--output-format", "json"]
    environment = cpu_stack.environment(cpu_stack.BROKEN_DEEPSPEED)
    done = subprocess.run([*command, *words], cwd=project, env=environment, capture_output=True, text=True)
    assert contents(project) == before
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)
