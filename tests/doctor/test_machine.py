"""Single probes of the machine, on the real libraries and a CPU."""

import shutil

import pytest

from support import cpu_stack
from trainlint.runtime.doctor.job import Job
from trainlint.runtime.doctor.node import node_results
from trainlint.runtime.doctor.stack import Card, Library, Stack
from trainlint.runtime.doctor.worker import Worker

pytestmark = pytest.mark.stack


def worker(**variables):
    return Worker(
        cpu_stack.python(),
        Job({**cpu_stack.environment(cpu_stack.FIXED_DEEPSPEED), **variables}).probe_environment(),
        120,
    )


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a compiler")
@pytest.mark.parametrize(("compiler", "status"), [("c++", "passed"), ("false", "failed")])
def test_an_op_needs_a_compiler_and_is_not_built(tmp_path, compiler, status):
    with worker(CXX=compiler, TORCH_EXTENSIONS_DIR=str(tmp_path), DS_ACCELERATOR="cpu") as child:
        answer = child.probe("building.deepspeed_op", name="CPUAdam")
    assert (answer.status, list(tmp_path.rglob("*.*"))) == (status, []), answer.value


def test_a_scaler_over_bf16_weights_is_not_passed_by_a_cpu():
    with worker() as child:
        assert child.probe("training.train", precision="fp16", weights="bf16", grad_scaler=True).status == "skipped"


def test_flash_attn_4_is_known_by_its_distribution(tmp_path):
    (tmp_path / "flash_attn" / "cute").mkdir(parents=True)
    (tmp_path / "flash_attn_4-4.0.0.dist-info").mkdir()
    (tmp_path / "flash_attn_4-4.0.0.dist-info" / "METADATA").write_text("Name: flash-attn-4\nVersion: 4.0.0\n")
    with worker(PYTHONPATH=str(tmp_path)) as child:
        installed = child.call("libraries.survey", {}).value["installed"]
    assert {name: version for name, version in installed.items() if "flash" in name} == {"flash-attn-4": "4.0.0"}


def test_one_process_starts_a_rank_for_each_gpu():
    """The cards are descriptions, so the ranks sum over gloo."""
    cards = [Card("A100", [8, 0], 2**36, True)] * 2
    stack = Stack(cpu_stack.python(), "host", "3.11", {"torch": Library("2", True)}, gpus=cards, device="cuda:0")
    (result,) = node_results(Job(Job(cpu_stack.environment()).probe_environment()), stack, [], 120)
    assert (result.status, result.detail) == ("passed", "the sum over 2 ranks is right (gloo)")
