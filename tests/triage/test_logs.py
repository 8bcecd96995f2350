"""Logs written for these tests, in the shapes that launchers and people give them."""

import gzip
import io
import json
import tracemalloc

import pytest

from trainlint.registry import load_rules
from trainlint.triage.diagnosis import MAX_SHOWN_UNKNOWN, Kind, triage_log
from trainlint.triage.frames import Frame
from trainlint.triage.reading import MAX_LINE
from trainlint.triage.wording import spell_ranks

SITE = "/env/lib/python3.11/site-packages"
RECOMPUTE = (
    "torch.utils.checkpoint.CheckpointError: torch.utils.checkpoint: Recomputed values for the following tensors "
    "have different metadata than during the forward pass."
)
FLASH = "RuntimeError: FlashAttention only support fp16 and bf16 data type"
NO_INPUT = f"{SITE}/torch/utils/checkpoint.py:87: UserWarning: None of the inputs have requires_grad=True. Gradients will be None"  # noqa: E501
STEP = Frame("/job/train.py", 41, "step")


def traceback(*error, path="/job/train.py"):
    return [
        "Traceback (most recent call last):",
        '  File "/job/train.py", line 60, in <module>',
        "    step(model)",
        f'  File "{path}", line 41, in step',
        "    loss.backward()",
        f'  File "{SITE}/torch/autograd/graph.py", line 825, in _engine_run_backward',
        '    raise RuntimeError("element 0 of tensors does not require grad and does not have a grad_fn")',
        *error,
    ]


def recompute(shape, dtype):
    metadata = "{} metadata: {{'shape': torch.Size([{}]), 'dtype': torch.{}, 'device': device(type='cuda', index=0)}}"
    saved, recomputed = metadata.format("saved", 64, "float32"), metadata.format("recomputed", shape, dtype)
    return traceback(RECOMPUTE, "tensor at position 2:", saved, recomputed)


FREED = recompute(0, "float32")
LAUNCHER = [
    "W0102 10:00:09.000 71 torch/distributed/elastic/multiprocessing/api.py:897] Sending process 72 closing signal",
    "Traceback (most recent call last):",
    '  File "/env/bin/torchrun", line 8, in <module>',
    "    sys.exit(main())",
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
    "=" * 60,
    "Root Cause (first observed failure):",
    "  rank      : 3 (local_rank: 1)",
]


def prefixed(prefix, lines):
    return [prefix + line for line in lines]


def interleaved(*logs):
    return [line for lines in zip(*logs, strict=True) for line in lines]


def triage(log):
    content = log if isinstance(log, bytes) else "\n".join(log).encode()
    return triage_log(io.BytesIO(content), load_rules())


def codes(log):
    return [diagnosis.rule and diagnosis.rule.code for diagnosis in triage(log).diagnoses]


SHAPES = {
    "plain": (FREED, [], []),
    "torch's tag": (prefixed("[rank3]: ", FREED), [3], []),
    "srun --label": (prefixed(" 12: ", FREED), [12], []),
    "pdsh": (prefixed("node-a: ", FREED), [], ["node-a"]),
    "pdsh by address, and torch's tag": (prefixed("192.0.2.7: [rank9]: ", FREED), [9], ["192.0.2.7"]),
    "a task that starts torchrun": (prefixed("1: [rank9]: ", FREED), [9], []),
    "torchrun --tee": (prefixed("[default1]:[rank5]: ", FREED), [5], []),
    "mpirun": (prefixed("[1,2]<stderr>:", FREED), [2], []),
    "Ray": (prefixed("\x1b[36m(Worker pid=7, ip=192.0.2.7)\x1b[0m ", FREED), [], ["Worker pid=7"]),
    "timestamps": (prefixed("2026-01-02T10:00:00.123456Z [rank1]: ", FREED), [1], []),
    "a logger's prefix": (prefixed("ERROR 01-02 10:00:00 [core.py:31] ", FREED), [], []),
    "colours": ([f"\x1b[1;35m{line}\x1b[0m" for line in FREED], [], []),
    "indentation lost": (prefixed("[rank0]: ", [line.strip() for line in FREED]), [0], []),
    "blank lines between": (interleaved(FREED, [""] * len(FREED)), [], []),
    "over a progress bar": (
        ["  0%|  | 0/9 [00:00<?, ?it/s]\r 11%|# | 1/9 [00:01<00:08]" + FREED[0], *FREED[1:]],
        [],
        [],
    ),
    "flattened": (["loading ... " + " ".join(" ".join(FREED).split())], [], []),
    "flattened with tags": ([" ".join(prefixed("[rank2]: ", FREED))], [2], []),
    "flattened in a huge line": (["x " * (MAX_LINE - 100) + " ".join(FREED) + " y" * MAX_LINE], [], []),
    "inside JSON": ([json.dumps({"level": "error", "message": "\n".join(FREED)})], [], []),
    "interleaved": (interleaved(prefixed("[rank0]: ", FREED), prefixed("[rank1]: ", FREED)), [0, 1], []),
    "interleaved with no tags": (interleaved(FREED, FREED), [], []),
    "64 ranks in step, with no tags": (
        interleaved(*([line.replace("index=0", f"index={rank}") for line in FREED] for rank in range(64))),
        [],
        [],
    ),
    "one rank cut short": (prefixed("[rank1]: ", FREED[:-3]) + prefixed("[rank0]: ", FREED), [0, 1], []),
    "the rank from torchrun's summary": (FREED + LAUNCHER, [3], []),
    "CRLF": ("\r\n".join(FREED).encode(), [], []),
    "UTF-16": ("\n".join(FREED).encode("utf-16"), [], []),
    "gzip": (gzip.compress("\n".join(FREED).encode()), [], []),
    "stray bytes": (b"\xff\x00\x80\n" + "\n".join(FREED).encode(), [], []),
}


