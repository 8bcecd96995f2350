"""The memory that a run takes on each node's host, beside the limit that its job states."""

from __future__ import annotations

import re
from typing import NamedTuple

from trainlint.memory.activations import FP32
from trainlint.memory.estimate import Estimate
from trainlint.memory.facts import whole
from trainlint.memory.peak import Weights
from trainlint.memory.reading import BYTES
from trainlint.model import Fact, Reason, Run, Truth

_SIZE = r"(?i)(\d{1,12})([KMGT]?)B?"
_QUANTITY = r"(\d{1,12}(?:\.\d+)?)([kKMGT])(i?)"


class Host(NamedTuple):
    limit: Fact[int]
    loading: int
    """The copies of the whole model that the ranks hold before it goes to the GPUs."""
    offloaded: int

    @property
    def needed(self) -> int:
        return max(self.loading, self.offloaded)

    @property
    def fits(self) -> bool:
        return self.limit.value is None or self.needed <= self.limit.value


def host_of(found: Estimate) -> Host | None:
    """None where the files do not say how many ranks share a node."""
    run, setup = found.reading.run, found.setup
    limit, launch = _limit(run), run.launch
    local = launch and (1 if launch.distributed.value is False else launch.local_processes.value)
    if not local:
        return None
    weights, sharding = Weights(setup), setup.sharding
    # DeepSpeed keeps float32 weights and gradients beside the optimizer's state. FSDP keeps all in the weights' dtype.
    copies = setup.optimizer.copies
    state = FP32 * (2 + copies) if sharding.engine == "zero" else weights.dtype * (1 + copies)
    moved = weights.trainable * state * sharding.offloads_optimizer + weights.bytes * sharding.offloads_weights
    to_disk = any("nvme" in str(config.root.fact("zero_optimization").value) for config in run.deepspeed.alternatives)
    offloaded = moved * min(local / sharding.ranks, 1) * (not to_disk)
    return Host(limit, int(local * weights.count * _loaded_bytes(found)), int(offloaded))


def _loaded_bytes(found: Estimate) -> int:
    """For each weight, in each rank. Weights that are mapped from the checkpoint, and not converted, take none."""
    run, given, setup = found.reading.run, found.reading.given, found.setup
    is_direct = setup.quantized or given["device_map"].values != (None,) or run.framework not in (None, "trl")
    if is_direct or run.deepspeed.zero_init.holds >= Truth.MAYBE or found.reading.loads_on_one_rank:
        return 0
    saved, loaded = given["saved_dtype"].value, given["loaded_dtype"].value
    maps = run.versions["transformers"].at_least("4.43") is not Truth.NO
    return 0 if loaded not in BYTES or (maps and saved in (loaded, None)) else BYTES[str(loaded)]


def _limit(run: Run) -> Fact[int]:
    slurm, stated = run.launch and run.launch.slurm, run.launch and run.launch.host_limit
    if stated and (quantity := re.fullmatch(_QUANTITY, stated.text or "")):
        unit = (1024 if quantity[3] else 1000) ** ("KMGT".index(quantity[2].upper()) + 1)
        return Fact.of(int(float(quantity[1]) * unit), Reason("the job's limit", stated.span))
    if not slurm:
        return Fact()
    per_task = slurm.options.get("cpus-per-task")
    counts = {
        "mem": 1,
        "mem-per-gpu": slurm.gpus_per_node.value or 0,
        "mem-per-cpu": whole(per_task and per_task.text)
        * (slurm.tasks_per_node.value or 0)
        * ("exclusive" not in slurm.options),
    }
    for option, count in counts.items():
        word = slurm.options.get(option)
        size = re.fullmatch(_SIZE, word.text or "") if word else None
        # `--mem=0` asks for all that the node has.
        if word and size and (total := count * int(size[1]) * 1024 ** ("KMGT".index(size[2].upper() or "M") + 1)):
            return Fact.of(total, Reason("the job's limit", word.span))
    return Fact()
