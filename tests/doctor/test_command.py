"""`trainlint doctor` as a user runs it, on the real libraries."""

import json
import os
import socket
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support import cpu_stack
from support.cpu_stack import BROKEN_DEEPSPEED, FIXED_DEEPSPEED

DOCTOR = [sys.executable, "-m", "trainlint", "doctor"]
CASES = Path(__file__).parents[1] / "fixtures" / "cases"
TL102 = "zero3-non-reentrant-checkpoint"
stack = pytest.mark.stack


def doctor(*words, env=None, launcher=(), cwd=None):
    return subprocess.run([*launcher, *DOCTOR, *words], env=env, cwd=cwd, capture_output=True, text=True)


def examine(*words, env, cpu=("--cpu",), **options):
    done = doctor("--python", cpu_stack.python(), "--output-format", "json", *cpu, *words, env=env, **options)
    report = json.loads(done.stdout)
    return done.returncode, report, {probe["name"]: probe for probe in report["probes"]}


def statuses(probes):
    return {name: probe["status"] for name, probe in probes.items()}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


@pytest.fixture
def bare(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    return str(tmp_path / "bare")


@pytest.mark.parametrize("words", [[], ["--cpu"]])
def test_without_torch_the_job_is_stopped(bare, words):
    done = doctor("--python", bare, "--output-format", "json", *words)
    first, *rest = json.loads(done.stdout)["probes"]
    assert (done.returncode, first["name"], first["status"]) == (1, "import-torch", "failed")
    assert {probe["status"] for probe in rest} == {"skipped"}


def test_a_path_with_no_run_is_not_passed(tmp_path, bare):
    (tmp_path / "job.sh").write_text("echo hello\n")
    done = doctor("--python", bare, "job.sh", cwd=tmp_path)
    assert (done.returncode, "no training run" in done.stderr) == (2, True)


def test_a_token_in_a_long_import_error_is_masked(tmp_path, bare):
    (tmp_path / "torch.py").write_text(
        f"raise OSError('x' * 300 + ' hf_{'Qz7' * 12} ' + 'y' * 230 + ' hf_{'Qz7' * 12}')"
    )
    for format in ("full", "json"):
        done = doctor("--python", bare, "--output-format", format, env={**os.environ, "PYTHONPATH": str(tmp_path)})
        assert ("xxx" in done.stdout, "Qz7" in done.stdout) == (True, False)


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("full", "failed   import-torch\n         OSError: libcudnn.so.9 is missing\n"),
        ("concise", "failed   import-torch: error: OSError: libcudnn.so.9 is missing\n"),
        ("github", "::error title=import-torch import-torch::the probe failed: OSError: libcudnn.so.9"),
        ("sarif", '"ruleId": "import-torch"'),
    ],
)
def test_a_torch_that_does_not_import_stops_the_job(tmp_path, bare, format, expected):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9 is missing')")
    env = {**os.environ, "PYTHONPATH": str(tmp_path), "GITHUB_STEP_SUMMARY": ""}
    done = doctor("--python", bare, "--output-format", format, env=env)
    assert (done.returncode, expected in done.stdout) == (1, True)
    assert "doctor: importing torch" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--python", "nowhere"], "nowhere is neither a Python interpreter nor an environment"),
        (["--python", "false"], "is not a working Python 3.9 or later: exited with status 1"),
        (["nowhere.sh"], "nowhere.sh: no such file or folder"),
    ],
)
def test_bad_arguments(tmp_path, words, message):
    done = doctor(*words, cwd=tmp_path)
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True)


@stack
@pytest.mark.parametrize(("deepspeed", "status"), [(BROKEN_DEEPSPEED, "failed"), (FIXED_DEEPSPEED, "passed")])
def test_with_no_run_each_hazard_is_tried(deepspeed, status):
    exit_status, report, probes = examine(env=cpu_stack.environment(deepspeed))
    assert "/dev/shm" in probes.pop("shared-memory")["detail"]
    assert "deepspeed-op" in probes and probes.pop("deepspeed-op")["severity"] == "note"
    assert statuses(probes) == {
        "gpu": "skipped",
        "gpu-memory": "skipped",
        "bitsandbytes": "skipped",
        "convolution": "passed",
        "sdpa": "passed",
        "checkpoint-reentrant": "passed",
        "checkpoint-non-reentrant": "passed",
        "bf16-matmul": "passed",
        "fp16-matmul": "passed",
        "flash-attn": "skipped",
        "flash-attn-fp32-run": "failed",
        "remedy:flash-attn-fp32-run": "passed",
        "fsdp-recompute-mismatch": "failed",
        "remedy:fsdp-recompute-mismatch": "passed",
        TL102: status,
        **({f"remedy:{TL102}": "passed"} if status == "failed" else {}),
        "zero3-dtype-mismatch": "passed",
    }
    assert ("torch.Size([0])" in probes[TL102]["detail"]) == (status == "failed")
    assert report["stack"]["libraries"]["deepspeed"] == {"version": deepspeed, "imports": True, "error": ""}
    assert exit_status == 0


