"""Lints other people's projects: `python benchmarks/campaign.py CHECKOUT...`.

For each it counts the runs whose main settings are known and the findings, and lists the errors, to be read. Then it
plants one fault at a time in a copy of a real launch script or its DeepSpeed config, and looks for the new finding.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SETTINGS = ("sharding", "precision", "checkpoint_mode")
LAUNCH_FAULTS = [
    ("TL403", r"(--\w+[^\n]*\\)\n(?=\s*--)", r"\1 \n"),
    ("TL404", r"--learning_rate\b", "--learning_rte"),
    ("TL206", r"--(bf16|fp16)( +(?i:true|false))?(?= )", "--fp16 true --bf16 true"),
    ("TL301", r"(zero\w*|ds_\w*|deepspeed)\.(json|yaml)\b", r"\1_old.\2"),
]
CONFIG_FAULTS = [
    ("TL302", r'"stage"', '"overlap_com": true, "stage"'),
    ("TL304", r'("train_micro_batch_size_per_gpu"\s*:\s*)"auto"', r"\g<1>977"),
    ("TL306", r'"stage"', '"round_robin_gradients": "auto", "stage"'),
]


def trainlint(folder: Path, *arguments: str) -> Any:
    command = [sys.executable, "-m", "trainlint", *arguments, "--output-format", "json"]
    return json.loads(subprocess.run(command, cwd=folder, capture_output=True, check=False).stdout)


def is_known(run: dict[str, Any], names: tuple[str, ...] = SETTINGS) -> bool:
    return all(run["settings"][name]["known"] for name in names)


def plantings(run: dict[str, Any]) -> Iterator[tuple[str, str, str, str]]:
    yield from ((run["entry"].rpartition(":")[0], *fault) for fault in LAUNCH_FAULTS)
    cited = (reason["path"] for reason in run["settings"]["sharding"]["reasons"] if reason.get("path"))
    if config := next((path for path in cited if path.endswith(".json")), None):
        yield from ((config, *fault) for fault in CONFIG_FAULTS)


def plant(checkout: Path, run: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """Each fault that can be written into the run's files, and whether it is found."""
    script = run["entry"].rpartition(":")[0]
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(
            shutil.copytree(checkout, Path(temporary, "copy"), symlinks=True, ignore=shutil.ignore_patterns(".git"))
        )
        (copy / ".git").mkdir()

        def found() -> Counter[str]:
            return Counter(finding["code"] for finding in trainlint(copy, "check", script, "--no-cache")["findings"])

        before = found()
        for name, code, pattern, replacement in plantings(run):
            original = (copy / name).read_text(encoding="utf-8")
            live = [match for match in re.finditer(pattern, original) if not _in_comment(original, match.start())]
            for match in live[-1:]:
                faulty = original[: match.start()] + match.expand(replacement) + original[match.end() :]
                (copy / name).write_text(faulty, encoding="utf-8")
                yield code, found()[code] > before[code]
                (copy / name).write_text(original, encoding="utf-8")


def _in_comment(text: str, offset: int) -> bool:
    return "#" in text[text.rfind("\n", 0, offset) + 1 : offset]


def survey(checkout: Path) -> Counter[str]:
    findings, runs = trainlint(checkout, "check")["findings"], trainlint(checkout, "show")["runs"]
    training = [run for run in runs if run["trains"] is not False]
    launched = [run for run in training if run["launcher"]]
    counts = Counter(finding["severity"] for finding in findings)
    counts.update(runs=len(runs), training=len(training), launched=len(launched))
    counts.update({f"{name} known": sum(is_known(run, (name,)) for run in training) for name in SETTINGS})
    counts.update({"all three known": sum(map(is_known, training)), "those launched": sum(map(is_known, launched))})
    faulty = {finding["path"] for finding in findings if finding["severity"] == "error"}
    scripts = [run for run in launched if re.search(r"\.(sh|slurm):\d+$", run["entry"])]
    healthy = [run for run in scripts if run["entry"].rpartition(":")[0] not in faulty]
    chosen = max(healthy, key=lambda run: (is_known(run, SETTINGS[:2]), len(list(plantings(run)))), default=None)
    outcomes = list(plant(checkout, chosen)) if chosen else []
    counts.update(planted=len(outcomes), caught=sum(caught for _, caught in outcomes))
    print(f"{checkout.name}: {describe(counts)}")
    for finding in findings:
        if finding["severity"] == "error":
            print(f"  {finding['path']}:{finding['line']} {finding['code']} {finding['message']}")
    for code, caught in outcomes:
        if chosen and not caught:
            print(f"  missed the {code} planted for {chosen['entry']}")
    return counts


def describe(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items())


if __name__ == "__main__":
    print(f"total: {describe(sum((survey(Path(name).resolve()) for name in sys.argv[1:]), Counter()))}")
