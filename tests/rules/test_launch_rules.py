from dataclasses import replace

import pytest

from support.shell_project import bash_arguments, find, launch_of, needs_bash, text_at
from trainlint.editing import edited_contents, text_edits
from trainlint.model import Arguments, Fact, Reason, Refusal, RejectedArgument, Run, Span
from trainlint.sources.workspace import Workspace
from trainlint_rules.launch.broken_continuation import BrokenContinuation
from trainlint_rules.launch.launch_topology import LaunchTopology
from trainlint_rules.launch.launcher_refuses import LauncherRefuses
from trainlint_rules.launch.local_rank_argument import LocalRankArgument

FILES = {
    "hosts": "# two\na slots=2\r\nb slots=2 # spare\n",
    "single.yaml": "distributed_type: NO\n",
    "one_id.yaml": "distributed_type: MULTI_GPU\nnum_processes: 1\ngpu_ids: '0'\n",
}


def run_of(folder, script, **facts):
    launch = launch_of(folder, script, FILES)
    return Run(launch.span, launch, **{"trains": Fact.of(True), "distributed": launch.distributed, **facts})


def job(header, command):
    return "#!/bin/bash\n" + "".join(f"#SBATCH --{option}\n" for option in header.split()) + command + " train.py\n"


def severities(rule, run):
    return [finding.severity for finding in rule().check_run(run)]


def apply(remedy):
    workspace = Workspace()
    for path, content in edited_contents(text_edits(remedy.changes, workspace), workspace).items():
        with open(path, "wb") as file:
            file.write(content)


TOPOLOGY = [
    ("", "CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node 4", "error"),
    ("", "CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node 2 --nnodes 2", None),
    ("", "CUDA_VISIBLE_DEVICES=0,1; torchrun --nproc_per_node 4", None),
    ("", "CUDA_VISIBLE_DEVICES=$G torchrun --nproc_per_node 4", None),
    ("", "CUDA_VISIBLE_DEVICES=0 accelerate launch --num_processes 2", None),
    ("", "CUDA_VISIBLE_DEVICES=0 accelerate launch --multi_gpu --num_processes 2", "error"),
    ("", "CUDA_VISIBLE_DEVICES=0 accelerate launch --gpu_ids 0,1 --num_processes 2", None),
    ("gres=gpu:2", "torchrun --nproc_per_node 4", "error"),
    ("gpus=2", "deepspeed --num_gpus 4", "error"),
    ("gres=gpu:2 exclusive", "torchrun --nproc_per_node 4", None),
    ("nodes=2 gpus-per-node=4", "srun accelerate launch --num_machines 2 --num_processes 8", None),
    ("nodes=2 gpus-per-node=4", "srun accelerate launch --num_processes 8", None),
    ("nodes=1", "srun torchrun --nnodes 2", "error"),
    ("time=1", "srun torchrun --nnodes 2", None),
    ("nodes=2", "srun torchrun --nnodes 1", "warning"),
    ("nodes=2", "torchrun --nnodes 2", "warning"),
    ("nodes=2", "srun --nodes=1 torchrun --nnodes 2", None),
    ("nodes=2 ntasks-per-node=4 gres=gpu:4", "srun torchrun --nnodes 2 --nproc_per_node 4", "error"),
    ("nodes=2 ntasks-per-node=4", "srun --ntasks-per-node=1 torchrun --nnodes 2 --nproc_per_node 4", "error"),
    ("nodes=2 ntasks-per-node=4", "srun -n2 --ntasks-per-node=1 torchrun --nnodes 2 --nproc_per_node 4", None),
    ("nodes=2 ntasks-per-node=4", "SLURM_NTASKS=2 srun torchrun --nnodes 2 --nproc_per_node 4", None),
    (
        "nodes=2 ntasks-per-node=4",
        "unset SLURM_NTASKS SLURM_NPROCS; srun --ntasks-per-node=1 torchrun --nnodes 2 --nproc_per_node 4",
        None,
    ),
    ("nodes=2 ntasks=3", "srun torchrun --nnodes 2 --nproc_per_node 4", "error"),
    ("nodes=2", "srun torchrun --nnodes 2 --node_rank $SLURM_NODEID", "error"),
    ("nodes=2", "srun torchrun --nnodes 2 --node_rank ${RANK:-0}", "warning"),
    ("nodes=2", "srun torchrun --nnodes 2 --node_rank $SLURM_NODEID --rdzv_backend c10d", None),
    ("nodes=2", "srun bash -c 'torchrun --nnodes 2 --node_rank $SLURM_NODEID $0'", None),
    ("nodes=2", "srun accelerate launch --multi_gpu --num_machines 2 --machine_rank $SLURM_PROCID", "error"),
    ("nodes=1 gpus-per-task=4", "srun torchrun --nproc_per_node 4", None),
    ("gres=gpu:2", "deepspeed --include localhost:0,1", None),
    ("gres=gpu:2", "deepspeed --include localhost:2", "warning"),
    ("", "deepspeed --hostfile hosts --include a:1@b", None),
    ("", "deepspeed --hostfile hosts --include a:2", "error"),
    ("", "deepspeed --hostfile hosts --exclude c", "error"),
    ("nodes=2 ntasks-per-node=4", "srun torchrun --nnodes $SLURM_NTASKS", None),
    ("nodes=1 ntasks-per-node=4", "torchrun --nproc_per_node 4", None),
    ("", "accelerate launch --multi_gpu --num_processes 1", "error"),
    ("", "accelerate launch --multi_gpu --use_deepspeed", "error"),
    ("", "accelerate launch --config_file one_id.yaml", "error"),
    ("", "accelerate launch --config_file single.yaml --num_processes 2", "warning"),
    ("", "accelerate launch --multi_gpu --num_machines 4 --num_processes 2", "error"),
    ("", "accelerate launch --multi_gpu --num_machines 2 --num_processes 3", "warning"),
    ("", "deepspeed --num_gpus 2 --include localhost:0,1", "error"),
    ("", 'deepspeed --num_gpus 2 --include "$HOSTS"', None),
    ("", "CUDA_VISIBLE_DEVICES=2,3 deepspeed --num_gpus 2", "warning"),
    ("", "CUDA_VISIBLE_DEVICES=0,1 deepspeed --num_gpus 2", None),
    ("", "CUDA_VISIBLE_DEVICES=2,3 deepspeed --include localhost:0,1", "warning"),
]


