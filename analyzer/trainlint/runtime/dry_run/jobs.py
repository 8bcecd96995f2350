"""From the launch that `check` works out to what the ranks are asked to do."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from trainlint.model import Launch, Run, Truth, Word
from trainlint.runtime.dry_run.inside.job import Job

MOST_RANKS = 2
PLACEHOLDER = "rehearsal"
_ONLY_A_NAME = re.compile(
    r"(?i)(?<![a-z])(out|save|log|run|exp|job|wandb|project|cache)\w*?([-_.]?(dir|path|folder|name|id))?=?$"
)
_NOT_FOR_THESE_RANKS = re.compile(
    r"CUDA_VISIBLE_DEVICES|PATH|LD_\w+|NCCL_\w+|PYTHONHOME|TMPDIR|\w*N(PROC_PER_NODE|NODES)"
)
_PLACES_RANKS = re.compile(r"num_(processes|machines)|machine_rank|main_process_\w+|gpu_ids|rdzv_\w+|module|no_python")


class Unrehearsable(Exception):
    """With the reason."""


def job_of(run: Run, models: Mapping[str, str], data_seconds: int) -> Job:
    launch = run.launch
    if launch is None:
        raise Unrehearsable("no launch command was found for it; give one after --")
    if reason := _declined(run, launch):
        raise Unrehearsable(reason)
    if not (launch.script or launch.module or launch.tool) or not os.path.isdir(launch.cwd):
        raise Unrehearsable("what it starts, or where, is not known from the files; give the command after --")
    if edited := [path for path, content in launch.written.items() if content is None and _is_input(path)]:
        raise Unrehearsable(f"the script changes {edited[0]} first, and a rehearsal does not run the script")
    real = _real_ranks(run, launch)
    ranks = min(real or MOST_RANKS, MOST_RANKS)
    return Job(
        cwd=launch.cwd,
        arguments=list(_spelt(launch.arguments)),
        script=None if launch.tool else launch.script,
        module=launch.subcommand if launch.tool else launch.module,
        tool=launch.tool,
        rank_flag=launch.rank_flag,
        accelerate=dict(_accelerate_flags(launch)) if launch.launcher == "accelerate" else None,
        accelerate_config=launch.accelerate_file.plain() if _has_preset(launch) and launch.accelerate_file else None,
        variables={**_slurm(launch, ranks), **dict(_variables(launch))},
        folders=list(launch.folders),
        files={path: content.plain() for path, content in launch.written.items() if content},
        models=dict(models),
        distributed=launch.distributed.value is True or (ranks > 1 and launch.distributed.value is not False),
        ranks=ranks,
        real_ranks=real,
        devices=ranks,
        flash_attn=run.versions["flash-attn"].source is not None or "flash_attention_2" in run.model.attention.values,
        data_seconds=data_seconds,
    )


def _declined(run: Run, launch: Launch) -> str:
    if launch.doubt:
        return f"its command is only taken for an example, since {launch.doubt}; give the real one after --"
    if launch.trainer:
        return f"a rehearsal has no way to narrow a {launch.trainer} job"
    if (workers := run.uses("starts-workers")).holds >= Truth.MAYBE:
        return f"{workers.reasons[0].text}, and a rehearsal cannot follow it into them"
    return ""


def _is_input(path: str) -> bool:
    return path.endswith((".py", ".json", ".yaml", ".yml")) and os.path.exists(path)


def _real_ranks(run: Run, launch: Launch) -> int | None:
    """None for several, where the files do not say how many."""
    tasks = launch.slurm.tasks.value if launch.slurm and launch.slurm.srun and launch.launcher == "python" else None
    if count := tasks or launch.processes.value:
        return count
    is_sharded = any(str(kind).startswith(("zero", "fsdp")) for kind in run.sharding.values)
    return None if is_sharded or launch.distributed.value else 1


def _spelt(words: Sequence[Word]) -> Iterator[str]:
    """A word that only names the run or its output may be anything."""
    before = ""
    for word in words:
        flag = word.prefix.partition("=")[0] if "=" in word.prefix else before
        if word.text is None and not (_ONLY_A_NAME.search(flag) and ("=" in word.prefix or flag.startswith("-"))):
            which = f"the value of {flag}" if flag.startswith("-") else "one of its arguments"
            raise Unrehearsable(f"{which} is only known when the script runs; give the command after --")
        yield (before := f"{word.prefix}{PLACEHOLDER}{word.suffix}" if word.text is None else word.text)


def _has_preset(launch: Launch) -> bool:
    return launch.tool == "trl" and "config_file" not in launch.options


def _accelerate_flags(launch: Launch) -> Iterator[tuple[str, str]]:
    for name, word in launch.options.items():
        if not _PLACES_RANKS.fullmatch(name):
            if word.text is None:
                raise Unrehearsable(f"--{name} is only known when the script runs; give the command after --")
            yield name, word.text


def _variables(launch: Launch) -> Iterator[tuple[str, str]]:
    for name, word in launch.env.items():
        if name == "PYTHONPATH":
            known = [word.text] if word.text is not None else [word.prefix, word.suffix]
            yield name, os.pathsep.join(filter(None, (part.strip(":") for part in (*known, os.environ.get(name, "")))))
        elif word.text is not None and not _NOT_FOR_THESE_RANKS.fullmatch(name):
            yield name, word.text


def _slurm(launch: Launch, ranks: int) -> dict[str, str]:
    if launch.slurm is None:
        return {}
    counts = dict.fromkeys(("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_GPUS_ON_NODE"), str(ranks))
    return {**counts, "SLURM_NNODES": "1", "SLURM_NODEID": "0", "SLURM_JOB_ID": "1", "SLURM_NODELIST": "127.0.0.1"}
