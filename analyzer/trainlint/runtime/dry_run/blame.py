"""Tell the job's own exceptions from those that this machine, a stand-in or the shrinking may have caused.

Each test here can only withhold a verdict, so each errs on the wide side.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from trainlint.model import Truth, Versions
from trainlint.runtime.dry_run.crash import Crash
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
_OF_FILES = r"(?i)file|path|folder|director|repo|data ?set|OSError"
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


def of_this_machine(crash: Crash, pins: Versions) -> str | None:
    """A reason that no other size would change."""
    return crash.event["excuse"] or next(_machine_reasons(crash, pins), None)


def _machine_reasons(crash: Crash, pins: Versions) -> Iterator[str]:
    job, device = crash.attempt.job, next(iter(crash.attempt.told("device")), {})
    if crash.says(_NOT_INSTALLED):
        yield "a package is missing from this environment"
    if any(call.function == "<module>" and not call.in_project for call in crash.calls[1:]):
        yield "a library cannot be imported in this environment"
    reads_variable = re.search("environ|getenv", crash.users_source) and crash.says("None|^(Assert|Value|Runtime|OS)")
    if reads_variable or (crash.says("^KeyError") and crash.passes_through(r"/os\.py$|<frozen os>")):
        yield "a variable is not set here"
    if re.search(r"exists|is_?(file|dir)|glob|listdir", crash.test) and crash.last.in_project:
        yield "the script looks for a file, which may not be on this machine"
    if not crash.event["steps"] and crash.says(_NO_DATA):
        yield "it found no data, which may not be on this machine"
    if crash.passes_through("tokenization_", "from_pretrained") and crash.says(_NO_TOKENIZER):
        yield "the tokenizer's files or libraries are not on this machine"
    if crash.says("^SystemExit") and crash.last.in_project:
        yield "the script chose to exit, and --verbose shows why"
    is_writing = re.search(_WRITES, crash.users_source) and not re.search("load|read", crash.users_source)
    is_own_folder = not crash.says(rf"{PLACEHOLDER}|['\" ]/") or crash.says(re.escape(job.cwd))
    if crash.says(_NOT_ON_DISK) and crash.says(_OF_FILES) and not (is_writing and is_own_folder):
        yield "a file is not on this machine, or a step that was left out would have made it"
    if crash.says(r"(?i)out of memory|can't allocate memory|MemoryError|No space left|shared memory"):
        yield "this machine ran out of memory"
    if crash.says(r"(?i)already in use|EADDRINUSE|Connection (closed|reset|refused)|timed out|^EOFError: EOF when"):
        yield "a connection or a prompt had no answer here"
    needs_gpu = re.search(_NEEDS_A_GPU, crash.message + crash.test) or crash.passes_through(_GPU_LIBRARY)
    lacks_index = crash.says("NoneType") and re.search(r"device(_rank|\.index)", crash.last.source + crash.users_source)
    if (needs_gpu or lacks_index) and device.get("name") == "cpu":
        yield "this part needs a GPU"
    if job.real_ranks != job.ranks and re.search(_COUNTS_RANKS, crash.message + crash.test):
        yield f"it may need its real number of ranks, and had {job.ranks}"
    for library, installed in device.get("versions", {}).items() if crash.says(_OTHER_RELEASE) else ():
        if Truth.NO in (pins[library].at_least(installed), pins[library].at_most(installed)):
            yield f"the project asks for {pins[library]}, and this environment has {installed}"


def may_depend_on_depth(crash: Crash) -> bool:
    """Once a step has gone well, it is unlikely. ZeRO-3 at the real depth takes minutes on a CPU."""
    names_a_size = crash.numbers & crash.attempt.real_sizes("model")
    return not crash.event["steps"] or crash.says("out of range|(?i:layer)") or bool(names_a_size)


def may_depend_on_length(crash: Crash) -> bool:
    return bool(crash.attempt.shrunk("evaluation", "epochs")) and crash.says(_OF_LENGTHS)


def of_the_shrinking(crash: Crash, earlier: Crash | None) -> str | None:
    """For the failure at the fullest size that was tried. `earlier` is the one at the smallest."""
    return None if crash.in_data else next(_shrinking_reasons(crash, earlier), None)


def _shrinking_reasons(crash: Crash, earlier: Crash | None) -> Iterator[str]:
    # Where the numbers follow our width, one that stayed the same may be the real width, written out.
    is_the_same = earlier is not None and earlier.last == crash.last
    fixed = crash.numbers & earlier.numbers if earlier and is_the_same else crash.numbers
    varies = not is_the_same or fixed != crash.numbers
    settings = {name for event in crash.attempt.told("shrunk") for name in event["names"]}
    sizes = crash.attempt.real_sizes("model")
    widths = {size for size in sizes if size >= SMALLEST_TELLING_WIDTH}
    is_of_sizes = crash.says(_OF_SIZES) and not crash.says("CheckpointError")
    if settings.intersection(re.findall(r"\w+", crash.test)) and crash.says("^(Assertion|Value|NotImplemented)Error"):
        yield "it tests a setting that the rehearsal made smaller"
    if sizes and crash.says("size mismatch for"):
        yield "real weights do not fit the narrow model"
    if (crash.test and crash.numbers & widths) or (is_of_sizes and varies and _derived(fixed, widths, sizes)):
        yield "it depends on the model's real width"
    is_building = crash.passes_through("modeling", "__init__")
    if is_building and sizes and (is_of_sizes or crash.says("^(Assertion|ZeroDivision|Index)Error")):
        yield "this model could not be made narrow"
    lengths = crash.attempt.real_sizes("evaluation", "epochs", "steps", "batch", "data")
    if crash.numbers & lengths and crash.says(_OF_LENGTHS):
        yield "it depends on the length of a loop or a batch that was cut short"
    if crash.attempt.shrunk("data") and crash.says(r"^(Index|Key|Assertion)Error|num_samples|test_size|train_size"):
        yield "it may depend on rows that were left out; see --data-time"
    if crash.event["generated"] and crash.says(
        r"^(Index|Key|Value|Assertion|ZeroDivision|Syntax)Error|JSONDecode|NoneType"
    ):
        yield "it may depend on what the model generates, which is noise with random weights"
    if crash.event["steps"]:
        wants_best = "best" in crash.users_source and crash.says(r"None|^(Key|Index)Error")
        if crash.event["unset"] or wants_best or crash.says(_OF_RESULTS) or (crash.test and crash.last.in_project):
            yield "it may depend on results that a few steps with random weights do not give"


def _derived(numbers: set[int], widths: set[int], sizes: set[int]) -> bool:
    """Whether a number is one of the real sizes, or a multiple, a part or a sum of the widths."""
    sums = {one + other for one, other in itertools.product(widths, repeat=2)}
    large = [number for number in numbers if number >= SMALLEST_TELLING_WIDTH]
    is_scaled = any(number % width == 0 or width % number == 0 for number in large for width in widths)
    return is_scaled or bool(numbers & (sums | {size for size in sizes if size > 4}))
