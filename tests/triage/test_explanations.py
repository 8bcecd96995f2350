"""From a message to its kind of failure and its remedy."""

import io
import json
import re
import subprocess

import pytest

from support import cpu_stack
from trainlint.knowledge.tables import load
from trainlint.model import Finding
from trainlint.registry import load_rules
from trainlint.triage.diagnosis import triage_log
from trainlint.triage.explanation import explain
from trainlint.triage.frames import Frame
from trainlint.triage.sieve import Sieve
from trainlint.triage.signatures import Signatures

SIGNATURES = Signatures(load_rules())
OWN = Frame("/job/train.py", 9, "<module>")
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
TEXT_NUMBER = "TypeError: '<=' not supported between instances of 'float' and 'str'"
KILLED = "E0312 api.py:869] failed (exitcode: -9) local_rank: 1 (pid: 4) of binary: python\n"
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-12T21:14:09 DUE TO TIME LIMIT ***\n"


def library(path, function="call"):
    return Frame(f"/env/lib/python3.11/site-packages/{path}", 1, function)


def traceback(error, *frames):
    lines = [f'  File "{frame.path}", line {frame.line}, in {frame.function}\n    f()\n' for frame in frames or [OWN]]
    return f"Traceback (most recent call last):\n{''.join(lines)}{error}\n"


def triage(log):
    return triage_log(io.BytesIO(log.encode()), load_rules())


def test_each_row_is_complete_and_fills_in_only_its_own_groups():
    for row in load("failures"):
        groups = re.compile("|".join(row["patterns"])).groupindex
        assert row["source"] and all(row[part].format_map(groups).endswith(".") for part in ("cause", "remedy")), row


RAISED = {
    "token-id-out-of-range": "nn.Embedding(2, 2)(torch.tensor([2]))",
    "label-out-of-range": "F.cross_entropy(torch.ones(1, 2), torch.tensor([2]))",
    "label-shape": "F.cross_entropy(torch.ones(3, 2), torch.tensor([0]))",
    "label-dtype": "F.cross_entropy(torch.ones(1, 2), torch.tensor([1.0]))",
    "dtype-mismatch": "nn.Linear(2, 2)(torch.ones(1, 2).double())",
    "shape-mismatch": "torch.ones(2) + torch.ones(3)",
    "ragged-batch": "torch.utils.data.default_collate([torch.ones(1), torch.ones(2)])",
    "bad-sample": "list(torch.utils.data.DataLoader([None], num_workers=1))",
    "empty-data": "torch.utils.data.DataLoader([], shuffle=True)",
    "meta-tensor": "nn.Linear(2, 2, device='meta').to('cpu')",
    "tensor-to-numpy": "torch.ones(1).bfloat16().numpy()",
    "backward-twice": "loss = nn.Linear(1, 1)(torch.ones(1)); loss.backward(); loss.backward()",
    "in-place-change": "torch.ones(1, requires_grad=True).add_(1)",
    "loss-not-scalar": "torch.ones(2, requires_grad=True).exp().backward()",
    "not-finite": "torch.multinomial(torch.tensor([torch.nan, 1]), 1)",
    "nothing-to-train": "torch.optim.SGD([])",
    "number-as-text": "torch.optim.AdamW(nn.Linear(1, 1).parameters(), lr='1e-4')",
    "checkpoint-shapes": "nn.Linear(1, 1).load_state_dict(nn.Linear(2, 2).state_dict())",
    "checkpoint-keys": "nn.Linear(1, 1).load_state_dict({})",
    "corrupt-checkpoint": "torch.save(1, file := io.BytesIO()); torch.load(io.BytesIO(file.getvalue()[:-30]))",
    "weights-only": "torch.save(nn.ReLU(), file := io.BytesIO()); torch.load(io.BytesIO(file.getvalue()))",
    "no-process-group": "torch.distributed.barrier()",
    "no-gpu": "torch.ones(1).cuda()",
    "host-out-of-memory": "torch.empty(2**60, dtype=torch.uint8)",
    "wrapped-model": "nn.DataParallel(nn.ReLU()).config",
    "removed-import": "from transformers import AdamW",
    "model-not-found": "import transformers; transformers.AutoConfig.from_pretrained('/no/such/folder')",
    "hub-unreachable": "import transformers; transformers.AutoConfig.from_pretrained('no/model')",
}
RAISER = """\
import io, json, sys, traceback, torch
from torch import nn
from torch.nn import functional as F
for code in json.loads(sys.argv[1]):
    try:
        exec(code)
    except Exception:
        print(json.dumps(traceback.format_exc()))
"""


