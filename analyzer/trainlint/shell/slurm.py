"""SLURM allocations: `#SBATCH` headers, `sbatch` and `srun` flags, and the variables that a job is given.

Flags and defaults are those of the sbatch(1) and srun(1) manual pages.
"""

from __future__ import annotations

import re
from dataclasses import replace

from trainlint.model import Fact, Reason, Slurm, Span, Word
from trainlint.shell.chars import EMPTY, HOLE, UNKNOWN, Chars, Piece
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
_STEP_VARIABLES = {"SLURM_NTASKS": "ntasks", "SLURM_NTASKS_PER_NODE": "ntasks_per_node", "SLURM_JOB_NUM_NODES": "nodes"}
_TASK_IDS = ("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID")
"""0 in the batch shell, and different for each task of a step."""


def read_header(code: Chars) -> list[Flags]:
    """The directives before the first command, for each component of the job. sbatch ignores any later ones."""
    header = _HEADER.match(code.text)
    components = [Flags()]
    for directive in _DIRECTIVE.finditer(header.group() if header else ""):
        if directive[1].strip() in ("hetjob", "packjob"):
            components.append(Flags())
        words = code.slice(*directive.span(1)).find_all(r"""(?:"[^"]*"|'[^']*'|\S)+""")
        components[-1].options.update(split_flags([w.replace("[\"']", EMPTY).word() for w in words], SBATCH).options)
    return components if components[0].options else []


def start_job(state: State, components: tuple[Flags, ...]) -> None:
    state.allocation, state.slurm = components, _describe(components[0], in_job=True)
    for name, value in _job_variables(components).items():
        state.set(name, value, export=True)
    for name in _TASK_IDS:
        state.set(name, Chars.of(0), export=True)
    state.set("SLURM_SUBMIT_DIR", state.get("PWD"), export=True)


def _job_variables(components: tuple[Flags, ...]) -> dict[str, Chars]:
    flags = components[0]
    slurm = _describe(flags, in_job=True)
    counts = {
        "SLURM_NNODES": slurm.nodes,
        "SLURM_JOB_NUM_NODES": slurm.nodes,
        "SLURM_GPUS_ON_NODE": slurm.gpus_per_node,
    }
    if flags.options.keys() & {"ntasks", "ntasks_per_node"}:
        counts |= {"SLURM_NTASKS": slurm.tasks, "SLURM_NPROCS": slurm.tasks}
    counts |= {name: number_of(flags.options[key], key) for name, key in _VARIABLES.items() if key in flags.options}
    variables = dict.fromkeys(counts, UNKNOWN)
    for name, count in counts.items():
        via = (Reason(f"SLURM sets {name} from this", count.span),) if count.span else ()
        if count.known and len(components) == 1:
            variables[name] = Chars([Piece(str(count.value), via=via)])
    return variables


def start_step(state: State, flags: Flags, srun: Span | None) -> None:
    """`srun` takes its counts from its flags, else from the job's variables, which the script may have changed."""
    group = flags.options.get("het_group", Word("0")).text
    job = next((one for index, one in enumerate(state.allocation) if str(index) == group), None)
    options = dict(job.options) if job else {}
    given = _job_variables(state.allocation) if state.allocation else {}
    changed: dict[str, Word] = {}
    for name, option in _STEP_VARIABLES.items():
        variable = state.variables.get(name)
        if variable and not variable.items:
            options.pop(option, None)
        elif variable and variable.exported and state.get(name).text != given.get(name, EMPTY).text:
            changed[option] = state.get(name).word()
    own = changed | flags.options
    if "ntasks" in own:
        options.pop("ntasks_per_node", None)
    elif "nodes" in own:
        options.pop("ntasks", None)
    elif "ntasks_per_node" in own and job and (state.get("SLURM_NTASKS").value or state.get("SLURM_NPROCS").value):
        # The job's total wins. srun warns that it cannot honour another count for each node, and ignores it.
        own.pop("ntasks_per_node")
    elif "ntasks_per_node" in own:
        options.pop("ntasks", None)
    step = _describe(Flags(options | own, opaque=flags.opaque or (job.opaque if job else None)), in_job=bool(job))
    binds = not any(name.endswith("-bind") and name != "cpu-bind" for name in step.options)
    if binds and state.get("SLURM_GPU_BIND").text == HOLE and "gpus-per-task" in step.options:
        step = replace(step, gpus_per_task=_gpu_count(step.options["gpus-per-task"], _GPU_COUNT))
    state.slurm = replace(step, srun=srun, step_options=tuple(name.replace("_", "-") for name in flags.options))
    for name in _TASK_IDS:
        state.set(name, UNKNOWN, export=True)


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
        count = _gpu_count(flags.options.get(name, Word(None)), _GRES if name == "gres" else _GPU_COUNT)
        if count.known:
            if name == "gpus" and (nodes.known or "nodes" in flags.options or (count.value or 0) > _GPUS_IN_ONE_NODE):
                return share(count, nodes)
            return multiply(count, tasks_per_node) if name == "gpus_per_task" else count
    return Fact.unknown("nothing says how many GPUs the machine has")


def _gpu_count(word: Word, pattern: str) -> Fact[int]:
    counts = re.findall(pattern, word.text or "")
    return Fact.of(sum(map(int, counts)), Reason("SLURM allocates the GPUs here", word.span)) if counts else Fact()


def multiply(first: Fact[int], second: Fact[int]) -> Fact[int]:
    reasons = (*first.reasons, *(reason for reason in second.reasons if reason.span))
    if first.value is None or second.value is None:
        return Fact.unknown(first.why_unknown or second.why_unknown, *reasons)
    return Fact.of(first.value * second.value, *reasons, literal=first.literal if second.value == 1 else None)


def share(total: Fact[int], parts: Fact[int]) -> Fact[int]:
    if total.value is None or not parts.value or total.value % parts.value:
        return Fact.unknown(total.why_unknown or parts.why_unknown or "the count does not divide evenly")
    return Fact.of(total.value // parts.value, *total.reasons, literal=total.literal if parts.value == 1 else None)
