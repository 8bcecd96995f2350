"""The same command on a GPU. TRAINLINT_GPU_PYTHON names an interpreter whose torch has one."""

import json
import os
import subprocess
import sys

import pytest

from trainlint.runtime.doctor.job import Job
from trainlint.runtime.doctor.worker import Worker

PYTHON = os.environ.get("TRAINLINT_GPU_PYTHON", "")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not PYTHON, reason="TRAINLINT_GPU_PYTHON is not set")]


def examine(*launcher):
    command = [*launcher, sys.executable, "-m", "trainlint", "doctor", "--python", PYTHON, "--output-format", "json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    return report["stack"], {probe["name"]: probe for probe in report["probes"]}


@pytest.fixture(scope="module")
def alone():
    return examine()


def test_the_card_is_read(alone):
    stack, _ = alone
    assert stack["device"] == "cuda:0"
    assert stack["gpus"][0]["memory"] > 2**30
    assert stack["cuda"] or stack["rocm"]
    assert stack["nccl"]


@pytest.mark.parametrize(
    "name",
    ["gpu", "checkpoint-reentrant", "checkpoint-non-reentrant", "fp16-matmul", "sdpa", "convolution", "gpu-memory"],
)
def test_what_every_gpu_can_do(alone, name):
    assert alone[1][name]["status"] == "passed", alone[1][name]["detail"]


def test_flash_attention_agrees_with_sdpa(alone):
    stack, probes = alone
    if "flash-attn" not in stack["libraries"] or not stack["gpus"][0]["bf16"]:
        pytest.skip("needs flash-attn and a card that it supports")
    assert probes["flash-attn"]["status"] == "passed", probes["flash-attn"]["detail"]


@pytest.mark.parametrize(
    "name", ["flash-attn-3", "flash-attn-4", "bitsandbytes", "triton", "deepspeed-op", "node-all-reduce"]
)
def test_what_only_some_machines_have(alone, name):
    probe = alone[1].get(name)
    if probe is None or "is not installed" in probe["detail"]:
        pytest.skip(f"this machine has no use for {name}")
    assert probe["status"] == "passed", probe["detail"]


def test_a_scaler_refuses_bf16_weights():
    with Worker(PYTHON, Job(os.environ).probe_environment(), 120) as worker:
        answer = worker.probe("training.train", precision="fp16", weights="bf16", grad_scaler=True)
    assert "not implemented for 'BFloat16'" in answer.value


def test_zero3_trains_in_one_of_the_two_modes(alone):
    stack, probes = alone
    if "deepspeed" not in stack["libraries"]:
        pytest.skip("needs DeepSpeed")
    name = "zero3-non-reentrant-checkpoint"
    assert probes.get(f"remedy:{name}", probes[name])["status"] == "passed"


def test_two_gpus_sum_over_nccl(alone):
    if len(alone[0]["gpus"]) < 2:
        pytest.skip("needs two GPUs")
    torchrun = [PYTHON, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", "2"]
    _, probes = examine(*torchrun, "--no-python")
    assert probes["all-reduce"]["detail"] == "the sum over 2 ranks is right (nccl)"