@pytest.mark.stack
def test_the_real_libraries_messages():
    command = [cpu_stack.python(), "-c", RAISER, json.dumps(list(RAISED.values()))]
    environment = {**cpu_stack.environment(), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    logs = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert [triage(json.loads(log)).diagnoses[0].explanation.name for log in logs] == list(RAISED)


@pytest.mark.parametrize(
    ("error", "frames", "name", "advice"),
    [
        (OUT_OF_MEMORY, [], "gpu-out-of-memory", "gradient accumulation"),
        (OUT_OF_MEMORY, [library("trainer.py", "evaluation_loop")], "gpu-out-of-memory", "eval_accumulation_steps"),
        (OUT_OF_MEMORY, [library("torch/optim/adam.py", "_init_group")], "gpu-out-of-memory", "offload the optimizer"),
        (TEXT_NUMBER, [library("torch/optim/adam.py")], "number-as-text", "1.0e-4"),
        (TEXT_NUMBER, [library("deepspeed/runtime/config.py")], "unresolved-auto", "Write the number"),
        ("AttributeError: 'A' object has no attribute 'b'", [], "missing-attribute", "spelling"),
        ("AttributeError: 'A' object has no attribute 'b'", [library("trl/x.py")], "libraries-disagree", "pip check"),
        (
            "TypeError: Trainer.__init__() got an unexpected keyword argument 'tokenizer'",
            [],
            "unknown-argument",
            "`processing_class`",
        ),
        ("RuntimeError: The server socket has failed to listen. EADDRINUSE", [], "port-in-use", "--master_port"),
        (
            "RuntimeError: The size of tensor a (0) must match the size of tensor b (8)",
            [],
            "zero3-non-reentrant-checkpoint",
            "use_reentrant",
        ),
        (
            "AssertionError: no_sync context manager is incompatible with gradient partitioning logic",
            [],
            "incompatible-versions",
            "deepspeed 0.15.4",
        ),
        ("KeyError: 'answer'", [library("torch/utils/data/_utils/fetch.py")], "missing-field", "every row"),
        ("ValueError: {of} my own", [], "unknown-error", ""),
    ],
)
def test_the_message_and_the_frames_choose(error, frames, name, advice):
    found = explain(error, [OWN, *frames], SIGNATURES)
    assert (found.name, found.frame, advice in found.remedy) == (name, OWN, True)


def test_a_rule_that_the_project_breaks_comes_before_a_kind():
    finding = Finding("TL306", "unresolved-auto", "error", "it fails", help="write 8")
    found = explain(TEXT_NUMBER, [OWN], SIGNATURES, [finding])
    assert (found.name, found.failure, found.remedy) == ("unresolved-auto", None, "write 8")


def test_a_workers_exception_speaks_for_itself():
    inner = Frame("/job/data.py", 4, "__getitem__")
    error = "KeyError: Caught KeyError in DataLoader worker process 0.\nOriginal " + traceback("KeyError: 'a'", inner)
    (diagnosis,) = triage(traceback(error)).diagnoses
    for found in (diagnosis.explanation, explain(error, [OWN], SIGNATURES)):
        assert (found.frame, found.cause) == (inner, "The key 'a' is missing.")


def test_a_librarys_wrapper_says_what_a_bare_error_means():
    link = "\nThe above exception was the direct cause of the following exception:\n\n"
    bare = traceback("requests.exceptions.HTTPError: 401 Client Error", library("requests/models.py"))
    (diagnosis,) = triage(bare + link + traceback("OSError: You are trying to access a gated repo.")).diagnoses
    assert (diagnosis.explanation.name, diagnosis.explanation.frame) == ("gated-model", OWN)


def test_no_part_of_a_token_is_quoted_in_a_cause():
    assert "Qz7" not in explain(f"KeyError: {'x' * 60}/hf_{'Qz7' * 12}", [], SIGNATURES).cause


@pytest.mark.parametrize(
    ("log", "names"),
    [
        (KILLED + "Killed", ["killed"]),
        (KILLED + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0", ["host-out-of-memory"]),
        (TIME_LIMIT + TIME_LIMIT.replace("JOB", "STEP") + KILLED, ["time-limit", "unknown-error"]),
        (traceback(OUT_OF_MEMORY) + KILLED, ["gpu-out-of-memory", "unknown-error"]),
        ("Segmentation fault\n" + TIME_LIMIT, ["native-crash", "time-limit"]),
        (KILLED.replace("-9", "-7"), ["bus-error"]),
        (KILLED.replace("-9", "1"), ["rank-failed"]),
        ("Watchdog caught collective operation timeout: WorkNCCL\n" + KILLED, ["collective-timeout", "killed"]),
        (
            "Loss.cu:2: block: [0,0,0], thread: [5,0,0] Assertion `t >= 0 && t < n_classes` failed.",
            ["label-out-of-range"],
        ),
    ],
)
def test_a_death_is_named_once_and_not_guessed_at_where_its_reason_is_known(log, names):
    assert [found.explanation.name for found in triage(log).diagnoses] == names


@pytest.mark.parametrize(
    ("last", "names"),
    [
        ("{'loss': 0.0, 'grad_norm': nan}", ["not-finite"]),
        ("step 3 loss=nan\nstep 4 | loss: NaN", ["not-finite"]),
        ("", []),
    ],
)
def test_a_loss_that_is_not_finite_is_a_warning_and_one_overflow_is_nothing(last, names):
    result = triage("{'loss': 2.1, 'grad_norm': nan}\n" + last)
    assert (result.failed, [found.explanation.name for found in result.diagnoses]) == (False, names)


@pytest.mark.parametrize(
    ("pattern", "text"),
    [("(?i)KILLED", "killed"), ("(?:longest)?x", "x"), ("long|", "a"), (r"(?!longest)\d", "1"), ("a(bc|d+)e", "adde")],
)
def test_the_sieve_lets_through_all_that_matches(pattern, text):
    assert re.search(pattern, text) and Sieve([pattern]).passes(text)


def test_the_sieve_holds_back_ordinary_lines():
    assert not Sieve(SIGNATURES.patterns).passes("step 10 of 20, loss 1.5")
