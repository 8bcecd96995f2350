"""A file past a limit is listed with that cause, and is never called faulty."""

import json

import pytest

import trainlint
from support.command_line import EXAMPLE, MODEL
from support.projects import write
from trainlint.model import Cause

DEEP = "[" * 150 + "]" * 150
CONFIG = '{"zero_optimization": {"stage": 3}, "a": %s}'
TRAINING = EXAMPLE["train.py"]
FILES = {
    "python size": ("train.py", TRAINING + "#" * 2**24),
    "python brackets": ("train.py", f"x = {DEEP}\n{TRAINING}"),
    "unlaunched script": ("other.py", f"x = {DEEP}\n{TRAINING}"),
    "model brackets": ("model.py", MODEL.replace("checkpoint(", f"checkpoint({DEEP}, ")),
    "cell brackets": ("a.ipynb", json.dumps({"cells": [{"cell_type": "code", "source": f"x = {DEEP}\n{TRAINING}"}]})),
    "shell size": ("train.sh", EXAMPLE["train.sh"] + "#" * 2**20),
    "json size": ("ds_config.json", CONFIG % (" " * 2**21 + "1")),
    "json depth": ("ds_config.json", CONFIG % DEEP),
    "json number": ("ds_config.json", CONFIG % ("1" * 1001)),
    "unused json depth": ("other.json", CONFIG % DEEP),
    "yaml depth": ("other.yaml", f"distributed_type: FSDP\na: {DEEP}"),
    "yaml cycle": ("other.yaml", "distributed_type: FSDP\na: &a [*a]"),
}


@pytest.mark.parametrize("limit", FILES)
def test_a_file_past_a_limit_is_listed(tmp_path, limit):
    name, content = FILES[limit]
    report = trainlint.check([str(write(tmp_path, {**EXAMPLE, name: content}))])
    assert "TL001" not in [finding.code for finding in report.findings]
    listed = [problem for problem in (*report.unchecked, *report.failures) if problem.cause is Cause.LIMIT]
    assert str(tmp_path / name) in [problem.span.path for problem in listed]
