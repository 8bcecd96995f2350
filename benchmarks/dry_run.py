"""A 7B LoRA ZeRO-3 rehearsal, against importing its libraries. The goals: at most 3 times as long, and under 4 GB.

PYTHONPATH=.venv-stack/deepspeed/0.19.2 python benchmarks/dry_run.py .venv-stack/bin/python

It needs Linux, for the memory.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

PROJECT = Path(__file__).parents[1] / "tests" / "fixtures" / "rehearsals" / "zero3-lora-healthy" / "project"
IMPORTS = "import datasets, deepspeed, peft; from transformers import LlamaForCausalLM, Trainer"


def resident_bytes(pid: int | str) -> int:
    """Of a process and all that descend from it. Shared pages count once for each."""
    with contextlib.suppress(OSError):
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return own + sum(map(resident_bytes, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return 0


def measure(command: list[str]) -> tuple[float, int]:
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(command, cwd=PROJECT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, resident_bytes(process.pid))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{' '.join(command)} exited with {process.returncode}")
    return time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", type=os.path.abspath, help="the training interpreter")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if path := os.environ.get("PYTHONPATH"):
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))

    dry_run = [sys.executable, "-m", "trainlint", "dry-run", "run.sh", "--cpu", "--python", arguments.python]
    rounds = [(measure([arguments.python, "-c", IMPORTS]), measure(dry_run)) for _ in range(arguments.rounds)]
    base, total = (statistics.median(pair[side][0] for pair in rounds) for side in (0, 1))
    print(f"against `{IMPORTS}`; medians of {len(rounds)} rounds")
    print(f"wall    imports {base:5.1f} s   dry-run {total:5.1f} s   ratio {total / base:.2f}")
    print(f"memory  {max(pair[1][1] for pair in rounds) / 1e9:.2f} GB at most, in all processes")


if __name__ == "__main__":
    main()
