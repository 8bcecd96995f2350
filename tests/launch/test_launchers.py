import pytest

from support.shell_project import find, launch_of, text_at, texts
from trainlint.launch import from_command, may_launch
from trainlint.launch.paths import missing_file
from trainlint.model import Fact
from trainlint.sources.workspace import Workspace

FILES = {
    "hosts": "a slots=8\nb slots=8\n# c slots=8\n",
    "multi.yaml": "distributed_type: MULTI_GPU\nnum_processes: 4\nmixed_precision: no\n",
    "single.yaml": "distributed_type: NO\nnum_processes: 4\n",
    "zero.yaml": "distributed_type: DEEPSPEED\nnum_processes: 2\n"
    "deepspeed_config: {zero_stage: 2, gradient_clipping: 1.0}\n",
    "swift.yaml": "ENV: {NPROC_PER_NODE: 2}\n",
    "pkg/__init__.py": "",
}
TWO_NODES = "#!/bin/bash\n#SBATCH -N2\n#SBATCH --gres=gpu:a100:4 # cards\n"

# The command, then its launcher, whether it is distributed, and its world size.
COUNTS = [
    ("python3.11 -u -W ignore train.py", "python", False, 1),
    ("./train.py", "python", False, 1),
    ("uv run --no-sync --extra x train.py", "python", False, 1),
    ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 python train.py", "python", True, 2),
    ("python $OPTIONS train.py", "python", None, None),
    ("mpirun -np 4 --mca a b -x A python train.py", "mpirun", None, 4),
    ("torchrun train.py", "torchrun", True, 1),
    ("conda run -n e $E/bin/torchrun --nnodes 2:2 --nproc-per-node=4 train.py", "torchrun", True, 8),
    ("singularity exec --nv -B /d i.sif torchrun --nproc 2 train.py", "torchrun", True, 2),
    ("torchrun --nnodes 1:4 --nproc_per_node 4 train.py", "torchrun", True, None),
    ("CUDA_VISIBLE_DEVICES=2,3 torchrun --nproc_per_node gpu train.py", "torchrun", True, 2),
    ("torchrun --nproc_per_node 2 $MORE train.py", "torchrun", True, None),
    ("torchrun --nproc_per_node 2 --nnodes 1 $MORE train.py", "torchrun", True, 2),
    ("python -um torch.distributed.launch --nproc_per_node 2 train.py", "torch.distributed.launch", True, 2),
    ("deepspeed train.py", "deepspeed", True, None),
    ("CUDA_VISIBLE_DEVICES=4,5 deepspeed train.py", "deepspeed", True, 2),
    ("CUDA_VISIBLE_DEVICES=4,5 deepspeed --num_gpus 4 train.py", "deepspeed", True, 4),
    ("CUDA_VISIBLE_DEVICES=4,5 deepspeed --exclude localhost:0 train.py", "deepspeed", True, None),
    ("deepspeed -i localhost:1,2,3 train.py", "deepspeed", True, 3),
    ("deepspeed -H hosts train.py", "deepspeed", True, 16),
    ("deepspeed -H hosts --num_gpus 2 train.py", "deepspeed", True, 4),
    ("deepspeed -H hosts --num_nodes 1 train.py", "deepspeed", True, 8),
    ("deepspeed -H hosts --include a@b:0,1 train.py", "deepspeed", True, 10),
    ("deepspeed -H hosts --exclude b:0 train.py", "deepspeed", True, 15),
    ("deepspeed -H absent --num_gpus 8 train.py", "deepspeed", True, None),
    ("accelerate launch train.py", "accelerate", None, None),
    ("accelerate launch --config_file multi.yaml train.py", "accelerate", True, 4),
    ("accelerate launch --config-file multi.yaml --num-processes 2 train.py", "accelerate", True, 2),
    ("accelerate launch --config_file single.yaml train.py", "accelerate", False, 1),
    ("python -m accelerate.commands.launch --config_file single.yaml --multi_gpu train.py", "accelerate", True, 4),
    ("lmf train x.yaml", "python", None, None),
    ("CUDA_VISIBLE_DEVICES=0 llamafactory-cli train x.yaml", "python", False, 1),
    ("CUDA_VISIBLE_DEVICES=0,1 NNODES=2 llamafactory-cli train x.yaml", "torchrun", True, 4),
    ("FORCE_TORCHRUN=1 llamafactory-cli train x.yaml", "torchrun", True, None),
    ("NPROC_PER_NODE=2; swift sft --model m", "python", False, 1),
    ("NPROC_PER_NODE=2 swift rlhf --model m", "torchrun", True, 2),
    ("swift sft swift.yaml", "torchrun", True, 2),
    ("axolotl train x.yml --num-processes 2", "accelerate", True, 2),
    ("axolotl train x.yml --launcher torchrun -- --nproc_per_node=4", "torchrun", True, 4),
    ("trl sft --accelerate_config zero3", "accelerate", True, 8),
    (
        TWO_NODES + "srun torchrun --nnodes $SLURM_NNODES --nproc_per_node $SLURM_GPUS_ON_NODE train.py",
        "torchrun",
        True,
        8,
    ),
    (
        TWO_NODES + "srun $ARGS bash -c 'torchrun --nnodes $SLURM_NNODES --node_rank $SLURM_PROCID train.py'",
        "torchrun",
        True,
        2,
    ),
    (TWO_NODES + "srun python train.py", "python", None, None),
    (TWO_NODES + "srun -N1 -n1 python train.py", "python", False, 1),
    (TWO_NODES + "deepspeed train.py", "deepspeed", True, 4),
]


