"""The ways in which a script can disagree with how it is launched."""

from collections.abc import Iterator

from trainlint.model import Fact, Launch, Obstacle, Run, Truth
from trainlint_rules.launch._faults import set_count


def hidden_devices(run: Run) -> Iterator[Obstacle]:
    hidden = run.uses("too-few-devices")
    if hidden.holds is Truth.YES and run.trains.holds is Truth.YES:
        yield Obstacle(
            "some processes",
            "have no GPU: the script sets CUDA_VISIBLE_DEVICES to fewer than the launch needs",
            (*hidden.reasons, *run.processes.labelled("this many processes start")),
            "choose the GPUs in the launch command alone",
            "RuntimeError: CUDA error: invalid device ordinal",
            doubt="whether CUDA has started before the variable is set",
        )


def lightning_devices(run: Run) -> Iterator[Obstacle]:
    """`_sanitize_gpu_ids` in Lightning's device_parser.py."""
    devices, gpus = run.arguments["devices"], run.launch.visible_gpus if run.launch else Fact()
    on_gpus = run.driver.value == "lightning" and run.arguments["accelerator"].is_("gpu", "cuda") is Truth.YES
    if on_gpus and type(devices.value) is int and gpus.value and devices.value > gpus.value:
        is_bound = run.launch is not None and run.launch.slurm is not None and run.launch.slurm.gpus_per_task == gpus
        yield Obstacle(
            "Lightning",
            f"ask for {devices.value} GPUs, and find {gpus.value}",
            (*devices.labelled(f"{devices.value} are asked for"), *gpus.labelled(f"{gpus.value} are visible")),
            "ask for `--gpus-per-node`: `--gpus-per-task` hides a node's other GPUs from each task"
            if is_bound
            else "ask for as many as are visible",
            "MisconfigurationException: You requested gpu: [...] But your machine only has: [...]",
            None if is_bound else set_count(devices, "`devices`", gpus.value),
        )


def lightning_against_slurm(run: Run, launch: Launch) -> Iterator[Obstacle]:
    """`SLURMEnvironment`. Before Lightning 2.1, a count that differs hangs or idles GPUs instead of raising."""
    slurm, leaves = launch.slurm, run.arguments["cluster_environment"].is_("own")
    if not slurm or launch.launcher != "python" or run.driver.value != "lightning" or leaves is Truth.YES:
        return
    name = slurm.options.get("job-name")
    if name and name.text in ("bash", "interactive"):
        return
    doubt = "" if leaves is Truth.NO else "whether a plugin replaces Lightning's SLURM environment"
    per_node = "ntasks-per-node" in slurm.options or "SLURM_NTASKS_PER_NODE" in launch.env
    is_old = any(run.versions[library].below("1.8") is Truth.YES for library in ("lightning", "pytorch-lightning"))
    tasks = slurm.tasks.value or 0
    if "ntasks" in slurm.options and tasks > 1 and not (per_node or is_old or run.arguments["ntasks_per_node"].value):
        yield Obstacle(
            "Lightning",
            "refuse SLURM's --ntasks without --ntasks-per-node",
            (*slurm.tasks.labelled("SLURM's count of tasks"), *run.driver.reasons),
            "ask for `--ntasks-per-node` instead, with one task for each GPU",
            f"RuntimeError: You set `--ntasks={tasks}` in your SLURM bash script, but this variable is not supported.",
            doubt=doubt,
        )
        return
    devices = run.arguments["devices"].map(lambda value: len(value) if isinstance(value, list | tuple) else value)
    nodes = run.arguments["num_nodes"]
    if not slurm.srun or not any(type(fact.value) is int and fact.value > 1 for fact in (devices, nodes)):
        return
    for fact, argument, option, given in (
        (devices, "devices", "ntasks-per-node", slurm.tasks_per_node),
        (nodes, "num_nodes", "nodes", slurm.nodes),
    ):
        count = fact.value
        if type(count) is not int or count < 1 or given.value in (None, count):
            continue
        what = "tasks per node" if fact is devices else "nodes"
        yield Obstacle(
            "Lightning",
            f"fail to start: `{argument}` is {count}, and SLURM's --{option} is {given.value}",
            (*given.labelled(f"SLURM's count of {what}"), *fact.labelled(f"Lightning expects {count}")),
            f"set `--{option}={count}`: Lightning needs one SLURM task for each GPU",
            f"ValueError: You set `{argument}={count}` in Lightning, but the number of {what} configured in SLURM "
            f"`--{option}={given.value}` does not match.",
            set_count(given, f"`--{option}`", count),
            doubt if option in slurm.options else f"whether sbatch is given --{option}",
        )


def spread_model(run: Run) -> Iterator[Obstacle]:
    """accelerate 1.10.1 refuses it in `prepare`, if the map has put the model on more than one device."""
    spread = run.uses("spread-model")
    several = run.sharding.value == "ddp" and (run.processes.value or 0) > 1
    if several and spread.holds is Truth.YES and run.driver.value in ("trainer", "accelerate"):
        yield Obstacle(
            "the run",
            "stop at start-up: every process spreads the model over all GPUs",
            (*spread.labelled("this spreads the model"), *run.processes.labelled("several processes start")),
            'pass `device_map={"": local_rank}`, or start one process',
            "ValueError: You can't train a model that has been loaded with `device_map='auto'` in any distributed mode",
            doubt="whether the model ends up on more than one GPU",
        )


def no_distributed_launch(run: Run) -> Iterator[Obstacle]:
    if run.distributed.holds is not Truth.NO:
        return
    plain, advice = (
        run.distributed.labelled("this starts one plain process"),
        "launch it with `torchrun`, even on one GPU",
    )
    one_gpu = run.launch is not None and run.launch.visible_gpus.value == 1
    fsdp, group = run.arguments["fsdp"], run.uses("process-group")
    if run.driver.value == "trainer" and fsdp.holds is Truth.YES:
        on_tpu = run.arguments["fsdp_config"].test(lambda config: isinstance(config, dict) and config.get("xla"))
        if on_tpu < Truth.MAYBE:
            yield Obstacle(
                "Trainer",
                "refuse FSDP without a distributed launch",
                (*plain, *fsdp.labelled("FSDP is asked for")),
                advice,
                "ValueError: Using fsdp only works in distributed training.",
            )
    elif (variable := run.uses("rank-variable")).holds is Truth.YES and run.trains.holds is Truth.YES:
        yield Obstacle(
            "the script",
            "not find its rank, since no launcher sets it",
            (*plain, *variable.reasons),
            advice,
            "KeyError: 'LOCAL_RANK'",
        )
    elif group.holds is Truth.YES:
        yield Obstacle(
            "`init_process_group`",
            "not find its rank, since no launcher sets it",
            (*plain, *group.labelled("the rank is read from the environment")),
            advice,
            "ValueError: Error initializing torch.distributed using env:// rendezvous: environment variable RANK "
            "expected, but not set",
        )
    elif run.uses("deepspeed-without-ranks").holds is Truth.YES and run.framework in (None, "trl") and not one_gpu:
        yield Obstacle(
            "DeepSpeed",
            "fail to start, or use one GPU only: no launcher gives it a rank",
            (*plain, *run.sharding.labelled("DeepSpeed is asked for")),
            advice,
            "ModuleNotFoundError: No module named 'mpi4py'",
            doubt="whether mpi4py is installed and one GPU is intended",
        )
