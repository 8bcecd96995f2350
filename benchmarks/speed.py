"""How fast `trainlint check` is, as ratios of CPU time to its peers, measured in one run.

It installs this checkout, TorchFix, ruff and two transformers wheels into a folder of their own, and exits with 1 if
a ratio misses its target. It takes about six minutes. The row `large` takes longer, and runs only when it is named.

python benchmarks/speed.py [--rounds N] [--folder FOLDER] [--checkouts FOLDER] [ROW...]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
MOTIVATING = sorted((REPOSITORY / "tests/fixtures/cases/motivating").glob("*/broken"))
EXAMPLE = REPOSITORY / "examples/zero3-lora"
# The user's own environment, model caches and bytecode settings would change what is measured.
ENVIRONMENT = {"PATH": os.defpath, "HF_HOME": os.devnull, "MODELSCOPE_CACHE": os.devnull}
EARLIER = "f2d5a5084678d1aa68abd53bb3af0cfbef239f1c"
"""The revision of trainlint that large repositories are measured against."""
LARGE = {
    "OpenGVLab/InternVL": (
        "2410d1dbf208f0e799459aff9376e5747dbf41a2",
        "internvl_chat/shell/internvl2.5/2nd_finetune/internvl2_5_8b_dynamic_res_2nd_finetune_full.sh",
        "internvl_chat/zero_stage3_config_34b.json",
    ),
    "microsoft/DeepSpeedExamples": (
        "83757d9c937daabd1089a08051061706cb73900d",
        "training/bing_bert/ds_train_bert_bsz64k_seq128.sh",
        "training/bing_bert/deepspeed_bsz64k_lamb_config_seq128.json",
    ),
    "kohya-ss/sd-scripts": ("48d368fa557731ad0488c07304dfeba8c07910eb", "train_db.py", "configs/qwen3_06b/config.json"),
}
"""The commit of each, and the files that are edited."""


@dataclass(frozen=True)
class Command:
    words: Sequence[str | Path]
    cwd: Path
    warm: bool = False


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


@dataclass(frozen=True)
class Row:
    title: str
    value: float
    target: float
    detail: str = ""
    at_least: bool = False

    @property
    def holds(self) -> bool:
        return self.value >= self.target if self.at_least else self.value <= self.target

    def __str__(self) -> str:
        target = f"{'>=' if self.at_least else '<='} {self.target:g}"
        return f"{self.title:<62}{self.value:>7.2f}  {target:<8}{'ok' if self.holds else 'MISSED':<8}{self.detail}"


class Bench:
    def __init__(self, folder: Path, scratch: Path, rounds: int, checkouts: Path | None) -> None:
        self.folder, self.scratch, self.rounds = folder, scratch, rounds
        self.checkouts = checkouts or folder
        self.bin = self.install("trainlint", "ruff", str(REPOSITORY))

    def install(self, name: str, *requirements: str) -> Path:
        """Each tool has an environment to itself, since TorchFix needs an older libcst. pip compiles the bytecode."""
        programs = self.folder / name / "bin"
        if not programs.exists():
            subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
        subprocess.run([programs / "pip", "install", "--quiet", *requirements], check=True)
        return programs

    def versions(self) -> str:
        frozen = subprocess.run([self.bin / "pip", "freeze"], check=True, capture_output=True, text=True).stdout
        peers = [line.replace("==", " ") for line in frozen.splitlines() if line.startswith(("libcst=", "ruff="))]
        return ", ".join([f"Python {sys.version.split()[0]}", *peers, f"{os.cpu_count()} cores"])

    def transformers(self, version: str) -> Path:
        tree = self.folder / f"transformers-{version}"
        if not tree.exists():
            download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", str(self.scratch)]
            subprocess.run([self.bin / "pip", *download, f"transformers=={version}"], check=True)
            with zipfile.ZipFile(next(self.scratch.glob(f"transformers-{version}-*.whl"))) as wheel:
                wheel.extractall(unfinished := f"{tree}.part")
            os.rename(unfinished, tree)
        return tree

    def check(self, project: Path, *options: str, warm: bool = False) -> Command:
        return Command([self.bin / "trainlint", "check", "--exit-zero", *options], project, warm)

    def copy(self, project: Path, name: str) -> Path:
        return Path(shutil.copytree(project, self.scratch / name))

    def costs(self, *commands: Command, rounds: int | None = None) -> list[Cost]:
        """Medians. The commands take turns, so that a change in the machine's load touches them all."""
        for command in commands:
            if command.warm:
                self.cost(command)
        samples = [[self.cost(command) for command in commands] for _ in range(rounds or self.rounds)]
        return [
            Cost(statistics.median(cost.seconds for cost in own), max(cost.megabytes for cost in own))
            for own in zip(*samples, strict=True)
        ]

    def alongside(self, long: Command, short: Command) -> tuple[Cost, Cost]:
        """Means. `short` is repeated while `long` runs once, so that a change in the machine's speed touches both."""
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(self.cost, long)
            samples = [self.cost(short)]
            while not running.done():
                samples.append(self.cost(short))
        mean = statistics.mean(cost.seconds for cost in samples)
        return running.result(), Cost(mean, max(cost.megabytes for cost in samples))

    def cost(self, command: Command) -> Cost:
        """User and system time, worker processes included. A cold check starts with no cache, and writes one."""
        cache = self.scratch / "warm" if command.warm else tempfile.mkdtemp(dir=self.scratch)
        environment = {**ENVIRONMENT, "TRAINLINT_CACHE_DIR": str(cache)}
        with tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(
                command.words, cwd=command.cwd, env=environment, stdout=subprocess.DEVNULL, stderr=errors
            )
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            errors.seek(0)
            message = errors.read().decode()
        if process.returncode not in (0, 1) or "Traceback" in message:
            sys.exit(f"{command.words[0]} failed in {command.cwd}:\n{message}")
        return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))