@pytest.mark.parametrize(("header", "command", "severity"), TOPOLOGY)
def test_topology(tmp_path, header, command, severity):
    assert severities(LaunchTopology, run_of(tmp_path, job(header, command))) == [severity] * bool(severity)


def test_the_process_count_is_fixed_where_it_is_set(tmp_path):
    script = "N=4\nCUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node=$N train.py\n"
    (finding,) = LaunchTopology().check_run(run_of(tmp_path, script))
    apply(finding.remedies[0])
    assert (tmp_path / "run.sh").read_text() == script.replace("N=4", "N=2")


@pytest.mark.parametrize(
    ("rule", "before", "after"),
    [
        (LaunchTopology, "accelerate launch --num_processes 1 --multi_gpu", "accelerate launch --num_processes 1"),
        (LaunchTopology, "deepspeed -i localhost:0 --num_gpus 1", "deepspeed -i localhost:0"),
        (LaunchTopology, "deepspeed --num_gpus=1 -i localhost:0", "deepspeed -i localhost:0"),
        (LauncherRefuses, "torchrun --use_env", "torchrun"),
        (LauncherRefuses, "torchrun --num_gpus=2", "torchrun --nproc_per_node=2"),
    ],
)
def test_mending_a_launchers_flag_keeps_the_script(tmp_path, rule, before, after):
    (finding,) = rule().check_run(run_of(tmp_path, f"{before} train.py a\n"))
    apply(finding.remedies[0])
    assert (tmp_path / "run.sh").read_text() == f"{after} train.py a\n"


def test_too_few_gpus_is_a_warning_where_the_script_may_not_use_them(tmp_path):
    run = run_of(tmp_path, "CUDA_VISIBLE_DEVICES=0 torchrun --nproc_per_node 2 train.py", trains=Fact())
    assert severities(LaunchTopology, run) == ["warning"]


@pytest.mark.parametrize(
    ("header", "command", "devices", "nodes", "expected"),
    [
        ("nodes=2 ntasks-per-node=1", "srun python", 8, 2, ["error"]),
        ("nodes=2 ntasks-per-node=8", "srun python", 8, 1, ["error"]),
        ("nodes=2 ntasks-per-node=2", "srun python", [0, 1], 2, []),
        ("nodes=2 ntasks-per-node=8", "srun python", -1, 2, []),
        ("nodes=1", "srun python", 8, 1, ["warning"]),
        ("nodes=1 ntasks-per-node=1 job-name=bash", "srun python", 8, 1, []),
        ("nodes=2 ntasks-per-node=1", "srun torchrun --nnodes 2 --nproc_per_node 8", 8, 2, []),
    ],
)
def test_lightning_under_slurm(tmp_path, header, command, devices, nodes, expected):
    arguments = Arguments(
        {"devices": Fact.of(devices), "num_nodes": Fact.of(nodes), "cluster_environment": Fact.of("auto")}
    )
    run = run_of(tmp_path, job(header, command), driver=Fact.of("lightning"), arguments=arguments)
    assert severities(LaunchTopology, run) == expected


