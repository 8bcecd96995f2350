"""How much faster `trainlint triage` reads 100 MB of prose than release f2d5a50 did, in CPU time.

No two lines are alike, as when a job prints what its model generates. The old release is taken from this repository's
history and runs once, for over a minute, while this checkout runs three times. Exits with 1 below the target.

python benchmarks/triage.py [--megabytes N]
"""

import argparse
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

from speed import REPOSITORY, Row

OLD = "f2d5a50"
TARGET = 10


def write_prose(log: Path, size: int) -> None:
    """The words of Python's own manual, in a random order."""
    words, chance = re.findall(r"(?<!\S)[A-Z]?[a-z]+[,.;:]?(?!\S)", " ".join(topics.values())), random.Random(0)
    with log.open("w") as file:
        while size > 0:
            size -= file.write(" ".join(chance.choices(words, k=chance.randint(8, 20))) + "\n")


def seconds(checkout: Path, log: Path) -> float:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(str(checkout / root) for root in ("analyzer", "rules"))}
    command = [sys.executable, "-m", "trainlint", "triage", log.name]
    process = subprocess.Popen(command, cwd=log.parent, env=environment, stdout=subprocess.PIPE)
    assert process.stdout is not None
    if b"Read " not in process.stdout.read():
        sys.exit(f"triage failed in {checkout}")
    usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=100)
    megabytes = parser.parse_args().megabytes
    with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as job, ThreadPoolExecutor(1) as pool:
        archive = subprocess.check_output(["git", "archive", OLD, "analyzer", "rules"], cwd=REPOSITORY)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        write_prose(log := Path(job, "train.log"), megabytes * 10**6)
        running, samples = pool.submit(seconds, Path(old), log), []
        while not samples or (len(samples) < 3 and not running.done()):
            samples.append(seconds(REPOSITORY, log))
        before, now = running.result(), statistics.mean(samples)
    detail = f"{before:.1f} s / {now:.1f} s"
    row = Row(f"{OLD} / triage of {megabytes} MB of prose", before / now, TARGET, detail, at_least=True)
    print(row)
    sys.exit(not row.holds)


if __name__ == "__main__":
    main()