def ratio(title: str, above: Cost, below: Cost, target: float, at_least: bool = False) -> Row:
    detail = f"{above.seconds:.2f} s / {below.seconds:.2f} s"
    return Row(title, above.seconds / below.seconds, target, detail, at_least)


def sample(bench: Bench, version: str, step: int, name: str) -> Path:
    tree, folder = bench.transformers(version), bench.scratch / name
    for path in sorted(tree.rglob("*.py"))[step - 1 :: step]:
        copy = folder / path.relative_to(tree)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    return folder


def against_torchfix(bench: Bench) -> Iterator[Row]:
    folder = sample(bench, "4.34.1", 25, "sample")
    torchfix = bench.install("torchfix", "torchfix==0.7.0") / "torchfix"
    theirs, ours = bench.alongside(Command([torchfix, "-j1", "--select=TOR003", "."], folder), bench.check(folder))
    yield ratio("TorchFix / every 25th file of transformers 4.34.1, cold", theirs, ours, 50, at_least=True)


def against_ruff(bench: Bench) -> Iterator[Row]:
    tree = bench.transformers("4.46.1")
    ruff = Command([bench.bin / "ruff", "check", "--no-cache", "--isolated"], tree)
    theirs, cold, warm = bench.costs(ruff, bench.check(tree), bench.check(tree, warm=True))
    yield ratio("all of transformers 4.46.1, cold / ruff", cold, theirs, 2)
    yield Row("all of transformers 4.46.1, cold: peak MB of a process", cold.megabytes, 300)
    yield ratio("all of transformers 4.46.1, warm / ruff", warm, theirs, 0.25)


def against_libcst(bench: Bench) -> Iterator[Row]:
    projects = [bench.copy(project, project.parent.name) for project in MOTIVATING]
    libcst = Command([bench.bin / "python", "-c", "import libcst"], bench.scratch)
    baseline, *ours = bench.costs(libcst, *map(bench.check, projects), rounds=3 * bench.rounds)
    for project, cost in zip(projects, ours, strict=True):
        yield ratio(f"{project.name}, cold / import libcst", cost, baseline, 4)