@pytest.mark.parametrize(("command", "launcher", "distributed", "processes"), COUNTS)
def test_counts(tmp_path, command, launcher, distributed, processes):
    launch = launch_of(tmp_path, command, FILES)
    assert (launch.launcher, launch.distributed.value, launch.processes.value) == (launcher, distributed, processes)


@pytest.mark.parametrize(
    ("command", "target", "arguments"),
    [
        ("torchrun --standalone -m pkg.train --module", "pkg.train", ["--module"]),
        ("deepspeed --module pkg.train --num_gpus 2", "pkg.train", ["--num_gpus", "2"]),
        ("torchrun --no-python python -u train.py a", "train.py", ["a"]),
        ("torchrun $DIR/main.py other.py", None, ["other.py"]),
        ("accelerate launch -m axolotl.cli.train x.yml", "axolotl train", ["x.yml"]),
        ("torchrun $SWIFT/swift/cli/sft.py --model m", "swift sft", ["--model", "m"]),
        ("axolotl train x.yml --num-processes 2 --lr 1", "axolotl train", ["x.yml", "--lr", "1"]),
        (
            "trl dpo --bf16 --num_processes 2 --gradient_accumulation_steps 4",
            "trl dpo",
            ["--bf16", "--gradient_accumulation_steps", "4"],
        ),
    ],
)
def test_targets(tmp_path, command, target, arguments):
    launch = launch_of(tmp_path, command, FILES)
    script = launch.script and launch.script.removeprefix(f"{tmp_path}/")
    assert (script or launch.module or (launch.tool and f"{launch.tool} {launch.subcommand}")) == target
    assert texts(launch.arguments) == arguments


@pytest.mark.parametrize(
    "command",
    [
        "python -c 'import train'",
        "python -m pip install deepspeed",
        "python absent.py",
        "echo torchrun train.py",
        "accelerate config",
        "llamafactory-cli chat x.yaml",
        "swift infer --model m",
        "f() { python train.py; }",
        "if false; then python train.py; fi",
    ],
)
def test_not_launches(tmp_path, command):
    found = find(tmp_path, command)
    assert (found.launches, found.problems) == ((), ())


def test_a_training_launcher_whose_script_is_absent_is_a_problem(tmp_path):
    found = find(tmp_path, "torchrun other/absent.py")
    assert (found.launches, text_at(found.problems[0].span)) == ((), "other/absent.py")


