"""Tell the job's own exceptions from those that this machine, a stand-in or the shrinking may have caused.

Each test here can only withhold a verdict, so each errs on the wide side.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from trainlint.model import Truth, Versions
from trainlint.runtime.dry_run.attempt import Attempt
from trainlint.runtime.dry_run.jobs import PLACEHOLDER

SMALLEST_TELLING_WIDTH = 64

_NOT_INSTALLED = (
    r"^ModuleNotFound|PackageNotFound|pip3? install|not installed|No package metadata|Resource .* not found"
    r"|^ImportError.*(requires|\.so\b|flash_attn)"
)
_NOT_ON_DISK = (
    r"(?i)FileNotFound|no such file|does ?n.t (exist|appear to have)|not exist\b|not found|Repo id must"
    r"|(couldn.t|can.t|cannot|unable to) (find|load|open|reach)|not a (local folder|directory|valid path)"
)
_NO_DATA = r"num_samples=0|No objects to concatenate|need at least one|EmptyDataset|(?i:no (data|files|samples|images))"
_NO_TOKENIZER = r"NoneType|not a string|instantiate|(?i:sentencepiece|tiktoken|protobuf|convert)"
# NCCL refuses mixed dtypes too.
_BESIDE_THE_POINT = (
    r"device(\(type)?='?cpu'?|ProcessGroupGloo(?=::\w+: invalid tensor type)|Original Traceback.*\n(?=\w)"
)
_WRITES = r"""["'][wax][bt+]?["']|save|write|dump|to_(csv|json|parquet)|mkdir|FileHandler"""
_NEEDS_A_GPU = (
    r"(?i)cuda|nvidia|\bgpus?\b|nccl|triton|gloo|\bcpu\b|not implemented for|accelerator device"
    r"|stand-in|_Idle|SimpleNamespace"
)
_GPU_LIBRARY = r"/(bitsandbytes|triton|liger_kernel|xformers|unsloth\w*|vllm|apex|torchao|op_builder|cpp_extension)\b"
_OTHER_RELEASE = (
    r"^(Import|Attribute)Error|unexpected keyword|positional argument|not used by the HfArgumentParser"
    r"|unrecognized arguments|is required for"
)
_COUNTS_RANKS = (
    r"(?i)world.?size|num_processes|device_count|\bn(um)?_?gpus?|nproc|mesh|\b[tcsdep]p_size|parallel\w*_size|divisible"
)
_OF_SIZES = r"(?i)shape|size|dim|length|match|divisible|broadcast|samples|heads|bounds"
_OF_LENGTHS = r"^(Index|Key|Value|Assertion|ZeroDivision|Runtime|UnboundLocal|Name)Error|^StopIteration|NoneType"
_OF_RESULTS = (
    r"^(ZeroDivisionError|KeyError: \d|IndexError: (list|pop|deque))|StopIteration|empty|one class|umber of classes"
)


@dataclass
class Crash:
    attempt: Attempt

    def __post_init__(self) -> None:
        self.event = self.attempt.failure or {}
        self.error: str = self.event["error"]
        self.message = re.sub(_BESIDE_THE_POINT, "", self.error, flags=re.S)
        self.frames = self.event["frames"]
        self.users_source = next((frame[3] for frame in reversed(self.frames) if frame[4]), "")
        source = self.frames[-1][3] if self.frames else ""
        self.test = source if re.search(r"^\s*(assert|raise)\b|exit\(", source, re.M) else ""
        """The test that failed, where the code raised on purpose."""
        self.raised_by_project = bool(self.frames and self.frames[-1][4])

    def says(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.message))

    @cached_property
    def in_data(self) -> bool:
        return "DataLoader worker" in self.error or any(path.endswith("_utils/fetch.py") for path, *_ in self.frames)

    @cached_property
    def numbers(self) -> set[int]:
        return {
            int(number) for number in re.findall(r"(?<![\d_a-wyzA-Z.])\d{1,12}(?!\.?\d)", f"{self.message} {self.test}")
        }

    def shrunk(self, *kinds: str) -> bool:
        return any(event["what"] in kinds for event in self.attempt.told("shrunk"))

    def real(self, *kinds: str) -> set[int]:
        return {size for event in self.attempt.told("shrunk") if event["what"] in kinds for size in event["real"]}

    @property
    def may_depend_on_size(self) -> bool:
        return bool(self.attempt.told("shrunk")) and not self.in_data

    @property
    def may_depend_on_length(self) -> bool:
        return self.shrunk("evaluation", "epochs") and self.says(_OF_LENGTHS)


def of_this_machine(crash: Crash, pins: Versions) -> str | None:
    """A reason that no other size would change."""
    return crash.event["excuse"] or next(_machine_reasons(crash, pins), None)


