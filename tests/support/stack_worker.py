"""Runs projects on the CPU stack. `real_runs` starts it with the stack's interpreter.

Importing the libraries takes far longer than training a tiny model, so it imports them once and forks the ranks of each
project. It reads one request a line, and prints the folder of results when that run has ended.
"""

import json
import os
import runpy
import signal
import socket
import sys
import traceback
from pathlib import Path

import accelerate.commands.launch as accelerate_launch
import deepspeed.launcher.runner
import peft  # noqa: F401
import torch
import torch._dynamo
import torch.distributed.run
import transformers.training_args
from accelerate.state import AcceleratorState, DistributedType, PartialState
from safetensors.torch import save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import LlamaConfig, LlamaForCausalLM, Trainer  # noqa: F401

RANK_SECONDS = 240


def allow_the_cpu():
    """Lift the libraries' checks for a GPU. Nothing here changes what they compute."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for a minute
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    initialize = AcceleratorState.__init__

    def initialize_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            for shared in (state, PartialState()):
                # FSDP tells "cpu" from accelerate's "cpu:0".
                shared.distributed_type, shared.device = DistributedType.FSDP, torch.device("cpu")
            if state._mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state._mixed_precision)

    AcceleratorState.__init__ = initialize_with_fsdp


def read_launch(command):
    """The number of ranks (0 without a launcher), the script's command line and its variables, by the real parsers."""
    program, *words = command
    if program == "torchrun":
        args = torch.distributed.run.parse_args(words)
        return int(args.nproc_per_node), [args.training_script, *args.training_script_args], {}
    if program == "deepspeed":
        args = deepspeed.launcher.runner.parse_args(words)
        return args.num_gpus, [args.user_script, "--local_rank={rank}", *args.user_args], {}
    if program == "accelerate":
        given = accelerate_launch.launch_command_parser().parse_args(words[1:])
        args, defaults, precision_in_file = accelerate_launch._validate_launch_command(given)
        fields = [*defaults.deepspeed_config, *["mixed_precision"] * precision_in_file]
        args.deepspeed_fields_from_accelerate_config = ",".join(fields)
        variables = accelerate_launch.prepare_deepspeed_cmd_env(args)[1]
        return args.num_processes, [args.training_script, *args.training_script_args], variables
    return 0, words, {}


class Weights:
    """Compares this rank's part of each trainable weight before the first optimizer step and at the end."""

    def __init__(self):
        self.model, self.before, self.steps, self.backward_passes = None, {}, 0, 0
        self.handle = torch.nn.modules.module.register_module_forward_pre_hook(self.first_call)
        register_optimizer_step_pre_hook(self.step)
        backward = torch.Tensor.backward

        def counted_backward(*args, **kwargs):
            self.backward_passes += 1
            return backward(*args, **kwargs)

        torch.Tensor.backward = counted_backward

    def first_call(self, module, _inputs):
        self.model = module
        self.handle.remove()

    def step(self, *_):
        self.before = self.before or self.parts()
        self.steps += 1

    def parts(self):
        weights = [(name, weight) for name, weight in self.model.named_parameters() if weight.requires_grad]
        parts = {name: getattr(weight, "ds_tensor", weight).detach() for name, weight in weights}
        return {name: (part.to_local() if hasattr(part, "to_local") else part).clone() for name, part in parts.items()}

    def report(self, finished):
        after = self.parts() if finished and self.steps else {}
        unchanged = [name for name, part in after.items() if torch.equal(part, self.before[name])]
        return {"steps": self.steps, "backward_passes": self.backward_passes, "unchanged": unchanged}


def run_rank(rank, argv, variables, results):
    log = os.open(results / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    signal.alarm(RANK_SECONDS)
    os.environ.update(variables)
    sys.argv = [word.replace("{rank}", str(rank)) for word in argv]
    sys.path[0] = os.getcwd()
    torch.manual_seed(0)
    weights, error = Weights(), ""
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException as raised:
        traceback.print_exc()
        error = "".join(traceback.format_exception_only(raised))
    sys.stdout.flush()
    sys.stderr.flush()
    (results / f"{rank}.json").write_text(json.dumps({"error": error, **weights.report(finished=not error)}))
    if not error and torch.distributed.is_initialized():
        torch.distributed.barrier()  # a rank that exits closes sockets that the others may still read


def fork(function, *arguments):
    if pid := os.fork():
        return pid
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_project(folder, command, results):
    os.chdir(folder)
    for path in Path().glob("*/config.json"):
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(**json.loads(path.read_text())))
        save_file(model.state_dict(), path.with_name("model.safetensors"), metadata={"format": "pt"})
    ranks, argv, variables = read_launch(command)
    port, pids = free_port(), []
    for rank in range(ranks or 1):
        if ranks:
            variables = {**variables, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            variables |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
            variables |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"], str(ranks))
        pids.append(fork(run_rank, rank, argv, variables, results))
    for pid in pids:
        os.waitpid(pid, 0)


def serve():
    allow_the_cpu()
    for line in sys.stdin:
        request = json.loads(line)
        results = Path(request["results"])
        sys.stdout.flush()
        os.waitpid(fork(run_project, request["folder"], request["command"], results), 0)
        print(f"\n{request['results']}", flush=True)


if __name__ == "__main__":
    serve()
