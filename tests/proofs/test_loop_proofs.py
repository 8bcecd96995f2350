"""Each error of the loop is proved: one edit turns a script that learns into one that cannot, or that raises."""

import re

import pytest

import trainlint
from support import projects, real_runs, recipes

CLASSIFIER = """\
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from transformers import get_linear_schedule_with_warmup

labels = torch.arange(4).repeat(8)
inputs = F.one_hot(labels).float()
loader = DataLoader(list(zip(inputs, labels)), batch_size=4)
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
scheduler = get_linear_schedule_with_warmup(optimizer, 60, 1000)
scaler = torch.amp.GradScaler("cpu")
for epoch in range(10):
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
print("final loss", loss.item())
"""
REGRESSION = """\
import torch
from torch import nn

model = nn.Linear(1, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
total = 0.0
for step in range(100):
    loss = (model(torch.ones(1)) - 3).pow(2).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    total = 0.9 * total + 0.1 * loss.item()
print("final loss", total)
"""
REPLICATED = """\
import torch
from torch import nn

torch.distributed.init_process_group("gloo")
inputs = torch.eye(2)
model = nn.Linear(2, 1, bias=False)
wrapped = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
for step in range(20):
    (wrapped(inputs[torch.distributed.get_rank()]) - 3).pow(2).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print("final loss", (model(inputs) - 3).pow(2).mean().item())
"""
LANGUAGE_MODEL = """\
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

tokens = torch.arange(8).repeat(2, 2)
model = AutoModelForCausalLM.from_pretrained("base")
model = get_peft_model(model, LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"]))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
for step in range(25):
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print("final loss", model(input_ids=tokens, labels=tokens).loss.item())
"""
ADAPT, BUILD = LANGUAGE_MODEL.splitlines()[6:8]
SHIFTED = "(input_ids=tokens[:, :-1], labels=tokens[:, 1:]).loss.backward"
SIGMOID_TWICE = "F.binary_cross_entropy_with_logits(torch.sigmoid(model(x)), x)"
SOFT_TARGETS = "F.binary_cross_entropy(model(x), x)"

# The code, a healthy script, the edit that breaks it, and what it then raises.
EDITS = {
    "no-backward": ("TL701", REGRESSION, "    loss.backward()\n", "", ""),
    "cleared": ("TL701", REGRESSION, "    optimizer.step()", "    model.zero_grad()\n    optimizer.step()", ""),
    "no-graph": ("TL701", REGRESSION, "loss.backward", "torch.tensor(loss.item(), requires_grad=True).backward", ""),
    "no-step": ("TL702", REGRESSION, "    optimizer.step()\n", "", ""),
    "adapters": (
        "TL703",
        LANGUAGE_MODEL,
        f"{ADAPT}\n{BUILD}",
        f"{BUILD}\n{ADAPT}".replace(', modules_to_save=["lm_head"]', ""),
        "",
    ),
    "layer": ("TL703", REGRESSION, "total = 0.0", "total, model = 0.0, nn.Linear(1, 1)", ""),
    "never-cleared": ("TL704", REGRESSION, "    optimizer.zero_grad()\n", "", ""),
    "no-update": ("TL705", CLASSIFIER, "        scaler.update()\n", "", "called after step()"),
    "no-scale": ("TL705", CLASSIFIER, "scaler.scale(loss)", "loss", "but _scale is None"),
    "clipped": ("TL706", CLASSIFIER, "        scaler.unscale_(optimizer)\n", "", ""),
    "never-stepped": ("TL707", CLASSIFIER, "        scheduler.step()\n", "", ""),
    "softmax": ("TL709", CLASSIFIER, "model(x)", "model(x).softmax(1)", ""),
    "sigmoid": ("TL709", CLASSIFIER, "F.cross_entropy(model(x), y)", SIGMOID_TWICE, ""),
    "logits": ("TL709", CLASSIFIER, "F.cross_entropy(model(x), y)", SOFT_TARGETS, "between 0 and 1"),
    "shifted": ("TL710", LANGUAGE_MODEL, "(input_ids=tokens, labels=tokens).loss.backward", SHIFTED, ""),
    "bypassed": ("TL715", REPLICATED, "(wrapped(", "(model(", ""),
}
LEARNT, STALLED = 0.1, 0.5


def project(root, script):
    launcher = recipes.TORCHRUN if "init_process_group" in script else "python"
    return projects.write(root, recipes.trainer() | {"train.py": script, "run.sh": f"{launcher} train.py\n"})


def errors(root):
    return {finding.code for finding in trainlint.check(root).findings if finding.severity == "error"}


def final_loss(outcome):
    assert not outcome.errors, outcome.log
    return float(re.search(r"final loss (\S+)", outcome.log)[1])


@pytest.mark.stack
@pytest.mark.parametrize("script", [CLASSIFIER, REGRESSION, REPLICATED, LANGUAGE_MODEL], ids=range(4))
def test_the_healthy_script_learns(script, tmp_path):
    assert errors(project(tmp_path, script)) == set()
    assert final_loss(real_runs.run(tmp_path)) < LEARNT


@pytest.mark.stack
@pytest.mark.parametrize("name", EDITS)
def test_the_broken_script_does_not(name, tmp_path):
    code, script, old, new, raises = EDITS[name]
    assert errors(project(tmp_path, script.replace(old, new))) == {code}
    outcome = real_runs.run(tmp_path)
    if raises:
        assert raises in "".join(outcome.errors), outcome.log
    else:
        assert final_loss(outcome) > STALLED
