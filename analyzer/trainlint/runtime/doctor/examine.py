"""Run probes in the worker, and after a failure try the remedies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from trainlint.model import Run, Truth
from trainlint.runtime.doctor.needs import gpu_results, missing_libraries, needs_gpu, sought
from trainlint.runtime.doctor.plan import plan_probes
from trainlint.runtime.doctor.probe import Probe, Result
from trainlint.runtime.doctor.stack import Progress, Stack
from trainlint.runtime.doctor.worker import Answer, Worker


def examine(worker: Worker, stack: Stack, runs: Sequence[Run], cpu: bool, progress: Progress) -> list[Result]:
    found = worker.call("libraries.findable", {"modules": [*sought(runs), "triton"]})
    modules = found.value if found.passed else ()
    probes = plan_probes(runs, stack, modules)
    results = list(missing_libraries(stack, runs, modules))
    results += gpu_results(stack, runs, cpu, worker.environment)
    stands_in = stack.device == "cpu" and max(map(needs_gpu, runs), default=Truth.YES) is not Truth.NO
    examiner = _Examiner(worker, stack, stands_in)
    for number, probe in enumerate(probes, 1):
        progress(f"probe {number} of {len(probes)}: {probe.name}")
        results.append(examiner.examine(probe))
    return results


class _Examiner:
    def __init__(self, worker: Worker, stack: Stack, cpu_stands_in: bool) -> None:
        self._worker, self._stack, self._cpu_stands_in = worker, stack, cpu_stands_in
        self._answers: dict[str, Answer] = {}

    def examine(self, probe: Probe) -> Result:
        result = self._result(probe)
        if result.status != "failed":
            return result
        remedies: list[Result] = []
        for remedy in probe.remedies:
            remedies.append(self._result(replace(remedy, severity="note")))
            if remedies[-1].status == "passed":
                return replace(result, remedies=tuple(remedies))
        control = self._result(probe.control) if probe.control else None
        if control is None or control.status != "failed":
            return replace(result, remedies=tuple(remedies))
        if self._cpu_stands_in:  # Many releases of DeepSpeed and FSDP work only on a GPU.
            detail = f"these libraries cannot run even {control.setting} on a CPU: {control.detail}"
            return replace(result, status="skipped", detail=detail)
        if control.severity == "error":  # What the run leaves open plays no part, then.
            result = replace(result, severity="error", unknowns=())
        return replace(result, detail=f"{result.detail} (even {control.setting} fails)")

    def _result(self, probe: Probe) -> Result:
        key = repr((probe.function, probe.arguments))
        if key not in self._answers:
            self._answers[key] = self._answer(probe)
        answer = self._answers[key]
        return Result(
            probe.name, answer.status, answer.value, probe.setting, probe.severity, probe.unknowns, probe.runs
        )

    def _answer(self, probe: Probe) -> Answer:
        if obstacle := self._stack.obstacle(*probe.libraries):
            return Answer("skipped", obstacle)
        if probe.needs_gpu and not self._stack.card:
            return Answer("skipped", "it needs a GPU")
        shared = self._worker.shared
        answer = self._worker.probe(probe.function, **probe.arguments)
        if shared and answer.status == "failed" and probe.severity == "error":
            # An earlier probe may be to blame, so only a fresh process can stop the job.
            self._worker.stop()
            answer = self._worker.probe(probe.function, **probe.arguments)
        return answer
