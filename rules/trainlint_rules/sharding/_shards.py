"""The faults of sharded parameters, as the run's trace has them."""

from collections.abc import Iterator

from trainlint.model import Conditions, Run, ShardFault


def faults(run: Run, *kinds: str, between_ranks: bool = False) -> Iterator[tuple[ShardFault, Conditions]]:
    """A fault `between_ranks` needs a second process: FSDP1 shards nothing on one."""
    for fault in (event.what for event in run.trace):
        if isinstance(fault, ShardFault) and fault.kind in kinds:
            conditions = Conditions()
            unknown = f"whether it comes to that ({fault.applies.why_unknown})"
            conditions.add(fault.applies.holds, (*fault.applies.reasons, *fault.sharded), unknown)
            if between_ranks and fault.sharder != "zero.Init":
                on_several(conditions, run)
            yield fault, conditions


def on_several(conditions: Conditions, run: Run) -> None:
    conditions.add(run.processes.test(lambda count: count > 1), unknown="whether more than one process is started")
