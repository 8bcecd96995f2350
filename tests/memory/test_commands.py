"""The estimate as `show`, `check`, `triage` and `doctor` give it."""

import json
import re

import pytest

from support.command_line import run as run_command
from support.memory_runs import LORA, OFFLOADS, PROJECT, job, script
from support.projects import write
from trainlint.cli.doctor import _lint
from trainlint.engine import Checker
from trainlint.runtime.doctor.stack import Card, Stack
from trainlint.settings import Settings

NO_CARD = {"trainlint.toml": ""}
GPU_LOG = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of {} GiB\n"
)
HOST_LOG = "slurmstepd: error: Detected 1 oom_kill event in StepId=12.batch.\n"


@pytest.fixture
def output(tmp_path):
    return lambda files, *words: run_command(write(tmp_path, files), *words).out


def test_what_does_not_fit_sticks_out_of_the_bar(output):
    text = output(PROJECT, "show")
    assert "of the card's 39.6 GiB: it does not fit" in text
    inside, outside = re.search(r"\[(W+G+O*)\](O+\++)\n", text).groups()
    assert len(inside) / len(inside + outside) == pytest.approx(39.6 / 79.3, abs=0.02)


def test_no_all_clear_while_a_costlier_setting_is_possible(output):
    assert "it should fit" in output(LORA, "show")
    text = output(script("=512", "=8192 if args.unheard_of else 512", LORA), "show")
    assert "it may not fit" in text
    assert "assumed: the length of a sample is 512" in text


def test_json_without_a_card(output):
    (run,) = json.loads(output(LORA | NO_CARD, "show", "--output-format", "json"))["runs"]
    memory = run["memory"]
    assert memory["capacity"] is None
    assert 12.5 * 2**30 < memory["floor"] < memory["allocated"] < memory["needed"] < memory["process"]
    assert sum(memory["parts"].values()) == memory["process"]


def test_json_gives_the_reason_for_no_estimate(output):
    files = {name: text for name, text in LORA.items() if name != "model/config.json"}
    (run,) = json.loads(output(files, "show", "--output-format", "json"))["runs"]
    assert run["memory"] is None
    assert "config.json is not on disk" in run["memory_unknown"]


def test_a_check_with_no_limit_gathers_nothing(tmp_path):
    root = str(write(tmp_path, PROJECT | NO_CARD))
    assert [bool(Checker(Settings(gpu=gpu)).runs([root])[0].workload) for gpu in (None, "sm_80", "t4")] == [0, 0, 1]


def test_doctor_knows_the_size_of_the_nodes_card(tmp_path):
    stack = Stack("python", "host", "3.11", device="cuda:0", gpus=[Card("Some GPU", [8, 0], 20 * 2**30, True)])
    report, _ = _lint(stack, Settings(), [str(write(tmp_path, PROJECT | NO_CARD))], ())
    (finding,) = report.findings
    assert (finding.code, finding.severity) == ("TL801", "error")
    assert "the card offers 20.0 GiB" in finding.message


@pytest.mark.parametrize(
    ("files", "log", "says"),
    [
        (
            LORA,
            GPU_LOG.format("15.77"),
            ["of the card's 15.8 GiB", "[WWW", "warning[TL801]", "checkpointing on (needs"],
        ),
        (LORA, GPU_LOG.format("23.68"), ["it should fit", "to make room: use a micro-batch of 1"]),
        (job("--mem=64G", OFFLOADS), HOST_LOG, ["100.4 GiB of the job's 64.0 GiB", "change: run.sh:2:38: ask for"]),
    ],
)
def test_triage(output, files, log, says):
    text = output(files | NO_CARD | {"job.log": log}, "triage", "job.log", ".")
    assert [words for words in says if words not in text] == []