@pytest.mark.parametrize(
    ("launcher", "flag"),
    [
        ("deepspeed", "--local_rank"),
        ("deepspeed --no_local_rank", None),
        ("deepspeed --launcher openmpi", None),
        ("deepspeed $FLAGS", None),
        ("python -m torch.distributed.launch", "--local-rank"),
        ("python -m torch.distributed.launch --use-env", None),
        ("torchrun", None),
    ],
)
def test_rank_flag(tmp_path, launcher, flag):
    assert launch_of(tmp_path, f"{launcher} train.py").rank_flag == flag


@pytest.mark.parametrize(
    ("flags", "expected", "is_open"),
    [
        (
            "--config_file multi.yaml",
            {"distributed_type": "MULTI_GPU", "num_processes": 4, "mixed_precision": "no"},
            False,
        ),
        (
            "--config_file zero.yaml --zero_stage 3",
            {
                "distributed_type": "DEEPSPEED",
                "num_processes": 2,
                "deepspeed_config": {"zero_stage": 3, "gradient_clipping": 1.0},
            },
            False,
        ),
        (
            "--use_fsdp --fsdp_offload_params true",
            {"distributed_type": "FSDP", "fsdp_config": {"fsdp_offload_params": True}},
            True,
        ),
    ],
)
def test_accelerate_settings(tmp_path, flags, expected, is_open):
    launch = launch_of(tmp_path, f"accelerate launch {flags} train.py", FILES)
    assert (launch.accelerate.plain(), launch.accelerate.open, bool(launch.unchecked)) == (expected, is_open, is_open)


def test_accelerate_default_config_under_a_home_that_the_script_sets(tmp_path):
    files = {"hf/accelerate/default_config.yaml": FILES["multi.yaml"]}
    assert launch_of(tmp_path, "HF_HOME=$PWD/hf accelerate launch train.py", files).processes.value == 4


def test_accelerate_config_that_is_absent_or_broken(tmp_path):
    (missing,) = launch_of(tmp_path, "accelerate launch --config_file mutli.yaml train.py", FILES).missing
    assert (missing.role, missing.nearest) == ("accelerate config", "multi.yaml")
    (problem,) = launch_of(tmp_path, "accelerate launch --config_file b.yaml train.py", {"b.yaml": "a: ["}).unreadable
    assert problem.span.path == str(tmp_path / "b.yaml")


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("zero3.json", "configs/zero3.json"), ("configs/zero_3.json", "configs/zero3.json"), ("other.json", None)],
)
def test_missing_file_suggests_the_nearest(tmp_path, name, nearest):
    find(tmp_path, "", {"configs/zero3.json": "{}"})
    root = str(tmp_path)
    assert missing_file(Workspace(), f"{root}/{name}", Fact.of(name), "config", root, root).nearest == nearest


@pytest.mark.parametrize(
    "path", ["project/train.py", "outside.json", "project/path/to/ds.json", "project/empty/ds.json"]
)
def test_paths_that_are_no_certain_fault(tmp_path, path):
    find(tmp_path / "project", "")
    (tmp_path / "project" / "empty").mkdir()
    root = str(tmp_path / "project")
    assert missing_file(Workspace(), str(tmp_path / path), Fact.of(path), "config", root, root) is None


def test_command_line(tmp_path):
    find(tmp_path, TWO_NODES + 'srun torchrun --nnodes $SLURM_NNODES train.py "$1"')
    root = str(tmp_path)
    (direct,) = from_command(["A=1 2", "python", "train.py", "$x;"], root, Workspace(), root).launches
    assert (direct.span.path, direct.env["A"].text, texts(direct.arguments)) == ("<command line>", "1 2", ["$x;"])
    (job,) = from_command(["sbatch", "--nodes=3", "run.sh", "a"], root, Workspace(), root).launches
    assert (job.nodes.value, job.slurm.options["gres"].text, texts(job.arguments)) == (3, "gpu:a100:4", ["a"])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"torchrun $SCRIPT", True),
        (b"bash inner.sh", True),
        (b"rm -rf build", False),
        (b'{"cells": [{"cell_type": "code", "source": ["!python train.py"]}]}', True),
        (b'{"cells": [{"cell_type": "code", "source": ["!pip install trl"]}]}', False),
    ],
)
def test_prefilter(content, expected):
    assert may_launch(content) is expected
