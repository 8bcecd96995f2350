"""The ways in which a launch's counts and switches can disagree."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from trainlint.model import Fact, Launch, Reason, Remedy, RemoveKey, Run, Severity, Truth
from trainlint_rules._step import rewrite

EXCLUSIVE_FLAGS = {
    "accelerate": [
        (pair, "You can only use one of `--cpu`, `--multi_gpu`, `--tpu`, `--use_deepspeed`, `--use_fsdp` at a time.")
        for pair in combinations(("multi_gpu", "cpu", "tpu", "use_deepspeed", "use_fsdp"), 2)
    ],
    "deepspeed": [
        (("include", "exclude"), "include_str and exclude_str are mutually exclusive."),
        *(
            ((count, chooser), "Cannot specify num_nodes/gpus with include/exclude")
            for count in ("num_gpus", "num_nodes")
            for chooser in ("include", "exclude")
        ),
    ],
}


@dataclass(frozen=True)
class Fault:
    severity: Severity
    message: str
    reasons: tuple[Reason, ...]
    help: str
    symptom: str = ""
    remedy: Remedy | None = None
    unknown: str = ""


def set_count(fact: Fact[object], what: str, count: int) -> Remedy:
    return Remedy(f"set {what} to {count}", rewrite(fact, count))


def too_few_gpus(run: Run, launch: Launch) -> Iterator[Fault]:
    local, gpus = launch.local_processes, launch.visible_gpus
    if local.value is None or not gpus.value or local.value <= gpus.value:
        return
    # Processes can share a GPU over gloo, and a script that does not train may never use one.
    shares = run.arguments["ddp_backend"].is_("gloo") is Truth.YES or run.arguments["use_cpu"].holds is Truth.YES
    if shares or run.uses("gloo").holds >= Truth.MAYBE:
        return
    certain = run.trains.holds is Truth.YES or launch.tool is not None
    yield Fault(
        "error" if certain else "warning",
        f"{local.value} processes on a node {'will' if certain else 'may'} fail to share {_plural(gpus.value, 'GPU')}",
        (
            *local.labelled(f"{local.value} processes start on each node"),
            *gpus.labelled(f"it has {_plural(gpus.value, 'GPU')}"),
        ),
        "start one process for each GPU",
        "RuntimeError: CUDA error: invalid device ordinal",
        set_count(local, "the process count", gpus.value),
        "" if certain else "whether each process takes a GPU of its own",
    )


def nodes_against_slurm(launch: Launch) -> Iterator[Fault]:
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
        yield Fault(
            "error", f"the launcher will wait for {wanted}, and the job has {given}", reasons, advice, "", remedy
        )
    elif nodes.value < slurm.nodes.value and slurm.srun and slurm.tasks.value != 1:
        message = f"the job's {given} will not train together, since the launcher expects {nodes.value}"
        yield Fault("warning", message, reasons, advice, "", remedy, "whether separate runs are intended")
    elif nodes.value > 1 and not slurm.srun and launch.launcher.startswith("torch"):
        message = "the launcher may wait for ever: without `srun` it starts on the first node only"
        yield Fault(
            "warning", message, reasons, "put `srun` before it", unknown="whether something else starts the other nodes"
        )


def rank_beyond_nodes(launch: Launch) -> Iterator[Fault]:
    word = launch.options.get("node_rank") or launch.options.get("machine_rank")
    nodes, is_dynamic = launch.nodes.value, "rdzv_backend" in launch.options or "standalone" in launch.options
    if word and (word.text or "").isdecimal() and nodes and int(word.text or "") >= nodes > 1 and not is_dynamic:
        yield Fault(
            "warning",
            f"the launcher may wait for ever: {nodes} nodes have ranks 0 to {nodes - 1}, not {word.text}",
            (Reason("this node's rank", word.span), *launch.nodes.labelled("the node count")),
            "number the nodes from 0",
            unknown="whether the file is edited for each node",
        )


def several_launchers(launch: Launch) -> Iterator[Fault]:
    slurm, local = launch.slurm, launch.local_processes
    if (
        not slurm
        or not slurm.srun
        or launch.launcher in ("python", "mpirun")
        or launch.distributed.holds is not Truth.YES
    ):
        return
    tasks = slurm.tasks_per_node
    if (
        tasks.value is None
        or tasks.value < 2
        or local.value == 1
        or launch.nodes.value == slurm.tasks.value is not None
    ):
        return
    gpus = slurm.gpus_per_node.value
    certain = launch.nodes.known and local.value is not None and (gpus is None or local.value * tasks.value > gpus)
    yield Fault(
        "error" if certain else "warning",
        f"srun will start {tasks.value} launchers on each node, which collide on ports and GPUs",
        (*tasks.labelled(f"{tasks.value} tasks run on each node"), Reason("each task runs the launcher", slurm.srun)),
        "ask for one task on each node: `--ntasks-per-node=1`",
        "RuntimeError: The server socket has failed to listen on any local network address.",
        set_count(tasks, "the tasks on each node", 1),
        "" if certain else "whether each launcher is given its own port and GPUs",
    )


def exclusive_flags(launch: Launch) -> Iterator[Fault]:
    for names, error in EXCLUSIVE_FLAGS.get(launch.launcher, ()):
        words = [launch.options[name] for name in names if name in launch.options]
        if len(words) == len(names) and all((word.text or word.prefix) not in ("", "-1") for word in words):
            yield Fault(
                "error",
                f"{launch.launcher} will refuse --{names[0]} together with --{names[1]}",
                tuple(Reason(f"--{name} is given here", word.span) for name, word in zip(names, words, strict=True)),
                "keep one of the two",
                f"ValueError: {error}",
                Remedy(f"remove `--{names[0]}`", (RemoveKey(words[0].span),) if words[0].span else ()),
            )


def ignored_visible_devices(launch: Launch) -> Iterator[Fault]:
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
        yield Fault(
            "warning",
            f"deepspeed will ignore CUDA_VISIBLE_DEVICES and use GPU {', '.join(hidden)}",
            (Reason(f"--{name} chooses the GPUs", word.span), Reason("this is ignored", visible.span)),
            f"choose the GPUs in one way only: `--include localhost:{visible.text}`",
        )


def accelerate_counts(launch: Launch) -> Iterator[Fault]:
    settings, processes, nodes = launch.accelerate, launch.processes, launch.nodes
    if settings is None:
        return
    switch, asked = launch.options.get("multi_gpu"), launch.options.get("num_processes")
    kind = settings.fact("distributed_type")
    if switch and asked and asked.text in ("0", "1"):
        yield Fault(
            "error",
            "accelerate will refuse --multi_gpu with fewer than two processes",
            (Reason("several GPUs are asked for", switch.span), Reason("the process count", asked.span), *asked.via),
            "remove `--multi_gpu`, or start two processes or more",
            "ValueError: You need to use at least 2 processes to use `--multi_gpu`.",
            Remedy("remove `--multi_gpu`", (RemoveKey(switch.span),) if switch.span else ()),
        )
    elif kind.value == "MULTI_GPU" and launch.accelerate_file and nodes.value == 1 and _one_gpu_id(launch):
        yield Fault(
            "error",
            "accelerate will refuse a multi-GPU run with one GPU id",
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
        yield Fault(
            "warning",
            f"accelerate will start one process, not {asked.text}",
            (*kind.labelled("the run is not distributed"), Reason("this is ignored", asked.span)),
            "add `--multi_gpu`",
        )
    elif processes.value and nodes.value and processes.value % nodes.value:
        each = processes.value // nodes.value
        yield Fault(
            "warning" if each else "error",
            f"accelerate will start {each} processes on each of {nodes.value} machines, not {processes.value} in all",
            (*processes.labelled("this counts the processes of all machines"), *nodes.labelled("the machine count")),
            "set `num_processes` to the number of GPUs on all machines together",
        )


def _one_gpu_id(launch: Launch) -> bool:
    ids = launch.accelerate.fact("gpu_ids").value if launch.accelerate else None
    return isinstance(ids, str | int) and str(ids).isdecimal()


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)
