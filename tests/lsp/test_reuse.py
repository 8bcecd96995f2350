"""What the server keeps across an edit must be what a fresh one computes."""

import random
import re

import pytest
from pygls.workspace import PositionCodec

from support.projects import CASES
from trainlint import stacks
from trainlint.engine import pipeline
from trainlint.lsp.buffers import Buffer
from trainlint.lsp.linter import Linter, Snapshot
from trainlint.sources.text import Text
from trainlint.stacks.run import flash_guards

GLM = CASES / "motivating/glm4-lora-zero3/broken"
MODELING = GLM / "models/glm-4-9b-chat/modeling_chatglm.py"
EDITS = 16
STATEMENTS = [
    "raise ValueError('no')",
    "return None",
    "query = query.float()",
    "self.missing.cuda()",
    "print(undefined, 'layers.3')",
    "torch.utils.checkpoint.checkpoint(self.forward, 1)",
    "with torch.autocast('cuda'): self.core = FlashAttention2()",
    "torch.distributed.barrier()",
    "pass",
    "broken = (",
]
SWAPS = [
    ("True", "False"),
    ("False", "True"),
    (" = ", "  =  "),
    ("self.", "self.x"),
    (")\n", ").half()\n"),
    ("\n", " #\n"),
]


MODEL = """\
import torch
from flash_attn import flash_attn_func
from torch.utils.checkpoint import checkpoint


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(4, 4)

    def forward(self, x):
        query = self.proj(x)
        return flash_attn_func(query, query, query, causal=True)


class Model(torch.nn.Module):
    checkpointing = True

    def __init__(self):
        super().__init__()
        self.attention = Attention()

    @staticmethod
    def sizes():
        return [1]

    def forward(self, x):
        if self.checkpointing:
            return checkpoint(self.attention, x).sum()
        return self.attention(x).sum()


def unused():
    return 1
"""
TRAIN = """\
import torch
import torch.distributed as dist
from model import Model


def report(loss):
    print(loss)


def main():
    dist.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(Model().cuda(), find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(10):
        loss = model(torch.randn(4, 4))
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            report(loss)


main()
"""


@pytest.fixture
def own_loop(tmp_path):
    """Its run executes the model, and its findings cite it."""
    files = {"model.py": MODEL, "train.py": TRAIN, "run.sh": "torchrun --nproc_per_node 2 train.py\n"}
    for name, text in (files | {"requirements.txt": "torch==2.4.0\n"}).items():
        (tmp_path / name).write_text(text)
    return tmp_path


class Typing:
    def __init__(self, root, file, is_edited_live=True):
        self.root, self.file, self.linter = str(root), file, Linter(PositionCodec(), True)
        self.linter._workspace.is_edited_live = is_edited_live

    def results(self, text):
        buffers = {str(self.file): Buffer(self.file.as_uri(), 1, Text(str(self.file), text))}
        outcome = self.linter.check(Snapshot(buffers, (self.root,)), rescan=False)
        (checked,) = self.linter._results()
        return outcome, checked.analysis.verdicts, [(found.run, found.files) for found in checked.analysis.runs]


def edited(text, chance):
    lines = text.splitlines(keepends=True)
    at = chance.choice([at for at, line in enumerate(lines) if line.strip()])
    line = lines[at]
    indent = re.match(" *", line)[0]
    written = f"{indent}{chance.choice(STATEMENTS)}\n"
    swapped = [line.replace(old, new, 1) for old, new in SWAPS if old in line]
    lines[at] = chance.choice([written, written + line, "\n" + line, f"{indent}# rank\n{line}", "", *swapped])
    return "".join(lines)


def check_random_edits(root, file, seed, edits):
    chance, text, typing = random.Random(seed), file.read_text(), Typing(root, file)
    typing.results(text)
    for _ in range(edits):
        found = typing.results(changed := edited(text, chance))
        if not typing.linter._buffers.held:
            text = changed
            assert found == Typing(root, file, is_edited_live=False).results(text)


@pytest.mark.parametrize("name", ["model.py", "train.py"])
def test_after_random_edits_the_results_are_those_of_a_fresh_server(own_loop, name):
    check_random_edits(own_loop, own_loop / name, seed=0, edits=EDITS)


def test_so_they_are_in_a_models_folder():
    check_random_edits(GLM, MODELING, seed=0, edits=4)


@pytest.mark.parametrize(
    ("old", "new", "redone"),
    [
        ("return 1", "return 2 + undefined", ""),
        ("return 1", "pass\n\n    return 1", ""),
        ("self.proj(x)", "self.proj(x)  # Why not, on every rank?", ""),
        ("return 1", "return checkpoint(print)", "scan_file"),
        ("return 1", "return flash_attn_func(1, 2, 3)", "scan_file _verdicts"),
        ("4, 4", "4, 8", "evaluate_run scan_file _verdicts"),
        ("self.proj(x)", "self.proj(x).half()", "evaluate_run scan_file _verdicts"),
        ("\nclass Model", "\n\nclass Model", "evaluate_run scan_file _verdicts"),
    ],
    ids=[
        "code that nothing enters",
        "new lines below all that is cited",
        "a comment",
        "a new checkpoint call",
        "a new kernel call",
        "a constructor",
        "a forward",
        "a new line above a cited one",
    ],
)
def test_an_edit_redoes_only_what_read_it(monkeypatch, own_loop, old, new, redone):
    typing, calls = Typing(own_loop, own_loop / "model.py"), []
    typing.results(MODEL)
    for module, name in ((pipeline, "evaluate_run"), (stacks, "scan_file"), (flash_guards, "_verdicts")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, name=name, real=real: calls.append(name) or real(*given))
    assert old in MODEL
    found = typing.results(MODEL.replace(old, new))
    assert calls == redone.split()
    assert found == Typing(own_loop, own_loop / "model.py", is_edited_live=False).results(MODEL.replace(old, new))
