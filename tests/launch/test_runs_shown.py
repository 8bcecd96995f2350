"""What `show` says of jobs that other programs start, or that start their own processes."""

import pytest

from support.command_line import check, run
from support.projects import write
from trainlint.engine import Checker
from trainlint.runtime.dry_run.jobs import Unrehearsable, job_of
from trainlint.settings import load_settings

LOOP = """
import os, torch, torch.distributed as dist, torch.multiprocessing as mp
from accelerate import notebook_launcher
from ray.train import ScalingConfig
from ray.train.torch import TorchTrainer

def work(rank=0, size=None):
    if size:
        dist.init_process_group("nccl", init_method="tcp://head:1", rank=rank, world_size=size)
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
"""
INLINE = '# /// script\n# dependencies = [\n#   "transformers==4.40.0",  # old\n# ]\n# ///\n'


def only_run(folder, files):
    root = str(write(folder, files))
    (found,) = Checker(load_settings([root])).runs([root])
    return found


@pytest.mark.parametrize(
    ("start", "processes"),
    [
        ("mp.spawn(work, args=(4,), nprocs=4)", 4),
        ("mp.spawn(work, args=(8,), nprocs=4)", 8),
        ("os.environ['WORLD_SIZE'] = '4'\nmp.spawn(work, nprocs=4)", 4),
        ("count = torch.cuda.device_count()\nmp.spawn(work, args=(count,), nprocs=count)", None),
        ("notebook_launcher(work, num_processes=2)", 2),
        ("notebook_launcher(work, num_processes=1)", 1),
        ("notebook_launcher(work)", None),
        ("TorchTrainer(work, scaling_config=ScalingConfig(num_workers=3)).fit()", 3),
    ],
)
def test_script_starts_its_processes(tmp_path, start, processes):
    found = only_run(tmp_path, {"train.py": LOOP + start, "run.sh": "python train.py"})
    assert (found.processes.value, bool(found.reach.first_step)) == (processes, True)


@pytest.mark.parametrize(
    ("command", "version"),
    [
        ("uv run train.py", "4.40.0"),
        ("uv run python train.py", "4.57.6"),
        ("uv run --with transformers==4.45.0 python train.py", "4.45.0"),
        ("uv run --with=peft,transformers==4.45.0 torchrun train.py", "4.45.0"),
        ("""ray job submit --runtime-env-json '{"pip": ["transformers==4.45.0"]}' -- python train.py""", "4.45.0"),
    ],
)
def test_launch_brings_its_own_pins(tmp_path, command, version):
    files = {"train.py": f"{INLINE}{LOOP}work()", "run.sh": command, "requirements.txt": "transformers==4.57.6"}
    assert str(only_run(tmp_path, files).versions["transformers"]).endswith(version)


@pytest.mark.parametrize(
    ("command", "framework", "processes"),
    [
        ("python -m verl.trainer.main_ppo trainer.nnodes=2 trainer.n_gpus_per_node=8", "verl", 16),
        ("python -m verl.trainer.main_ppo trainer.nnodes=2", "verl", None),
        ("python -m fork.main actor_rollout_ref.actor.lr=1 trainer.nnodes=1 trainer.n_gpus_per_node=2", "verl", 2),
        ("torchrun --nproc_per_node 4 -m verl.trainer.fsdp_sft_trainer", "verl", 4),
        ("deepspeed --num_gpus 2 --module openrlhf.cli.train_sft --pretrain m", "OpenRLHF", 2),
        ("python -m openrlhf.cli.train_ppo_ray --actor_num_nodes 1 --actor_num_gpus_per_node 4", "OpenRLHF", 4),
        ("tune run --nproc_per_node 4 full_finetune_distributed --config llama3/8B_full", "torchtune", 4),
        ("tune run lora_finetune_single_device --config llama3/8B_lora", "torchtune", 1),
    ],
)
def test_trainer_is_named_with_what_is_not_modelled(tmp_path, command, framework, processes):
    found = only_run(tmp_path, {"run.sh": command})
    assert (found.framework, found.processes.value, found.sharding.known) == (framework, processes, False)
    assert f"no model of {framework}" in found.unchecked[0].reason
    with pytest.raises(Unrehearsable, match=framework):
        job_of(found, {}, 1)


def test_llamafactory_launcher_is_its_train_command(tmp_path):
    config = "model_name_or_path: m\nstage: sft\ndo_train: true\noutput_dir: out\n"
    found = only_run(
        tmp_path, {"run.sh": "torchrun --nproc_per_node 2 -m llamafactory.launcher a.yaml", "a.yaml": config}
    )
    assert (found.launch.tool, found.processes.value, found.trains.value) == ("llamafactory", 2, True)


def test_example_is_shown_but_leaves_the_script_to_be_checked_alone(tmp_path):
    write(tmp_path, {"train.py": f"{LOOP}work()", "README.md": "```sh\npython train.py [--fast]\n```\n"})
    assert [entry.partition(":")[0] for entry in check(tmp_path).entries] == ["train.py"]
    assert "README.md:2" in run(tmp_path, "show").out


def test_comment_that_a_document_only_shows_is_not_unused(tmp_path):
    write(tmp_path, {"train.py": f"{LOOP}work()", "README.md": "```python\nf()  # trainlint: ignore[TL101]\n```\n"})
    assert "TL000" not in check(tmp_path, "--report-unused-suppressions").codes
