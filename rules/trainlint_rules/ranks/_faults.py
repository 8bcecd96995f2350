from collections.abc import Iterator

from trainlint.model import Conditions, RankFault, Run, Signature

TIMES_OUT = "Watchdog caught collective operation timeout"
TIMEOUTS = (Signature(rf"{TIMES_OUT}|Timed out waiting \d+ms for (?:send|recv) operation"),)


def faults(run: Run, kind: str) -> Iterator[tuple[RankFault, Conditions]]:
    for fault in run.rank_faults:
        if fault.kind == kind:
            conditions = Conditions(reasons=list(fault.reasons))
            for doubt in fault.doubts:
                conditions.doubt(doubt)
            yield fault, conditions