@pytest.mark.parametrize(("log", "ranks", "hosts"), SHAPES.values(), ids=SHAPES)
def test_one_fault_in_any_shape(log, ranks, hosts):
    (diagnosis,) = triage(log).diagnoses
    assert (diagnosis.rule.code, diagnosis.kind, diagnosis.explanation.frame) == ("TL102", Kind.ERROR, STEP)
    assert (sorted(diagnosis.ranks), sorted(diagnosis.hosts)) == (ranks, hosts)
    assert diagnosis.error.startswith(RECOMPUTE)


PEER_GONE = traceback("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4242")
WATCHDOG = "[rank0]:[E102 10:30:00 ProcessGroupNCCL.cpp:616] Watchdog caught collective operation timeout: WorkNCCL"
OUT_OF_MEMORY = traceback("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0")
CAUSES = {
    "a dtype, not a shape": (recompute(64, "bfloat16"), ["TL104"]),
    "the error line alone": ([FLASH], ["TL202"]),
    "the error inside a sentence": ([f"my job says {FLASH}, why?"], ["TL202"]),
    "a peer's complaint comes first": (prefixed("[rank0]: ", PEER_GONE) + prefixed("[rank1]: ", FREED), ["TL102"]),
    "a timeout and the launcher follow": ([*FREED, WATCHDOG, *LAUNCHER], ["TL102"]),
    "two faults, in order": (traceback(FLASH) + FREED, ["TL202", "TL102"]),
    "an unknown error before a known one": (OUT_OF_MEMORY + FREED, [None, "TL102"]),
    "a warning does not outrank a crash": ([NO_INPUT, *FREED], ["TL102", "TL105"]),
    "a warning does not name the crash before it": ([*OUT_OF_MEMORY, NO_INPUT], [None, "TL105"]),
    "an exception that Python ignored": (["Exception ignored in: <function f>", *OUT_OF_MEMORY, *FREED], ["TL102"]),
    "the launcher's flag": (["usage: t.py [-h]", "t.py: error: unrecognized arguments: --local-rank=0"], ["TL402"]),
    "another flag": (["usage: t.py [-h]", "t.py: error: unrecognized arguments: --epoch 3"], ["TL404"]),
    "a cut command": (["train.sh: line 6: --bf16: command not found"], ["TL403"]),
    "a missing flag": (["swift sft: error: the following arguments are required: --model"], [None]),
    "a compiler's complaint at import": (["collect2: error: ld returned 1 exit status", *FREED], ["TL102"]),
    "a harmless shell error": (["job.sh: line 2: module: command not found", *FREED], ["TL102", None]),
    "a healthy log": (["{'loss': 2.1, 'epoch': 0.1}", "wandb: Synced 5 files", "word error rate: 0.1"], []),
    "an empty log": ([], []),
}


@pytest.mark.parametrize(("log", "expected"), CAUSES.values(), ids=CAUSES)
def test_causes_and_their_order(log, expected):
    assert codes(log) == expected


def test_ranks_with_different_faults_keep_their_own_messages():
    log = interleaved(prefixed("[rank0]: ", recompute(64, "bfloat16")), prefixed("[rank1]: ", FREED))
    assert [(found.rule.code, found.ranks) for found in triage(log).diagnoses] == [("TL104", {0}), ("TL102", {1})]


def test_a_message_without_its_detail_is_not_guessed():
    (diagnosis,) = triage(traceback(RECOMPUTE)).diagnoses
    assert diagnosis.rule is None
    assert {"TL102", "TL104"} <= {rule.code for rule in diagnosis.explanation.resembles}