@pytest.mark.parametrize(
    "facts",
    [
        {"driver": Fact.of("trainer"), "arguments": Arguments({"fsdp": Fact.of("full_shard")})},
        {"features": {"process-group": Fact.of(True)}},
    ],
)
@pytest.mark.parametrize(("launcher", "expected"), [("python", ["error"]), ("torchrun", []), ("srun python", [])])
def test_settings_that_need_a_distributed_launch(tmp_path, facts, launcher, expected):
    assert severities(LaunchTopology, run_of(tmp_path, f"{launcher} train.py", **facts)) == expected


def test_a_frameworks_refusal():
    refusals = tuple(Refusal(topic, "refused", Fact.of(True), "ValueError") for topic in ("launch", "precision"))
    assert severities(LaunchTopology, Run(refusals=refusals)) == ["error"]


def test_local_rank(tmp_path):
    run = run_of(tmp_path, "deepspeed train.py")
    (tmp_path / "train.py").write_text('add("--local-rank")')
    declared = Span(str(tmp_path / "train.py"), 1, 5, 1, 19)
    refused = Fact.of(True, Reason("the parser", declared))
    undeclared = RejectedArgument("--local_rank", None, "argparse", refused, from_launcher=True)
    (finding,) = LocalRankArgument().check_run(replace(run, rejected=(undeclared,)))
    assert (finding.severity, finding.span, finding.remedies[0].safe) == ("error", declared, False)
    apply(finding.remedies[0])
    assert (tmp_path / "run.sh").read_text() == "deepspeed --no_local_rank train.py"
    misspelt = replace(undeclared, accepted=("--local-rank",))
    assert [found.remedies for found in LocalRankArgument().check_run(replace(run, rejected=(misspelt,)))] == [()]
    others = (replace(undeclared, from_launcher=False), replace(undeclared, rejected=Fact.maybe(True, "version")))
    assert severities(LocalRankArgument, replace(run, rejected=others)) == ["warning"]


BREAKS = {
    "space": ("--a \\ \n  --b 1", "\\ "),
    "space after a word": ("--a\\ \n  --b 1", "\\ "),
    "comment after the backslash": ("--a \\ # why not\n  --b 1", "\\ # why not"),
    "comment after two spaces": ("--a \\  # why\n  --b 1", "\\  # why"),
    "comment before the backslash": ("--a # why \\\n  --b 1", "# why \\"),
    "comment line": ("--a \\\n  # --c \\\n  # it's off\n  --b 1", "# --c \\"),
    "blank line": ("--a \\\n\n  --b 1", "\\"),
    "missing backslash": ("--a\n  --b \\\n  1", "--a"),
    "crlf": ("--a \\\r\n  --b 1\r", "\\"),
}


@needs_bash
@pytest.mark.parametrize(("flags", "blamed"), BREAKS.values(), ids=BREAKS)
def test_bash_loses_the_flags_until_the_break_is_fixed(tmp_path, flags, blamed):
    (finding,) = BrokenContinuation().check_run(run_of(tmp_path, f"python train.py {flags}\n"))
    assert (finding.severity, text_at(finding.span), finding.symptom) == ("error", blamed, "--b: command not found")
    assert "--b" not in bash_arguments(tmp_path)[0]
    apply(finding.remedies[0])
    assert bash_arguments(tmp_path) == [["--a", "--b", "1"]]


@pytest.mark.parametrize(
    "flags",
    [
        "--a \\\n",
        "--a \\\n\necho done",
        "--a \\\n  # --b \\\n  # --c",
        "--a \\\n  `# --c` \\\n  --b",
        "--a\n\n  --spare 1",
        "--a my\\ file '\\ '",
        "--a\r\necho done\r",
        "--a \\\n\n$NEXT step",
    ],
)
def test_nothing_is_lost(tmp_path, flags):
    assert severities(BrokenContinuation, run_of(tmp_path, f"python train.py {flags}\n")) == []


def test_a_space_after_the_last_backslash_is_a_warning(tmp_path):
    assert severities(BrokenContinuation, run_of(tmp_path, "python train.py --a \\ \necho done")) == ["warning"]


@pytest.mark.parametrize("gap", ["\\ ", "\\ # two GPUs", "\\\n  # --standalone \\"])
def test_a_break_before_the_script(tmp_path, gap):
    (launch,) = find(tmp_path, f"torchrun --nproc_per_node 2 {gap}\n  train.py --a\n  --b\n").launches
    assert [[word.text for word in found.lost] for found in launch.breaks] == [["train.py", "--a"], ["--b"]]
