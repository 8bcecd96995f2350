"""The ways in which a launch's counts and switches can disagree."""

import math
from collections.abc import Iterator

from trainlint.knowledge.tables import load
from trainlint.model import Launch, Obstacle, Reason, Run, Truth, Word
from trainlint_rules.launch._faults import remove_flag, set_count


def too_few_gpus(run: Run, launch: Launch) -> Iterator[Obstacle]:
    local, gpus = launch.local_processes, launch.visible_gpus
    if local.value is None or not gpus.value or local.value <= gpus.value:
        return
    # Processes can share a GPU over gloo, and a script that does not train may never use one.
    shares = run.arguments["ddp_backend"].is_("gloo") is Truth.YES or run.arguments["use_cpu"].holds is Truth.YES
    if shares or run.uses("gloo").holds >= Truth.MAYBE:
        return
    certain = run.trains.holds is Truth.YES or launch.tool is not None
    yield Obstacle(
        f"{local.value} processes on a node",
        f"fail to share {_plural(gpus.value, 'GPU')}",
        (
            *local.labelled(f"{local.value} processes start on each node"),
            *gpus.labelled(f"it has {_plural(gpus.value, 'GPU')}"),
        ),
        "start one process for each GPU",
        "RuntimeError: CUDA error: invalid device ordinal",
        set_count(local, "the process count", gpus.value),
        "" if certain else "whether each process takes a GPU of its own",
    )


def nodes_against_slurm(launch: Launch) -> Iterator[Obstacle]:
    slurm, nodes = launch.slurm, launch.nodes
    if not slurm or launch.launcher in ("python", "mpirun") or nodes.value is None or slurm.nodes.value is None:
        return
    # Without a `--nodes` line, the count is likely to be given to sbatch itself.
    if "nodes" not in slurm.options or (slurm.srun and nodes.value == slurm.tasks.value):
        return
    # One run's nodes may be started in separate steps, each with `srun --nodes=1`.
    if "nodes" in slurm.step_options and nodes.value > slurm.nodes.value:
        return
    given, wanted = _plural(slurm.nodes.value, "node"), _plural(nodes.value, "node")
    reasons = (*nodes.labelled(f"the launcher expects {wanted}"), *slurm.nodes.labelled(f"SLURM gives it {given}"))
    remedy = set_count(nodes, "the launcher's node count", slurm.nodes.value)
    advice = "give the launcher SLURM's node count, `$SLURM_NNODES`"
    if nodes.value > slurm.nodes.value:
        yield Obstacle("the launcher", f"wait for {wanted}, and the job has {given}", reasons, advice, "", remedy)
    elif nodes.value < slurm.nodes.value and slurm.srun and slurm.tasks.value != 1:
        outcome = f"not train together, since the launcher expects {nodes.value}"
        yield Obstacle(f"the job's {given}", outcome, reasons, advice, "", remedy, "whether separate runs are intended")
    elif nodes.value > 1 and not slurm.srun and launch.launcher.startswith("torch"):
        outcome = "wait for ever: without `srun` it starts on the first node only"
        doubt = "whether something else starts the other nodes"
        yield Obstacle("the launcher", outcome, reasons, "put `srun` before it", doubt=doubt)


def node_ranks(launch: Launch) -> Iterator[Obstacle]:
    """A static rendezvous needs each rank from 0 up, once."""
    word, settings = launch.options.get("node_rank") or launch.options.get("machine_rank"), launch.accelerate
    backend = (
        settings.fact("rdzv_backend").value if settings else launch.options.get("rdzv_backend", Word("static")).text
    )
    is_static = backend == "static" or (settings is not None and settings.get("rdzv_backend") is None)
    is_static = is_static and "standalone" not in launch.options and "PET_RDZV_BACKEND" not in launch.env
    nodes, slurm = launch.nodes.value or 0, launch.slurm
    if not (word and word.text and word.text.isdecimal() and nodes > 1 and is_static):
        return
    reasons = (Reason("this node's rank", word.span), *word.via, *launch.nodes.labelled("the node count"))
    if int(word.text) >= nodes:
        outcome = f"wait for ever: {nodes} nodes have ranks 0 to {nodes - 1}, not {word.text}"
        doubt = "whether the file is edited for each node"
        yield Obstacle("the launcher", outcome, reasons, "number the nodes from 0", doubt=doubt)
    elif slurm and slurm.srun and slurm.nodes.value == nodes and launch.launcher != "deepspeed":
        yield Obstacle(
            "the launchers",
            f"wait for ever: every node is given rank {word.text}",
            (*reasons, Reason("the rank is settled before this starts the nodes", slurm.srun)),
            "let each node expand its own rank: `srun bash -c '... $SLURM_NODEID ...'`, in single quotes",
            doubt="whether the cluster sets another rank" if word.literal and word.literal != word.span else "",
        )


