"""SLURM allocations: `#SBATCH` headers, `sbatch` and `srun` flags, and the variables that a job is given.

Flags and defaults are those of the sbatch(1) and srun(1) manual pages.
"""

from __future__ import annotations

import re
from dataclasses import replace

from trainlint.model import Fact, Reason, Slurm, Span, Word
from trainlint.shell.chars import EMPTY, UNKNOWN, Chars, Piece
from trainlint.shell.flags import Flags, number_of, split_flags
from trainlint.shell.state import State
from trainlint.shell.wrappers import SBATCH

_HEADER = re.compile(r"(?:[ \t]*(?:#[^\n]*)?\n)*(?:#[^\n]*)?")
_DIRECTIVE = re.compile(r"^#SBATCH[ \t]+([^#\n]*)", re.MULTILINE)
_GPU_COUNT = r"(?:^|[,:])([0-9]{1,9})(?=,|$)"
_GRES = r"(?:^|,)gpu:(?:[\w.-]+:)?([0-9]{1,9})(?=,|$)"
_GPUS_IN_ONE_NODE = 8
_VARIABLES = {
    "SLURM_CPUS_PER_TASK": "cpus_per_task",
    "SLURM_GPUS": "gpus",
    "SLURM_GPUS_PER_NODE": "gpus_per_node",
    "SLURM_GPUS_PER_TASK": "gpus_per_task",
    "SLURM_NTASKS_PER_NODE": "ntasks_per_node",
}


def read_header(code: Chars) -> Flags | None:
    """The directives before the first command; sbatch ignores any later ones."""
    header = _HEADER.match(code.text)
    options: dict[str, Word] = {}
    for directive in _DIRECTIVE.finditer(header.group() if header else ""):
        words = code.slice(*directive.span(1)).find_all(r"""(?:"[^"]*"|'[^']*'|\S)+""")
        options |= split_flags([word.replace("[\"']", EMPTY).word() for word in words], SBATCH).options
    return Flags(options) if options else None


def start_job(state: State, flags: Flags) -> None:
    state.allocation = flags
    state.slurm = slurm = _describe(flags, in_job=True)
    counts = {
        "SLURM_NNODES": slurm.nodes,
        "SLURM_JOB_NUM_NODES": slurm.nodes,
        "SLURM_GPUS_ON_NODE": slurm.gpus_per_node,
    }
    if flags.options.keys() & {"ntasks", "ntasks_per_node"}:
        counts |= {"SLURM_NTASKS": slurm.tasks, "SLURM_NPROCS": slurm.tasks}
    counts |= {name: number_of(flags.options[key], key) for name, key in _VARIABLES.items() if key in flags.options}
    for name, count in counts.items():
        via = (Reason(f"SLURM sets {name} from this", count.span),) if count.span else ()
        state.set(name, Chars([Piece(str(count.value), via=via)]) if count.known else UNKNOWN, export=True)
    state.set("SLURM_SUBMIT_DIR", state.get("PWD"), export=True)


def start_step(state: State, flags: Flags, srun: Span | None) -> None:
    """`srun`'s own counts replace the job's, together with whatever followed from those."""
    job = state.allocation or Flags()
    inherited = dict(job.options)
    if "ntasks" in flags.options:
        inherited.pop("ntasks_per_node", None)
    elif "ntasks_per_node" in flags.options or "nodes" in flags.options:
        inherited.pop("ntasks", None)
    merged = Flags(inherited | flags.options, opaque=flags.opaque or job.opaque)
    own = tuple(name.replace("_", "-") for name in flags.options)
    state.slurm = replace(_describe(merged, in_job=state.allocation is not None), srun=srun, step_options=own)


def _describe(flags: Flags, *, in_job: bool) -> Slurm:
    unknown: Fact[int] = Fact.unknown("the allocation does not say")
    tasks, per_node = flags.number("ntasks", unknown), flags.number("ntasks_per_node", unknown)
    spreads = bool(flags.options.keys() & {"gpus", "nodelist"}) or ("ntasks" in flags.options and tasks.value != 1)
    one = Fact.of(1, Reason("SLURM's default"))
    nodes = flags.number("nodes", one if in_job and not spreads else unknown)
    if "nodes" not in flags.options and tasks.known and per_node.known:
        nodes = share(tasks, per_node)
    if "ntasks" in flags.options:
        per_node = share(tasks, nodes) if nodes.value == 1 or tasks.value == nodes.value or per_node.known else per_node
    else:
        if in_job and not flags.options.keys() & {"ntasks_per_gpu", "gpus_per_task", "ntasks_per_socket"}:
            per_node = flags.number("ntasks_per_node", one)
        tasks = multiply(per_node, nodes)
    options = {name.replace("_", "-"): word for name, word in flags.options.items()}
    return Slurm(options, None, nodes, tasks, per_node, _gpus_per_node(flags, nodes, per_node))


def _gpus_per_node(flags: Flags, nodes: Fact[int], tasks_per_node: Fact[int]) -> Fact[int]:
    if "exclusive" in flags.options:
        return Fact.unknown("an exclusive job is given every GPU of its nodes")
    for name in ("gpus_per_node", "gres", "gpus", "gpus_per_task"):
        word = flags.options.get(name, Word(None))
        counts = re.findall(_GRES if name == "gres" else _GPU_COUNT, word.text or "")
        if counts:
            count = Fact.of(sum(map(int, counts)), Reason("SLURM allocates the GPUs here", word.span))
            if name == "gpus" and (nodes.known or "nodes" in flags.options or (count.value or 0) > _GPUS_IN_ONE_NODE):
                return share(count, nodes)
            return multiply(count, tasks_per_node) if name == "gpus_per_task" else count
    return Fact.unknown("nothing says how many GPUs the machine has")


def multiply(first: Fact[int], second: Fact[int]) -> Fact[int]:
    reasons = (*first.reasons, *(reason for reason in second.reasons if reason.span))
    if first.value is None or second.value is None:
        return Fact.unknown(first.why_unknown or second.why_unknown, *reasons)
    return Fact.of(first.value * second.value, *reasons, literal=first.literal if second.value == 1 else None)


def share(total: Fact[int], parts: Fact[int]) -> Fact[int]:
    if total.value is None or not parts.value or total.value % parts.value:
        return Fact.unknown(total.why_unknown or parts.why_unknown or "the count does not divide evenly")
    return Fact.of(total.value // parts.value, *total.reasons, literal=total.literal if parts.value == 1 else None)
