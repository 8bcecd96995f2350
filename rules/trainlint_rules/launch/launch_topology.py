from collections.abc import Iterator

from trainlint.model import Finding, Launch, Obstacle, Rule, Run, Signature
from trainlint_rules._refusals import refusal_findings
from trainlint_rules.launch import _script_topology, _topology
from trainlint_rules.launch._faults import obstacles, report_faults


class LaunchTopology(Rule):
    """Processes, nodes, GPUs and SLURM's allocation disagree, or a distributed setting has no distributed launch.

    Such a job fails as it starts, or waits for peers until its time is up. The rule finds:

    - more processes on a node than `CUDA_VISIBLE_DEVICES` lists or SLURM allocates;
    - a launcher that expects another number of nodes than the job has, or that `srun` starts several times on a node;
    - flags that `accelerate launch` or `deepspeed` refuses together, or that make it ignore a setting;
    - Lightning's `devices` or `num_nodes` differing from SLURM's tasks or nodes, or `--ntasks` without
      `--ntasks-per-node`;
    - `--include` of a GPU or host that the job lacks, and accelerate's DeepSpeed on several nodes with no hostfile;
    - FSDP, `init_process_group`, `os.environ["LOCAL_RANK"]`, or DeepSpeed in LLaMA-Factory or ms-swift, with no
      distributed launch;
    - `device_map="auto"` under DDP, and a node rank that the node count does not allow or that every node is given.

    ## Example

    ```sh
    CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node 4 train.py
    ```

    ## Remedy

    Start one process for each GPU. Under `srun`, ask for one task a node with `torchrun` or `accelerate`, and one task
    a GPU with Lightning.

    ## Fix safety

    Unsafe: the process count sets the global batch size.

    ## Source

    `commands/launch.py` in accelerate 0.18 to 1.16, `launcher/runner.py` in DeepSpeed 0.8 and 0.19.3,
    `SLURMEnvironment` in Lightning 2.3, and `Trainer` in transformers 4.28 to 5.27. `srun` is as in Slurm 22.05.
    A process group with no launcher was run on a CPU, on torch 2.13.0.
    """

    code = "TL401"
    name = "launch-topology"
    evidence = "cpu"
    signatures = (
        Signature(r"invalid device ordinal|Duplicate GPU detected"),
        Signature(r"server socket has failed to listen"),
        Signature(r"environment variable (RANK|WORLD_SIZE|MASTER_ADDR) expected, but not set"),
        Signature(r"KeyError: '((LOCAL_)?RANK|WORLD_SIZE)'"),
        Signature(r"loaded with `device_map='auto'` in any distributed mode"),
        Signature(r"Using fsdp only works in distributed training"),
        Signature(r"in Lightning, but the number of (tasks per node|nodes) configured in SLURM"),
        Signature(r"in your SLURM bash script, but this variable is not supported"),
        Signature(r"No slot '\d+' specified on host|Hostname '.*' not found in hostfile"),
        Signature(r"at least 2 processes to use `--multi_gpu`|You can only use one of `--cpu`|Less than two GPU ids"),
        Signature(r"Cannot specify num_nodes/gpus with include/exclude|include_str and exclude_str are mutually"),
        Signature(r"DeepSpeed is not compatible with", r"n_gpu: \d+, local_world_size"),
        Signature(r"Please use `FORCE_TORCHRUN=1`|Please launch distributed training with"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        yield from refusal_findings(self, run, "launch")
        yield from report_faults(self, _faults(run, run.launch) if run.launch else ())


def _faults(run: Run, launch: Launch) -> Iterator[Obstacle]:
    # A launcher that refuses its flags gets no further.
    refused = [*_topology.exclusive_flags(launch)]
    yield from refused[:1]
    if not refused:
        yield from obstacles(run, "topology")
        yield from _topology.accelerate_counts(launch)
        yield from _topology.too_few_gpus(run, launch)
        yield from _topology.nodes_against_slurm(launch)
        yield from _topology.several_launchers(launch)
        yield from _topology.ignored_visible_devices(launch)
        yield from _script_topology.lightning_against_slurm(run, launch)
        yield from _script_topology.spread_model(run)
        yield from _script_topology.lightning_devices(run)
        yield from _script_topology.hidden_devices(run)
        yield from _topology.node_ranks(launch)
        # A command that is cut short may have lost the flags that would make it distributed.
        if not any(found.lost for found in launch.breaks):
            yield from _script_topology.no_distributed_launch(run)
