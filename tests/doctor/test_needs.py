"""What a run needs of the machine. The machines are descriptions, so nothing here needs torch."""

from dataclasses import replace

import pytest

from support import projects
from trainlint.engine import Checker
from trainlint.model import Truth
from trainlint.runtime.doctor.needs import chosen_devices, deepspeed_ops, gpu_results, missing_libraries
from trainlint.runtime.doctor.stack import Card, Library, Stack
from trainlint.settings import Settings

INSTALLED = {name: Library("1.0", imports=True) for name in ("torch", "transformers", "accelerate")}
NO_GPU = Stack("python", "host", "3.11.0", INSTALLED, device="cpu")
TWO_GPUS = replace(NO_GPU, device="cuda:0", gpus=[Card("A100", [8, 0], 2**36, True)] * 2)
SCRIPT = """\
import os
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
{imports}
model = AutoModelForCausalLM.from_pretrained("Qwen/Qwen2.5-7B", {load})
Trainer(model=model, args=TrainingArguments("out", {arguments}), train_dataset=[]).train()
"""
FLASH = 'attn_implementation="flash_attention_2"'
ZERO = 'deepspeed={"zero_optimization": {"stage": 2}, "train_batch_size": "auto"}'


@pytest.fixture
def runs(tmp_path):
    def of(launch="python", imports="", load="", arguments=""):
        script = SCRIPT.format(imports=imports, load=load, arguments=arguments)
        files = {"train.py": script, "job.sh": f"{launch} train.py\n", "requirements.txt": "transformers==4.57.6\n"}
        projects.write(tmp_path, files)
        return Checker(Settings()).runs([str(tmp_path / "job.sh")])

    return of


def failures(results):
    return {result.name: result.severity for result in results if result.status == "failed"}


@pytest.mark.parametrize(
    ("run", "found", "expected"),
    [
        ({}, [], {}),
        ({"launch": "deepspeed"}, [], {"import-deepspeed": "error"}),
        ({"launch": "torchrun", "arguments": ZERO}, [], {"import-deepspeed": "error"}),
        ({"load": FLASH}, [], {"import-flash-attn": "error"}),
        ({"load": FLASH}, ["kernels"], {"import-flash-attn": "warning"}),
        ({"load": FLASH.replace("2", "3")}, [], {"import-flash-attn-3": "error"}),
        ({"imports": "import datasets"}, [], {"import-datasets": "error"}),
        ({"imports": "import datasets"}, ["datasets"], {}),
        ({"imports": "if os.path.exists('/x'):\n    import wandb"}, [], {"import-wandb": "warning"}),
        ({"imports": "try:\n    import wandb\nexcept ImportError:\n    pass"}, [], {}),
        ({"imports": "import lab_tools"}, [], {"import-lab_tools": "warning"}),
    ],
    ids=str,
)
def test_a_missing_library_fails_as_surely_as_the_run_needs_it(runs, run, found, expected):
    assert failures(missing_libraries(NO_GPU, runs(**run), ["os", *found])) == expected


@pytest.mark.parametrize(
    ("run", "stack", "expected"),
    [
        ({}, NO_GPU, {"gpu": "error"}),
        ({"arguments": "use_cpu=True"}, NO_GPU, {}),
        ({"launch": "accelerate launch --cpu"}, NO_GPU, {}),
        ({"launch": "CUDA_VISIBLE_DEVICES= python"}, NO_GPU, {}),
        ({"launch": "torchrun --nproc_per_node 2"}, TWO_GPUS, {}),
        ({"launch": "torchrun --nnodes 4 --nproc_per_node 2"}, TWO_GPUS, {}),
        ({"launch": "torchrun --nproc_per_node gpu"}, TWO_GPUS, {}),
        ({"launch": "torchrun --nproc_per_node 4"}, TWO_GPUS, {"gpu-count": "error"}),
        ({"launch": "deepspeed --num_gpus 4"}, TWO_GPUS, {"gpu-count": "error"}),
        ({"launch": "srun --ntasks-per-node 4 python"}, TWO_GPUS, {"gpu-count": "warning"}),
        ({"launch": "srun --ntasks-per-node 2 python"}, TWO_GPUS, {}),
        ({"launch": "srun --ntasks-per-node 4 --gpus-per-task 1 python"}, TWO_GPUS, {}),
        ({"launch": "CUDA_VISIBLE_DEVICES=1 python"}, TWO_GPUS, {}),
        ({"launch": "CUDA_VISIBLE_DEVICES=1,2 torchrun --nproc_per_node 2"}, TWO_GPUS, {"gpu-count": "error"}),
        ({"launch": "torchrun --nproc_per_node 4", "arguments": "use_cpu=True"}, TWO_GPUS, {}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else value.device,
)
def test_the_gpus_are_compared_with_the_launch(runs, run, stack, expected):
    assert failures(gpu_results(stack, runs(**run), False, {})) == expected


@pytest.mark.parametrize(("cpu", "status"), [(False, "failed"), (True, "skipped")])
def test_with_no_run_only_the_cpu_flag_excuses_a_missing_gpu(cpu, status):
    assert [result.status for result in gpu_results(NO_GPU, [], cpu, {})] == [status]


ADAM = {"optimizer": {"type": "AdamW", "params": {}}}
OFFLOAD = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}


@pytest.mark.parametrize(
    ("config", "ops"),
    [
        ({}, []),
        (ADAM, ["FusedAdam"]),
        ({**ADAM, **OFFLOAD}, ["CPUAdam"]),
        (OFFLOAD, ["CPUAdam"]),
        ({**OFFLOAD, "zero_force_ds_cpu_optimizer": False}, []),
        ({"optimizer": {"type": "AdamW", "params": {"torch_adam": True}}}, []),
    ],
)
def test_the_ops_that_deepspeed_will_build(runs, config, ops):
    config = {"zero_optimization": {"stage": 2}, "train_batch_size": "auto", **config}
    (run,) = runs("torchrun", arguments=f"deepspeed={config}")
    assert {op: truth for op, truth in deepspeed_ops(run) if truth >= Truth.MAYBE} == dict.fromkeys(ops, Truth.YES)


@pytest.mark.parametrize(
    ("launch", "devices"),
    [
        ("torchrun", "2,3"),
        ("deepspeed", "2,3"),
        ("deepspeed --num_gpus 2", None),
        ("env -u CUDA_VISIBLE_DEVICES python", None),
    ],
)
def test_the_gpus_that_a_launch_chooses(runs, launch, devices):
    assert chosen_devices(runs(f"CUDA_VISIBLE_DEVICES=2,3 {launch}")) == devices
