"""The launchers' tables and TL407, against the real launchers' own parsers and config readers."""

import json
import shlex
import subprocess

import pytest

from support import cpu_stack
from support.shell_project import launch_of
from trainlint.knowledge.launchers import parsers, releases_of
from trainlint.model import Run, Version, Versions
from trainlint_rules.launch.launcher_refuses import LauncherRefuses

PINS = {"torch": "2.13.0", "accelerate": "1.10.1", "deepspeed": cpu_stack.FIXED_DEEPSPEED}
VERSIONS = Versions({name: Version.exactly(name, text) for name, text in PINS.items()})
CONFIG = "distributed_type: MULTI_GPU\nnum_processes: 2\n"
FILES = {
    "good.yaml": CONFIG + "gpu_ids: 0,1\nmixed_precision: 'no'\n",
    "plain.yaml": "distributed_type: 'NO'\n",
    "bare.yaml": "distributed_type: NO\n",
    "untyped.yaml": "num_processes: 2\n",
    "lower.yaml": CONFIG.lower(),
    "uncounted.yaml": "distributed_type: FSDP\n",
    "listed.yaml": CONFIG + "gpu_ids: [0, 1]\n",
    "no.yaml": CONFIG + "mixed_precision: no\n",
    "hosts": "# two\na slots=2\n\nb slots=2 # spare\n",
    "bare_hosts": "a slots=2\nb\n",
    "same_hosts": "a slots=2\na slots=2\n",
}
STARTS = [
    "torchrun --nproc-per-node=2 --stand -r 3 train.py --lr 1 --use_env --node_rank 1",
    "torchrun -- train.py --r 16",
    "python -m torch.distributed.launch --use_env train.py",
    "accelerate launch --num-processes 2 --mixed_precision no train.py --num 1",
    "accelerate launch --config_file good.yaml train.py",
    "accelerate launch --config_file plain.yaml train.py",
    "accelerate launch --config_file uncounted.yaml --num_processes 2 train.py",
    "accelerate launch --config_file listed.yaml --gpu_ids 0,1 train.py",
    "accelerate launch --config_file no.yaml --mixed_precision fp16 train.py",
    "deepspeed -H hosts --num_accelerators -1 --launcher_args '-a 1 -b 2' train.py",
]
REFUSED = [
    "torchrun --use_env train.py",
    "torchrun --num_gpus 2 train.py",
    "torchrun --no 2 train.py",
    "torchrun --master_port high train.py",
    "accelerate launch --nproc_per_node 2 train.py",
    "accelerate launch --num_proc 2 train.py",
    "accelerate launch --mixed_precision bfloat16 train.py",
    *(
        f"accelerate launch --config_file {name}.yaml train.py"
        for name in ["bare", "untyped", "lower", "uncounted", "listed", "no"]
    ),
    "deepspeed --num_gpus 0,1 train.py",
    "deepspeed --deepspeed ds.json train.py",
    "deepspeed --hostfile bare_hosts train.py",
    "deepspeed --hostfile same_hosts train.py",
]
# It goes as far as each launcher does before it starts a process.
DRIVER = """
import argparse, json, sys
from accelerate.commands import launch as accelerate
from accelerate.utils.launch import prepare_simple_launcher_cmd_env
from deepspeed.launcher import runner
from torch.distributed import launch, run

flags, parse = {}, argparse.ArgumentParser.parse_args

def recording(parser, *args, **keywords):
    flags[name] = {spelling: action.nargs == 0 for spelling, action in parser._option_string_actions.items()}
    return parse(parser, *args, **keywords)

argparse.ArgumentParser.parse_args = recording
starts = []
for words in json.loads(sys.argv[1]):
    name = words[2] if words[0] == "python" else words[0]
    try:
        if name == "accelerate":
            arguments = accelerate._validate_launch_command(accelerate.launch_command_parser().parse_args(words[2:]))[0]
            prepare_simple_launcher_cmd_env(arguments)
        elif name == "deepspeed":
            runner.fetch_hostfile(runner.parse_args(words[1:]).hostfile)
        else:
            run.parse_args(words[1:]) if name == "torchrun" else launch.parse_args(words[3:])
        starts.append(True)
    except (SystemExit, ValueError, AttributeError):
        starts.append(False)
print(json.dumps([starts, flags]))
"""


def findings(folder, command, versions=VERSIONS):
    launch = launch_of(folder, command, FILES)
    return list(LauncherRefuses().check_run(Run(launch.span, launch, versions=versions)))


@pytest.mark.parametrize("command", STARTS + REFUSED)
def test_verdict(tmp_path, command):
    assert [finding.severity for finding in findings(tmp_path, command)] == ["error"] * (command in REFUSED)


@pytest.mark.parametrize(
    ("torch", "command", "severities"),
    [
        ("1.13.1", "torchrun --nproc-per-node 2 train.py", ["error"]),
        (None, "torchrun --nproc-per-node 2 train.py", []),
        (None, "torchrun --use_env train.py", ["warning"]),
        ("99.0", "torchrun --novelty 1 train.py", ["warning"]),
        ("2.13.0", "torchrun train.py --r 16", ["warning"]),
        ("2.13.0", "torchrun --master_port <port> --$X train.py", []),
    ],
)
def test_the_release_decides(tmp_path, torch, command, severities):
    versions = Versions({"torch": Version.exactly("torch", torch)} if torch else {})
    assert [finding.severity for finding in findings(tmp_path, command, versions)] == severities


@pytest.mark.stack
def test_the_real_launchers_agree(tmp_path):
    launch_of(tmp_path, STARTS[0], FILES)
    commands = json.dumps([shlex.split(command) for command in STARTS + REFUSED])
    environment = cpu_stack.environment(PINS["deepspeed"]) | {"HF_HOME": str(tmp_path)}
    printed = subprocess.check_output([cpu_stack.python(), "-c", DRIVER, commands], cwd=tmp_path, env=environment)
    starts, flags = json.loads(printed.splitlines()[-1])
    assert [command for command, started in zip(STARTS + REFUSED, starts, strict=True) if started] == STARTS
    assert len(flags) == 4
    for launcher, real in flags.items():
        (parser,) = parsers(launcher, releases_of(launcher, VERSIONS))
        assert {spelling: flag.takes is None for spelling, flag in parser.flags.items()} == real
