"""A run's events, and how far it was followed."""

import pytest

from support.projects import write
from trainlint.engine import Checker
from trainlint.model import Cause, Step

PINS = "torch==2.9.1\ntransformers==4.57.6\naccelerate==1.10.1\n"
LOOP = """
import sys, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
for batch in torch.utils.data.DataLoader([]):
    optimizer.zero_grad()
    model(batch).sum().backward()
    if batch.sum() > 0:
        optimizer.step()
"""
TRAINER = """
import transformers as t
model = t.AutoModelForCausalLM.from_pretrained("gpt2")
t.Trainer(model, t.TrainingArguments("out")).train()
"""


def run_of(root, script, **files):
    write(root, {"train.py": script, "requirements.txt": PINS, **files})
    (run,) = Checker().runs(command=["torchrun", "--nproc_per_node=1", str(root / "train.py")])
    return run


@pytest.fixture(autouse=True)
def _in_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_events_are_in_order_with_their_loops_and_conditions(tmp_path):
    trace = [event for event in run_of(tmp_path, LOOP).trace if isinstance(event.what, Step)]
    assert [(event.what, event.span.line, event.reached.known) for event in trace] == [
        (Step.ZERO_GRAD, 5, True),
        (Step.FORWARD, 6, True),
        (Step.BACKWARD, 6, True),
        (Step.OPTIMIZE, 8, False),
    ]
    assert {loop.line for event in trace for loop in event.loops} == {4}
    assert [len(event.conditions) for event in trace] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    "script",
    [LOOP, TRAINER, f"{TRAINER}import sys\nsys.exit(0)", f"{TRAINER}import wandb\nwandb.watch(model)"],
    ids=["loop", "Trainer", "exit", "logger"],
)
def test_a_plain_run_is_followed(tmp_path, script):
    reach = run_of(tmp_path, script).reach
    assert (reach.followed, reach.first_step, reach.unpinned) == (True, True, ())


@pytest.mark.parametrize(
    ("script", "line", "cause", "words"),
    [
        (
            TRAINER.replace("t.Trainer(model", "import speedy\nt.Trainer(speedy.patch(model)"),
            4,
            Cause.LIBRARY,
            "speedy",
        ),
        ("import mmengine\nmmengine.Runner.from_cfg({}).train()", 2, Cause.LIBRARY, "mmengine"),
        (TRAINER.replace('"gpt2"', '"lab/own", trust_remote_code=True'), 2, Cause.MODEL, "--model-folder lab/own="),
        (f"{TRAINER}raise ValueError", 4, Cause.NOT_FOLLOWED, "stops here"),
        (LOOP.replace("optimizer.step()", "pass"), 6, Cause.NOT_FOLLOWED, "no optimizer step"),
        (
            LOOP.replace("for batch", "if torch.rand(1):\n    model(1).backward()\n    exit()\nfor batch"),
            6,
            None,
            "too",
        ),
        ("for a in range(99):\n for b in range(99):\n  for c in range(99): a + b + c", 3, Cause.LIMIT, "steps"),
    ],
    ids=["given the model", "trains it", "model code", "raises", "no step", "two trainings", "steps"],
)
def test_a_run_says_where_it_was_lost(tmp_path, script, line, cause, words):
    reach = run_of(tmp_path, script).reach
    stop = reach.stops[0]
    assert (reach.followed, reach.trains, stop.span.line, stop.cause) == (False, True, line, cause or stop.cause)
    assert words in stop.reason


def test_unpinned_libraries_are_named(tmp_path):
    assert run_of(tmp_path, TRAINER, **{"requirements.txt": "torch==2.9.1\ntransformers>=4\n"}).reach.unpinned == (
        "transformers",
        "accelerate",
    )
