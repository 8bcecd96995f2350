"""Start the ranks once, confined, and listen to them until there is an answer."""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, TypeAlias

from trainlint.model import Span
from trainlint.model.lockstep import Collective, Disagreement, Lockstep
from trainlint.runtime.doctor.job import LAUNCHER_PREFIXES, LOOPBACK
from trainlint.runtime.doctor.probes.outcome import describe_death
from trainlint.runtime.dry_run.confinement import Confined, Note
from trainlint.runtime.dry_run.inside.job import Job
from trainlint.triage.frames import frame_in

Event: TypeAlias = dict[str, Any]

START_SCRIPT = Path(__file__).parent / "inside" / "start.py"
POLL_SECONDS = 0.05
STACK_SECONDS = 0.3
MOST_THREADS = 4
SHARE_OF_MEMORY = 0.5
_OF_ANOTHER_JOB = (*LAUNCHER_PREFIXES, "SLURM_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_")


@dataclass(frozen=True)
class Setup:
    interpreter: str
    timeout: int
    data_seconds: int
    cpu: bool
    show_status: Callable[[str], None]
    echo: Callable[[str], None] | None
    """Takes each line that the job prints."""


@dataclass
class Attempt:
    job: Job
    events: list[Event] = field(default_factory=list)
    mismatch: Disagreement | None = None
    broke_off: str | None = None
    """Why there is no answer from the ranks."""
    notes: list[Note] = field(default_factory=list)
    guarantee: str = ""
    last_words: str = ""

    def told(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["kind"] == kind]

    def shrunk(self, *parts: str) -> list[Event]:
        return [event for event in self.told("shrunk") if event["what"] in parts]

    def real_sizes(self, *parts: str) -> set[int]:
        return {size for event in self.shrunk(*parts) for size in event["real"]}

    @property
    def failure(self) -> Event | None:
        return next(iter(self.told("failure")), None)

    @property
    def trained(self) -> list[Event]:
        """The last word of each rank that has trained."""
        return [event for event in self.told("finished") if event["backwards"] or event["steps"]]

    @property
    def ranks(self) -> int:
        return int(max([self.job.ranks, *(event["ranks"] for event in self.told("forked"))]))

    @property
    def steps(self) -> int:
        return int(max((event["number"] for event in self.told("step")), default=0))

    @property
    def after_printing(self) -> str:
        return self.last_words and f" after printing: {self.last_words}"

    @property
    def status(self) -> str:
        if len(self.told("fetching")) > len(self.told("fetched")):
            return "collating the rest of the data"
        done = [f"step {self.steps}", *dict.fromkeys(event["stage"] for event in self.told("reached"))]
        return f"past {', '.join(done)}" if self.steps else "setting up" if self.events else "importing torch"


def attempt(job: Job, root: str, setup: Setup) -> Attempt:
    result = Attempt(job)
    with Confined(Path(root)) as box, contextlib.ExitStack() as files:
        plan, events, log = (box.scratch / f"rehearsal.{name}" for name in ("json", "events", "log"))
        plan.write_text(json.dumps(asdict(job)))
        events.touch()
        output, shared = files.enter_context(log.open("ab")), _shared_variables(job, setup)
        processes = [
            box.start(
                [setup.interpreter, "-u", START_SCRIPT, plan, events, str(rank)],
                job.cwd,
                shared | _rank_variables(job, rank),
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            for rank in range(job.ranks)
        ]
        _listen(result, processes, *(files.enter_context(path.open("rb")) for path in (events, log)), setup=setup)
        result.notes, result.guarantee = box.notes(), box.guarantee
    return result


def _shared_variables(job: Job, setup: Setup) -> dict[str, str]:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(_OF_ANOTHER_JOB)},
        **job.variables,
        **({"CUDA_VISIBLE_DEVICES": ""} if setup.cpu else {}),
        **({"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)} if job.distributed or job.ranks > 1 else {}),
        "OMP_NUM_THREADS": str(min(max((os.cpu_count() or 1) // job.devices, 1), MOST_THREADS)),
        "TORCHDYNAMO_DISABLE": "1",  # Compiling takes minutes.
        "HYDRA_FULL_ERROR": "1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking whether there is a GPU then leaves forks able to use it.
    }


def _rank_variables(job: Job, rank: int) -> dict[str, str]:
    variables = dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), rank) if "SLURM_NTASKS" in job.variables else {}
    if job.distributed:
        variables |= {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0}
        variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), job.ranks)
    return {name: str(value) for name, value in variables.items()}