def test_ranks_that_word_an_unknown_error_differently_are_merged():
    other = [line.replace("2.00 GiB. GPU 0", "512.00 MiB. GPU 1") for line in OUT_OF_MEMORY]
    (diagnosis,) = triage(prefixed("[rank0]: ", OUT_OF_MEMORY) + prefixed("[rank1]: ", other)).diagnoses
    assert (diagnosis.rule, diagnosis.ranks, diagnosis.line) == (None, {0, 1}, len(OUT_OF_MEMORY))


@pytest.mark.parametrize(
    ("first", "second", "error", "led_to"),
    [
        (FLASH, "OSError: cannot save", FLASH, "OSError: cannot save"),
        ("OSError: no such shard", FLASH, FLASH, ""),
        ("OSError: no such shard", "ValueError: bad model", "OSError: no such shard", "ValueError: bad model"),
        ("KeyError: 'x'", "ValueError: bad model", "ValueError: bad model", ""),
    ],
)
def test_a_chain_is_one_diagnosis(first, second, error, led_to):
    link = ["", "During handling of the above exception, another exception occurred:", ""]
    (diagnosis,) = triage(traceback(first) + link + traceback(second)).diagnoses
    assert (diagnosis.error, diagnosis.led_to) == (error, led_to)


@pytest.mark.parametrize(
    ("log", "kind", "failed"),
    [
        ([NO_INPUT], Kind.WARNING, False),
        ([WATCHDOG, *LAUNCHER], Kind.AFTERMATH, True),
        ([*PEER_GONE, "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0"], Kind.TRACE, True),
        (traceback("torch._dynamo.exc.Unsupported: a graph break"), Kind.ERROR, True),
    ],
)
def test_kinds(log, kind, failed):
    result = triage(log)
    assert ([diagnosis.kind for diagnosis in result.diagnoses], result.failed) == ([kind], failed)


@pytest.mark.parametrize(
    ("path", "is_users"),
    [
        ("/home/u/.cache/huggingface/modules/transformers_modules/glm/modeling_chatglm.py", True),
        ("/home/u/deepspeed/train.py", True),
        (f"{SITE}/peft/peft_model.py", False),
        ("/code/transformers/src/transformers/trainer.py", False),
        (r"C:\env\Lib\site-packages\torch\_tensor.py", False),
        ("<frozen runpy>", False),
    ],
)
def test_the_users_last_frame(path, is_users):
    (diagnosis,) = triage(traceback(FLASH, path=path)).diagnoses
    assert (diagnosis.explanation.frame.path, diagnosis.explanation.frame.line) == (
        (path, 41) if is_users else ("/job/train.py", 60)
    )


def test_a_rich_traceback():
    log = [
        "╭──────────── Traceback (most recent call last) ────────────╮",
        "│ /job/train.py:41 in step                                  │",
        "│ ❱  41 │   loss.backward()                                 │",
        "╰───────────────────────────────────────────────────────────╯",
        FLASH,
    ]
    assert [(found.rule.code, found.explanation.frame) for found in triage(log).diagnoses] == [("TL202", STEP)]


def test_many_unknown_errors_do_not_hide_a_known_one():
    log = [line for letters in range(900) for line in traceback(f"ValueError: {chr(0x4E00 + letters)}")]
    assert codes(log + FREED) == [*[None] * MAX_SHOWN_UNKNOWN, "TL102"]


@pytest.mark.parametrize("ending", ["\n", "\r", " "])
def test_memory_does_not_grow_with_the_log(tmp_path, ending):
    path = tmp_path / "job.log"
    steps = "".join(f"step {step}: loss {1 / step:.6f}, {'and so on, ' * 20}{ending}" for step in range(1, 20_000))
    path.write_text(steps + "\n" + "\n".join(FREED), newline="")
    triage(FREED)  # The rules load and their patterns compile.
    tracemalloc.start()
    with path.open("rb") as stream:
        result = triage_log(stream, load_rules())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.diagnoses[0].rule.code == "TL102"
    assert peak < path.stat().st_size / 3


@pytest.mark.parametrize(("ranks", "text"), [([2], "rank 2"), ([8, 0, 1, 2, 3], "ranks 0-3, 8")])
def test_spell_ranks(ranks, text):
    assert spell_ranks(ranks) == text


@pytest.mark.parametrize(
    "spoil", [str, lambda line: line.replace(" ", " \t\xa0"), lambda line: line.replace("o", "\x1b[0mo")]
)
@pytest.mark.parametrize("line", [FLASH, NO_INPUT, "run.sh: line 3: 71 SEGMENTATION fault", "Step : 4 Loss is NaN"])
def test_one_line_is_found_in_much_prose(line, spoil):
    prose = [f"The {word} of a writer's {word[::-1]} is quite free." for word in map(hex, range(3000))]
    (found,) = triage([*prose, spoil(line), *prose]).diagnoses
    assert found.line == 3001