def scaling(bench: Bench) -> Iterator[Row]:
    few, many = sample(bench, "4.34.1", 10, "few"), bench.scratch / "many"
    for number in range(10):
        shutil.copytree(few, many / f"copy{number}")
    yield ratio("ten times the files", *bench.costs(bench.check(many), bench.check(few)), target=11)

    few, many = with_launch_scripts(bench, 50), with_launch_scripts(bench, 500)
    yield ratio("500 launch scripts / 50", *bench.costs(bench.check(many), bench.check(few)), target=11)


def with_launch_scripts(bench: Bench, count: int) -> Path:
    project = bench.copy(EXAMPLE, f"launches-{count}")
    script = next(project.glob("*.sh"))
    for number in range(1, count):
        (project / f"{number}.sh").write_text(f"{script.read_text().rstrip()} --seed {number}\n")
    return project


def beside_data(bench: Bench) -> Iterator[Row]:
    plain, files, large = (bench.copy(EXAMPLE, name) for name in ("plain", "files", "large"))
    (files / "data").mkdir()
    for number in range(100_000):
        (files / "data" / f"{number}.json").touch()
    with open(large / "train.json", "wb") as sparse:
        sparse.truncate(5 * 10**9)
    alone, *beside = bench.costs(*map(bench.check, (plain, files, large)), rounds=3 * bench.rounds)
    yield ratio("a project beside 100,000 data files / alone", beside[0], alone, 1.2)
    yield ratio("a project beside a 5 GB JSON / alone", beside[1], alone, 1.2)


def checked_out(source: str, commit: str, folder: Path) -> Path:
    if not folder.exists():
        unfinished = f"{folder}.part"
        subprocess.run(["git", "init", "--quiet", unfinished], check=True)
        subprocess.run(["git", "fetch", "--quiet", "--depth=1", source, commit], cwd=unfinished, check=True)
        subprocess.run(["git", "checkout", "--quiet", "FETCH_HEAD"], cwd=unfinished, check=True)
        os.rename(unfinished, folder)
    return folder


def large_repositories(bench: Bench) -> Iterator[Row]:
    """Each check runs once, since it takes minutes. The cold one fills the cache for those after an edit."""
    source = checked_out(str(REPOSITORY), EARLIER, bench.folder / "earlier-source")
    earlier = bench.install("earlier", str(source)) / "trainlint"
    for name, (commit, *edited) in LARGE.items():
        checkout = checked_out(f"https://github.com/{name}", commit, bench.checkouts / name.replace("/", "+"))
        project = bench.copy(checkout, checkout.name)
        before = bench.cost(Command([earlier, "check", "--exit-zero"], project))
        cold = bench.cost(check := bench.check(project, warm=True))
        yield ratio(f"{checkout.name}, cold: {EARLIER[:7]} / now", before, cold, 5, at_least=True)
        for path in (project / file for file in edited):
            path.write_bytes(path.read_bytes().replace(b"\n", b"\n\n", 1))  # Every position below it moves.
            time.sleep(2)  # As between saving a file and committing it.
            yield ratio(f"  after an edit of {path.name[-35:]} / cold", bench.cost(check), cold, 0.1)


ROWS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "torchfix": against_torchfix,
    "ruff": against_ruff,
    "start-up": against_libcst,
    "scaling": scaling,
    "data": beside_data,
    "large": large_repositories,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all but the last by default")
    parser.add_argument("--rounds", type=int, default=5, help="how many runs each median is taken from")
    default = Path.home() / ".cache" / "trainlint-benchmark"
    parser.add_argument("--folder", type=Path, default=default, help="where the tools and wheels are kept")
    parser.add_argument("--checkouts", type=Path, help="a folder that has the large repositories, as OWNER+NAME")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"unknown row: {', '.join(sorted(unknown))}")

    held = True
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.folder.resolve(), Path(scratch), arguments.rounds, arguments.checkouts)
        print(bench.versions(), flush=True)
        for name in arguments.rows or [*ROWS][:-1]:
            for row in ROWS[name](bench):
                print(row, flush=True)
                held &= row.holds
    sys.exit(0 if held else 1)


if __name__ == "__main__":
    main()