def span_at(place: Sequence[Any] | None) -> Span | None:
    """The whole statement's first line."""
    if not place or not place[0]:
        return None
    text = linecache.getline(place[0], place[1]).rstrip()
    return Span(place[0], place[1], len(text) - len(text.lstrip()) + 1, place[1], len(text) + 1)


def _compare(lockstep: Lockstep, event: dict[str, Any]) -> Disagreement | None:
    if event["kind"] != "collective":
        return lockstep.end(event["rank"]) if event["kind"] == "ended" else None
    rank, name, line, ranks, group, size = (event[key] for key in ("rank", "name", "line", "ranks", "group", "size"))
    return lockstep.add(Collective(rank, name, span_at(line), ranks, group, size))


def _listen(
    result: Attempt, processes: list[subprocess.Popen[Any]], events: IO[bytes], log: IO[bytes], *, setup: Setup
) -> None:
    lockstep, deadline = Lockstep(), time.monotonic() + setup.timeout
    while True:
        codes = [process.poll() for process in processes]  # Before the events, which a rank writes before it exits.
        for event in map(json.loads, _new_lines(events)):
            if not result.failure:
                result.mismatch = result.mismatch or _compare(lockstep, event)
            if event["kind"] != "collective":
                result.events.append(event)
        for line in filter(str.strip, _new_lines(log)):
            result.last_words = line.strip().rpartition("\r")[2]
            if setup.echo:
                setup.echo(result.last_words)
        expected = len(processes) + sum(event["ranks"] for event in result.told("forked"))
        if result.mismatch or result.failure or len(result.told("finished")) >= expected:
            return
        if any(codes) or None not in codes:
            death = describe_death(next(filter(None, codes), 0), setup.timeout)
            result.broke_off = f"a rank {death}{result.after_printing}"
        elif time.monotonic() > deadline:
            places = "".join(f", at {place}" for place in dict.fromkeys(_where(processes, log)))
            result.broke_off = f"it was still running after {setup.timeout} s ({result.status}){places}; see --timeout"
        elif _memory_share(processes) > SHARE_OF_MEMORY:
            result.broke_off = "it needed more than half of this machine's memory"
        if result.broke_off:
            return
        setup.show_status(f"{'trying again at a fuller size' if result.job.fuller else 'rehearsing'}: {result.status}")
        time.sleep(POLL_SECONDS)


def _where(processes: list[subprocess.Popen[Any]], log: IO[bytes]) -> Iterator[str]:
    for process in processes:
        process.send_signal(signal.SIGUSR2)
        time.sleep(STACK_SECONDS)
        frames = (frame for frame in map(frame_in, _new_lines(log)) if frame and frame.is_users)
        yield from [f"{frame.path}:{frame.line}" for frame in frames if "/dry_run/" not in frame.path][:1]


def _new_lines(file: IO[bytes]) -> Iterator[str]:
    *lines, unfinished = file.read().split(b"\n")
    file.seek(-len(unfinished), os.SEEK_CUR)
    return (line.decode(errors="replace") for line in lines)


def _memory_share(processes: list[subprocess.Popen[Any]]) -> float:
    pages = 0
    for process in processes:
        with contextlib.suppress(OSError):
            pages += int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
    return pages / os.sysconf("SC_PHYS_PAGES")
