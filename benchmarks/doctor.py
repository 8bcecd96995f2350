"""How long `trainlint doctor` takes, against importing the libraries that it probes. The goal is at most 3 times.

PYTHONPATH=.venv-stack/deepspeed/0.19.2 python benchmarks/doctor.py .venv-stack/bin/python [PATH...]
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time


def measure(command: list[str]) -> tuple[float, float]:
    """Wall and CPU seconds. CPU time counts every descendant, and moves less on a busy machine."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(command, capture_output=True)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="the training interpreter")
    parser.add_argument("paths", nargs="*", help="runs to give to doctor")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    doctor = [sys.executable, "-m", "trainlint", "doctor", "--cpu", "--python", arguments.python, *arguments.paths]
    report = json.loads(subprocess.run([*doctor, "--output-format", "json"], stdout=subprocess.PIPE).stdout)
    libraries = [name.replace("-", "_") for name, found in report["stack"]["libraries"].items() if found["imports"]]
    if not libraries:
        sys.exit(f"{arguments.python} has no torch that imports")
    imports = [arguments.python, "-c", f"import {', '.join(libraries)}"]
    rounds = [(measure(imports), measure(doctor)) for _ in range(arguments.rounds)]

    ran = sum(probe["status"] != "skipped" for probe in report["probes"])
    print(f"{ran} probes on {report['stack']['device']}, against `{imports[-1]}`; medians of {len(rounds)} rounds")
    for index, clock in enumerate(("wall", "CPU")):
        base, total = (statistics.median(pair[side][index] for pair in rounds) for side in (0, 1))
        print(f"{clock:<5} imports {base:5.1f} s   doctor {total:5.1f} s   ratio {total / base:.2f}")


if __name__ == "__main__":
    main()
