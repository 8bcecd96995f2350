"""What is really installed, whether it imports, and what it runs on."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from trainlint.model import Fact, Gpu, Reason, Version
from trainlint.runtime.doctor.worker import Worker
from trainlint.settings import UsageError

Progress = Callable[[str], None]


@dataclass
class Library:
    version: str
    imports: bool | None = None
    """None where it was not tried, because torch does not import."""
    error: str = ""


@dataclass(frozen=True)
class Card:
    name: str
    capability: list[int] | None
    memory: int
    """In bytes."""
    bf16: bool | None
    """Whether it computes in bf16 natively."""


@dataclass
class Stack:
    interpreter: str
    host: str
    python: str
    libraries: dict[str, Library] = field(default_factory=dict)
    """Only those that are installed."""
    cuda: str | None = None
    rocm: str | None = None
    nccl: str | None = None
    driver: str | None = None
    gpus: list[Card] = field(default_factory=list)
    device: str | None = None
    """Where probes run, such as "cuda:0" or "cpu". None where nothing can."""
    device_error: str = ""

    @property
    def card(self) -> Card | None:
        index = (self.device or "").partition(":")[2]
        return self.gpus[int(index)] if index and self.gpus else None

    def obstacle(self, *libraries: str) -> str:
        """Why a probe that needs torch and these libraries cannot run; empty if it can."""
        for name in ("torch", *libraries):
            if name not in self.libraries:
                return f"{name} is not installed"
            if not self.libraries[name].imports:
                return f"{name} does not import"
        return "" if self.device else "torch cannot compute on its device"

    def versions(self) -> dict[str, Version]:
        versions, source = {}, Reason("installed here")
        for name, library in self.libraries.items():
            with contextlib.suppress(ValueError):  # A source checkout may have no version.
                versions[name] = Version.exactly(name, library.version, source)
        return versions

    def gpu(self) -> Fact[Gpu] | None:
        if self.card is None:
            return None
        capability = (self.card.capability[0], self.card.capability[1]) if self.card.capability else None
        return Fact.of(
            Gpu(self.card.name, capability, (self.card.memory,)), Reason(f"{self.host} has {self.card.name}")
        )


def read_stack(worker: Worker, progress: Progress) -> Stack:
    """Import the libraries in the worker, which is then ready for probes."""
    try:
        survey = worker.call("libraries.survey", {})
    except OSError as error:
        raise UsageError(f"cannot start {worker.interpreter}: {error.strerror}") from error
    if not survey.passed:
        raise UsageError(f"{worker.interpreter} is not a working Python 3.9 or later: {survey.value}")
    stack = Stack(worker.interpreter, survey.value["host"], survey.value["python"])
    stack.libraries = {name: Library(version) for name, version in survey.value["installed"].items()}
    torch = stack.libraries.get("torch")
    for name, library in stack.libraries.items():
        if torch and torch.imports is not False:
            progress(f"importing {name}")
            _import(worker, name, library)
    if torch and torch.imports:
        progress("starting the device")
        worker.prepare("libraries.preload")
        _read_machine(worker, stack)
    return stack


def _import(worker: Worker, name: str, library: Library) -> None:
    answer = worker.prepare("libraries.load", library=name)
    library.imports = answer.passed
    if answer.passed:
        library.version = answer.value or library.version
    else:
        library.error = answer.value


def _read_machine(worker: Worker, stack: Stack) -> None:
    if (build := worker.call("machine.build", {})).passed:
        stack.cuda, stack.rocm, stack.nccl, stack.driver = map(build.value.get, ("cuda", "rocm", "nccl", "driver"))
    expected = "cuda" if worker.call("machine.sees_gpu", {}).value is True else "cpu"
    # A fork cannot use the GPU once CUDA has started, and importing bitsandbytes or an older DeepSpeed starts it.
    worker.forks = sys.platform == "linux"
    computed = worker.probe("machine.compute")
    if worker.forks and not (computed.passed and computed.value.startswith(expected)):
        worker.forks = False
        computed = worker.probe("machine.compute")
    if (cards := worker.probe("machine.gpus")).passed:
        stack.gpus = [Card(**card) for card in cards.value]
    if computed.passed and cards.passed:
        stack.device = computed.value
    else:
        stack.device_error = (cards if computed.passed else computed).value
