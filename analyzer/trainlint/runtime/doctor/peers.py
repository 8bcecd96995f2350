"""Pool the results of a job's ranks, so that all reach the same verdict."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from trainlint.model import Span
from trainlint.runtime.doctor.job import Job
from trainlint.runtime.doctor.probe import Result
from trainlint.runtime.doctor.stack import Stack
from trainlint.runtime.doctor.worker import Answer, Worker
from trainlint.triage.wording import spell_ranks

ALL_REDUCE = "all-reduce"
SAME_STACK = "same-stack"
PATIENCE = 3
"""How many time limits a rank waits for the others, which may have sat through a hang or two."""
FAREWELL_SECONDS = 30


class Peers:
    """The other ranks. The worker is a fresh one: it has the job's own network settings, and has run no probe."""

    def __init__(self, worker: Worker, job: Job) -> None:
        self._worker, self._job = worker, job
        self._seconds = PATIENCE * worker.limit
        # A launcher's store outlives its workers, so keys must differ from one restart to the next.
        self._attempt = job.variables.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.met = False

    def pool(self, stack: Stack, results: Sequence[Result], status: int) -> tuple[list[Result], int]:
        """All ranks' results with the job-wide ones added, and the worst of the ranks' exit statuses."""
        if obstacle := stack.obstacle() if not stack.device_error else "":
            return [*results, Result(ALL_REDUCE, "skipped", obstacle), Result(SAME_STACK, "skipped", obstacle)], status
        joined = self._ask("collective.join", seconds=self._seconds)
        own = {"stack": _comparable(stack), "host": stack.host, "results": list(map(asdict, results)), "exit": status}
        shared = self._share("reports", own) if joined.passed else joined
        if not shared.passed:
            return [*results, Result(ALL_REDUCE, "failed", f"the ranks did not meet: {shared.value}")], status
        self.met = True
        reports = {rank: report for rank, report in enumerate(shared.value) if report}
        by_rank = {rank: list(map(_result_from, report["results"])) for rank, report in reports.items()}
        pooled = [*_merged(by_rank), _same_stack(reports), *self._all_reduce(reports), *_stricter_ranks(reports)]
        return pooled, max(report["exit"] for report in reports.values())

    def part(self) -> None:
        """Wait until rank 0 has printed: a launcher kills every rank as soon as one exits with a failure."""
        if self.met:
            self._share("printed", True, FAREWELL_SECONDS)

    def _all_reduce(self, reports: Mapping[int, Any]) -> list[Result]:
        if absent := [rank for rank in range(self._job.size) if rank not in reports]:
            return [Result(ALL_REDUCE, "failed", f"no word from {spell_ranks(absent)} in {self._seconds} s")]
        own = self._ask("collective.all_reduce", topic=f"{self._attempt}/sum", seconds=self._worker.limit)
        shared = self._share("sums", [own.status, own.value])
        if not shared.passed:
            return [Result(ALL_REDUCE, "failed", shared.value if own.passed else own.value)]
        answers = [answer or ["failed", "the rank stopped answering"] for answer in shared.value]
        return _merged({rank: [Result(ALL_REDUCE, *answer)] for rank, answer in enumerate(answers)})

    def _share(self, topic: str, value: object, seconds: int = 0) -> Answer:
        topic = f"{self._attempt}/{topic}"
        return self._ask("collective.share", topic=topic, value=value, seconds=seconds or self._seconds)

    def _ask(self, function: str, **arguments: Any) -> Answer:
        return self._worker.call(function, arguments, limit=arguments["seconds"] + self._worker.limit)


def _comparable(stack: Stack) -> dict[str, str]:
    versions = {name: library.version for name, library in stack.libraries.items()}
    machine = {"GPU": stack.card.name if stack.card else None, "driver": stack.driver, "NCCL": stack.nccl}
    return {"python": stack.python, **versions, **{name: value for name, value in machine.items() if value}}


def _same_stack(reports: Mapping[int, Any]) -> Result:
    differences = {}
    for part in dict.fromkeys(part for report in reports.values() for part in report["stack"]):
        holders: dict[str, list[int]] = {}
        for rank, report in reports.items():
            holders.setdefault(report["stack"].get(part, "absent"), []).append(rank)
        if len(holders) > 1:
            differences[part] = ", ".join(f"{value} on {_where(ranks, reports)}" for value, ranks in holders.items())
    if not differences:
        return Result(SAME_STACK, "passed", f"the same on {_where(reports, reports)}")
    # Ranks must speak one protocol. Other differences are worth knowing, and jobs do run with them.
    fatal = differences.keys() & {"torch", "NCCL", "deepspeed"}
    detail = "; ".join(f"{part} is {text}" for part, text in differences.items())
    return Result(SAME_STACK, "failed", detail, severity="error" if fatal else "warning")


def _where(ranks: Iterable[int], reports: Mapping[int, Any]) -> str:
    ranks = list(ranks)
    first, *others = dict.fromkeys(reports[rank]["host"] for rank in ranks)
    return f"{spell_ranks(ranks)} ({first}{f' and {len(others)} more' if others else ''})"


def _stricter_ranks(reports: Mapping[int, Any]) -> list[Result]:
    """Only rank 0's findings are shown, and another rank's stack or files can give worse ones."""
    worse = [rank for rank, report in reports.items() if report["exit"] > reports[min(reports)]["exit"]]
    detail = "linting fails there and not on rank 0; run `trainlint doctor` on that node"
    return [Result("lint", "failed", detail, ranks=tuple(worse))] if worse else []


def _merged(by_rank: Mapping[int, Sequence[Result]]) -> list[Result]:
    """One result for each probe and status, in the words of the first rank that got it."""
    merged: dict[object, Result] = {}
    for rank, results in by_rank.items():
        for result in results:
            first = merged.setdefault(key := (result.name, result.setting, result.status, result.severity), result)
            runs = tuple(dict.fromkeys((*first.runs, *result.runs)))
            merged[key] = replace(first, runs=runs, ranks=tuple(sorted({*first.ranks, rank})))
    return list(merged.values())


def _result_from(data: dict[str, Any]) -> Result:
    return replace(
        Result(**data),
        unknowns=tuple(data["unknowns"]),
        runs=tuple(Span(**span) for span in data["runs"]),
        remedies=tuple(map(_result_from, data["remedies"])),
        ranks=(),
    )
