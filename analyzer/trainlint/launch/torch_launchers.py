"""How many processes `python`, `mpirun` and `torchrun` start."""

from __future__ import annotations

from dataclasses import replace

from trainlint.launch.context import Context, at_program, default
from trainlint.model import Fact, Launch, Launcher, Reason
from trainlint.model.launch import RANK_VARIABLES
from trainlint.shell.flags import Flags, number_of
from trainlint.shell.slurm import multiply


def under_python(context: Context) -> Launch:
    command, launch = context.command, context.base()
    if command.mpirun:
        processes = command.mpirun.number("np", Fact.unknown("mpirun takes the count from the machine"))
        distributed = Fact.maybe(True, "mpirun sets only its own rank variables", Reason("mpirun", command.span))
        local = command.mpirun.number("npernode", Fact.unknown("mpirun spreads the processes over its hosts"))
        options = command.mpirun.options
        return replace(
            launch,
            launcher="mpirun",
            options=options,
            distributed=distributed,
            processes=processes,
            local_processes=local,
        )
    if rank := command.env.get("LOCAL_RANK") or command.env.get("RANK"):
        distributed = Fact.of(True, Reason("the rank is set here", rank.span))
        if not command.env.keys() >= set(RANK_VARIABLES[:3]):
            distributed = replace(distributed, open=True, why_unknown="only some of the rank variables are set")
        processes = context.variable("WORLD_SIZE", Fact.unknown("WORLD_SIZE is not set"))
        return replace(launch, distributed=distributed, processes=processes)
    slurm = command.slurm
    if slurm and slurm.srun and slurm.tasks.value != 1:
        why = "srun sets no rank variables, but the script may take its rank from SLURM"
        processes = replace(slurm.tasks, open=True, why_unknown=why)
        return replace(launch, distributed=Fact.unknown(why), processes=processes, nodes=slurm.nodes)
    return single_process(launch, at_program(context, "no distributed launcher starts it"))


def single_process(launch: Launch, reason: Reason) -> Launch:
    one = Fact.of(1, reason)
    return replace(launch, distributed=Fact.of(False, reason), processes=one, local_processes=one, nodes=one)


def with_ranks(launch: Launch, reason: Reason, local: Fact[int], nodes: Fact[int]) -> Launch:
    return replace(
        launch, distributed=Fact.of(True, reason), local_processes=local, nodes=nodes, processes=multiply(local, nodes)
    )


def under_torchrun(context: Context, flags: Flags, launcher: Launcher = "torchrun") -> Launch:
    # Each flag also has a variable, such as PET_NPROC_PER_NODE.
    local = flags.number("nproc_per_node", context.variable("PET_NPROC_PER_NODE", default(1, launcher)))
    nodes = flags.number("nnodes", context.variable("PET_NNODES", default(1, launcher)))
    if (word := flags.options.get("nproc_per_node")) and word.text in ("auto", "gpu"):
        gpus = context.visible_gpus
        local = replace(gpus, reasons=(Reason("one process for each GPU", word.span), *gpus.reasons))
    if (word := flags.options.get("nnodes")) and word.text and len(set(bounds := word.text.split(":"))) < len(bounds):
        nodes = number_of(replace(word, text=bounds[0], literal=None), "--nnodes")
    if "standalone" in flags.options and "nnodes" not in flags.options:
        nodes = Fact.of(1, Reason("--standalone means one node", flags.options["standalone"].span))
    passes_rank = launcher == "torch.distributed.launch" and "use_env" not in flags.options and not flags.opaque
    launch = replace(context.base(), launcher=launcher, options=flags.options)
    launch = replace(launch, rank_flag="--local-rank" if passes_rank else None)
    return with_ranks(launch, at_program(context, f"{launcher} starts it"), local, nodes)