@stack
@pytest.mark.parametrize(
    ("case", "deepspeed", "failing"),
    [
        ("motivating/axolotl-lora-zero3/broken", BROKEN_DEEPSPEED, TL102),
        ("motivating/axolotl-lora-zero3/broken", FIXED_DEEPSPEED, None),  # The real version beats the project's pin.
        ("executed/zero3-lora-on-deepspeed-0-19-3/healthy", BROKEN_DEEPSPEED, TL102),
        ("executed/zero3-attention-frozen-in-a-loop/broken", BROKEN_DEEPSPEED, TL102),
        ("executed/zero3-linears-frozen-outside-zero-init/healthy", BROKEN_DEEPSPEED, None),
        ("executed/fp32-adapters-on-deepspeed-0-19-2/broken", BROKEN_DEEPSPEED, "zero3-dtype-mismatch"),
    ],
)
def test_a_run_is_linted_again_and_tried(case, deepspeed, failing):
    exit_status, report, probes = examine(".", env=cpu_stack.environment(deepspeed), cwd=CASES / case)
    failed = [name for name, probe in probes.items() if (probe["status"], probe["severity"]) == ("failed", "error")]
    failed = [name for name in failed if not name.startswith("import-")]  # The test stack has no Axolotl.
    ruled = {finding["rule"] for finding in report["findings"]} & {TL102, "zero3-dtype-mismatch"}
    if failing:
        assert (exit_status, failing in failed, failing in ruled) == (1, True, True)
        assert probes[f"remedy:{failing}"]["status"] == "passed"
    else:
        assert (failed, ruled, probes[TL102]["status"]) == ([], set(), "passed")


@stack
def test_a_run_fails_without_its_gpu_and_its_libraries():
    case = CASES / "motivating/axolotl-lora-zero3/fixed"
    exit_status, _, probes = examine(".", env={**cpu_stack.environment(), "PYTHONPATH": ""}, cpu=(), cwd=case)
    failed = {name for name, probe in probes.items() if (probe["status"], probe["severity"]) == ("failed", "error")}
    assert (exit_status, failed >= {"gpu", "import-deepspeed", "import-axolotl"}) == (1, True)


@stack
def test_libraries_that_fail_to_import_are_told_of_and_the_rest_goes_on(tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('flash_attn_2_cuda.so: undefined symbol: _ZN3c10')")
    (tmp_path / "deepspeed.py").write_text("import os; os.kill(os.getpid(), 9)")
    exit_status, _, probes = examine(env={**cpu_stack.environment(), "PYTHONPATH": str(tmp_path)})
    assert "undefined symbol: _ZN3c10" in probes["import-flash-attn"]["detail"]
    assert probes["import-deepspeed"]["detail"].startswith("crashed with SIGKILL")
    assert (probes[TL102]["status"], probes[TL102]["detail"]) == ("skipped", "deepspeed does not import")
    assert (exit_status, probes["checkpoint-reentrant"]["status"]) == (0, "passed")


@stack
def test_probes_share_a_process_where_forks_cannot_compute(tmp_path):
    """As on a GPU, once an import has started CUDA."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, torch\nos.register_at_fork(after_in_child=lambda: delattr(torch, 'ones'))\n"
    )
    env = cpu_stack.environment(BROKEN_DEEPSPEED)
    _, _, probes = examine(env={**env, "PYTHONPATH": os.pathsep.join([env["PYTHONPATH"], str(tmp_path)])})
    names = ("checkpoint-reentrant", "remedy:fsdp-recompute-mismatch", TL102, f"remedy:{TL102}", "zero3-dtype-mismatch")
    assert [probes[name]["status"] for name in names] == ["passed", "passed", "failed", "passed", "skipped"]


@stack
def test_two_ranks_under_torchrun_report_once():
    torchrun = [cpu_stack.python(), "-m", "torch.distributed.run", "--nproc-per-node", "2", "--no-python"]
    launcher = [*torchrun, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    exit_status, _, probes = examine(env=cpu_stack.environment(), launcher=launcher)
    for name in ("all-reduce", "checkpoint-reentrant"):
        assert (probes[name]["status"], probes[name]["ranks"]) == ("passed", [0, 1])
    assert (exit_status, probes["same-stack"]["status"]) == (0, "passed")


@stack
def test_srun_tasks_with_different_stacks_all_fail():
    step = {"SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    tasks = [
        subprocess.Popen(
            [*DOCTOR, "--cpu", "--python", cpu_stack.python()],
            env={**cpu_stack.environment(deepspeed), **step, "SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, deepspeed in enumerate([FIXED_DEEPSPEED, BROKEN_DEEPSPEED])
    ]
    first, second = (task.communicate()[0] for task in tasks)
    host = socket.gethostname()
    assert ([task.returncode for task in tasks], second) == ([1, 1], "")
    assert f"deepspeed is 0.19.3 on rank 0 ({host}), 0.19.2 on rank 1 ({host})" in first
    assert f"passed   {TL102}" in first
    assert f"failed   {TL102}" in first
    assert "passed   all-reduce" in first