def _machine_reasons(crash: Crash, pins: Versions) -> Iterator[str]:
    job, device = crash.attempt.job, next(iter(crash.attempt.told("device")), {})
    paths = " ".join(path for path, *_ in crash.frames)
    if crash.says(_NOT_INSTALLED):
        yield "a package is missing from this environment"
    if any(name == "<module>" and not in_project for _, _, name, _, in_project in crash.frames[1:]):
        yield "a library cannot be imported in this environment"
    reads_variable = re.search("environ|getenv", crash.test or crash.users_source) and crash.says(
        "None|^(Assert|Value|Runtime|OS)"
    )
    if reads_variable or (crash.says(r"^KeyError") and re.search(r"(/os\.py|<frozen os>)$", paths)):
        yield "a variable is not set here"
    if re.search(r"exists|is_?(file|dir)|glob|listdir", crash.test) and crash.raised_by_project:
        yield "the script looks for a file, which may not be on this machine"
    if not crash.event["steps"] and crash.says(_NO_DATA):
        yield "it found no data, which may not be on this machine"
    if (
        "tokenization_" in paths
        and any(frame[2] == "from_pretrained" for frame in crash.frames)
        and crash.says(_NO_TOKENIZER)
    ):
        yield "the tokenizer's files or libraries are not on this machine"
    if crash.says(r"^SystemExit") and crash.raised_by_project:
        yield "the script chose to exit, and --verbose shows why"
    is_writing = re.search(_WRITES, crash.users_source) and not re.search("load|read", crash.users_source)
    is_own_folder = not crash.says(rf"{PLACEHOLDER}|['\" ]/") or crash.says(re.escape(job.cwd))
    if (
        crash.says(_NOT_ON_DISK)
        and crash.says(r"(?i)file|path|folder|director|repo|data ?set|OSError")
        and not (is_writing and is_own_folder)
    ):
        yield "a file is not on this machine, or a step that was left out would have made it"
    if crash.says(r"(?i)out of memory|can't allocate memory|MemoryError|No space left|shared memory"):
        yield "this machine ran out of memory"
    if crash.says(
        r"(?i)address already in use|EADDRINUSE|Connection (closed|reset|refused)|timed out|^EOFError: EOF when"
    ):
        yield "a connection or a prompt had no answer here"
    if device.get("name") == "cpu" and (
        re.search(_NEEDS_A_GPU, crash.message + crash.test) or re.search(_GPU_LIBRARY, paths)
    ):
        yield "this part needs a GPU"
    if job.real_ranks != job.ranks and re.search(_COUNTS_RANKS, crash.message + crash.test):
        yield f"it may need its real number of ranks, and had {job.ranks}"
    for library, installed in device.get("versions", {}).items() if crash.says(_OTHER_RELEASE) else ():
        if Truth.NO in (pins[library].at_least(installed), pins[library].at_most(installed)):
            yield f"the project asks for {pins[library]}, and this environment has {installed}"


def of_the_shrinking(crash: Crash, earlier: Crash | None) -> str | None:
    """For the failure at the fullest size that was tried. `earlier` is the one at the smallest."""
    return None if crash.in_data else next(_shrinking_reasons(crash, earlier), None)


def _shrinking_reasons(crash: Crash, earlier: Crash | None) -> Iterator[str]:
    # Where the numbers follow our width, one that stayed the same may be the real width, written out.
    is_the_same = earlier is not None and earlier.frames[-1:] == crash.frames[-1:]
    fixed = crash.numbers & earlier.numbers if earlier and is_the_same else crash.numbers
    varies = not is_the_same or fixed != crash.numbers
    settings = {name for event in crash.attempt.told("shrunk") for name in event["names"]}
    widths = {size for size in crash.real("model") if size >= SMALLEST_TELLING_WIDTH}
    is_of_sizes = crash.says(_OF_SIZES) and not crash.says("CheckpointError")
    if settings.intersection(re.findall(r"\w+", crash.test)) and crash.says("^(Assertion|Value|NotImplemented)Error"):
        yield "it tests a setting that the rehearsal made smaller"
    if crash.real("model") and crash.says("size mismatch for"):
        yield "real weights do not fit the narrow model"
    if (crash.test and crash.numbers & widths) or (
        is_of_sizes and varies and _derived(fixed, widths, crash.real("model"))
    ):
        yield "it depends on the model's real width"
    is_building = any(name == "__init__" and "modeling" in path for path, _, name, *_ in crash.frames)
    if is_building and crash.real("model") and (is_of_sizes or crash.says("^(Assertion|ZeroDivision|Index)Error")):
        yield "this model could not be made narrow"
    if crash.numbers & crash.real("evaluation", "epochs", "steps", "batch", "data") and crash.says(_OF_LENGTHS):
        yield "it depends on the length of a loop or a batch that was cut short"
    if crash.shrunk("data") and crash.says(r"^(Index|Key|Assertion)Error|num_samples|test_size|train_size"):
        yield "it may depend on rows that were left out; see --data-time"
    if crash.event["generated"] and crash.says(
        r"^(Index|Key|Value|Assertion|ZeroDivision|Syntax)Error|JSONDecode|NoneType"
    ):
        yield "it may depend on what the model generates, which is noise with random weights"
    if crash.event["steps"]:
        wants_best = "best" in crash.users_source and crash.says(r"None|^(Key|Index)Error")
        if crash.event["unset"] or wants_best or crash.says(_OF_RESULTS) or (crash.test and crash.raised_by_project):
            yield "it may depend on results that a few steps with random weights do not give"


def _derived(numbers: set[int], widths: set[int], sizes: set[int]) -> bool:
    """Whether a number is one of the real sizes, or a multiple, a part or a sum of the widths."""
    sums = {one + other for one, other in itertools.product(widths, repeat=2)}
    large = [number for number in numbers if number >= SMALLEST_TELLING_WIDTH]
    is_scaled = any(number % width == 0 or width % number == 0 for number in large for width in widths)
    return is_scaled or bool(numbers & (sums | {size for size in sizes if size > 4}))
