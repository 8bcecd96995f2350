"""Run probes in the worker, and after a failure try the remedies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainlint.model import Run, Truth
from trainlint.runtime.doctor.plan import plan_probes
from trainlint.runtime.doctor.probe import Probe, Result
from trainlint.runtime.doctor.stack import Progress, Stack
from trainlint.runtime.doctor.worker import Answer, Worker


def examine(worker: Worker, stack: Stack, runs: Sequence[Run], progress: Progress) -> list[Result]:
    probes = plan_probes(runs, stack)
    results = [*_failed_imports(stack, runs, probes), _gpu(stack)]
    examiner = _Examiner(worker, stack)
    for number, probe in enumerate(probes, 1):
        progress(f"probe {number} of {len(probes)}: {probe.name}")
        results.append(examiner.examine(probe))
    return results


def _failed_imports(stack: Stack, runs: Sequence[Run], probes: Sequence[Probe]) -> Iterator[Result]:
    needed = {"torch", *(name for probe in probes if probe.severity == "error" for name in probe.libraries)}
    for run in runs:
        uses = {name: run.uses(f"import:{name.replace('-', '_')}").holds for name in ("transformers", "peft")}
        uses["deepspeed"] = run.sharding.test(lambda sharding: sharding.startswith("zero"))
        uses["accelerate"] = run.driver.is_("trainer", "accelerate")
        uses["transformers"] = max(uses["transformers"], run.driver.is_("trainer"))
        uses["bitsandbytes"] = run.model.quantization.is_("4bit", "8bit")
        needed |= {name for name, truth in uses.items() if truth is Truth.YES}
    for name, library in stack.libraries.items():
        if library.imports is False:
            yield Result(f"import-{name}", "failed", library.error, severity="error" if name in needed else "warning")


def _gpu(stack: Stack) -> Result:
    if stack.device_error:
        return Result("gpu", "failed", stack.device_error)
    if stack.card:
        return Result("gpu", "passed", f"a kernel ran on {stack.device}, {stack.card.name}")
    reason = "torch sees no GPU" if stack.cuda or stack.rocm else "this torch is built without CUDA or ROCm"
    return Result("gpu", "skipped", stack.obstacle() or f"{reason}, so the probes use the CPU")


class _Examiner:
    def __init__(self, worker: Worker, stack: Stack) -> None:
        self._worker, self._stack = worker, stack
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
        control = self._result(replace(probe.control, severity="note")) if probe.control else None
        if control is None or control.status != "failed":
            return replace(result, remedies=tuple(remedies))
        if self._stack.device == "cpu":  # Many releases of DeepSpeed and FSDP work only on a GPU.
            detail = f"these libraries cannot run even {control.setting} on a CPU: {control.detail}"
            return replace(result, status="skipped", detail=detail)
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
        shared = self._worker.shared
        answer = self._worker.probe(probe.function, **probe.arguments)
        if shared and answer.status == "failed" and probe.severity == "error":
            # An earlier probe may be to blame, so only a fresh process can stop the job.
            self._worker.stop()
            answer = self._worker.probe(probe.function, **probe.arguments)
        return answer