def several_launchers(launch: Launch) -> Iterator[Obstacle]:
    slurm, local = launch.slurm, launch.local_processes
    is_launcher = launch.launcher not in ("python", "mpirun") and launch.distributed.holds is Truth.YES
    if not (slurm and slurm.srun and is_launcher) or local.value == 1:
        return
    tasks, where = slurm.tasks_per_node, "each node"
    remedy = set_count(tasks, "the tasks on each node", 1)
    if not tasks.known and (nodes := slurm.nodes.value):
        # However SLURM spreads them, some node gets this many.
        tasks, where = slurm.tasks.map(lambda count: math.ceil(count / nodes)), "a node"
        remedy = set_count(slurm.tasks, "the tasks", nodes)
    if tasks.value is None or tasks.value < 2 or launch.nodes.value == slurm.tasks.value is not None:
        return
    gpus = slurm.gpus_per_node.value
    certain = launch.nodes.known and local.value is not None and (gpus is None or local.value * tasks.value > gpus)
    is_ignored = "ntasks-per-node" in slurm.step_options and "ntasks" not in slurm.step_options
    yield Obstacle(
        "srun",
        f"start {tasks.value} launchers on {where}, which collide on ports and GPUs",
        (*tasks.labelled(f"{tasks.value} tasks run on {where}"), Reason("each task runs the launcher", slurm.srun)),
        "give srun `--ntasks=$SLURM_NNODES` too: it ignores an `--ntasks-per-node` that contradicts the job's total"
        if is_ignored
        else "ask for one task on each node: `--ntasks-per-node=1`",
        "RuntimeError: The server socket has failed to listen on any local network address.",
        remedy,
        "" if certain else "whether each launcher is given its own port and GPUs",
    )


def exclusive_flags(launch: Launch) -> Iterator[Obstacle]:
    refusals = load("commands")["exclusive flags"].get(launch.launcher, {})
    for names, error in ((pair, error) for error, pairs in refusals.items() for pair in pairs):
        words = [launch.options[name] for name in names if name in launch.options]
        if len(words) == len(names) and all((word.text or word.prefix) not in ("", "-1") for word in words):
            yield Obstacle(
                launch.launcher,
                f"refuse --{names[0]} together with --{names[1]}",
                tuple(Reason(f"--{name} is given here", word.span) for name, word in zip(names, words, strict=True)),
                "keep one of the two",
                f"ValueError: {error}",
                remove_flag(launch, names[0], words[0]),
            )


def ignored_visible_devices(launch: Launch) -> Iterator[Obstacle]:
    """The launcher deletes the variable if a flag chooses GPUs too. That matters where the two name different ones."""
    visible = launch.env.get("CUDA_VISIBLE_DEVICES")
    if launch.launcher != "deepspeed" or "hostfile" in launch.options or not visible or not visible.text:
        return
    name = next((name for name in ("include", "num_gpus") if name in launch.options), None)
    count = launch.local_processes.value
    if name is None or count is None or launch.nodes.value != 1:
        return
    word = launch.options[name]
    used = (word.text or "").partition(":")[2].split(",") if name == "include" else map(str, range(min(count, 64)))
    if hidden := sorted(set(used) - {device.strip() for device in visible.text.split(",")}):
        yield Obstacle(
            "deepspeed",
            f"ignore CUDA_VISIBLE_DEVICES and use GPU {', '.join(hidden)}",
            (Reason(f"--{name} chooses the GPUs", word.span), Reason("this is ignored", visible.span)),
            f"choose the GPUs in one way only: `--include localhost:{visible.text}`",
            stops=False,
        )


def accelerate_counts(launch: Launch) -> Iterator[Obstacle]:
    settings, processes, nodes = launch.accelerate, launch.processes, launch.nodes
    if settings is None:
        return
    switch, asked = launch.options.get("multi_gpu"), launch.options.get("num_processes")
    kind = settings.fact("distributed_type")
    if switch and asked and asked.text in ("0", "1"):
        yield Obstacle(
            "accelerate",
            "refuse --multi_gpu with fewer than two processes",
            (Reason("several GPUs are asked for", switch.span), Reason("the process count", asked.span), *asked.via),
            "remove `--multi_gpu`, or start two processes or more",
            "ValueError: You need to use at least 2 processes to use `--multi_gpu`.",
            remove_flag(launch, "multi_gpu", switch),
        )
    elif kind.value == "MULTI_GPU" and launch.accelerate_file and nodes.value == 1 and _one_gpu_id(launch):
        yield Obstacle(
            "accelerate",
            "refuse a multi-GPU run with one GPU id",
            (*launch.visible_gpus.labelled("one GPU is listed"), *kind.labelled("several GPUs are asked for")),
            "list two GPUs or more in `gpu_ids`, or set `distributed_type: 'NO'`",
            "ValueError: Less than two GPU ids were configured and tried to run on multiple GPUs.",
        )
    elif (
        kind.value == "NO"
        and processes.value == 1
        and asked
        and asked.text not in (None, "1")
        and "cpu" not in launch.options
    ):
        yield Obstacle(
            "accelerate",
            f"start one process, not {asked.text}",
            (*kind.labelled("the run is not distributed"), Reason("this is ignored", asked.span)),
            "add `--multi_gpu`",
            stops=False,
        )
    elif processes.value and nodes.value and processes.value % nodes.value:
        each = processes.value // nodes.value
        yield Obstacle(
            "accelerate",
            f"start {each} processes on each of {nodes.value} machines, not {processes.value} in all",
            (*processes.labelled("this counts the processes of all machines"), *nodes.labelled("the machine count")),
            "set `num_processes` to the number of GPUs on all machines together",
            stops=not each,
        )


def _one_gpu_id(launch: Launch) -> bool:
    ids = launch.accelerate.fact("gpu_ids").value if launch.accelerate else None
    return isinstance(ids, str | int) and str(ids).isdecimal()


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)
